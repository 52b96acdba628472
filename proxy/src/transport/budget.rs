//! This counts memory that many connections draw on.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub struct Budget {
    capacity: AtomicUsize,
    used: AtomicUsize,
}

/// A reservation is a share of a budget, which is given back on drop.
#[must_use]
pub struct Reservation {
    budget: &'static Budget,
    bytes: usize,
}

impl Budget {
    pub const fn new(capacity: usize) -> Self {
        Self { capacity: AtomicUsize::new(capacity), used: AtomicUsize::new(0) }
    }

    /// A lower capacity takes nothing away from the reservations that exist.
    pub fn set_capacity(&self, capacity: usize) {
        self.capacity.store(capacity, Relaxed);
    }

    pub fn is_unused(&self) -> bool {
        self.used.load(Relaxed) == 0
    }

    pub fn reserve(&'static self, bytes: usize) -> Option<Reservation> {
        let mut reservation = self.reserve_nothing();
        reservation.grow_to(bytes).then_some(reservation)
    }

    pub fn reserve_nothing(&'static self) -> Reservation {
        Reservation { budget: self, bytes: 0 }
    }
}

impl Reservation {
    /// Says whether the reservation now covers `bytes`.
    #[must_use]
    pub fn grow_to(&mut self, bytes: usize) -> bool {
        if bytes <= self.bytes {
            return true;
        }
        let more = bytes - self.bytes;
        let capacity = self.budget.capacity.load(Relaxed);
        let grown = |used: usize| used.checked_add(more).filter(|used| *used <= capacity);
        let has_grown = self.budget.used.fetch_update(Relaxed, Relaxed, grown).is_ok();
        if has_grown {
            self.bytes = bytes;
        }
        has_grown
    }

    pub fn clear(&mut self) {
        if self.bytes > 0 {
            self.budget.used.fetch_sub(std::mem::take(&mut self.bytes), Relaxed);
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reservation_that_cannot_grow_keeps_what_it_has_and_gives_it_back_when_dropped() {
        static BUDGET: Budget = Budget::new(10);
        let mut first = BUDGET.reserve(6).unwrap();
        assert!(BUDGET.reserve(5).is_none() && !first.grow_to(11));
        let second = BUDGET.reserve(4).unwrap();
        assert!(first.grow_to(6) && !first.grow_to(7));
        drop((first, second));
        assert!(BUDGET.reserve(10).is_some());
    }
}
