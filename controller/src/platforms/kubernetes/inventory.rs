//! This makes the objects that this installation owns agree with the ones it wants.
//!
//! Objects are handled by name, since those of one release share theirs. Only an object with this
//! installation's labels is ever changed or deleted.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use kube::api::ObjectMeta;
use tokio::time::Instant;

use super::api::{Api, ApiError, Kind, Scope};
use super::operator::OperatorInput;
use super::render::{self, RenderedObject};
use super::watch::{WatchEvent, WatchedObject};
use super::workload::Role;
use super::{Handles, InstallationInfo};

/// This many names are worked on at once, unless a request is waiting for one.
const MOST_AT_ONCE: usize = 4;

#[derive(Clone, Debug, PartialEq)]
pub struct Existing {
    pub uid: String,
    pub digest: String,
}

impl Existing {
    /// Returns `None` unless the object is this installation's.
    pub fn of(metadata: &ObjectMeta, installation: &str) -> Option<Self> {
        Some(Self {
            digest: render::digest_of(metadata, installation)?,
            uid: metadata.uid.clone()?,
        })
    }
}

#[derive(Default)]
pub struct Inventory {
    /// Nothing is made or deleted while this is set.
    pub is_paused: bool,
    groups: HashMap<String, ObjectGroup>,
    queue: VecDeque<String>,
    retries: BTreeSet<(Instant, String)>,
    busy: usize,
}

#[derive(Default)]
struct ObjectGroup {
    wanted: Arc<[RenderedObject]>,
    existing: BTreeMap<Kind, Existing>,
    /// The objects are not wanted, but still run instances.
    is_left_alone: bool,
    work: Work,
    failures: u32,
    api_error: Option<ApiError>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Work {
    #[default]
    None,
    Queued,
    UnderWay,
    Pausing,
}

/// This says what a round of work left of each kind that it touched, and why it stopped short.
pub struct ApplyOutcome {
    left: Vec<(Kind, Option<Existing>)>,
    api_error: Option<ApiError>,
}

impl Inventory {
    pub fn want(&mut self, name: &str, objects: Vec<RenderedObject>) {
        self.change(name, |group| {
            group.wanted = objects.into();
            group.is_left_alone = false;
        });
    }

    /// Leaves what there is of this name alone, until something is wanted of it.
    pub fn leave_alone(&mut self, name: &str) {
        self.change(name, |group| {
            group.wanted = Arc::default();
            group.is_left_alone = true;
        });
    }

    /// Takes in an event of the installation's own namespace.
    pub fn on_watch_event(&mut self, kind: Kind, watch_event: &WatchEvent) {
        let existing = |watched: &WatchedObject| match watched {
            WatchedObject::Object(existing) => Some(existing.clone()),
            WatchedObject::Workload(_, observed) => match &observed.role {
                Role::Owned(owned) => {
                    Some(Existing { uid: observed.uid.clone(), digest: owned.digest.clone() })
                }
                Role::Foreign(_) => None,
            },
            WatchedObject::Pod(..) | WatchedObject::Gateway(_) | WatchedObject::Neighbour(..) => {
                None
            }
        };
        match watch_event {
            _ if !matches!(kind, Kind::ConfigMap | Kind::NetworkPolicy | Kind::Deployment) => {}
            WatchEvent::Changed(name, watched) => {
                self.set_existing(name, kind, watched.as_deref().and_then(existing))
            }
            WatchEvent::Listed(all_watched) => {
                let known: Vec<String> = self.groups.keys().cloned().collect();
                for name in &known {
                    self.set_existing(name, kind, None);
                }
                for (name, watched) in all_watched {
                    self.set_existing(name, kind, existing(watched));
                }
            }
            WatchEvent::Failed(_) => {}
        }
    }

    pub fn is_settled(&self, name: &str) -> bool {
        self.groups.get(name).is_none_or(|group| group.work != Work::UnderWay && group.is_settled())
    }

    pub fn api_error(&self, name: &str) -> Option<&ApiError> {
        self.groups.get(name).filter(|group| !group.is_settled())?.api_error.as_ref()
    }

    pub fn is_idle(&self) -> bool {
        self.busy == 0 && (self.queue.is_empty() || self.is_paused)
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.retries.first().map(|(at, _)| *at)
    }

    /// Works on a name now, ahead of the queue.
    pub fn apply_now(&mut self, name: &str, install: &InstallationInfo, handles: &Handles) {
        let Some(group) = self.groups.get_mut(name).filter(|group| group.work == Work::Queued)
        else {
            return;
        };
        if self.is_paused {
            return;
        }
        if group.is_settled() {
            return self.change(name, |group| group.work = Work::None);
        }
        group.work = Work::UnderWay;
        self.busy += 1;
        let job = ApplyJob {
            name: name.into(),
            install: install.clone(),
            wanted: group.wanted.clone(),
            existing: group.existing.clone(),
        };
        let handles = handles.clone();
        tokio::spawn(async move {
            let mut left = Vec::new();
            let api_error = job.run(&handles.api, &mut left).await.err();
            handles
                .operator
                .send(OperatorInput::Applied(job.name, ApplyOutcome { left, api_error }));
        });
    }

    pub fn work(&mut self, install: &InstallationInfo, handles: &Handles) {
        while self.next_deadline().is_some_and(|at| at <= Instant::now())
            && let Some((_, name)) = self.retries.pop_first()
        {
            self.change(&name, |group| group.work = Work::None);
        }
        while self.busy < MOST_AT_ONCE
            && !self.is_paused
            && let Some(name) = self.queue.pop_front()
        {
            self.apply_now(&name, install, handles);
        }
    }

    pub fn finish(&mut self, name: &str, ApplyOutcome { left, api_error }: ApplyOutcome) {
        self.busy -= 1;
        let mut retry_at = None;
        self.change(name, |group| {
            for (kind, existing) in left {
                group.put(kind, existing);
            }
            group.failures = if api_error.is_some() { group.failures + 1 } else { 0 };
            retry_at = api_error
                .as_ref()
                .map(|api_error| Instant::now() + api_error.pause(group.failures));
            group.work = if api_error.is_some() { Work::Pausing } else { Work::None };
            group.api_error = api_error;
        });
        if let Some(at) = retry_at {
            self.retries.insert((at, name.into()));
        }
    }

    fn set_existing(&mut self, name: &str, kind: Kind, existing: Option<Existing>) {
        self.change(name, |group| group.put(kind, existing));
    }

    fn change(&mut self, name: &str, change: impl FnOnce(&mut ObjectGroup)) {
        let group = self.groups.entry(name.into()).or_default();
        change(group);
        if group.work != Work::None {
            return;
        }
        if !group.is_settled() {
            group.work = Work::Queued;
            self.queue.push_back(name.into());
        } else if group.wanted.is_empty() && !group.is_left_alone {
            self.groups.remove(name);
        }
    }
}

impl ObjectGroup {
    fn put(&mut self, kind: Kind, existing: Option<Existing>) {
        match existing {
            Some(existing) => self.existing.insert(kind, existing),
            None => self.existing.remove(&kind),
        };
    }

    fn is_settled(&self) -> bool {
        let is_current = |object: &RenderedObject| {
            self.existing.get(&object.kind).is_some_and(|found| found.digest == object.digest)
        };
        self.is_left_alone
            || (self.existing.len() == self.wanted.len() && self.wanted.iter().all(is_current))
    }
}

struct ApplyJob {
    name: String,
    install: InstallationInfo,
    wanted: Arc<[RenderedObject]>,
    existing: BTreeMap<Kind, Existing>,
}

impl ApplyJob {
    async fn run(
        &self,
        api: &Api,
        left: &mut Vec<(Kind, Option<Existing>)>,
    ) -> Result<(), ApiError> {
        for object in self.wanted.iter() {
            if self.existing.get(&object.kind).is_none_or(|found| found.digest != object.digest) {
                left.push((object.kind, Some(self.apply(api, object).await?)));
            }
        }
        // The Deployment goes before the policy that guards its pods.
        for (&kind, existing) in self.existing.iter().rev() {
            if self.wanted.iter().all(|object| object.kind != kind) {
                api.delete(Scope::of(kind, &self.install.namespace), &self.name, &existing.uid)
                    .await?;
                left.push((kind, None));
            }
        }
        Ok(())
    }

    /// Looks first, because applying would take over an object that is someone else's.
    async fn apply(&self, api: &Api, object: &RenderedObject) -> Result<Existing, ApiError> {
        let Self { name, install, .. } = self;
        let kind = object.kind;
        let scope = Scope::of(kind, &install.namespace);
        let mut manifest = object.manifest.clone();
        if let Some(found) = api.get(scope, name).await? {
            match render::digest_of(&found.metadata, &install.installation) {
                Some(digest) if digest == object.digest => {
                    return Ok(Existing { uid: found.metadata.uid.unwrap_or_default(), digest });
                }
                Some(_) => {
                    manifest["metadata"]["resourceVersion"] = found.metadata.resource_version.into()
                }
                None => {
                    let namespace = &install.namespace;
                    return Err(ApiError::refusal(format!(
                        "the {kind:?} {namespace}/{name} exists and is not Rouse's; delete it, or change restart_nonce for another name"
                    )));
                }
            }
            if kind == Kind::Deployment {
                manifest["spec"]["replicas"] = found.data["spec"]["replicas"].clone();
            }
        }
        let applied = api.apply(scope, name, &manifest).await?;
        Ok(Existing {
            uid: applied.metadata.uid.unwrap_or_default(),
            digest: object.digest.clone(),
        })
    }
}
