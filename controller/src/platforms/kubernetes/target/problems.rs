//! This reports what keeps a workload from being scaled, to its operator and to the instances that
//! wait.

use super::{Prerequisites, Target};
use crate::planner::Obstacle;
use crate::platforms::kubernetes::api::ApiError;
use crate::platforms::kubernetes::notices::{Notice, Notices};
use crate::platforms::kubernetes::workload::{DELETES_CLAIMS, ObservedWorkload};

impl Target {
    /// Shows the worst problem, and returns why no pod is being made, if that is known.
    pub(super) fn report(
        &self,
        observed: Option<&ObservedWorkload>,
        prerequisites: &Prerequisites<'_>,
        notices: &Notices,
    ) -> Option<Obstacle> {
        let workload = &self.monitor_context.workload;
        if let Some(observed) = observed.filter(|observed| observed.deletes_claims) {
            let api_error =
                ApiError::refusal(format!("Rouse does not scale {workload}: {DELETES_CLAIMS}"));
            if self.warn(Some(api_error.message.clone())) {
                notices.record(workload, observed, Notice::refused(api_error.message.clone()));
            }
            return Some(api_error.obstacle());
        }
        let absence = (observed.is_none() && !self.is_owned).then(|| {
            ApiError::refusal(format!(
                "{workload} does not exist; create it, or correct `workload`"
            ))
        });
        let api_error = match prerequisites {
            Prerequisites::Pending(api_error) => *api_error,
            Prerequisites::Done => absence.as_ref().or(self.count.api_error.as_ref()),
        };
        if let Some(api_error) = api_error {
            self.warn(Some(api_error.message.clone()));
            return Some(api_error.obstacle());
        }
        let contention = self.contention();
        if self.warn(contention.clone())
            && let Some((observed, contention)) = observed.zip(contention)
        {
            notices.record(workload, observed, Notice::contention(contention));
        }
        let is_held_back = self.count.is_contested() && self.count.known() != Some(0);
        let held_back = || {
            Obstacle::transient("is not started yet, because something else sets the replica count")
        };
        observed?.obstacle.clone().or(is_held_back.then(held_back))
    }

    pub(super) fn warn(&self, warning: Option<String>) -> bool {
        self.monitor_context.handles.warnings.set(
            Some(&self.service),
            &self.monitor_context.workload.to_string(),
            warning,
        )
    }

    fn contention(&self) -> Option<String> {
        self.count.is_contested().then(|| {
            let other_writer = self.count.other_writer.as_ref().map_or(String::new(), |name| format!(" ({name:.64})"));
            format!(
                "something else{other_writer} keeps setting the replica count of {}, so Rouse changes it only now and then; \
                 remove `replicas` from its manifest, have the tool that applies it ignore /spec/replicas, or remove its autoscaler",
                self.monitor_context.workload,
            )
        })
    }
}
