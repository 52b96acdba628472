//! Which proxy has how many of one instance's slots.
//!
//! A slot is given in one step and taken back in two: a snapshot lowers the proxy's share, and the slot
//! is free only when the proxy has reported that snapshot with no request on it.

use rouse_shared::name::ProxyId;

use crate::planner::alarm::Alarm;
use crate::planner::proxies::Proxies;

#[derive(Debug, Default)]
pub struct Ledger {
    parts: Vec<(ProxyId, Part)>,
    /// While an earlier owner may have given out slots that nobody has declared: how many have been.
    declared: Option<u32>,
    /// A proxy has said that it knows of the instance.
    is_named: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Part {
    /// What the latest snapshot gives it.
    pub granted: u32,
    /// The most requests that it can have in flight, whichever snapshot it has come to.
    pub held: u32,
    /// As last reported.
    pub busy: u32,
    /// The snapshot that last lowered `granted`; `None` until that is published.
    lowered_in: Option<u64>,
}

impl Ledger {
    /// Gives out only the slots that proxies declare, since an earlier owner may have given out any.
    pub fn await_declarations(&mut self) {
        self.declared = Some(0);
    }

    /// Forgets the proxies that have lost their slots, and ends the wait for declarations once none can come.
    pub fn expire(&mut self, proxies: &Proxies, alarm: &mut Alarm) {
        self.retain(|proxy| proxies.may_hold_slots(proxy));
        if self.declared.is_none() {
            return;
        }
        let was_never_published =
            !self.is_named && proxies.heard_enough_at().is_some_and(|at| alarm.poll(at).is_ready());
        if proxies.have_all_declared() || was_never_published {
            self.declared = None;
        }
    }

    pub fn of(&self, proxy: ProxyId) -> Part {
        self.parts().find(|it| it.0 == proxy).map(|it| it.1).unwrap_or_default()
    }

    pub fn parts(&self) -> impl Iterator<Item = (ProxyId, Part)> {
        self.parts.iter().copied()
    }

    /// Of the proxies that `counts` is true of.
    pub fn sum(&self, counts: impl Fn(ProxyId) -> bool, amount: fn(Part) -> u32) -> u32 {
        self.parts().filter(|it| counts(it.0)).map(|it| amount(it.1)).fold(0, u32::saturating_add)
    }

    /// How many slots there are to divide, of the instance's `limit`.
    pub fn size(&self, limit: u32) -> u32 {
        self.declared.map_or(limit, |declared| declared.min(limit))
    }

    pub fn grant(&mut self, proxy: ProxyId, slots: u32) {
        self.change(proxy, |part| {
            part.lowered_in.take_if(|_| slots < part.granted);
            (part.granted, part.held) = (slots, part.held.max(slots));
        });
    }

    pub fn recall_all(&mut self) {
        for (_, part) in self.parts.iter_mut().filter(|it| it.1.granted > 0) {
            (part.granted, part.lowered_in) = (0, None);
        }
    }

    /// `generation` is the snapshot that has the grants as they are now.
    pub fn note_published(&mut self, generation: u64) {
        self.parts.iter_mut().for_each(|(_, part)| _ = part.lowered_in.get_or_insert(generation));
    }

    /// The proxy has the snapshot `generation` in force, and `busy` requests on the instance.
    pub fn hear(&mut self, proxy: ProxyId, generation: u64, busy: u32) {
        self.change(proxy, |part| {
            let is_current = part.lowered_in.is_some_and(|it| it <= generation);
            (part.held, part.busy) =
                (if is_current { part.granted } else { part.held }.max(busy), busy);
        });
    }

    /// What a proxy has as it connects. It is not granted again what another has been given meanwhile.
    pub fn declare(&mut self, proxy: ProxyId, slots: u32, busy: u32, limit: u32) {
        let free = limit.saturating_sub(self.sum(|it| it != proxy, |it| it.held));
        let (held, known) = (slots.max(busy), self.of(proxy).held);
        self.is_named = true;
        self.declared = self.declared.map(|it| it.saturating_add(held.saturating_sub(known)));
        self.change(proxy, |part| {
            *part = Part { granted: slots.min(free), held, busy, lowered_in: None }
        });
    }

    pub fn retain(&mut self, keep: impl Fn(ProxyId) -> bool) {
        self.parts.retain(|it| keep(it.0));
    }

    fn change(&mut self, proxy: ProxyId, change: impl FnOnce(&mut Part)) {
        let mut part = self.of(proxy);
        change(&mut part);
        match self.parts.binary_search_by_key(&proxy, |it| it.0) {
            Ok(index) if part.held == 0 => _ = self.parts.remove(index),
            Ok(index) => self.parts[index].1 = part,
            Err(index) if part.held > 0 => self.parts.insert(index, (proxy, part)),
            Err(_) => {}
        }
    }
}
