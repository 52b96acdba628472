//! This writes a workload's scale, one step at a time.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use rouse_shared::config::WorkloadKind;
use serde_json::json;
use tokio::time::Instant;
use tracing::info;

use super::Target;
use super::roster::Exclusion;
use super::scale::{self, ScaleWrite};
use crate::platforms::kubernetes::api::{ApiError, Kind, Scope};
use crate::platforms::kubernetes::cache::Pods;
use crate::platforms::kubernetes::monitor::MonitorContext;
use crate::platforms::kubernetes::notices::Notice;
use crate::platforms::kubernetes::operator::OperatorInput;
use crate::platforms::kubernetes::pod::{DELETION_COST, ObservedPod};
use crate::platforms::kubernetes::workload::{self, ObservedWorkload};

/// After this long, a write whose effect has not been seen is taken not to have had it. That is
/// enough for another controller manager to take over from one that has died.
const EFFECT_TIMEOUT: Duration = Duration::from_secs(30);
const MARKS_AT_ONCE: usize = 8;

impl Target {
    /// Begins the next write, or returns when to try again if it is too soon.
    pub(super) fn write(
        &mut self,
        observed: &ObservedWorkload,
        pods: &Pods,
        may_grow: bool,
        now: Instant,
    ) -> Option<Instant> {
        let known = self.count.known()?;

        let is_in_doubt = self.count.is_in_doubt();
        let step = match self.rights.owners_size {
            Some(size) => scale::next_beside_owner(&self.roster, pods, known, is_in_doubt, size),
            None => scale::next(&self.roster, pods, known, is_in_doubt),
        };
        let Some(step) = step else {
            self.count.api_error = None;
            return None;
        };
        let is_repeat = matches!(step, ScaleWrite::Mark(..))
            && self.last_step.as_ref().is_some_and(|(last, _)| *last == step);
        if is_repeat
            || (!may_grow && matches!(step, ScaleWrite::Scale(replicas, _) if replicas > known))
        {
            return None;
        }
        let is_lowering = matches!(step, ScaleWrite::Scale(replicas, _) if replicas < known);
        if is_lowering && self.rights.must_not_shrink {
            return None;
        }
        let filled_by = self.filling_since.filter(|_| is_lowering).map(|at| at + EFFECT_TIMEOUT);
        let free_at = self.count.free_at(now)?.max(filled_by.unwrap_or(now));
        if free_at > now {
            return Some(free_at);
        }
        self.count.begin(match &step {
            ScaleWrite::Mark(..) => None,
            ScaleWrite::Scale(replicas, scaled_away) => {
                let leaving = Vec::from_iter(scaled_away.iter().map(|pod| pod.name.as_str())).join(" ");
                info!(service = %self.service, from = known, to = replicas, leaving, "setting the replica count");
                self.roster.mark_scaled_away(scaled_away);
                Some(*replicas)
            }
        });
        self.last_step = Some((step.clone(), now));
        let monitor_context = self.monitor_context.clone();
        // The watch lags, so a StatefulSet may have begun to delete its claims since it was seen.
        let may_lose_claims =
            is_lowering && monitor_context.workload.kind == WorkloadKind::StatefulSet;
        let required_version = may_lose_claims.then_some(observed.version);
        tokio::spawn(async move {
            let outcome = apply(&step, required_version, &monitor_context).await;
            monitor_context
                .handles
                .operator
                .send(OperatorInput::Written(monitor_context.workload.clone(), outcome));
        });
        None
    }

    /// Takes the answer to a write, and returns what is now to be announced.
    pub fn written(&mut self, outcome: Result<Option<(u32, u64)>, ApiError>) -> Option<Notice> {
        let is_done = matches!(outcome, Ok(Some(_)));
        if outcome.as_ref().is_err_and(ApiError::had_no_effect) {
            self.forget_last_step();
        }
        self.last_step = self
            .last_step
            .take()
            .filter(|_| outcome.is_ok())
            .map(|(step, _)| (step, Instant::now()));
        self.count.finish(outcome, Instant::now());
        let is_asleep = self.count.known() == Some(0);
        self.announcement.take_if(|notice| is_done && notice.is_of_sleep() == is_asleep)
    }

    /// A count that was lowered by someone else, such as the last owner, may have yet to take effect.
    pub(super) fn expect_deletions(&mut self, pods: &Pods, now: Instant) {
        let scaled_away = self.roster.excess(pods);
        self.roster.mark_scaled_away(&scaled_away);
        self.last_step =
            self.count.known().map(|replicas| (ScaleWrite::Scale(replicas, scaled_away), now));
    }

    /// Returns when the last write will be overdue, if its effect is still awaited.
    pub(super) fn overdue_at(&self) -> Option<Instant> {
        let (step, at) = self.last_step.as_ref().filter(|_| !self.count.is_in_doubt())?;
        let is_awaited = matches!(step, ScaleWrite::Mark(..))
            || self.roster.excluded.values().any(|exclusion| *exclusion == Exclusion::ScaledAway);
        is_awaited.then(|| *at + EFFECT_TIMEOUT)
    }

    /// The last write has been undone, or came to nothing.
    pub(super) fn forget_last_step(&mut self) {
        self.last_step = None;
        self.roster.excluded.retain(|_, exclusion| *exclusion != Exclusion::ScaledAway);
    }
}

/// Returns the count and version that a change of scale was answered with. With `required_version`,
/// the scale is changed only if nothing else about the workload has changed since that version.
async fn apply(
    step: &ScaleWrite,
    required_version: Option<u64>,
    MonitorContext { workload, handles, .. }: &MonitorContext,
) -> Result<Option<(u32, u64)>, ApiError> {
    match step {
        ScaleWrite::Scale(replicas, _) => {
            let scope = Scope::of(workload.kind.into(), &workload.namespace).under("scale");
            let mut patch = json!({ "spec": { "replicas": replicas } });
            if let Some(version) = required_version {
                patch["metadata"] = json!({ "resourceVersion": version.to_string() });
            }
            let scale = handles.api.merge(scope, &workload.name, &patch).await?;
            Ok(Some((*replicas, workload::version(&scale.metadata))))
        }
        ScaleWrite::Mark(pods, cost) => {
            let mark = async |pod: &Arc<ObservedPod>| {
                let patch =
                    json!({ "metadata": { "annotations": { DELETION_COST: cost.to_string() } } });
                match handles
                    .api
                    .merge(Scope::of(Kind::Pod, &workload.namespace), &pod.name, &patch)
                    .await
                {
                    Err(api_error) if api_error.code != 404 => Err(api_error),
                    _ => Ok(()),
                }
            };
            for some in pods.chunks(MARKS_AT_ONCE) {
                try_join_all(some.iter().map(&mark)).await?;
            }
            Ok(None)
        }
    }
}
