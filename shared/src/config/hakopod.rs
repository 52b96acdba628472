//! These are Hakopod's defaults, where Rouse's differ. Each is part of a release, so they apply only on request.

use super::platform::Platform;
use super::pod::PodSettings;
use super::reader::Table;
use super::release::Release;

const GRACE_SECONDS: u32 = 30;

impl Release {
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
