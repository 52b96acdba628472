//! Following the objects of one kind in one namespace.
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

use super::Reach;
use super::api::{Fault, Kind, Scope};
use super::inventory::Existing;
use super::list_watch::ListWatch;
use super::operator::Input;
use super::pod::Pod;
use super::render::{self, label};
use super::workload::Seen;

/// A watch that has lasted this long since its list works.
const SETTLED_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Source {
    pub namespace: String,
    pub kind: Kind,
}

/// This is what matters of an object.
pub enum Sighting {
    Pod(Workload, Pod),
    Workload(Workload, Seen),
    /// This is a ConfigMap or NetworkPolicy of this installation's.
    Object(Existing),
}

/// Objects are known by name.
pub enum News<T = Sighting> {
    Listed(Vec<(String, T)>),
    /// The object is `None` if it is gone, or no longer matters.
    Changed(String, Option<Box<T>>),
    Failed(Fault),
}

/// Starts a watch that reports to the operator, until the result is dropped.
pub fn start(source: Source, installation: String, reach: Reach) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(async move {
        let client = reach.api.client.clone();
        let namespace = source.namespace.as_str();
        let workload = |(workload, seen)| Sighting::Workload(workload, seen);
        let tell = |news| reach.operator.send(Input::News(source.clone(), news));
        let watch = Watch { source: &source, labels: None, reach: &reach, tell: &tell };
        match source.kind {
            Kind::Pod => {
                let slim = |object| {
                    Pod::with_workload(object).map(|(workload, pod)| Sighting::Pod(workload, pod))
                };
                watch.follow(kube::Api::<core::Pod>::namespaced(client, namespace), slim).await
            }
            Kind::Deployment => {
                let slim = |object| Seen::of_deployment(object, &installation).map(workload);
                watch.follow(kube::Api::<Deployment>::namespaced(client, namespace), slim).await
            }
            Kind::StatefulSet => {
                let slim = |object| Seen::of_stateful_set(object, &installation).map(workload);
                watch.follow(kube::Api::<StatefulSet>::namespaced(client, namespace), slim).await
            }
            kind => {
                let slim = |object: PartialObjectMeta<DynamicObject>| {
                    let digest = render::digest_of(&object.metadata, &installation)?;
                    Some(Sighting::Object(Existing { digest, uid: object.metadata.uid? }))
                };
                let ours = format!("{}={installation}", label::INSTALLATION);
                let watch = Watch { labels: Some(&ours), ..watch };
                watch
                    .follow(kube::Api::namespaced_with(client, namespace, &kind.resource()), slim)
                    .await
            }
        }
    }))
}

pub struct Watch<'a, T> {
    pub source: &'a Source,
    /// This is a label selector.
    pub labels: Option<&'a str>,
    pub reach: &'a Reach,
    pub tell: &'a (dyn Fn(News<T>) + Sync),
}

impl<T> Watch<'_, T> {
    /// Lists and watches the objects, and never returns.
    pub async fn follow<K>(&self, api: kube::Api<K>, slim: impl Fn(K) -> Option<T>)
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let scope = Scope::of(self.source.kind, &self.source.namespace);
        let mut objects = ListWatch::new(scope, api, self.labels);
        let mut tenure = self.reach.api.tenure.clone();
        let mut failures = 0;
        loop {
            objects.restart();
            let lapses = tenure.borrow().lapses;
            let fault = tokio::select! {
                fault = self.until_failure(&mut objects, &slim, &mut failures) => fault,
                // A connection that a network fault cut without a word would stay silent for minutes.
                true = async { tenure.wait_for(|current| current.lapses != lapses).await.is_ok() } => continue,
            };
            failures += 1;
            // An expired watch is routine.
            if fault.code != 410 {
                self.warn(Some(fault.message.clone()));
                self.tell(News::Failed(fault.clone()));
            }
            sleep(fault.pause(failures)).await;
        }
    }

    async fn until_failure<K>(
        &self,
        objects: &mut ListWatch<'_, K>,
        slim: impl Fn(K) -> Option<T>,
        failures: &mut u32,
    ) -> Fault
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let mut listed = Vec::new();
        let mut settled = pin!(sleep(SETTLED_AFTER));
        let mut is_on_trial = false;
        loop {
            let event = tokio::select! {
                event = objects.next() => event,
                () = &mut settled, if is_on_trial => {
                    *failures = 0;
                    is_on_trial = false;
                    self.warn(None);
                    continue;
                }
            };
            match event {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(object)) => {
                    let name = object.name_any();
                    listed.extend(slim(object).map(|kept| (name, kept)));
                }
                Ok(Event::InitDone) => {
                    self.tell(News::Listed(std::mem::take(&mut listed)));
                    settled.set(sleep(SETTLED_AFTER));
                    is_on_trial = true;
                }
                Ok(Event::Apply(object)) => {
                    self.tell(News::Changed(object.name_any(), slim(object).map(Box::new)))
                }
                Ok(Event::Delete(object)) => self.tell(News::Changed(object.name_any(), None)),
                Err(fault) => return fault,
            }
        }
    }

    fn tell(&self, news: News<T>) {
        (self.tell)(news);
    }

    fn warn(&self, warning: Option<String>) {
        self.reach.warnings.set(None, &format!("{:?} {:?}", self.source, self.labels), warning);
    }
}

impl<T> Drop for Watch<'_, T> {
    fn drop(&mut self) {
        self.warn(None);
    }
}
