//! This reads the names by which a file refers to services, and `depends_on` and `group`, which hold such names.

use serde_json::json;

use super::reader::{Entry, Position, Table};
use super::service::Service;
use super::setting::kinds::{shape, texts_shape};
use super::setting::settings;
use super::suggest;
use crate::name::{NAME_RULE, ServiceId};

/// A service may have this many dependencies, and a group this many members. Each gets variables for all the others.
pub(super) const MOST_RELATED: usize = 100;

settings! {
    pub(super) struct RelationSettings {}
    by_hand {
        /// These services are ready before this one starts, and stay awake for as long as it does. One of another
        /// application is `APP/SERVICE`.
        depends_on: texts_shape(),
        /// The services with the same group start at the same moment, and sleep together. A group of another
        /// application is `APP/GROUP`.
        group: shape(json!({ "type": "string" })),
    }
}

/// A name comes with its place in the file. Whether it names anything is not known until all files are read.
pub(super) struct Named<'a> {
    pub id: ServiceId,
    pub position: Position<'a>,
}

pub(super) struct Relations<'a> {
    pub dependencies: Vec<Named<'a>>,
    pub group: Option<Named<'a>>,
}

impl<'a> Named<'a> {
    /// Takes a full name, or the short name of a service of `app`.
    pub fn new(name: &str, position: &Position<'a>, app: &str) -> Option<Self> {
        let id: Option<ServiceId> = name.parse().or_else(|_| ServiceId::new(app, name)).ok();
        match id.filter(|id| !id.is_function()) {
            Some(id) => Some(Self { id, position: position.clone() }),
            None => position
                .error("not a valid value", format!("use NAME or APP/NAME, each part {NAME_RULE}")),
        }
    }

    pub fn read(entry: &Entry<'a>, app: &str) -> Option<Self> {
        Self::new(entry.text()?, entry, app)
    }

    /// Returns the fix for a name that none of the services has. It is the `usual` one unless a name comes close.
    pub fn fix_for(unknown: &ServiceId, services: &[Service], usual: &str) -> String {
        let neighbours = services.iter().filter(|service| service.id.app() == unknown.app());
        let names: Vec<&str> = neighbours.map(|service| service.id.service()).collect();
        match suggest::nearest(unknown.service(), &names) {
            Some(name) => format!("did you mean {name:?}?"),
            None => usual.into(),
        }
    }
}

impl<'a> Relations<'a> {
    pub fn read(table: &Table<'a>, app: &str) -> Self {
        let named = |entry: Entry<'a>| Named::read(&entry, app);
        let listed = RelationSettings::depends_on(table).and_then(|entry| items(&entry));
        Self {
            dependencies: listed.into_iter().flatten().filter_map(named).collect(),
            group: RelationSettings::group(table).and_then(named),
        }
    }
}

fn items<'a>(entry: &Entry<'a>) -> Option<Vec<Entry<'a>>> {
    // Hakopod's files may have any value here, so one of another type is not an error.
    if !entry.raw().is_array() {
        entry.warn("has no effect, because it is not a list", "write it as [\"db\", \"cache\"]");
        return None;
    }
    let items = entry.items()?;
    if items.len() > MOST_RELATED {
        let message = format!("names more than {MOST_RELATED} services");
        return entry.error(message, "list only those that the service calls itself");
    }
    Some(items)
}
