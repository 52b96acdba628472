//! Making the objects that this installation owns agree with the ones it wants.
//!
//! Objects are handled by name, since those of one release share theirs. Only an object with this
//! installation's labels is ever changed or deleted.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use tokio::time::Instant;

use super::api::{Api, Fault, Kind, Scope};
use super::operator::Input;
use super::render::{self, Object};
use super::watch::{News, Sighting};
use super::workload::Role;
use super::{Home, Reach};

/// This many names are worked on at once, unless a request is waiting for one.
const MOST_AT_ONCE: usize = 4;

#[derive(Clone, Debug, PartialEq)]
pub struct Existing {
    pub uid: String,
    pub digest: String,
}

#[derive(Default)]
pub struct Inventory {
    bundles: HashMap<String, Bundle>,
    line: VecDeque<String>,
    retries: BTreeSet<(Instant, String)>,
    busy: usize,
}

#[derive(Default)]
struct Bundle {
    wanted: Arc<[Object]>,
    existing: BTreeMap<Kind, Existing>,
    /// The objects are not wanted, but still run instances.
    is_spared: bool,
    work: Work,
    failures: u32,
    fault: Option<Fault>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Work {
    #[default]
    None,
    InLine,
    UnderWay,
    Pausing,
}

/// This says what a round of work left of each kind that it touched, and why it stopped short.
pub struct Outcome {
    left: Vec<(Kind, Option<Existing>)>,
    fault: Option<Fault>,
}

impl Inventory {
    pub fn want(&mut self, name: &str, objects: Vec<Object>) {
        self.change(name, |bundle| {
            bundle.wanted = objects.into();
            bundle.is_spared = false;
        });
    }

    /// Leaves what there is of this name alone, until something is wanted of it.
    pub fn spare(&mut self, name: &str) {
        self.change(name, |bundle| {
            bundle.wanted = Arc::default();
            bundle.is_spared = true;
        });
    }

    /// Takes in an event of the installation's own namespace.
    pub fn hear(&mut self, kind: Kind, news: &News) {
        let existing = |sighting: &Sighting| match sighting {
            Sighting::Object(existing) => Some(existing.clone()),
            Sighting::Workload(_, seen) => match &seen.role {
                Role::Owned(owned) => {
                    Some(Existing { uid: seen.uid.clone(), digest: owned.digest.clone() })
                }
                Role::Stranger | Role::OptedIn(..) => None,
            },
            Sighting::Pod(..) => None,
        };
        match news {
            _ if !matches!(kind, Kind::ConfigMap | Kind::NetworkPolicy | Kind::Deployment) => {}
            News::Changed(name, sighting) => {
                self.see(name, kind, sighting.as_deref().and_then(existing))
            }
            News::Listed(sightings) => {
                let known: Vec<String> = self.bundles.keys().cloned().collect();
                for name in &known {
                    self.see(name, kind, None);
                }
                for (name, sighting) in sightings {
                    self.see(name, kind, existing(sighting));
                }
            }
            News::Failed(_) => {}
        }
    }

    pub fn is_settled(&self, name: &str) -> bool {
        self.bundles
            .get(name)
            .is_none_or(|bundle| bundle.work != Work::UnderWay && bundle.is_settled())
    }

    pub fn fault(&self, name: &str) -> Option<&Fault> {
        self.bundles.get(name).filter(|bundle| !bundle.is_settled())?.fault.as_ref()
    }

    pub fn is_idle(&self) -> bool {
        self.busy == 0 && self.line.is_empty()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.retries.first().map(|(at, _)| *at)
    }

    /// Works on a name now, ahead of the queue.
    pub fn hurry(&mut self, name: &str, home: &Home, reach: &Reach) {
        let Some(bundle) = self.bundles.get_mut(name).filter(|bundle| bundle.work == Work::InLine)
        else {
            return;
        };
        if bundle.is_settled() {
            return self.change(name, |bundle| bundle.work = Work::None);
        }
        bundle.work = Work::UnderWay;
        self.busy += 1;
        let job = Job {
            name: name.into(),
            home: home.clone(),
            wanted: bundle.wanted.clone(),
            existing: bundle.existing.clone(),
        };
        let reach = reach.clone();
        tokio::spawn(async move {
            let mut left = Vec::new();
            let fault = job.run(&reach.api, &mut left).await.err();
            reach.operator.send(Input::Stocked(job.name, Outcome { left, fault }));
        });
    }

    pub fn work(&mut self, home: &Home, reach: &Reach) {
        while self.next_deadline().is_some_and(|at| at <= Instant::now())
            && let Some((_, name)) = self.retries.pop_first()
        {
            self.change(&name, |bundle| bundle.work = Work::None);
        }
        while self.busy < MOST_AT_ONCE
            && let Some(name) = self.line.pop_front()
        {
            self.hurry(&name, home, reach);
        }
    }

    pub fn finish(&mut self, name: &str, Outcome { left, fault }: Outcome) {
        self.busy -= 1;
        let mut retry_at = None;
        self.change(name, |bundle| {
            for (kind, existing) in left {
                bundle.put(kind, existing);
            }
            bundle.failures = if fault.is_some() { bundle.failures + 1 } else { 0 };
            retry_at = fault.as_ref().map(|fault| Instant::now() + fault.pause(bundle.failures));
            bundle.work = if fault.is_some() { Work::Pausing } else { Work::None };
            bundle.fault = fault;
        });
        if let Some(at) = retry_at {
            self.retries.insert((at, name.into()));
        }
    }

    fn see(&mut self, name: &str, kind: Kind, existing: Option<Existing>) {
        self.change(name, |bundle| bundle.put(kind, existing));
    }

    fn change(&mut self, name: &str, change: impl FnOnce(&mut Bundle)) {
        let bundle = self.bundles.entry(name.into()).or_default();
        change(bundle);
        if bundle.work != Work::None {
            return;
        }
        if !bundle.is_settled() {
            bundle.work = Work::InLine;
            self.line.push_back(name.into());
        } else if bundle.wanted.is_empty() && !bundle.is_spared {
            self.bundles.remove(name);
        }
    }
}

impl Bundle {
    fn put(&mut self, kind: Kind, existing: Option<Existing>) {
        match existing {
            Some(existing) => self.existing.insert(kind, existing),
            None => self.existing.remove(&kind),
        };
    }

    fn is_settled(&self) -> bool {
        let is_current = |object: &Object| {
            self.existing.get(&object.kind).is_some_and(|found| found.digest == object.digest)
        };
        self.is_spared
            || (self.existing.len() == self.wanted.len() && self.wanted.iter().all(is_current))
    }
}

struct Job {
    name: String,
    home: Home,
    wanted: Arc<[Object]>,
    existing: BTreeMap<Kind, Existing>,
}

impl Job {
    async fn run(&self, api: &Api, left: &mut Vec<(Kind, Option<Existing>)>) -> Result<(), Fault> {
        for object in self.wanted.iter() {
            if self.existing.get(&object.kind).is_none_or(|found| found.digest != object.digest) {
                left.push((object.kind, Some(self.apply(api, object).await?)));
            }
        }
        // The Deployment goes before the policy that guards its pods.
        for (&kind, existing) in self.existing.iter().rev() {
            if self.wanted.iter().all(|object| object.kind != kind) {
                api.delete(Scope::of(kind, &self.home.namespace), &self.name, &existing.uid)
                    .await?;
                left.push((kind, None));
            }
        }
        Ok(())
    }

    /// Looks first, because applying would take over an object that is someone else's.
    async fn apply(&self, api: &Api, object: &Object) -> Result<Existing, Fault> {
        let Self { name, home, .. } = self;
        let kind = object.kind;
        let scope = Scope::of(kind, &home.namespace);
        let mut manifest = object.manifest.clone();
        if let Some(found) = api.get(scope, name).await? {
            match render::digest_of(&found.metadata, &home.installation) {
                Some(digest) if digest == object.digest => {
                    return Ok(Existing { uid: found.metadata.uid.unwrap_or_default(), digest });
                }
                Some(_) => {
                    manifest["metadata"]["resourceVersion"] = found.metadata.resource_version.into()
                }
                None => {
                    let namespace = &home.namespace;
                    return Err(Fault::refusal(format!(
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
