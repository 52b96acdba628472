//! This is what is in the namespaces that are read, as it was last seen.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::{Arc, LazyLock};

use rouse_shared::config::{Workload, WorkloadKind};
use tokio_util::task::AbortOnDropHandle;

use super::api::{ApiError, Kind};
use super::gateways::GatewayPod;
use super::pod::ObservedPod;
use super::surroundings::Surroundings;
use super::watch::{self, WatchEvent, WatchSource, WatchedObject};
use super::workload::ObservedWorkload;
use super::{Handles, InstallationInfo};

/// Pods are keyed by name.
pub type Pods = BTreeMap<String, Arc<ObservedPod>>;

/// These kinds say how a workload is reached and sized. Rouse does without any that it may not read.
pub const SURROUNDING_KINDS: [Kind; 4] =
    [Kind::Service, Kind::EndpointSlice, Kind::Autoscaler, Kind::NetworkPolicy];

static NO_PODS: Pods = Pods::new();
static NO_SURROUNDINGS: LazyLock<Surroundings> = LazyLock::new(Surroundings::default);

pub struct Cache {
    install: InstallationInfo,
    watches: HashMap<WatchSource, WatchState>,
    workloads: BTreeMap<Workload, ObservedWorkload>,
    pods: HashMap<Workload, Pods>,
    surroundings: HashMap<String, Surroundings>,
    pub gateways: BTreeMap<String, GatewayPod>,
    changed: HashSet<Workload>,
    /// Something has changed that concerns every workload in these. An empty name stands for all namespaces.
    changed_namespaces: HashSet<String>,
}

struct WatchState {
    _watch: AbortOnDropHandle<()>,
    is_listed: bool,
    api_error: Option<ApiError>,
    places: HashMap<String, Place>,
}

/// This says where an object is kept.
enum Place {
    Workload(Workload),
    PodOf(Workload),
    Gateways,
    SurroundingsOf(String),
}

/// This is what can be said of one workload.
pub enum WorkloadLookup<'a> {
    /// The workload's namespace has not been read, so it may or may not exist.
    Unknown(Option<&'a ApiError>),
    Known(Option<&'a ObservedWorkload>, &'a Pods),
}

impl Cache {
    pub fn new(install: InstallationInfo) -> Self {
        Self {
            install,
            watches: HashMap::new(),
            workloads: BTreeMap::new(),
            pods: HashMap::new(),
            surroundings: HashMap::new(),
            gateways: BTreeMap::new(),
            changed: HashSet::new(),
            changed_namespaces: HashSet::new(),
        }
    }

    /// Reads these sources and no others from now on.
    pub fn follow(&mut self, sources: BTreeSet<WatchSource>, handles: &Handles) {
        let unwanted: Vec<WatchSource> =
            self.watches.keys().filter(|source| !sources.contains(source)).cloned().collect();
        for source in unwanted {
            self.on_watch_event(&source, WatchEvent::Listed(Vec::new()));
            self.watches.remove(&source);
        }
        for source in sources {
            self.watches.entry(source.clone()).or_insert_with(|| WatchState {
                _watch: watch::start(source, self.install.clone(), handles.clone()),
                is_listed: false,
                api_error: None,
                places: HashMap::new(),
            });
        }
    }

    pub fn on_watch_event(&mut self, source: &WatchSource, watch_event: WatchEvent) {
        let Some(watch_state) = self.watches.get_mut(source) else { return };
        match watch_event {
            WatchEvent::Changed(key, watched) => self.put(source, key, watched.map(|boxed| *boxed)),
            WatchEvent::Failed(api_error) => {
                if watch_state.api_error.replace(api_error.clone()) != Some(api_error) {
                    self.changed_namespaces.insert(source.namespace.clone());
                }
            }
            WatchEvent::Listed(all_watched) => {
                watch_state.is_listed = true;
                watch_state.api_error = None;
                let listed: HashSet<&String> = all_watched.iter().map(|(key, _)| key).collect();
                let gone: Vec<String> = watch_state
                    .places
                    .keys()
                    .filter(|key| !listed.contains(key))
                    .cloned()
                    .collect();
                for key in gone {
                    self.put(source, key, None);
                }
                for (key, watched) in all_watched {
                    self.put(source, key, Some(watched));
                }
                self.changed_namespaces.insert(source.namespace.clone());
            }
        }
    }

    pub fn mark_changed(&mut self, workloads: impl IntoIterator<Item = Workload>) {
        self.changed.extend(workloads);
    }

    /// An empty name stands for all namespaces.
    pub fn mark_namespace_changed(&mut self, namespace: &str) {
        self.changed_namespaces.insert(namespace.into());
    }

    /// Returns the workloads for which anything has changed, the oldest first. They are those that exist or did, and
    /// those of the `expected`.
    pub fn take_changed<'a>(
        &mut self,
        expected: impl Iterator<Item = &'a Workload>,
    ) -> Vec<Workload> {
        let mut changed = std::mem::take(&mut self.changed);
        let namespaces = std::mem::take(&mut self.changed_namespaces);
        if namespaces.contains("") {
            changed.extend(self.workloads.keys().cloned().chain(expected.cloned()));
        } else if !namespaces.is_empty() {
            let existing = namespaces.iter().flat_map(|namespace| self.workloads_in(namespace));
            changed.extend(existing.map(|(workload, _)| workload.clone()));
            changed.extend(
                expected.filter(|workload| namespaces.contains(&workload.namespace)).cloned(),
            );
        }
        let mut changed = Vec::from_iter(changed);
        changed.sort_by_cached_key(|workload| {
            (self.workload(workload).map(|observed| observed.created.clone()), workload.clone())
        });
        changed
    }

    pub fn about(&self, workload: &Workload) -> WorkloadLookup<'_> {
        let namespace = self.install.watch_for(&workload.namespace);
        let is_selectable = namespace.is_empty();
        let mut source = WatchSource { namespace, kind: Kind::Pod };
        for kind in [workload.kind.into(), Kind::Pod]
            .into_iter()
            .chain(is_selectable.then_some(Kind::Namespace))
        {
            source.kind = kind;
            match self.watches.get(&source) {
                Some(watch_state) if watch_state.is_listed => {}
                watch_state => {
                    return WorkloadLookup::Unknown(
                        watch_state.and_then(|watch_state| watch_state.api_error.as_ref()),
                    );
                }
            }
        }
        for kind in SURROUNDING_KINDS {
            source.kind = kind;
            let unread =
                self.watches.get(&source).filter(|state| !state.is_listed && !state.is_refused());
            if let Some(watch_state) = unread {
                return WorkloadLookup::Unknown(watch_state.api_error.as_ref());
            }
        }
        WorkloadLookup::Known(
            self.workloads.get(workload),
            self.pods.get(workload).unwrap_or(&NO_PODS),
        )
    }

    /// Returns the reason why one of these kinds may not be read in a namespace.
    pub fn refusal(&self, namespace: &str, kinds: &[Kind]) -> Option<&ApiError> {
        kinds.iter().find_map(|&kind| {
            let source = WatchSource { namespace: self.install.watch_for(namespace), kind };
            self.watches.get(&source).filter(|state| !state.is_listed)?.api_error.as_ref()
        })
    }

    pub fn workload(&self, workload: &Workload) -> Option<&ObservedWorkload> {
        self.workloads.get(workload)
    }

    pub fn workloads_in<'a>(
        &'a self,
        namespace: &'a str,
    ) -> impl Iterator<Item = (&'a Workload, &'a ObservedWorkload)> {
        let first = Workload {
            namespace: namespace.into(),
            kind: WorkloadKind::Deployment,
            name: String::new(),
        };
        self.workloads
            .range(first..)
            .take_while(move |(workload, _)| workload.namespace == namespace)
    }

    pub fn surroundings(&self, namespace: &str) -> &Surroundings {
        self.surroundings.get(namespace).unwrap_or(&NO_SURROUNDINGS)
    }

    /// Says whether every source has been listed. One that is refused holds up only what needs it,
    /// unless everything does.
    pub fn is_synced(&self, is_needed_by_all: impl Fn(&WatchSource) -> bool) -> bool {
        self.watches.iter().all(|(source, watch_state)| {
            watch_state.is_listed || (!is_needed_by_all(source) && watch_state.is_refused())
        })
    }

    fn put(&mut self, source: &WatchSource, key: String, watched: Option<WatchedObject>) {
        let Some(watch_state) = self.watches.get_mut(source) else { return };
        let name = key.rsplit('/').next().unwrap_or_default();
        let mut earlier_labels = None;
        let earlier = watch_state.places.remove(&key);
        match &earlier {
            Some(Place::Workload(workload)) => {
                earlier_labels =
                    self.workloads.remove(workload).map(|observed| observed.pod_labels);
            }
            Some(Place::PodOf(workload)) => {
                if let Some(pods) = self.pods.get_mut(workload) {
                    pods.remove(name);
                    if pods.is_empty() {
                        self.pods.remove(workload);
                    }
                }
            }
            Some(Place::Gateways) => {
                self.gateways.remove(name);
            }
            Some(Place::SurroundingsOf(namespace)) => {
                if let Some(surroundings) = self.surroundings.get_mut(namespace) {
                    surroundings.remove(source.kind, name);
                    if surroundings.is_empty() {
                        self.surroundings.remove(namespace);
                    }
                }
            }
            None => {}
        }
        let mut has_same_labels = false;
        let place = match watched {
            Some(WatchedObject::Pod(workload, pod)) => {
                self.pods.entry(workload.clone()).or_default().insert(name.into(), Arc::new(pod));
                Some(Place::PodOf(workload))
            }
            Some(WatchedObject::Workload(workload, observed)) => {
                has_same_labels = earlier_labels.as_ref() == Some(&observed.pod_labels);
                self.workloads.insert(workload.clone(), *observed);
                Some(Place::Workload(workload))
            }
            Some(WatchedObject::Gateway(pod)) => {
                self.gateways.insert(name.into(), pod);
                Some(Place::Gateways)
            }
            Some(WatchedObject::Neighbour(namespace, neighbour)) => {
                self.surroundings
                    .entry(namespace.clone())
                    .or_default()
                    .insert(name.into(), neighbour);
                Some(Place::SurroundingsOf(namespace))
            }
            Some(WatchedObject::Object(_)) | None => None,
        };
        for changed in earlier.iter().chain(&place) {
            let (workload, namespace) = match changed {
                Place::PodOf(workload) => (Some(workload), None),
                // Its neighbours' Services may select its pods too.
                Place::Workload(workload) => {
                    (Some(workload), (!has_same_labels).then_some(&*workload.namespace))
                }
                // Every workload's traffic passes through the gateway, and is subject to its network policies.
                Place::Gateways => (None, Some("")),
                Place::SurroundingsOf(namespace) if *namespace == self.install.namespace => {
                    (None, Some(""))
                }
                Place::SurroundingsOf(namespace) => (None, Some(namespace.as_str())),
            };
            self.changed.extend(workload.cloned());
            self.changed_namespaces.extend(namespace.map(String::from));
        }
        watch_state.places.extend(place.map(|place| (key, place)));
    }
}

impl WatchState {
    fn is_refused(&self) -> bool {
        self.api_error.as_ref().is_some_and(ApiError::is_refusal)
    }
}
