//! A live view follows changes, and knows whether it is complete.

use std::cell::RefCell;
use std::collections::BTreeMap;

use tokio::sync::Notify;

use crate::capacity::{View, ViewKind};

#[derive(Default)]
pub struct LiveView {
    pub view: RefCell<View>,
    pub changed: Notify,
    /// Each kind that is needed has its state here. It is `None` until the kinds are known.
    kinds: RefCell<Option<BTreeMap<ViewKind, ListState>>>,
}

enum ListState {
    Awaited,
    Current,
    Failed(String),
}

impl LiveView {
    /// Sets a view that will not change.
    pub fn set_complete(&self, view: View) {
        self.view.replace(view);
        self.expect([]);
    }

    /// The view is not whole until each of these kinds has been read.
    pub fn expect(&self, kinds: impl IntoIterator<Item = ViewKind>) {
        self.kinds
            .replace(Some(kinds.into_iter().map(|kind| (kind, ListState::Awaited)).collect()));
        self.changed.notify_one();
    }

    /// Takes every object of one kind from a view that has only those.
    pub fn replace(&self, kind: ViewKind, listed: View) {
        self.view.borrow_mut().replace(kind, listed);
        self.set_list_state(kind, ListState::Current);
    }

    pub fn put(&self, kind: ViewKind, json: &str) {
        let has_changed = self.view.borrow_mut().put(kind, json);
        if has_changed {
            self.changed.notify_one();
        }
    }

    pub fn remove(&self, kind: ViewKind, json: &str) {
        self.view.borrow_mut().remove(kind, json);
        self.changed.notify_one();
    }

    /// The kind is not known until it is next replaced.
    pub fn fail(&self, kind: ViewKind, cause: String) {
        self.set_list_state(kind, ListState::Failed(cause));
    }

    /// Returns `None` until every kind has been asked for, and then an error for as long as one is not known.
    pub fn completeness(&self) -> Option<Result<(), String>> {
        let mut completeness = Ok(());
        for list_state in self.kinds.borrow().as_ref()?.values() {
            match list_state {
                ListState::Awaited => return None,
                ListState::Failed(cause) if completeness.is_ok() => {
                    completeness = Err(cause.clone())
                }
                ListState::Failed(_) | ListState::Current => {}
            }
        }
        Some(completeness)
    }

    fn set_list_state(&self, kind: ViewKind, list_state: ListState) {
        self.kinds.borrow_mut().get_or_insert_default().insert(kind, list_state);
        self.changed.notify_one();
    }
}
