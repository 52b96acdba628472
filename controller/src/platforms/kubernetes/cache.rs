//! These are the workloads and pods of the namespaces that are read, as they were last seen.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use rouse_shared::config::Workload;
use tokio_util::task::AbortOnDropHandle;

use super::Handles;
use super::api::{ApiError, Kind};
use super::pod::ObservedPod;
use super::watch::{self, WatchEvent, WatchSource, WatchedObject};
use super::workload::ObservedWorkload;

/// Pods are keyed by name.
pub type Pods = BTreeMap<String, Arc<ObservedPod>>;

static NO_PODS: Pods = Pods::new();

#[derive(Default)]
pub struct Cache {
    watches: HashMap<WatchSource, WatchState>,
    workloads: HashMap<Workload, ObservedWorkload>,
    pods: HashMap<Workload, Pods>,
    /// These workloads have changed, or their pods have.
    pub changed: HashSet<Workload>,
}

struct WatchState {
    _watch: AbortOnDropHandle<()>,
    is_listed: bool,
    api_error: Option<ApiError>,
    /// This gives the workload that each object is, or belongs to.
    names: HashMap<String, Workload>,
}

/// This is what can be said of one workload.
pub enum WorkloadLookup<'a> {
    /// The workload's namespace has not been read, so it may or may not exist.
    Unknown(Option<&'a ApiError>),
    Known(Option<&'a ObservedWorkload>, &'a Pods),
}

impl Cache {
    /// Reads these sources and no others from now on.
    pub fn follow(
        &mut self,
        sources: BTreeSet<WatchSource>,
        installation: &str,
        handles: &Handles,
    ) {
        let unwanted: Vec<WatchSource> =
            self.watches.keys().filter(|source| !sources.contains(source)).cloned().collect();
        for source in unwanted {
            self.on_watch_event(&source, WatchEvent::Listed(Vec::new()));
            self.watches.remove(&source);
        }
        for source in sources {
            self.watches.entry(source.clone()).or_insert_with(|| WatchState {
                _watch: watch::start(source, installation.into(), handles.clone()),
                is_listed: false,
                api_error: None,
                names: HashMap::new(),
            });
        }
    }

    /// Takes in an event, and says whether the source has become known or has failed, which
    /// concerns all its workloads.
    pub fn on_watch_event(&mut self, source: &WatchSource, watch_event: WatchEvent) -> bool {
        let Some(watch_state) = self.watches.get_mut(source) else { return false };
        match watch_event {
            WatchEvent::Changed(name, watched) => {
                self.put(source, name, watched.map(|boxed| *boxed));
                false
            }
            WatchEvent::Failed(api_error) => {
                watch_state.api_error.replace(api_error.clone()) != Some(api_error)
            }
            WatchEvent::Listed(all_watched) => {
                watch_state.is_listed = true;
                watch_state.api_error = None;
                let listed: HashSet<&String> = all_watched.iter().map(|(name, _)| name).collect();
                let gone: Vec<String> = watch_state
                    .names
                    .keys()
                    .filter(|name| !listed.contains(name))
                    .cloned()
                    .collect();
                for name in gone {
                    self.put(source, name, None);
                }
                for (name, watched) in all_watched {
                    self.put(source, name, Some(watched));
                }
                true
            }
        }
    }

    pub fn about(&self, workload: &Workload) -> WorkloadLookup<'_> {
        for kind in [workload.kind.into(), Kind::Pod] {
            match self.watches.get(&WatchSource { namespace: workload.namespace.clone(), kind }) {
                Some(watch_state) if watch_state.is_listed => {}
                watch_state => {
                    return WorkloadLookup::Unknown(
                        watch_state.and_then(|watch_state| watch_state.api_error.as_ref()),
                    );
                }
            }
        }
        WorkloadLookup::Known(
            self.workloads.get(workload),
            self.pods.get(workload).unwrap_or(&NO_PODS),
        )
    }

    pub fn workload(&self, workload: &Workload) -> Option<&ObservedWorkload> {
        self.workloads.get(workload)
    }

    pub fn workloads(&self) -> impl Iterator<Item = &Workload> {
        self.workloads.keys()
    }

    /// Says whether every source has been listed. One that is refused holds up only what needs it,
    /// unless everything does.
    pub fn is_synced(&self, is_needed_by_all: impl Fn(&WatchSource) -> bool) -> bool {
        self.watches.iter().all(|(source, watch_state)| {
            watch_state.is_listed
                || (!is_needed_by_all(source)
                    && watch_state.api_error.as_ref().is_some_and(ApiError::is_refusal))
        })
    }

    fn put(&mut self, source: &WatchSource, name: String, watched: Option<WatchedObject>) {
        let Some(watch_state) = self.watches.get_mut(source) else { return };
        if let Some(workload) = watch_state.names.remove(&name) {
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
        let workload = match watched {
            Some(WatchedObject::Pod(workload, pod)) => {
                self.pods.entry(workload.clone()).or_default().insert(name.clone(), Arc::new(pod));
                workload
            }
            Some(WatchedObject::Workload(workload, observed)) => {
                self.workloads.insert(workload.clone(), observed);
                workload
            }
            Some(WatchedObject::Object(_)) | None => return,
        };
        watch_state.names.insert(name, workload.clone());
        self.changed.insert(workload);
    }
}
