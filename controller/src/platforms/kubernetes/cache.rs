//! The workloads and pods of the namespaces that are read, as they were last seen.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use rouse_shared::config::Workload;
use tokio_util::task::AbortOnDropHandle;

use super::Reach;
use super::api::{Fault, Kind};
use super::pod::Pod;
use super::watch::{self, News, Sighting, Source};
use super::workload::Seen;

/// Pods are keyed by name.
pub type Pods = BTreeMap<String, Arc<Pod>>;

static NO_PODS: Pods = Pods::new();

#[derive(Default)]
pub struct Cache {
    feeds: HashMap<Source, Feed>,
    workloads: HashMap<Workload, Seen>,
    pods: HashMap<Workload, Pods>,
    /// These workloads have changed, or their pods have.
    pub changed: HashSet<Workload>,
}

struct Feed {
    _watch: AbortOnDropHandle<()>,
    is_listed: bool,
    fault: Option<Fault>,
    /// This gives the workload that each object is, or belongs to.
    names: HashMap<String, Workload>,
}

/// This is what can be said of one workload.
pub enum Knowledge<'a> {
    /// The workload's namespace has not been read, so it may or may not exist.
    Unknown(Option<&'a Fault>),
    Known(Option<&'a Seen>, &'a Pods),
}

impl Cache {
    /// Reads these sources and no others from now on.
    pub fn follow(&mut self, sources: BTreeSet<Source>, installation: &str, reach: &Reach) {
        let unwanted: Vec<Source> =
            self.feeds.keys().filter(|source| !sources.contains(source)).cloned().collect();
        for source in unwanted {
            self.hear(&source, News::Listed(Vec::new()));
            self.feeds.remove(&source);
        }
        for source in sources {
            self.feeds.entry(source.clone()).or_insert_with(|| Feed {
                _watch: watch::start(source, installation.into(), reach.clone()),
                is_listed: false,
                fault: None,
                names: HashMap::new(),
            });
        }
    }

    /// Takes in an event, and says whether the source has become known or has failed, which
    /// concerns all its workloads.
    pub fn hear(&mut self, source: &Source, news: News) -> bool {
        let Some(feed) = self.feeds.get_mut(source) else { return false };
        match news {
            News::Changed(name, sighting) => {
                self.put(source, name, sighting.map(|boxed| *boxed));
                false
            }
            News::Failed(fault) => feed.fault.replace(fault.clone()) != Some(fault),
            News::Listed(sightings) => {
                feed.is_listed = true;
                feed.fault = None;
                let listed: HashSet<&String> = sightings.iter().map(|(name, _)| name).collect();
                let gone: Vec<String> =
                    feed.names.keys().filter(|name| !listed.contains(name)).cloned().collect();
                for name in gone {
                    self.put(source, name, None);
                }
                for (name, sighting) in sightings {
                    self.put(source, name, Some(sighting));
                }
                true
            }
        }
    }

    pub fn about(&self, workload: &Workload) -> Knowledge<'_> {
        for kind in [workload.kind.into(), Kind::Pod] {
            match self.feeds.get(&Source { namespace: workload.namespace.clone(), kind }) {
                Some(feed) if feed.is_listed => {}
                feed => return Knowledge::Unknown(feed.and_then(|feed| feed.fault.as_ref())),
            }
        }
        Knowledge::Known(self.workloads.get(workload), self.pods.get(workload).unwrap_or(&NO_PODS))
    }

    pub fn workload(&self, workload: &Workload) -> Option<&Seen> {
        self.workloads.get(workload)
    }

    pub fn workloads(&self) -> impl Iterator<Item = &Workload> {
        self.workloads.keys()
    }

    /// Says whether every source has been listed. One that is refused holds up only what needs it,
    /// unless everything does.
    pub fn has_heard_from_all(&self, is_needed_by_all: impl Fn(&Source) -> bool) -> bool {
        self.feeds.iter().all(|(source, feed)| {
            feed.is_listed
                || (!is_needed_by_all(source) && feed.fault.as_ref().is_some_and(Fault::is_refusal))
        })
    }

    fn put(&mut self, source: &Source, name: String, sighting: Option<Sighting>) {
        let Some(feed) = self.feeds.get_mut(source) else { return };
        if let Some(workload) = feed.names.remove(&name) {
            if source.kind != Kind::Pod {
                self.workloads.remove(&workload);
            } else if let Some(pods) = self.pods.get_mut(&workload) {
                pods.remove(&name);
                if pods.is_empty() {
                    self.pods.remove(&workload);
                }
            }
            self.changed.insert(workload);
        }
        let workload = match sighting {
            Some(Sighting::Pod(workload, pod)) => {
                self.pods.entry(workload.clone()).or_default().insert(name.clone(), Arc::new(pod));
                workload
            }
            Some(Sighting::Workload(workload, seen)) => {
                self.workloads.insert(workload.clone(), seen);
                workload
            }
            Some(Sighting::Object(_)) | None => return,
        };
        feed.names.insert(name, workload.clone());
        self.changed.insert(workload);
    }
}
