//! These are pools on Kubernetes: Skipper's Deployments, whose pods are claimed one by one for
//! functions.
//!
//! One task owns what is known of them. It reports their members to the driver, and claims and releases
//! those as it is told. It shares only the Lease with the operator.

mod claim;
mod member;
mod observed;
mod pool;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::Pod;
use rouse_shared::function::Function;
use rouse_shared::name::{InstanceId, ServiceId};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::api::Kind;
use super::usage::{self, Batch};
use super::watch::{Watch, WatchEvent, WatchSource};
use super::{Error, Handles};

use crate::allocator::Consumer;
use crate::capacity::Template;
use crate::pools::{Assigner, PoolReport};
use crate::timer;
use claim::{Chosen, ClaimResult};
use member::PoolMember;
use observed::PoolObject;
pub use observed::{POOL, is_claimed_by};
use pool::PoolState;

/// A key is a pod's namespace and name.
type PodKey = (String, String);

pub enum PoolInput {
    Claim(InstanceId, Arc<Function>),
    Release(InstanceId),
    Measure(ServiceId, Vec<InstanceId>),
    WatchEvent(WatchSource, WatchEvent<PoolObject>),
    Claimed(Box<Chosen>, ClaimResult),
    /// A pool's size has been written. The flag says whether that failed.
    Resized(String, bool),
    /// There is room for this many unassigned pods.
    Ceiling(String, Option<u32>),
}

/// The watcher's tasks share this.
pub struct PoolContext {
    handles: Handles,
    assigner: Assigner,
    installation: String,
    inputs: mpsc::UnboundedSender<PoolInput>,
}

impl PoolContext {
    pub fn send(&self, input: PoolInput) {
        let _ = self.inputs.send(input);
    }
}

pub struct PoolWatcher {
    pub context: Arc<PoolContext>,
    inputs: mpsc::UnboundedReceiver<PoolInput>,
    _watches: Vec<AbortOnDropHandle<()>>,
    pools: BTreeMap<String, PoolState>,
    members: BTreeMap<PodKey, PoolMember>,
    /// The driver knows each pod by an id of its own.
    keys: BTreeMap<InstanceId, PodKey>,
    /// This gives the pod that has each address that a function's requests may go to.
    addresses: BTreeMap<std::net::SocketAddr, PodKey>,
    changed_members: BTreeSet<PodKey>,
    changed_pools: BTreeSet<String>,
    member_deadlines: BTreeSet<(Instant, PodKey)>,
    pool_deadlines: BTreeMap<String, Instant>,
    /// These are for the driver, in order.
    reports: Vec<PoolReport>,
}

impl PoolWatcher {
    pub fn new(handles: Handles, assigner: Assigner, installation: String) -> Self {
        let (sender, inputs) = mpsc::unbounded_channel();
        let context = Arc::new(PoolContext { handles, assigner, installation, inputs: sender });
        let _watches = sources(&context)
            .map(|source| AbortOnDropHandle::new(tokio::spawn(watch(source, context.clone()))))
            .collect();
        Self {
            context,
            inputs,
            _watches,
            pools: BTreeMap::new(),
            members: BTreeMap::new(),
            keys: BTreeMap::new(),
            addresses: BTreeMap::new(),
            changed_members: BTreeSet::new(),
            changed_pools: BTreeSet::new(),
            member_deadlines: BTreeSet::new(),
            pool_deadlines: BTreeMap::new(),
            reports: Vec::new(),
        }
    }

    /// Returns when every namespace has been read, and the planner has been told what is there.
    pub async fn read_all(&mut self) -> Result<(), Error> {
        let mut unread: BTreeSet<WatchSource> = sources(&self.context).collect();
        while !unread.is_empty()
            && let Some(input) = self.inputs.recv().await
        {
            match &input {
                PoolInput::WatchEvent(_, WatchEvent::Failed(api_error))
                    if api_error.code == 403
                        && !self.context.assigner.settings.skip_forbidden_namespaces =>
                {
                    return Err(Error::Forbidden(api_error.message.clone()));
                }
                PoolInput::WatchEvent(_, WatchEvent::Failed(api_error))
                    if api_error.code != 403 => {}
                PoolInput::WatchEvent(source, _) => {
                    unread.remove(source);
                }
                _ => {}
            }
            self.handle(input);
        }
        self.settle();
        Ok(())
    }

    pub async fn run(mut self) {
        let mut batch = Vec::new();
        loop {
            let deadline = self
                .member_deadlines
                .first()
                .map(|(at, _)| *at)
                .into_iter()
                .chain(self.pool_deadlines.values().copied())
                .min();
            timer::receive(&mut self.inputs, &mut batch, 1024, deadline).await;
            for input in batch.drain(..) {
                self.handle(input);
            }
            self.settle();
        }
    }

    fn handle(&mut self, input: PoolInput) {
        match input {
            PoolInput::Claim(member, function) => self.begin_claim(member, function),
            PoolInput::Release(member) => self.release(member),
            PoolInput::Measure(function, members) => self.measure(function, &members),
            PoolInput::WatchEvent(_, WatchEvent::Failed(_)) => {}
            PoolInput::WatchEvent(source, WatchEvent::Changed(name, observed)) => {
                self.observe(&source, name, observed.map(|boxed| *boxed))
            }
            PoolInput::WatchEvent(source, WatchEvent::Listed(all)) => {
                let of_namespace = self
                    .pools
                    .iter()
                    .filter(|(name, _)| name.split('/').next() == Some(&source.namespace));
                let mut gone: BTreeSet<String> = match source.kind {
                    Kind::Pod => {
                        of_namespace.flat_map(|(_, pool)| pool.pods.iter().cloned()).collect()
                    }
                    _ => of_namespace.flat_map(|(_, pool)| pool.sets.keys().cloned()).collect(),
                };
                for (name, observed) in all {
                    gone.remove(&name);
                    self.observe(&source, name, Some(observed));
                }
                for name in gone {
                    self.observe(&source, name, None);
                }
            }
            PoolInput::Claimed(chosen, outcome) => self.finish_claim(*chosen, outcome),
            PoolInput::Ceiling(pool, ceiling) => self.pool(&pool).ceiling = ceiling,
            PoolInput::Resized(pool, has_failed) => self.pool(&pool).resized(has_failed),
        }
    }

    /// Returns a pool, which will be reviewed again.
    fn pool(&mut self, name: &str) -> &mut PoolState {
        self.changed_pools.insert(name.into());
        self.pools.entry(name.into()).or_default()
    }

    fn observe(
        &mut self,
        WatchSource { namespace, kind }: &WatchSource,
        name: String,
        observed: Option<PoolObject>,
    ) {
        match observed {
            Some(PoolObject::Pod(pod)) => {
                return self.observe_pod((namespace.clone(), name), Some(*pod));
            }
            None if *kind == Kind::Pod => return self.observe_pod((namespace.clone(), name), None),
            _ => {}
        }
        let holds_it = |(pool_name, pool): &(&String, &PoolState)| {
            pool_name.split('/').next() == Some(namespace) && pool.sets.contains_key(&name)
        };
        let pool = match &observed {
            Some(PoolObject::Set(set)) => Some(set.pool.clone()),
            _ => self.pools.iter().find(holds_it).map(|(pool, _)| pool.clone()),
        };
        let Some(pool) = pool.map(|pool_name| self.pool(&pool_name)) else { return };
        let was_live = pool.sets.remove(&name).map(|set| set.replicas > 0);
        if let Some(PoolObject::Set(set)) = observed {
            pool.sets.insert(name.clone(), set);
        }
        // Its pods may have become stale.
        if was_live != pool.sets.get(&name).map(|set| set.replicas > 0) {
            let pods: Vec<PodKey> =
                pool.pods.iter().map(|name| (namespace.clone(), name.clone())).collect();
            self.changed_members.extend(pods);
        }
    }

    fn measure(&self, function: ServiceId, instances: &[InstanceId]) {
        let [namespace, pool, tenant, ..] = function.as_str().split('/').collect::<Vec<_>>()[..]
        else {
            return;
        };
        let batch = Batch {
            namespace: namespace.into(),
            selector: format!("{}={pool},{}={tenant}", observed::POOL, observed::TENANT),
            instances: instances
                .iter()
                .filter_map(|member| Some((self.keys.get(member)?.1.clone(), *member)))
                .collect(),
        };
        tokio::spawn(usage::measure(self.context.handles.clone(), function, vec![batch]));
    }

    /// Acts on everything that has been handled.
    fn settle(&mut self) {
        let now = Instant::now();
        while self.member_deadlines.first().is_some_and(|(at, _)| *at <= now) {
            self.changed_members.extend(self.member_deadlines.pop_first().map(|(_, key)| key));
        }
        self.changed_pools
            .extend(self.pool_deadlines.extract_if(.., |_, at| *at <= now).map(|(name, _)| name));
        // Of a function's pods that are found together, the last to be assigned says what it is.
        let mut changed = Vec::from_iter(std::mem::take(&mut self.changed_members));
        changed.sort_by_cached_key(|key| {
            std::cmp::Reverse(self.members.get(key).and_then(PoolMember::assigned_at))
        });
        for key in &changed {
            self.review(key, now);
        }
        for name in std::mem::take(&mut self.changed_pools) {
            self.review_pool(name, now);
        }
        self.context.handles.inbox.send_all(std::mem::take(&mut self.reports));
    }

    /// Sizes a pool, and reports that it has come or gone.
    fn review_pool(&mut self, name: String, now: Instant) {
        let Some(pool) = self.pools.get_mut(&name) else { return };
        match pool.resize(&name, &self.context, now) {
            Some(deadline) => self.pool_deadlines.insert(name.clone(), deadline),
            None => self.pool_deadlines.remove(&name),
        };
        let exists = pool.exists();
        if pool.is_reported != exists {
            pool.is_reported = exists;
            let (namespace, label) = name.split_once('/').unwrap_or_default();
            let template = exists.then(|| {
                Arc::new(Template::of_pool(namespace, (observed::POOL, label), observed::TENANT))
            });
            self.context.handles.allocator.describe(Consumer::Pool(name.clone()), template);
            self.reports.push(if exists {
                PoolReport::Added(name.clone())
            } else {
                PoolReport::Removed(name.clone())
            });
        }
        if !exists {
            self.pools.remove(&name);
        }
    }
}

fn sources(context: &PoolContext) -> impl Iterator<Item = WatchSource> {
    let namespaces: BTreeSet<&String> =
        context.assigner.settings.function_namespaces.iter().collect();
    namespaces.into_iter().flat_map(|namespace| {
        [Kind::Pod, Kind::ReplicaSet].map(|kind| WatchSource { namespace: namespace.clone(), kind })
    })
}

async fn watch(source: WatchSource, context: Arc<PoolContext>) {
    let client = context.handles.api.client.clone();
    let namespace = &source.namespace;
    let emit = |watch_event| context.send(PoolInput::WatchEvent(source.clone(), watch_event));
    let watch = Watch {
        source: &source,
        labels: Some(observed::POOL),
        handles: &context.handles,
        emit: &emit,
    };
    match source.kind {
        Kind::Pod => {
            watch
                .follow(kube::Api::<Pod>::namespaced(client, namespace), |pod| {
                    PoolObject::of_pod(pod, &context.installation)
                })
                .await
        }
        _ => {
            watch
                .follow(
                    kube::Api::<ReplicaSet>::namespaced(client, namespace),
                    PoolObject::of_replica_set,
                )
                .await
        }
    }
}
