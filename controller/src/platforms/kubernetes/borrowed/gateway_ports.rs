//! This gives each port of a workload's Services a port of the gateway.
//!
//! A caller's packets are rewritten to the gateway's address before they arrive, so only the port tells whom they are
//! for. One that has just been given up is not given out again while any node may still have it in its rules.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use rouse_shared::config::Workload;
use sha2::{Digest, Sha256};
use tokio::time::Instant;

/// These lie below the ports that services in files get, which the chart opens to other callers.
pub const RANGE: RangeInclusive<u16> = 10_000..=19_999;
const QUARANTINE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct GatewayPorts {
    owners: HashMap<u16, Workload>,
    released_at: HashMap<u16, Instant>,
    /// The files and the gateway's own listeners have these.
    pub reserved: HashSet<u16>,
}

impl GatewayPorts {
    /// Says whether the workload has the port now.
    pub fn keep(&mut self, workload: &Workload, port: u16) -> bool {
        !self.reserved.contains(&port)
            && self.owners.entry(port).or_insert_with(|| workload.clone()) == workload
    }

    /// The port follows from the names, so it is likely to be the same again if the record of it is lost.
    pub fn choose(&mut self, workload: &Workload, key: &str, now: Instant) -> Option<u16> {
        let digest = Sha256::digest(format!("{workload} {key}"));
        let first = usize::from(u16::from_be_bytes([digest[0], digest[1]])) % RANGE.len();
        let port = RANGE.skip(first).chain(RANGE.take(first)).find(|port| {
            !self.owners.contains_key(port)
                && !self.reserved.contains(port)
                && self.released_at.get(port).is_none_or(|at| now >= *at + QUARANTINE)
        })?;
        self.owners.insert(port, workload.clone());
        Some(port)
    }

    pub fn release(&mut self, workload: &Workload, port: u16, now: Instant) {
        if self.owners.get(&port) == Some(workload) {
            self.owners.remove(&port);
            self.released_at.insert(port, now);
        }
    }
}
