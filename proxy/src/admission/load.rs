//! This says how many requests a service has, and the integral of that number over time.

use std::sync::atomic::Ordering::SeqCst;

use super::sync::AtomicU64;

/// This is enough for the largest `max_requests`.
const COUNT_BITS: u32 = 22;
const COUNT_MASK: u64 = (1 << COUNT_BITS) - 1;

/// The integral up to `now` is `sum of ends - sum of starts + count * now`. The count is in the low
/// bits of one word and the sums, modulo its size, in the high bits, so that a request updates both
/// in one step and a reader never sees one without the other.
#[derive(Default)]
pub struct Load(AtomicU64);

/// This is a reading of the integral. It wraps; only the difference between two has meaning.
#[derive(Clone, Copy, Default)]
pub struct Integral(u64);

impl Load {
    /// Counts a request in, unless there are `limit` already.
    pub fn enter(&self, limit: u32, now: u64) -> bool {
        let entered = |word: u64| word.wrapping_add(1).wrapping_sub(now << COUNT_BITS);
        self.0
            .fetch_update(SeqCst, SeqCst, |word| (count(word) < limit).then(|| entered(word)))
            .is_ok()
    }

    /// Counts a request out, and says whether it was the last.
    pub fn leave(&self, now: u64) -> bool {
        count(self.0.fetch_add((now << COUNT_BITS).wrapping_sub(1), SeqCst)) == 1
    }

    pub fn count(&self) -> u32 {
        count(self.0.load(SeqCst))
    }

    pub fn read(&self, now: u64) -> (u32, Integral) {
        let word = self.0.load(SeqCst);
        let open = u64::from(count(word)).wrapping_mul(now) << COUNT_BITS;
        (count(word), Integral((word & !COUNT_MASK).wrapping_add(open)))
    }
}

impl Integral {
    /// Returns the difference in request-microseconds. A request reads the clock just before it
    /// updates the word, so the integral can step back by that moment; this counts as nothing.
    pub fn since(self, earlier: Self) -> u64 {
        u64::try_from(self.0.wrapping_sub(earlier.0).cast_signed() >> COUNT_BITS).unwrap_or(0)
    }
}

fn count(word: u64) -> u32 {
    (word & COUNT_MASK) as u32
}
