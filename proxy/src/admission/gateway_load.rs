//! This counts what all services together have of the gateway's places.

use std::sync::atomic::Ordering::SeqCst;

use super::sync::AtomicU32;

#[derive(Default)]
pub struct GatewayLoad {
    pub(super) requests: Places,
    pub(super) streams: Places,
}

#[derive(Default)]
pub(super) struct Places(AtomicU32);

impl GatewayLoad {
    pub fn requests(&self) -> u32 {
        self.requests.0.load(SeqCst)
    }
}

impl Places {
    /// Takes one of `most` places, unless that would leave fewer than `reserved` free.
    ///
    /// For a fair share, a service must leave as many free as it has itself. One service alone then gets
    /// half, each of two gets a third, and a newcomer finds room. This is the dynamic threshold of
    /// Choudhury and Hahne (1998), which needs no list of who is active.
    pub fn take(&self, most: u32, reserved: u32) -> bool {
        let taken = |count| has_room(count, most, reserved).then(|| count + 1);
        self.0.fetch_update(SeqCst, SeqCst, taken).is_ok()
    }

    pub fn has_room(&self, most: u32, reserved: u32) -> bool {
        has_room(self.0.load(SeqCst), most, reserved)
    }

    pub fn give_back(&self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

fn has_room(count: u32, most: u32, reserved: u32) -> bool {
    count < most.saturating_sub(reserved)
}
