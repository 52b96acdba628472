//! This is a sample of the latest requests, for the dashboard. Its cost has a bound, whatever the
//! traffic.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use parking_lot::Mutex;
use rouse_shared::link::Served;
use rouse_shared::name::ServiceId;

/// This many requests are kept between two beats of the link.
const PER_SERVICE: u8 = 10;
const IN_ALL: u8 = 200;
/// Services that fall into the same bucket share its count.
const BUCKETS: usize = 251;

pub struct RecentRequests {
    in_all: AtomicU8,
    by_service: [AtomicU8; BUCKETS],
    served: Mutex<Vec<(ServiceId, Served)>>,
}

impl Default for RecentRequests {
    fn default() -> Self {
        Self {
            in_all: 0.into(),
            by_service: [0; BUCKETS].map(AtomicU8::new),
            served: Mutex::default(),
        }
    }
}

impl RecentRequests {
    /// Says whether a request that is beginning should be [added](Self::add) when it ends.
    /// `service` is any number that tells its service from most others.
    pub fn wants(&self, service: usize) -> bool {
        let take = |count: &AtomicU8, most| {
            count.fetch_update(Relaxed, Relaxed, |seen| (seen < most).then(|| seen + 1)).is_ok()
        };
        take(&self.by_service[service % BUCKETS], PER_SERVICE) && take(&self.in_all, IN_ALL)
    }

    pub fn add(&self, service: ServiceId, served: Served) {
        self.served.lock().push((service, served));
    }

    pub fn take(&self) -> Vec<(ServiceId, Served)> {
        for count in self.by_service.iter().chain([&self.in_all]) {
            count.store(0, Relaxed);
        }
        std::mem::take(&mut self.served.lock())
    }
}
