//! This keeps what the proxies have reported about a service.

use std::collections::BTreeMap;
use std::time::Duration;

use rouse_shared::link::{Demand, Streaming};
use rouse_shared::name::{InstanceId, ProxyId};

use super::scaling::LoadSample;
use crate::planner::proxies::Proxies;

/// Streams have no end of their own, so a drain waits for them only until they have been silent for this long.
const STREAM_GRACE: Duration = Duration::from_secs(5);

/// This holds each proxy's latest report.
#[derive(Default)]
pub struct Traffic(BTreeMap<ProxyId, Demand>);

impl Traffic {
    /// Returns the load since the proxy's last report. A connection's first may cover any length of time.
    pub fn record_report(&mut self, proxy: ProxyId, demand: Demand) -> Option<LoadSample> {
        let sample = self.0.get(&proxy).map(|last| LoadSample {
            length: Duration::from_micros(demand.at_micros.saturating_sub(last.at_micros)),
            request_time: Duration::from_micros(demand.request_micros),
            requests: demand.requests.saturating_add(demand.ended),
        });
        self.0.insert(proxy, demand);
        sample
    }

    pub fn forget(&mut self, proxy: ProxyId) {
        self.0.remove(&proxy);
    }

    /// Returns how many requests are in flight or held.
    pub fn requests(&self) -> u32 {
        self.sum(|demand| demand.requests)
    }

    pub fn held(&self) -> u32 {
        self.sum(|demand| demand.held)
    }

    /// Returns how many of the requests are TCP connections that are merely open.
    pub fn resting(&self) -> u32 {
        self.sum(|demand| demand.resting)
    }

    pub fn has_any_report(&self) -> bool {
        !self.0.is_empty()
    }

    /// Says why the service's own port is closed, unless some proxy has it open.
    pub fn port_error(&self) -> Option<&str> {
        let errors = self.0.values().map(|demand| demand.port_error.as_deref());
        errors.reduce(Option::and).flatten()
    }

    pub fn streams(&self) -> u32 {
        self.sum(|demand| demand.streams)
    }

    /// Says whether the instance has any request or stream.
    pub fn is_using(&self, instance: InstanceId) -> bool {
        self.in_flight_on(instance) > 0 || self.streaming_on(instance).next().is_some()
    }

    pub fn held_by(&self, proxy: ProxyId) -> u32 {
        self.0.get(&proxy).map_or(0, |demand| demand.held)
    }

    pub fn in_flight_on(&self, instance: InstanceId) -> u32 {
        self.sum(|demand| demand.in_flight_on(instance))
    }

    /// Says whether no proxy has a request on `instance` or can still send it one, given that the
    /// snapshots from `generation` on leave it out.
    pub fn has_drained(&self, instance: InstanceId, generation: u64, proxies: &Proxies) -> bool {
        let knows =
            |(proxy, _)| self.0.get(&proxy).is_some_and(|demand| demand.generation >= generation);
        !proxies.is_any_absent()
            && proxies.connected(ProxyId::default()).all(knows)
            && self.in_flight_on(instance) == 0
            && self
                .streaming_on(instance)
                .all(|streaming| Duration::from_micros(streaming.silent_micros) >= STREAM_GRACE)
    }

    fn streaming_on(&self, instance: InstanceId) -> impl Iterator<Item = &Streaming> {
        let all = self.0.values().flat_map(|demand| &demand.streaming);
        all.filter(move |streaming| streaming.instance == instance)
    }

    fn sum(&self, part: impl Fn(&Demand) -> u32) -> u32 {
        self.0.values().map(part).fold(0, u32::saturating_add)
    }
}
