//! This follows the objects of one kind, in one namespace or in all.
//!
//! A list is passed on only when it is whole, and a failure is never passed on as a list.

use std::fmt::Debug;
use std::pin::pin;
use std::time::Duration;

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::{DynamicObject, PartialObjectMeta};
use kube::runtime::watcher::Event;
use kube::{Resource, ResourceExt};
use rouse_shared::config::Workload;
use serde::de::DeserializeOwned;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::api::{ApiError, Kind, Scope};
use super::gateways::GatewayPod;
use super::inventory::Existing;
use super::list_watch::ListWatch;
use super::operator::OperatorInput;
use super::pod::ObservedPod;
use super::render::label;
use super::surroundings::Neighbour;
use super::workload::ObservedWorkload;
use super::{Handles, InstallationInfo};

/// A watch that has lasted this long since its list works.
const SETTLED_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WatchSource {
    /// An empty namespace stands for all but the installation's own.
    pub namespace: String,
    pub kind: Kind,
}

/// This is what matters of an object.
pub enum WatchedObject {
    Pod(Workload, ObservedPod),
    Workload(Workload, Box<ObservedWorkload>),
    Gateway(GatewayPod),
    /// This object is in the namespace of that name, or is that namespace.
    Neighbour(String, Neighbour),
    /// This is a ConfigMap or NetworkPolicy of this installation's.
    Object(Existing),
}

/// Objects are known by name, or as `NAMESPACE/NAME` to a watch of all namespaces.
pub enum WatchEvent<T = WatchedObject> {
    Listed(Vec<(String, T)>),
    /// The object is `None` if it is gone, or no longer matters.
    Changed(String, Option<Box<T>>),
    Failed(ApiError),
}

/// Starts a watch that reports to the operator, until the result is dropped.
pub fn start(
    source: WatchSource,
    install: InstallationInfo,
    handles: Handles,
) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(async move {
        let InstallationInfo { installation, namespace_selector, .. } = &install;
        let is_at_home = source.namespace == install.namespace;
        let ours = format!("{}={installation}", label::INSTALLATION);
        let labels = match source.kind {
            Kind::ConfigMap | Kind::EndpointSlice => Some(ours.as_str()),
            Kind::Namespace => namespace_selector.as_deref(),
            _ => None,
        };
        let emit = |watch_event| {
            handles.operator.send(OperatorInput::WatchEvent(source.clone(), watch_event))
        };
        let watch = Watch { source: &source, labels, handles: &handles, emit: &emit };
        let watch = ObjectWatch { watch, home: &install.namespace };
        let workload = |(workload, observed)| WatchedObject::Workload(workload, Box::new(observed));
        let neighbour = |(namespace, neighbour)| WatchedObject::Neighbour(namespace, neighbour);
        let existing =
            |metadata: &_| Existing::of(metadata, installation).map(WatchedObject::Object);
        match source.kind {
            Kind::Pod => {
                let reduce = |pod| match GatewayPod::of(&pod, installation).filter(|_| is_at_home) {
                    Some(gateway) => Some(WatchedObject::Gateway(gateway)),
                    None => ObservedPod::with_workload(pod)
                        .map(|(workload, pod)| WatchedObject::Pod(workload, pod)),
                };
                watch.follow(reduce).await
            }
            Kind::Deployment => {
                watch
                    .follow(|object| {
                        ObservedWorkload::of_deployment(object, installation).map(workload)
                    })
                    .await
            }
            Kind::StatefulSet => {
                watch
                    .follow(|object| {
                        ObservedWorkload::of_stateful_set(object, installation).map(workload)
                    })
                    .await
            }
            Kind::Service => {
                watch.follow(|object| Neighbour::of_service(object).map(neighbour)).await
            }
            Kind::EndpointSlice => {
                watch.follow(|object| Neighbour::of_slice(object).map(neighbour)).await
            }
            Kind::Autoscaler => {
                watch.follow(|object| Neighbour::of_autoscaler(object).map(neighbour)).await
            }
            Kind::Namespace => {
                let reduce = |object| {
                    let read = Neighbour::of_namespace(object);
                    read.filter(|(name, _)| *name != install.namespace).map(neighbour)
                };
                watch.watch.follow(kube::Api::all(handles.api.client.clone()), reduce).await
            }
            Kind::NetworkPolicy => {
                let reduce = |policy: NetworkPolicy| {
                    let own = existing(&policy.metadata).filter(|_| is_at_home);
                    own.or_else(|| Neighbour::of_policy(policy).map(neighbour))
                };
                watch.follow(reduce).await
            }
            kind => {
                let client = handles.api.client.clone();
                let api = kube::Api::namespaced_with(client, &source.namespace, &kind.resource());
                let reduce = |object: PartialObjectMeta<DynamicObject>| existing(&object.metadata);
                watch.watch.follow(api, reduce).await
            }
        }
    }))
}

type Reduce<'a, K> = dyn Fn(K) -> Option<WatchedObject> + Sync + 'a;

/// This is one of the operator's watches.
struct ObjectWatch<'a> {
    watch: Watch<'a, WatchedObject>,
    home: &'a str,
}

impl ObjectWatch<'_> {
    async fn follow<K>(&self, reduce: impl Fn(K) -> Option<WatchedObject> + Sync)
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
        K: Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let client = self.watch.handles.api.client.clone();
        match self.watch.source.namespace.as_str() {
            "" => {
                let is_elsewhere =
                    |object: &K| object.meta().namespace.as_deref() != Some(self.home);
                let reduce = |object| Some(object).filter(is_elsewhere).and_then(&reduce);
                self.watch.follow(kube::Api::all(client), &reduce as &Reduce<K>).await
            }
            namespace => {
                self.watch
                    .follow(kube::Api::namespaced(client, namespace), &reduce as &Reduce<K>)
                    .await
            }
        }
    }
}

pub struct Watch<'a, T> {
    pub source: &'a WatchSource,
    /// This is a label selector.
    pub labels: Option<&'a str>,
    pub handles: &'a Handles,
    pub emit: &'a (dyn Fn(WatchEvent<T>) + Sync),
}

impl<T> Watch<'_, T> {
    /// Lists and watches the objects, and never returns.
    pub async fn follow<K>(&self, api: kube::Api<K>, reduce: impl Fn(K) -> Option<T>)
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let scope = Scope::of(self.source.kind, &self.source.namespace);
        let mut objects = ListWatch::new(scope, api, self.labels);
        let mut term = self.handles.api.term.clone();
        let mut failures = 0;
        loop {
            objects.restart();
            let lapses = term.borrow().lapses;
            let api_error = tokio::select! {
                api_error = self.until_failure(&mut objects, &reduce, &mut failures) => api_error,
                // A connection that a network fault cut without a word would stay silent for minutes.
                true = async { term.wait_for(|current| current.lapses != lapses).await.is_ok() } => continue,
            };
            failures += 1;
            // An expired watch is routine.
            if api_error.code != 410 {
                self.warn(Some(api_error.message.clone()));
                self.emit(WatchEvent::Failed(api_error.clone()));
            }
            sleep(api_error.pause(failures)).await;
        }
    }

    async fn until_failure<K>(
        &self,
        objects: &mut ListWatch<'_, K>,
        reduce: impl Fn(K) -> Option<T>,
        failures: &mut u32,
    ) -> ApiError
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let mut listed = Vec::new();
        let mut settled = pin!(sleep(SETTLED_AFTER));
        let mut is_settling = false;
        loop {
            let event = tokio::select! {
                event = objects.next() => event,
                () = &mut settled, if is_settling => {
                    *failures = 0;
                    is_settling = false;
                    self.warn(None);
                    continue;
                }
            };
            match event {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(object)) => {
                    let name = self.key_of(&object);
                    listed.extend(reduce(object).map(|kept| (name, kept)));
                }
                Ok(Event::InitDone) => {
                    self.emit(WatchEvent::Listed(std::mem::take(&mut listed)));
                    settled.set(sleep(SETTLED_AFTER));
                    is_settling = true;
                }
                Ok(Event::Apply(object)) => self
                    .emit(WatchEvent::Changed(self.key_of(&object), reduce(object).map(Box::new))),
                Ok(Event::Delete(object)) => {
                    self.emit(WatchEvent::Changed(self.key_of(&object), None))
                }
                Err(api_error) => return api_error,
            }
        }
    }

    fn key_of(&self, object: &impl Resource) -> String {
        match object.namespace().filter(|_| self.source.namespace.is_empty()) {
            Some(namespace) => format!("{namespace}/{}", object.name_any()),
            None => object.name_any(),
        }
    }

    fn emit(&self, watch_event: WatchEvent<T>) {
        (self.emit)(watch_event);
    }

    fn warn(&self, warning: Option<String>) {
        self.handles.warnings.set(None, &format!("{:?} {:?}", self.source, self.labels), warning);
    }
}

impl<T> Drop for Watch<'_, T> {
    fn drop(&mut self) {
        self.warn(None);
    }
}
