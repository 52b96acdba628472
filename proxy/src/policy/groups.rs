//! This tells a call within a group from any other, by the address that it comes from.

use std::net::IpAddr;

use dashmap::DashMap;
use rouse_shared::link::QuietGroup;
use rouse_shared::name::ServiceId;

use crate::admission::Service;

/// This gives the service and the group of each instance whose calls within that group do not count.
#[derive(Default)]
pub struct GroupMembers(DashMap<IpAddr, (ServiceId, ServiceId)>);

impl GroupMembers {
    pub fn change(&self, service: &ServiceId, old: Option<&QuietGroup>, new: Option<&QuietGroup>) {
        if let Some(QuietGroup { id, callers }) = new {
            for address in callers {
                self.0.insert(*address, (service.clone(), id.clone()));
            }
        }
        let is_kept = |address: &IpAddr| new.is_some_and(|new| new.callers.contains(address));
        for address in old.iter().flat_map(|old| &old.callers).filter(|address| !is_kept(address)) {
            self.0.remove_if(address, |_, (holder, _)| holder == service);
        }
    }

    /// A call that has to wake its target counts like any other.
    pub fn is_call_within(&self, caller: Option<IpAddr>, target: &Service) -> bool {
        let view = target.view();
        let Some((group, caller)) = view.snapshot.quiet_group.as_ref().zip(caller) else {
            return false;
        };
        !view.is_cold() && self.0.get(&caller).is_some_and(|member| member.1 == group.id)
    }
}
