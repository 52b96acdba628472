//! A view holds the objects that have been read, and reads them from JSON.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;

use compact_str::CompactString;
use serde::Deserialize;
use serde::de::{DeserializeOwned, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::Value;

use super::amounts::Amounts;
use super::objects::{
    FissionEnvironment, FissionFunction, LimitRange, Metadata, Node, Object, Quota,
};
use super::pod::PodFootprint;

/// A key is a namespace and a name.
pub type ObjectKey = (CompactString, CompactString);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub enum ViewKind {
    Node,
    Pod,
    ResourceQuota,
    LimitRange,
    Environment,
    Function,
    #[serde(other)]
    Other,
}

/// A view holds the objects that have been read. Each error in it names its object and field.
#[derive(Default)]
pub struct View {
    pub(super) nodes: BTreeMap<ObjectKey, Node>,
    pub(super) pods: BTreeMap<ObjectKey, Box<PodFootprint>>,
    pub(super) quotas: BTreeMap<ObjectKey, Quota>,
    pub(super) limit_ranges: BTreeMap<ObjectKey, LimitRange>,
    pub(super) environments: BTreeMap<ObjectKey, Result<FissionEnvironment, String>>,
    pub(super) functions: BTreeMap<ObjectKey, (Metadata, Result<FissionFunction, String>)>,
    /// These errors are of the other kinds. While there is one, the room is not known.
    pub(super) unreadable: BTreeMap<(ViewKind, ObjectKey), String>,
}

impl ViewKind {
    /// Reads no further than the field, which Kubernetes puts near the start.
    pub fn of(json: &str) -> Option<Self> {
        struct KindVisitor<'a>(&'a mut Option<ViewKind>);
        impl<'de> Visitor<'de> for KindVisitor<'_> {
            type Value = ();

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
                while map.next_key::<CompactString>()?.is_some_and(|key| key != "kind") {
                    map.next_value::<IgnoredAny>()?;
                }
                *self.0 = Some(map.next_value()?);
                Ok(())
            }
        }
        let mut kind = None;
        // Stopping early is an error to the parser.
        let _ = serde_json::Deserializer::from_str(json).deserialize_map(KindVisitor(&mut kind));
        kind
    }
}

impl View {
    /// Returns a view of one node with nothing on it.
    pub fn of_one_node(name: &str, cpu_milli: u64, memory_bytes: u64, slots: u64) -> Self {
        let allocatable = Amounts::new(cpu_milli, memory_bytes).with("pods", slots);
        let node = Node { allocatable, is_up: true, ..Node::default() };
        Self { nodes: [(("".into(), name.into()), node)].into(), ..Self::default() }
    }

    /// Says why the room is not known, although every kind has been read.
    pub fn flaw(&self) -> Option<&str> {
        self.unreadable.values().next().map(String::as_str)
    }

    /// Adds or replaces an object, and says whether that changes anything that is read.
    pub fn put(&mut self, kind: ViewKind, json: &str) -> bool {
        let stored = match kind {
            ViewKind::Node => read(kind, json)
                .map(|object| set(&mut self.nodes, key(&object), Some(object.into()))),
            ViewKind::Pod => read(kind, json).map(|object| {
                set(&mut self.pods, key(&object), PodFootprint::of(object).map(Box::new))
            }),
            ViewKind::ResourceQuota => read(kind, json)
                .map(|object| set(&mut self.quotas, key(&object), Some(object.into()))),
            ViewKind::LimitRange => read::<_, IgnoredAny>(kind, json)
                .map(|object| set(&mut self.limit_ranges, key(&object), Some(object.spec))),
            ViewKind::Environment => {
                let (metadata, spec) = read_spec(kind, json);
                return set(
                    &mut self.environments,
                    (metadata.namespace, metadata.name),
                    Some(spec),
                );
            }
            ViewKind::Function => {
                let (metadata, spec) = read_spec(kind, json);
                return set(
                    &mut self.functions,
                    (metadata.namespace.clone(), metadata.name.clone()),
                    Some((metadata, spec)),
                );
            }
            ViewKind::Other => return false,
        };
        match stored {
            Ok(has_changed) if self.unreadable.is_empty() => has_changed,
            stored => {
                set(&mut self.unreadable, (kind, identify(json)), stored.err());
                true
            }
        }
    }

    pub(crate) fn remove(&mut self, kind: ViewKind, json: &str) {
        let key = identify(json);
        match kind {
            ViewKind::Node => {
                self.nodes.remove(&key);
            }
            ViewKind::Pod => {
                self.pods.remove(&key);
            }
            ViewKind::ResourceQuota => {
                self.quotas.remove(&key);
            }
            ViewKind::LimitRange => {
                self.limit_ranges.remove(&key);
            }
            ViewKind::Environment => {
                self.environments.remove(&key);
            }
            ViewKind::Function => {
                self.functions.remove(&key);
            }
            ViewKind::Other => {}
        }
        self.unreadable.remove(&(kind, key));
    }

    /// Takes every object of one kind from a view that has only those.
    pub(crate) fn replace(&mut self, kind: ViewKind, mut whole: Self) {
        match kind {
            ViewKind::Node => self.nodes = whole.nodes,
            ViewKind::Pod => self.pods = whole.pods,
            ViewKind::ResourceQuota => self.quotas = whole.quotas,
            ViewKind::LimitRange => self.limit_ranges = whole.limit_ranges,
            ViewKind::Environment => self.environments = whole.environments,
            ViewKind::Function => self.functions = whole.functions,
            ViewKind::Other => {}
        }
        self.unreadable.retain(|(other, _), _| *other != kind);
        self.unreadable.append(&mut whole.unreadable);
    }
}

fn set<K: Ord, T: PartialEq>(map: &mut BTreeMap<K, T>, key: K, value: Option<T>) -> bool {
    match (map.entry(key), value) {
        (Entry::Occupied(old), Some(value)) if *old.get() == value => return false,
        (Entry::Vacant(_), None) => return false,
        (Entry::Occupied(old), None) => {
            old.remove();
        }
        (entry, Some(value)) => {
            entry.insert_entry(value);
        }
    }
    true
}

fn key<Spec, Status>(object: &Object<Spec, Status>) -> ObjectKey {
    (object.metadata.namespace.clone(), object.metadata.name.clone())
}

/// Returns an object's namespace and name, whatever else is wrong with it.
fn identify(json: &str) -> ObjectKey {
    let whole: Value = serde_json::from_str(json).unwrap_or_default();
    ["namespace", "name"]
        .map(|field| whole["metadata"][field].as_str().unwrap_or_default().into())
        .into()
}

fn read<Spec, Status>(kind: ViewKind, json: &str) -> Result<Object<Spec, Status>, String>
where
    Object<Spec, Status>: DeserializeOwned,
{
    // Keeping track of the place costs time, so that is done only for an object that has failed.
    serde_json::from_str(json)
        .or_else(|_| {
            serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json))
        })
        .map_err(|error| {
            let (namespace, name) = identify(json);
            let said = error.inner().to_string();
            let slash = if namespace.is_empty() { "" } else { "/" };
            let cause = said.rsplit_once(" at line ").map_or(&*said, |parts| parts.0);
            format!("{kind:?} {namespace}{slash}{name}: {}: {cause}", error.path())
        })
}

/// Reads an object of a kind in which a bad one affects only itself.
fn read_spec<Spec: DeserializeOwned + Default>(
    kind: ViewKind,
    json: &str,
) -> (Metadata, Result<Spec, String>) {
    match read::<Spec, IgnoredAny>(kind, json) {
        Ok(object) => (object.metadata, Ok(object.spec)),
        Err(error) => (
            read::<IgnoredAny, IgnoredAny>(kind, json)
                .map(|object| object.metadata)
                .unwrap_or_default(),
            Err(error),
        ),
    }
}
