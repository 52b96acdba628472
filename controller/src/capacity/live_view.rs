//! A live view follows changes, and knows whether it is complete.

use std::cell::RefCell;
use std::collections::BTreeMap;

use tokio::sync::Notify;

use super::view::{Kind, View};

#[derive(Default)]
pub struct LiveView {
    pub view: RefCell<View>,
    pub changed: Notify,
    /// Each kind that is needed has its state here. It is `None` until the kinds are known.
    kinds: RefCell<Option<BTreeMap<Kind, Reading>>>,
}

enum Reading {
    Awaited,
    Current,
    Failed(String),
}

impl LiveView {
    /// Sets a view that will not change.
    pub fn set_whole(&self, view: View) {
        self.view.replace(view);
        self.expect([]);
    }

    /// The view is not whole until each of these kinds has been read.
    pub fn expect(&self, kinds: impl IntoIterator<Item = Kind>) {
        self.kinds.replace(Some(kinds.into_iter().map(|kind| (kind, Reading::Awaited)).collect()));
        self.changed.notify_one();
    }

    /// Takes every object of one kind from a view that has only those.
    pub fn replace(&self, kind: Kind, listed: View) {
        self.view.borrow_mut().replace(kind, listed);
        self.set_reading(kind, Reading::Current);
    }

    pub fn put(&self, kind: Kind, json: &str) {
        let has_changed = self.view.borrow_mut().put(kind, json);
        if has_changed {
            self.changed.notify_one();
        }
    }

    pub fn remove(&self, kind: Kind, json: &str) {
        self.view.borrow_mut().remove(kind, json);
        self.changed.notify_one();
    }

    /// The kind is not known until it is next replaced.
    pub fn fail(&self, kind: Kind, cause: String) {
        self.set_reading(kind, Reading::Failed(cause));
    }

    /// Returns `None` until every kind has been asked for, and then an error for as long as one is not known.
    pub fn wholeness(&self) -> Option<Result<(), String>> {
        let mut wholeness = Ok(());
        for reading in self.kinds.borrow().as_ref()?.values() {
            match reading {
                Reading::Awaited => return None,
                Reading::Failed(cause) if wholeness.is_ok() => wholeness = Err(cause.clone()),
                Reading::Failed(_) | Reading::Current => {}
            }
        }
        Some(wholeness)
    }

    fn set_reading(&self, kind: Kind, reading: Reading) {
        self.kinds.borrow_mut().get_or_insert_default().insert(kind, reading);
        self.changed.notify_one();
    }
}
