//! This reports what keeps a workload from being scaled, to its operator and to the instances that
//! wait.

use super::{Groundwork, Target};
use crate::planner::Obstacle;
use crate::platforms::kubernetes::api::Fault;
use crate::platforms::kubernetes::notices::{Notice, Notices};
use crate::platforms::kubernetes::workload::{DELETES_CLAIMS, Seen};

impl Target {
    /// Shows the worst problem, and returns why no pod is being made, if that is known.
    pub(super) fn report(
        &self,
        seen: Option<&Seen>,
        groundwork: &Groundwork<'_>,
        notices: &Notices,
    ) -> Option<Obstacle> {
        let workload = &self.charge.workload;
        if let Some(seen) = seen.filter(|seen| seen.deletes_claims) {
            let fault =
                Fault::refusal(format!("Rouse does not scale {workload}: {DELETES_CLAIMS}"));
            if self.warn(Some(fault.message.clone())) {
                notices.record(workload, seen, Notice::refused(fault.message.clone()));
            }
            return Some(fault.obstacle());
        }
        let absence = (seen.is_none() && !self.is_owned).then(|| {
            Fault::refusal(format!("{workload} does not exist; create it, or correct `workload`"))
        });
        let fault = match groundwork {
            Groundwork::Pending(fault) => *fault,
            Groundwork::Done => absence.as_ref().or(self.count.fault.as_ref()),
        };
        if let Some(fault) = fault {
            self.warn(Some(fault.message.clone()));
            return Some(fault.obstacle());
        }
        let rivalry = self.rivalry();
        if self.warn(rivalry.clone())
            && let Some((seen, rivalry)) = seen.zip(rivalry)
        {
            notices.record(workload, seen, Notice::rivalry(rivalry));
        }
        let is_held_back = self.count.is_contested() && self.count.known() != Some(0);
        let held_back = || {
            Obstacle::passing("is not started yet, because something else sets the replica count")
        };
        seen?.obstacle.clone().or(is_held_back.then(held_back))
    }

    pub(super) fn warn(&self, warning: Option<String>) -> bool {
        self.charge.reach.warnings.set(
            Some(&self.service),
            &self.charge.workload.to_string(),
            warning,
        )
    }

    fn rivalry(&self) -> Option<String> {
        self.count.is_contested().then(|| {
            let rival = self.count.rival.as_ref().map_or(String::new(), |name| format!(" ({name:.64})"));
            format!(
                "something else{rival} keeps setting the replica count of {}, so Rouse changes it only now and then; \
                 remove `replicas` from its manifest, have the tool that applies it ignore /spec/replicas, or remove its autoscaler",
                self.charge.workload,
            )
        })
    }
}
