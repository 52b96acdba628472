//! This divides a service's slots among the proxies, so that no instance gets more requests than it
//! takes.
//!
//! Each proxy has an equal share, and may borrow what the others do not need. With fewer slots than
//! proxies that want one, they take turns.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use rouse_shared::config::Service;
use rouse_shared::link::{Demand, Holding, Share};
use rouse_shared::name::ProxyId;

use super::PlanContext;
use super::instances::InstanceSet;
use super::slot_shares::SlotShares;
use super::traffic::Traffic;

/// Passing a slot on leaves it unused for two round trips, so whoever gets it has it this long.
const TURN: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct SlotDivider {
    /// Where proxies have to take turns, it is this one's.
    first: ProxyId,
    last_grant_at: Option<Instant>,
}

struct Claimant {
    proxy: ProxyId,
    is_draining: bool,
    waiting: u32,
    busy: u32,
    granted: u32,
    /// The proxy should have this many slots.
    due: u32,
}

impl SlotDivider {
    /// Changes the instances' grants, which the next snapshot then publishes.
    pub fn divide(
        &mut self,
        instances: &mut InstanceSet,
        traffic: &Traffic,
        spec: &Service,
        context: &mut PlanContext<'_>,
    ) {
        let limit = slots_per_instance(spec);
        let mut all_shares = Vec::new();
        for instance in instances.iter_mut() {
            instance.slot_shares.expire(context.proxies);
            match instance.endpoint() {
                Some(_) => all_shares.push(&mut instance.slot_shares),
                None => instance.slot_shares.revoke_all(),
            }
        }
        if all_shares.is_empty() {
            return;
        }
        // The second round is for a turn that has just passed on.
        for _ in 0..2 {
            let claimant = |(proxy, is_draining)| {
                let by_proxy = || all_shares.iter().map(|slot_shares| slot_shares.of(proxy));
                Claimant {
                    proxy,
                    is_draining,
                    waiting: traffic.held_by(proxy),
                    busy: total(by_proxy().map(|share| share.busy.min(limit))),
                    granted: total(by_proxy().map(|share| share.granted)),
                    due: 0,
                }
            };
            let mut claimants: Vec<_> =
                context.proxies.connected(self.first).map(claimant).collect();
            apportion(&mut claimants, &all_shares, limit);
            for claimant in &mut claimants {
                claimant.keep_no_more_than_due(&mut all_shares, limit);
            }
            for slot_shares in &mut all_shares {
                let has_granted = give_out(slot_shares, &mut claimants, limit);
                if has_granted {
                    self.last_grant_at = Some(context.alarm.now);
                }
            }

            let Some(starved) =
                claimants.iter().find(|claimant| claimant.waiting > 0 && claimant.due == 0)
            else {
                break;
            };
            let has_had_turn = claimants.iter().all(|claimant| claimant.granted >= claimant.due)
                && self.last_grant_at.is_none_or(|at| context.alarm.poll(at + TURN).is_ready());
            if !has_had_turn {
                break;
            }
            self.first = starved.proxy;
        }
    }
}

pub fn shares(instances: &InstanceSet) -> Vec<Share> {
    let mut shares = Vec::new();
    for instance in instances.iter() {
        for (proxy, share) in instance.slot_shares.by_proxy().filter(|(_, share)| share.granted > 0)
        {
            shares.push(Share { instance: instance.known_as, proxy, slots: share.granted });
        }
    }
    shares
}

/// Notes that the snapshot `generation` has the grants as they are now.
pub fn record_snapshot(instances: &mut InstanceSet, generation: u64) {
    for instance in instances.iter_mut() {
        instance.slot_shares.note_published(generation);
    }
}

/// Notes which snapshot a proxy has in force, and which slots it is using.
pub fn record_report(instances: &mut InstanceSet, proxy: ProxyId, demand: &Demand) {
    for instance in instances.iter_mut() {
        instance.slot_shares.record_report(
            proxy,
            demand.generation,
            demand.in_flight_on(instance.known_as),
        );
    }
}

/// Notes which slots a proxy has as it connects.
pub fn record_holdings(
    instances: &mut InstanceSet,
    proxy: ProxyId,
    holdings: &[&Holding],
    spec: &Service,
) {
    let limit = slots_per_instance(spec);
    for instance in instances.iter_mut() {
        match holdings.iter().find(|holding| holding.instance == instance.known_as) {
            Some(holding) => {
                instance.slot_shares.declare(proxy, holding.slots, holding.busy, limit)
            }
            None => instance.slot_shares.retain(|holder| holder != proxy),
        }
    }
}

fn slots_per_instance(spec: &Service) -> u32 {
    if spec.is_oneshot() { 1 } else { spec.policy.max_concurrency }
}

/// Sets what each is due: first what it needs, as far as that is fair, and then a part of the rest.
fn apportion(claimants: &mut [Claimant], all_shares: &[&mut SlotShares], limit: u32) {
    let is_absent = |proxy| claimants.iter().all(|claimant| claimant.proxy != proxy);
    let slots = total(all_shares.iter().map(|slot_shares| {
        slot_shares.size(limit).saturating_sub(slot_shares.sum(is_absent, |share| share.held))
    }));
    let needs = level(
        slots,
        claimants.iter().map(|claimant| (0, claimant.waiting.saturating_add(claimant.busy))),
    );
    let is_any_staying = claimants.iter().any(|claimant| !claimant.is_draining);
    // A slot that nobody needs stays where it is.
    let mut by_holding: Vec<_> = claimants.iter_mut().zip(needs).collect();
    by_holding.sort_by_key(|(claimant, _)| Reverse(claimant.granted));
    let bounds = by_holding.iter().map(|(claimant, need)| {
        (*need, if claimant.is_draining && is_any_staying { *need } else { slots })
    });
    for (due, (claimant, _)) in level(slots, bounds).into_iter().zip(by_holding) {
        claimant.due = due;
    }
}

impl Claimant {
    /// Lowers the proxy's grants to its due, leaving it the slots that are in use. A proxy that
    /// uses more than its due starts no request at all, so that whichever of them ends first frees
    /// a slot.
    fn keep_no_more_than_due(&mut self, all_shares: &mut [&mut SlotShares], limit: u32) {
        let bounds = all_shares.iter().map(|slot_shares| {
            let own = slot_shares.of(self.proxy);
            let others = slot_shares.sum(|proxy| proxy != self.proxy, |share| share.granted);
            let most =
                if self.busy > self.due { 0 } else { own.held.min(limit.saturating_sub(others)) };
            (own.busy.min(most), most)
        });
        let kept = level(self.due, bounds);
        for (slot_shares, slots) in all_shares.iter_mut().zip(&kept) {
            slot_shares.grant(self.proxy, *slots);
        }
        self.granted = total(kept.into_iter());
    }

    fn lacks(&self) -> u32 {
        if self.busy > self.due { 0 } else { self.due.saturating_sub(self.granted) }
    }
}

/// Gives an instance's free slots to those that lack some, and says whether there were any.
fn give_out(slot_shares: &mut SlotShares, claimants: &mut [Claimant], limit: u32) -> bool {
    let free =
        slot_shares.size(limit).saturating_sub(slot_shares.sum(|_| true, |share| share.held));
    if free == 0 {
        return false;
    }
    let mut takers: Vec<_> = claimants
        .iter_mut()
        .map(|claimant| (slot_shares.of(claimant.proxy).granted, claimant))
        .collect();
    takers.sort_by_key(|(_, taker)| taker.waiting == 0);
    let bounds = takers.iter().map(|(has, taker)| (*has, has.saturating_add(taker.lacks())));
    let raised = level(total(takers.iter().map(|(has, _)| *has).chain([free])), bounds);
    let mut gave_any = false;
    for ((had, taker), slots) in
        takers.into_iter().zip(raised).filter(|((had, _), slots)| slots > had)
    {
        slot_shares.grant(taker.proxy, slots);
        taker.granted += slots - had;
        gave_any = true;
    }
    gave_any
}

/// Divides `amount` as evenly as each one's least and most allow. Odd ones go to the earliest.
fn level(amount: u32, bounds: impl Iterator<Item = (u32, u32)> + Clone) -> Vec<u32> {
    let at = |level: u32| bounds.clone().map(move |(least, most)| level.min(most).max(least));
    let fits = |level| at(level).map(u64::from).sum::<u64>() <= amount.into();
    let mut low = if fits(amount) { amount } else { 0 };
    let mut high = amount;
    while low < high {
        let middle = high - (high - low) / 2;
        (low, high) = if fits(middle) { (middle, high) } else { (low, middle - 1) };
    }
    let mut odd = 0..amount.saturating_sub(total(at(low)));
    let with_odd = |(even, above)| if above > even && odd.next().is_some() { above } else { even };
    at(low).zip(at(low.saturating_add(1))).map(with_odd).collect()
}

fn total(amounts: impl Iterator<Item = u32>) -> u32 {
    amounts.fold(0, u32::saturating_add)
}
