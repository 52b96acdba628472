//! This reads `depends_on` and `group`, as one service's table has them.

use serde_json::json;

use super::reader::{Entry, Position, Table};
use super::setting::kinds::{shape, texts_shape};
use super::setting::settings;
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

/// Each name comes with its place in the file. Whether it names anything is not known until all files are read.
pub(super) struct Relations<'a> {
    pub dependencies: Vec<(ServiceId, Position<'a>)>,
    pub group: Option<(ServiceId, Position<'a>)>,
}

impl<'a> Relations<'a> {
    pub fn read(table: &Table<'a>, app: &str) -> Self {
        let named = |entry: Entry<'a>| {
            let full_name = |name: &str| name.parse().or_else(|_| ServiceId::new(app, name)).ok();
            let fix = format!("use NAME or APP/NAME, each part {NAME_RULE}");
            let name = entry.parsed(|name| full_name(name).filter(|id| !id.is_function()), &fix)?;
            Some((name, Position::clone(&entry)))
        };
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
