//! This logs and counts the planner's notes.

use rouse_shared::name::ServiceId;
use tracing::{debug, info, warn};

use crate::metrics::Metrics;
use crate::planner::Note;

pub fn log(metrics: &Metrics, service: &ServiceId, note: &Note) {
    let label = [service.label()];
    match note {
        Note::Waking { reason, .. } => {
            metrics.wakes.with_label_values(&label).inc();
            info!(%service, reason, "waking");
        }
        Note::Ready { instance, after } => {
            info!(%service, %instance, after_ms = after.as_millis() as u64, "ready");
        }
        Note::Proven(release) => info!(%service, %release, "release proven"),
        Note::RolledBack(release) => {
            warn!(%service, %release, "release failed on probation; going back to the last good one")
        }
        Note::Failed { message, retry_in } => {
            metrics.failures.with_label_values(&label).inc();
            warn!(%service, cause = message, retry_in_ms = retry_in.as_millis() as u64, "instance failed");
        }
        // Waiting for its pool is a function's everyday lot.
        Note::Obstructed { message } if service.is_function() => {
            debug!(%service, cause = message, "instance cannot start yet")
        }
        Note::Obstructed { message } => {
            warn!(%service, cause = message, "instance cannot start yet")
        }
        Note::Sleeping { reason } => {
            metrics.sleeps.with_label_values(&label).inc();
            info!(%service, reason, "sleeping");
        }
        Note::State(..) => {}
        Note::DrainLimit(instance) => {
            warn!(%service, %instance, "the drain limit has passed; stopping an instance that may have requests");
        }
    }
}
