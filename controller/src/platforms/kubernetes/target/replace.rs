//! This replaces pods that are stuck.
//!
//! A kubelet waits from ten seconds to five minutes before it tries a container or an image again, whatever has been
//! mended meanwhile and whoever is waiting. A new pod is tried at once, so Rouse evicts the old one on a back-off of its
//! own.

use std::time::Duration;

use tokio::time::Instant;
use tracing::info;

use super::Target;
use crate::backoff;
use crate::platforms::kubernetes::monitor::MonitorContext;

/// The first pause is enough to read a container's last lines.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A pod that has lasted this long was not part of a run of failures.
const FORGIVEN_AFTER: Duration = Duration::from_secs(60);
const ATTEMPTS_BEFORE_FATAL: u32 = 2;
const MOST_AT_ONCE: usize = 8;

#[derive(Default)]
pub struct Replacements {
    in_a_row: u32,
    last_at: Option<Instant>,
    due_at: Option<Instant>,
}

impl Replacements {
    /// Whoever asks has probably just mended what was wrong.
    pub fn hurry(&mut self) {
        self.due_at = self.due_at.map(|_| Instant::now());
    }

    pub fn have_failed(&self) -> bool {
        self.in_a_row >= ATTEMPTS_BEFORE_FATAL
    }

    fn schedule(&mut self, now: Instant) -> Instant {
        if self.due_at.is_none() && self.last_at.is_some_and(|at| now > at + FORGIVEN_AFTER) {
            self.in_a_row = 0;
        }
        let pause = backoff::doubled(FIRST_PAUSE, self.in_a_row, LONGEST_PAUSE);
        *self.due_at.get_or_insert(now + pause)
    }
}

impl Target {
    /// Evicts the stuck pods if that is due, and returns when it next may be.
    pub(super) fn replace_stuck_pods(&mut self, now: Instant) -> Option<Instant> {
        let is_serving = self.roster.wanted().any(|member| member.is_serving());
        if self.roster.members.is_empty() {
            self.replacements = Replacements::default();
        }
        // Someone else's pod is left to Kubernetes, and to whoever wants to inspect it, while another serves.
        let stuck = self
            .roster
            .wanted()
            .filter(|member| member.is_stuck() && (self.is_owned || !is_serving));
        let pods: Vec<_> =
            stuck.filter_map(|member| member.pod.clone()).take(MOST_AT_ONCE).collect();
        if pods.is_empty() {
            self.replacements.due_at = None;
            return None;
        }
        let due_at = self.replacements.schedule(now);
        if due_at > now {
            return Some(due_at);
        }
        let in_a_row = self.replacements.in_a_row + 1;
        self.replacements = Replacements { in_a_row, last_at: Some(now), due_at: None };
        for pod in pods {
            info!(service = %self.service, pod = pod.name, "replacing a pod that is stuck");
            let context = self.monitor_context.clone();
            tokio::spawn(async move {
                let MonitorContext { workload, handles, .. } = &*context;
                let api_error =
                    handles.api.evict(&workload.namespace, &pod.name, &pod.uid).await.err();
                let refusal =
                    api_error.filter(|error| error.is_refusal() && !error.is_about_deleted());
                let topic = format!("evictions in {}", workload.namespace);
                handles.warnings.set(None, &topic, refusal.map(|refusal| refusal.message));
            });
        }
        // A disruption budget may refuse the eviction.
        Some(self.replacements.schedule(now))
    }
}
