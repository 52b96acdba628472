//! These are Hakopod's keys that mean nothing to Rouse, and its defaults where Rouse's differ.

use super::platform::Platform;
use super::pod::PodSettings;
use super::reader::{Entry, Table};
use super::release::Release;
use super::setting::{Key, Shape};

const GRACE_SECONDS: u32 = 30;

pub(super) fn key_without_effect(name: &'static str) -> Key {
    Key::new(name, "This key of Hakopod's has no effect.", Shape::Ignored)
}

pub(super) fn note_without_effect(entry: Entry<'_>) {
    entry.notice("has no effect in Rouse", "it can stay, for Hakopod");
}

impl Release {
    /// Each of these defaults is part of a release, so they apply only on request.
    pub(super) fn apply_hakopod_defaults(&mut self, table: &Table<'_>, platform: &Platform) {
        if self.is_borrowed() {
            return;
        }
        if self.termination_grace_seconds.is_none() {
            self.termination_grace_seconds = Some(self.grace_seconds().max(GRACE_SECONDS));
        }
        let Some(pod) = &mut self.pod else { return };
        if PodSettings::run_as_group(table).is_none_or(|entry| entry.is_zero()) {
            pod.run_as_group = pod.run_as_user;
        }
        if PodSettings::fs_group(table).is_none_or(|entry| entry.is_zero()) {
            pod.fs_group = pod.run_as_user;
        }
        pod.has_only_public_egress = matches!(platform, Platform::Kubernetes(_));
    }
}
