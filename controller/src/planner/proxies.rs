//! This tracks which proxies there are, and what is assumed of one that cannot be heard.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use rouse_shared::link::{ABSENCE, Hello};
use rouse_shared::name::ProxyId;

/// An absent proxy keeps its slots this long, although the others' requests may be waiting for
/// them.
const SLOTS_KEPT: Duration = Duration::from_secs(10);
/// A proxy that lives finds a new controller beside it within a tenth of a second.
const WAIT_FOR_LOCAL: Duration = Duration::from_secs(5);
/// A proxy that lives finds a new owner within half a second.
const WAIT_FOR_UNKNOWN: Duration = Duration::from_secs(2);

/// In a roster, this stands for any proxies that the owner could not learn of. It tells the next owner
/// that the roster may be incomplete.
const UNNAMED: ProxyId = ProxyId(u64::MAX);

pub struct Proxies {
    connected: BTreeMap<ProxyId, Presence>,
    /// These may be alive, and serving from their last snapshots.
    absent: BTreeMap<ProxyId, Absence>,
    /// Until then, a proxy that nobody has named may be serving too.
    unknown_until: Option<Instant>,
    are_several: bool,
    /// Other gateways have been serving, under this owner or before it, and are not all known to have gone.
    has_peers: bool,
    /// A proxy that served under an earlier owner has connected.
    has_earlier_proxy: bool,
    /// A proxy has named all that served under the earlier owner.
    has_full_roster: bool,
    began: Instant,
    /// These have exited. They are kept for as long as another's roster is believed.
    departed: BTreeSet<ProxyId>,
}

struct Presence {
    is_draining: bool,
    /// The proxy is another gateway's.
    is_relayed: bool,
}

struct Absence {
    since: Instant,
    slots: Slots,
}

#[derive(Clone, Copy, PartialEq)]
enum Slots {
    /// The proxy was an earlier owner's, and has not said what that gave it.
    Unknown,
    Kept,
    Forfeited,
}

impl Proxies {
    /// The controller's own proxy is the only one.
    pub fn alone(now: Instant) -> Self {
        Self {
            connected: BTreeMap::new(),
            absent: BTreeMap::new(),
            unknown_until: Some(now + WAIT_FOR_LOCAL),
            are_several: false,
            has_peers: false,
            has_earlier_proxy: false,
            has_full_roster: false,
            began: now,
            departed: BTreeSet::new(),
        }
    }

    pub fn among_gateways(has_peers: bool, now: Instant) -> Self {
        let unknown_until = Some(now + WAIT_FOR_UNKNOWN);
        Self { unknown_until, are_several: true, has_peers, ..Self::alone(now) }
    }

    pub fn join(&mut self, hello: &Hello, is_relayed: bool, now: Instant) {
        self.connected.insert(hello.proxy, Presence { is_draining: hello.is_draining, is_relayed });
        self.has_peers |= is_relayed;
        self.absent.remove(&hello.proxy);
        self.has_earlier_proxy |= hello.roster.contains(&hello.proxy);
        if !self.are_several {
            self.unknown_until = None;
        }
        if !hello.roster.is_empty() && !hello.roster.contains(&UNNAMED) {
            self.has_full_roster = true;
            self.absent.remove(&UNNAMED);
        }
        let is_unknown = |other: &&ProxyId| {
            **other != UNNAMED
                && !self.connected.contains_key(other)
                && !self.departed.contains(other)
        };
        for other in hello.roster.iter().filter(is_unknown).filter(|_| now < self.began + ABSENCE) {
            self.absent
                .entry(*other)
                .or_insert(Absence { since: self.began, slots: Slots::Unknown });
        }
    }

    /// An instance was found running, so a proxy that is cut off may be using it. If every proxy that has
    /// connected is new, none of them can name that one, and it is waited for like any absent proxy.
    ///
    /// Requests would wait for its slots, so those are kept only if there is a reason to think that it exists.
    pub fn expect_unnamed(&mut self, now: Instant) {
        if self.are_several && !self.has_full_roster && now < self.began + ABSENCE {
            let slots = if self.has_peers { Slots::Unknown } else { Slots::Forfeited };
            self.absent.entry(UNNAMED).or_insert(Absence { since: self.began, slots });
        }
    }

    pub fn drain(&mut self, proxy: ProxyId) {
        self.connected.entry(proxy).and_modify(|presence| presence.is_draining = true);
    }

    pub fn lose(&mut self, proxy: ProxyId, now: Instant) {
        if self.connected.remove(&proxy).is_some() {
            self.absent.insert(proxy, Absence { since: now, slots: Slots::Kept });
        }
    }

    pub fn forget(&mut self, proxy: ProxyId, now: Instant) {
        self.connected.remove(&proxy);
        self.absent.remove(&proxy);
        if now < self.began + ABSENCE {
            self.departed.insert(proxy);
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.absent.values().map(Absence::deadline).chain(self.unknown_until).min()
    }

    /// Ends the waits that are over, and says whether there were any.
    pub fn expire(&mut self, now: Instant) -> bool {
        let is_due = self.next_deadline().is_some_and(|deadline| deadline <= now);
        self.unknown_until.take_if(|until| *until <= now);
        for absence in self.absent.values_mut().filter(|absence| absence.since + SLOTS_KEPT <= now)
        {
            absence.slots = Slots::Forfeited;
        }
        self.absent.retain(|_, absence| now < absence.deadline());
        self.has_peers &=
            self.is_any_absent() || self.connected.values().any(|presence| presence.is_relayed);
        is_due
    }

    pub fn has_peers(&self) -> bool {
        self.has_peers
    }

    pub fn roster(&self) -> BTreeSet<ProxyId> {
        self.connected.keys().chain(self.absent.keys()).copied().collect()
    }

    /// Returns each connected proxy with whether it is draining, beginning at `first` and going
    /// round.
    pub fn connected(&self, first: ProxyId) -> impl Iterator<Item = (ProxyId, bool)> {
        self.connected
            .range(first..)
            .chain(self.connected.range(..first))
            .map(|(id, presence)| (*id, presence.is_draining))
    }

    pub fn is_any_absent(&self) -> bool {
        self.unknown_until.is_some() || !self.absent.is_empty()
    }

    /// Says whether there may be requests that are not reported.
    pub fn lacks_reports(&self) -> bool {
        self.connected.is_empty() || self.is_any_absent()
    }

    pub fn may_hold_slots(&self, proxy: ProxyId) -> bool {
        self.connected.contains_key(&proxy)
            || self.absent.get(&proxy).is_some_and(|absence| absence.slots == Slots::Kept)
    }

    /// Says whether an instance that no proxy has named has never been in a snapshot. All proxies are sent the
    /// same, but one may have got further than the others, so each that is known must have been heard.
    pub fn have_named_all_published(&self) -> bool {
        self.has_earlier_proxy && !self.is_any_unheard()
    }

    /// Says whether every slot that an earlier owner gave out is accounted for, or forfeited.
    pub fn have_all_declared(&self) -> bool {
        self.unknown_until.is_none() && !self.is_any_unheard()
    }

    fn is_any_unheard(&self) -> bool {
        self.absent.values().any(|absence| absence.slots == Slots::Unknown)
    }
}

impl Absence {
    fn deadline(&self) -> Instant {
        self.since + if self.slots == Slots::Forfeited { ABSENCE } else { SLOTS_KEPT }
    }
}
