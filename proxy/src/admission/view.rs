//! This is the snapshot in force, joined to the instances' live counts.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use pingora::lb::Backend;
use pingora::lb::selection::{BackendIter, BackendSelection, Consistent};
use pingora::protocols::l4::socket::SocketAddr;
use rouse_shared::link::{Gate, Snapshot};

use super::instance::Instance;
use crate::admission::Rejection;

/// A request goes this far along the ring while instances are full, before it takes any.
const MOST_RING_STEPS: usize = 32;

pub struct View {
    pub snapshot: Snapshot,
    pub(super) instances: Vec<Arc<Instance>>,
    ring: Option<Ring>,
}

/// A ring hashes consistently, so that when an instance comes or goes only its own share of keys
/// moves.
struct Ring {
    points: Arc<Consistent>,
    instances: HashMap<SocketAddr, Arc<Instance>>,
}

impl View {
    pub(super) fn new(snapshot: Snapshot, instances: Vec<Arc<Instance>>) -> Self {
        let ring = (snapshot.policy.affinity.is_some() && instances.len() > 1)
            .then(|| Ring::of(&instances));
        Self { snapshot, instances, ring }
    }

    /// Says whether a request would have to wait for a wake.
    pub fn is_cold(&self) -> bool {
        self.instances.is_empty()
    }

    /// Says whether the controller could find this proxy more slots: a new instance's, or another
    /// proxy's.
    pub(super) fn could_have_more(&self) -> bool {
        let Snapshot { ceiling, policy, .. } = &self.snapshot;
        self.instances.len() < (*ceiling).max(1) as usize
            || self.instances.iter().any(|instance| instance.share() < policy.max_concurrency)
    }

    /// Says why waiting is of no use, if it is not.
    pub(super) fn rejection(&self) -> Option<Rejection> {
        match self.snapshot.gate {
            Gate::Open => None,
            Gate::Stopped => Some(Rejection::Stopped),
            Gate::StartFailed if self.snapshot.dependency.is_some() => {
                Some(Rejection::DependencyFailed)
            }
            Gate::StartFailed => Some(Rejection::StartFailed),
            Gate::NoGoodRelease => Some(Rejection::NoGoodRelease),
            Gate::NoCapacity => Some(Rejection::NoCapacity),
            Gate::Removed => Some(Rejection::Removed),
        }
    }

    /// Says what is to blame when a request has waited as long as it may.
    pub(super) fn rejection_at_deadline(&self) -> Rejection {
        match self.snapshot.dependency {
            Some(_) => Rejection::DependencyFailed,
            None => Rejection::StartTimeout,
        }
    }

    /// Takes a slot on the key's own instance, or else on the less loaded of two drawn at random,
    /// or failing that on any.
    pub(super) fn take_slot(&self, key: Option<&[u8]>) -> Option<&Arc<Instance>> {
        let own = self.ring.as_ref().zip(key).and_then(|(ring, key)| ring.take_slot(key));
        own.or_else(|| {
            let (before, from) = self.instances.split_at(self.better_of_two());
            from.iter().chain(before).find(|instance| instance.take())
        })
    }

    fn better_of_two(&self) -> usize {
        let count = self.instances.len();
        if count < 2 {
            return 0;
        }
        let first = fastrand::usize(..count);
        let second = (first + fastrand::usize(1..count)) % count;
        std::cmp::min_by_key(first, second, |&index| self.instances[index].in_flight())
    }
}

impl Ring {
    fn of(instances: &[Arc<Instance>]) -> Self {
        let by_address = |instance: &Arc<Instance>| {
            (SocketAddr::Inet(instance.endpoint.address), instance.clone())
        };
        let instances: HashMap<_, _> = instances.iter().map(by_address).collect();
        let backend =
            |addr: &SocketAddr| Backend { addr: addr.clone(), weight: 1, ext: Default::default() };
        Self {
            points: Arc::new(Consistent::build(&BTreeSet::from_iter(
                instances.keys().map(backend),
            ))),
            instances,
        }
    }

    fn take_slot(&self, key: &[u8]) -> Option<&Arc<Instance>> {
        let mut onward = self.points.iter(key);
        std::iter::from_fn(|| self.instances.get(&onward.next()?.addr))
            .take(MOST_RING_STEPS)
            .find(|instance| instance.take())
    }
}
