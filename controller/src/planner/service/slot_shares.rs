//! This records which proxy has how many of one instance's slots.
//!
//! A slot is given in one step and taken back in two: a snapshot lowers the proxy's share, and the slot
//! is free only when the proxy has reported that snapshot with no request on it.

use rouse_shared::name::ProxyId;

use crate::planner::proxies::Proxies;

#[derive(Debug, Default)]
pub struct SlotShares {
    by_proxy: Vec<(ProxyId, ProxyShare)>,
    /// While an earlier owner may have given out slots that nobody has declared, this counts those
    /// that have been.
    declared: Option<u32>,
    /// A proxy has said that it knows of the instance.
    is_named: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ProxyShare {
    /// The latest snapshot gives the proxy this many slots.
    pub granted: u32,
    /// The proxy can have at most this many requests in flight, whichever snapshot it has come to.
    pub held: u32,
    /// The proxy last reported this many requests in flight.
    pub busy: u32,
    /// This snapshot last lowered `granted`. It is `None` until that is published.
    lowered_in: Option<u64>,
}

impl SlotShares {
    /// Gives out only the slots that proxies declare, since an earlier owner may have given out any.
    pub fn await_declarations(&mut self) {
        self.declared = Some(0);
    }

    /// Forgets the proxies that have lost their slots, and ends the wait for declarations once none can come.
    pub fn expire(&mut self, proxies: &Proxies) {
        self.retain(|proxy| proxies.may_hold_slots(proxy));
        if self.declared.is_none() {
            return;
        }
        let was_never_published = !self.is_named && proxies.have_named_all_published();
        if proxies.have_all_declared() || was_never_published {
            self.declared = None;
        }
    }

    pub fn of(&self, proxy: ProxyId) -> ProxyShare {
        self.by_proxy()
            .find(|(holder, _)| *holder == proxy)
            .map(|(_, share)| share)
            .unwrap_or_default()
    }

    pub fn by_proxy(&self) -> impl Iterator<Item = (ProxyId, ProxyShare)> {
        self.by_proxy.iter().copied()
    }

    /// Adds up one amount over the proxies that `counts` is true of.
    pub fn sum(&self, counts: impl Fn(ProxyId) -> bool, amount: fn(ProxyShare) -> u32) -> u32 {
        self.by_proxy()
            .filter(|(proxy, _)| counts(*proxy))
            .map(|(_, share)| amount(share))
            .fold(0, u32::saturating_add)
    }

    /// Returns how many slots there are to divide, of the instance's `limit`.
    pub fn size(&self, limit: u32) -> u32 {
        self.declared.map_or(limit, |declared| declared.min(limit))
    }

    pub fn grant(&mut self, proxy: ProxyId, slots: u32) {
        self.change(proxy, |share| {
            if slots < share.granted {
                share.lowered_in = None;
            }
            share.granted = slots;
            share.held = share.held.max(slots);
        });
    }

    pub fn revoke_all(&mut self) {
        for (_, share) in self.by_proxy.iter_mut().filter(|(_, share)| share.granted > 0) {
            share.granted = 0;
            share.lowered_in = None;
        }
    }

    /// `generation` is the snapshot that has the grants as they are now.
    pub fn note_published(&mut self, generation: u64) {
        for (_, share) in &mut self.by_proxy {
            share.lowered_in.get_or_insert(generation);
        }
    }

    /// The proxy has the snapshot `generation` in force, and `busy` requests on the instance.
    pub fn record_report(&mut self, proxy: ProxyId, generation: u64, busy: u32) {
        self.change(proxy, |share| {
            let is_current = share.lowered_in.is_some_and(|lowered_in| lowered_in <= generation);
            let allowed = if is_current { share.granted } else { share.held };
            share.held = allowed.max(busy);
            share.busy = busy;
        });
    }

    /// Records what a proxy has as it connects. It is not granted again what another has been given
    /// meanwhile.
    pub fn declare(&mut self, proxy: ProxyId, slots: u32, busy: u32, limit: u32) {
        let free = limit.saturating_sub(self.sum(|other| other != proxy, |share| share.held));
        let held = slots.max(busy);
        let known = self.of(proxy).held;
        self.is_named = true;
        self.declared =
            self.declared.map(|declared| declared.saturating_add(held.saturating_sub(known)));
        self.change(proxy, |share| {
            *share = ProxyShare { granted: slots.min(free), held, busy, lowered_in: None }
        });
    }

    pub fn retain(&mut self, keep: impl Fn(ProxyId) -> bool) {
        self.by_proxy.retain(|(proxy, _)| keep(*proxy));
    }

    fn change(&mut self, proxy: ProxyId, change: impl FnOnce(&mut ProxyShare)) {
        let mut share = self.of(proxy);
        change(&mut share);
        match self.by_proxy.binary_search_by_key(&proxy, |(holder, _)| *holder) {
            Ok(index) if share.held == 0 => {
                self.by_proxy.remove(index);
            }
            Ok(index) => self.by_proxy[index].1 = share,
            Err(index) if share.held > 0 => self.by_proxy.insert(index, (proxy, share)),
            Err(_) => {}
        }
    }
}
