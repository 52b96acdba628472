//! This is one owner among several gateways, with the times of the Lease on Kubernetes.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use rouse_controller::platform::{Owner, Ownership, PlatformError};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::network::Switch;

const DURATION: Duration = Duration::from_secs(15);
const TERM: Duration = Duration::from_secs(10);
const RENEWAL_PERIOD: Duration = Duration::from_secs(2);
const STANDBY_PERIOD: Duration = Duration::from_millis(250);

/// This has the gateway that holds the lease, and when it last renewed it.
pub type LeaseRecord = Arc<Mutex<Option<(usize, Instant)>>>;

/// One gateway's controller has this view of the lease.
#[derive(Clone)]
pub struct Lease {
    pub record: LeaseRecord,
    pub gateway: usize,
    /// The gateway reaches the platform through this.
    pub api: Switch,
    pub owner: watch::Sender<Owner>,
}

/// A gateway's peers know it by an address, whose port is its number.
pub fn address_of(gateway: usize) -> SocketAddr {
    ([10, 0, 0, 1], gateway as u16).into()
}

impl Lease {
    /// A write is held back while the platform is out of reach, and for good once the Lease's term
    /// has ended.
    pub async fn until_writable(&self) {
        loop {
            self.api.until_on().await;
            let record = *self.record.lock();
            if record.is_some_and(|(holder, at)| holder == self.gateway && at.elapsed() < TERM) {
                return;
            }
            sleep(STANDBY_PERIOD).await;
        }
    }
}

#[async_trait]
impl Ownership for Lease {
    /// A controller that is restarted takes its own gateway's lease back without waiting.
    async fn acquire(&mut self) {
        loop {
            self.api.until_on().await;
            let record = *self.record.lock();
            let Some((holder, _)) =
                record.filter(|(holder, at)| *holder != self.gateway && at.elapsed() < DURATION)
            else {
                *self.record.lock() = Some((self.gateway, Instant::now()));
                self.owner.send_replace(Owner::Unknown);
                return;
            };
            let other = Owner::Other(address_of(holder));
            self.owner.send_if_modified(|known| std::mem::replace(known, other) != other);
            sleep(STANDBY_PERIOD).await;
        }
    }

    async fn keep(&mut self) -> PlatformError {
        loop {
            sleep(RENEWAL_PERIOD).await;
            self.api.until_on().await;
            match &mut *self.record.lock() {
                Some((holder, renewed_at)) if *holder == self.gateway => {
                    *renewed_at = Instant::now()
                }
                _ => return "another gateway has the lease".into(),
            }
        }
    }

    async fn release(&mut self) {
        self.record.lock().take_if(|(holder, _)| *holder == self.gateway);
    }
}
