//! These are the proxies that are linked to this driver.

use std::collections::{BTreeMap, BTreeSet};

use rouse_shared::link::Down;
use rouse_shared::name::ProxyId;
use tokio::sync::mpsc;

/// This names one connection of one proxy. The end of an old one may be noticed after a new one has begun.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinkId {
    pub proxy: ProxyId,
    pub connection: u64,
    /// The proxy is another gateway's.
    pub is_relayed: bool,
}

pub struct ProxyLink {
    pub id: LinkId,
    pub outbox: mpsc::UnboundedSender<Down>,
    /// The proxy has applied all that it was sent on joining.
    pub is_synced: bool,
}

#[derive(Default)]
pub struct LinkedProxies {
    links: BTreeMap<ProxyId, ProxyLink>,
    /// The proxies were last told of these proxies and these pools.
    roster: BTreeSet<ProxyId>,
    pools: BTreeSet<String>,
}

impl ProxyLink {
    /// If the connection has ended, word of that is already on its way to the driver.
    pub fn send(&self, message: Down) {
        let _ = self.outbox.send(message);
    }
}

impl LinkedProxies {
    pub fn synced(&self) -> usize {
        self.links.values().filter(|link| link.is_synced).count()
    }

    pub fn contains(&self, proxy: ProxyId) -> bool {
        self.links.contains_key(&proxy)
    }

    /// Returns `None` if the link has ended, or its proxy has made another.
    pub fn get_mut(&mut self, id: LinkId) -> Option<&mut ProxyLink> {
        self.links.get_mut(&id.proxy).filter(|link| link.id == id)
    }

    /// Sends a proxy the whole state, and from then on every change.
    pub fn add(&mut self, link: ProxyLink, limits: Down, snapshots: impl Iterator<Item = Down>) {
        let opening = [Down::Roster(self.roster.clone()), limits, Down::Pools(self.pools.clone())];
        for message in opening.into_iter().chain(snapshots).chain([Down::Synced]) {
            link.send(message);
        }
        self.links.insert(link.id.proxy, link);
    }

    pub fn remove(&mut self, proxy: ProxyId) {
        self.links.remove(&proxy);
    }

    pub fn set_roster(&mut self, roster: BTreeSet<ProxyId>) {
        if roster != self.roster {
            self.broadcast(&Down::Roster(roster.clone()));
            self.roster = roster;
        }
    }

    /// Returns the pools that are no longer served.
    pub fn set_pools<'a>(&mut self, served: impl Iterator<Item = &'a String>) -> Vec<String> {
        let served: Vec<&String> = served.collect();
        if served.iter().copied().eq(&self.pools) {
            return Vec::new();
        }
        let earlier = std::mem::replace(&mut self.pools, served.into_iter().cloned().collect());
        self.broadcast(&Down::Pools(self.pools.clone()));
        earlier.difference(&self.pools).cloned().collect()
    }

    pub fn broadcast(&self, message: &Down) {
        for link in self.links.values() {
            link.send(message.clone());
        }
    }
}
