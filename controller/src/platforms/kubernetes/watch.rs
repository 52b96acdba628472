//! This follows the objects of one kind in one namespace.
//!
//! A list is passed on only when it is whole, and a failure is never passed on as a list.

use std::fmt::Debug;
use std::pin::pin;
use std::time::Duration;

use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::core::v1 as core;
use kube::api::{DynamicObject, PartialObjectMeta};
use kube::runtime::watcher::Event;
use kube::{Resource, ResourceExt};
use rouse_shared::config::Workload;
use serde::de::DeserializeOwned;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::Handles;
use super::api::{ApiError, Kind, Scope};
use super::inventory::Existing;
use super::list_watch::ListWatch;
use super::operator::OperatorInput;
use super::pod::ObservedPod;
use super::render::{self, label};
use super::workload::ObservedWorkload;

/// A watch that has lasted this long since its list works.
const SETTLED_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WatchSource {
    pub namespace: String,
    pub kind: Kind,
}

/// This is what matters of an object.
pub enum WatchedObject {
    Pod(Workload, ObservedPod),
    Workload(Workload, ObservedWorkload),
    /// This is a ConfigMap or NetworkPolicy of this installation's.
    Object(Existing),
}

/// Objects are known by name.
pub enum WatchEvent<T = WatchedObject> {
    Listed(Vec<(String, T)>),
    /// The object is `None` if it is gone, or no longer matters.
    Changed(String, Option<Box<T>>),
    Failed(ApiError),
}

/// Starts a watch that reports to the operator, until the result is dropped.
pub fn start(source: WatchSource, installation: String, handles: Handles) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(async move {
        let client = handles.api.client.clone();
        let namespace = source.namespace.as_str();
        let workload = |(workload, observed)| WatchedObject::Workload(workload, observed);
        let emit = |watch_event| {
            handles.operator.send(OperatorInput::WatchEvent(source.clone(), watch_event))
        };
        let watch = Watch { source: &source, labels: None, handles: &handles, emit: &emit };
        match source.kind {
            Kind::Pod => {
                let reduce = |object| {
                    ObservedPod::with_workload(object)
                        .map(|(workload, pod)| WatchedObject::Pod(workload, pod))
                };
                watch.follow(kube::Api::<core::Pod>::namespaced(client, namespace), reduce).await
            }
            Kind::Deployment => {
                let reduce =
                    |object| ObservedWorkload::of_deployment(object, &installation).map(workload);
                watch.follow(kube::Api::<Deployment>::namespaced(client, namespace), reduce).await
            }
            Kind::StatefulSet => {
                let reduce =
                    |object| ObservedWorkload::of_stateful_set(object, &installation).map(workload);
                watch.follow(kube::Api::<StatefulSet>::namespaced(client, namespace), reduce).await
            }
            kind => {
                let reduce = |object: PartialObjectMeta<DynamicObject>| {
                    let digest = render::digest_of(&object.metadata, &installation)?;
                    Some(WatchedObject::Object(Existing { digest, uid: object.metadata.uid? }))
                };
                let ours = format!("{}={installation}", label::INSTALLATION);
                let watch = Watch { labels: Some(&ours), ..watch };
                watch
                    .follow(kube::Api::namespaced_with(client, namespace, &kind.resource()), reduce)
                    .await
            }
        }
    }))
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
                    let name = object.name_any();
                    listed.extend(reduce(object).map(|kept| (name, kept)));
                }
                Ok(Event::InitDone) => {
                    self.emit(WatchEvent::Listed(std::mem::take(&mut listed)));
                    settled.set(sleep(SETTLED_AFTER));
                    is_settling = true;
                }
                Ok(Event::Apply(object)) => {
                    self.emit(WatchEvent::Changed(object.name_any(), reduce(object).map(Box::new)))
                }
                Ok(Event::Delete(object)) => {
                    self.emit(WatchEvent::Changed(object.name_any(), None))
                }
                Err(api_error) => return api_error,
            }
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
