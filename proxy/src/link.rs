//! This is the proxy's end of the link. While it is down, the proxy serves from its last snapshots.

use std::collections::HashSet;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use rouse_shared::link::{BEAT_PERIOD, Codec, Down, Hello, LinkError, REPORT_PERIOD, Up};
use rouse_shared::name::ServiceId;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::codec::Framed;
use tracing::{info, warn};

use crate::admission::{ReportTrigger, Service};
use crate::clock;
use crate::policy::Gateway;
use crate::ports::Ports;

const LONGEST_RECONNECT_PAUSE: Duration = Duration::from_millis(100);

pub struct Link {
    gateway: &'static Gateway,
    /// A proxy without sockets has none.
    ports: Option<Ports>,
    report_requests: UnboundedReceiver<(ReportTrigger, Arc<Service>)>,
    /// These services are in the next periodic report.
    due: Vec<Arc<Service>>,
    due_at: Instant,
    /// The controller at the other end wants to hear of refusals.
    reports_refusals: bool,
}

type Frames<S> = Framed<S, Codec<Down>>;

impl Link {
    pub fn new(
        gateway: &'static Gateway,
        ports: Option<Ports>,
        report_requests: UnboundedReceiver<(ReportTrigger, Arc<Service>)>,
    ) -> Self {
        Self {
            gateway,
            ports,
            report_requests,
            due: Vec::new(),
            due_at: Instant::now(),
            reports_refusals: false,
        }
    }

    /// Connects, and connects again, for as long as the process runs. `state_dir` is only for the log.
    pub async fn run<S: AsyncRead + AsyncWrite + Unpin>(
        mut self,
        connect: impl Fn() -> io::Result<S>,
        state_dir: &Path,
    ) {
        let mut pause = Duration::from_millis(1);
        let mut complaint = String::new();
        loop {
            let (cause, was_up) = match connect() {
                Ok(stream) => {
                    let ended = self.serve_connection(Framed::new(stream, Codec::default())).await;
                    let cause = ended
                        .map_or_else(|error| error.to_string(), |()| "it closed the link".into());
                    (cause, self.gateway.metrics.link_up.get() == 1)
                }
                Err(error) => (error.to_string(), false),
            };
            self.gateway.metrics.link_up.set(0);
            if was_up {
                warn!(%cause, "lost the controller; serving from the last snapshots");
                pause = Duration::from_millis(1);
                complaint.clear();
            } else if pause == LONGEST_RECONNECT_PAUSE && complaint != cause {
                warn!(%cause, state_dir = %state_dir.display(), "waiting for the controller");
                complaint = cause;
            }
            sleep(pause).await;
            pause = (pause * 2).min(LONGEST_RECONNECT_PAUSE);
        }
    }

    async fn serve_connection(
        &mut self,
        mut frames: Frames<impl AsyncRead + AsyncWrite + Unpin>,
    ) -> Result<(), LinkError> {
        let Gateway { peer_proxies, metrics, .. } = self.gateway;
        let said_at = clock::now();
        let mut told_draining = self.gateway.is_draining();
        let holdings =
            self.gateway.services().iter().flat_map(|service| service.holdings()).collect();
        let hello = Hello {
            proxy: peer_proxies.own,
            is_draining: told_draining,
            roster: peer_proxies.roster(),
            holdings,
        };
        frames.send(Up::Hello(hello)).await?;

        // The services so far, until `Synced`. No report is made before that, because a generation in
        // force may be a previous controller's. Every snapshot has its service reported, so outstanding
        // demand is then repeated by itself.
        let mut syncing = Some(HashSet::new());
        let mut beat_at = Instant::now();
        loop {
            let is_synced = syncing.is_none();
            tokio::select! {
                // What comes at a set time is first, so that no flood of messages can keep it waiting.
                biased;
                () = sleep_until(self.due_at), if is_synced && !self.due.is_empty() => {
                    let due = std::mem::take(&mut self.due);
                    self.report(ReportTrigger::Soon, due, &mut frames).await?;
                }
                // Also while it syncs: a large state can take a starved proxy longer than `SILENCE`.
                () = sleep_until(beat_at) => {
                    beat_at = Instant::now() + BEAT_PERIOD;
                    if is_synced && let served = self.gateway.recent.take() && !served.is_empty() {
                        frames.feed(Up::Served(served)).await?;
                    }
                    if is_synced && self.reports_refusals && let refused = self.gateway.refusals.take() && !refused.is_empty() {
                        frames.feed(Up::Refused(refused)).await?;
                    }
                    frames.send(Up::Beat(clock::now())).await?;
                }
                _ = self.gateway.drain.wait(), if !told_draining => {
                    told_draining = true;
                    frames.send(Up::Draining).await?;
                }
                message = frames.next() => match message.transpose()? {
                    Some(Down::Synced) => if let Some(current) = syncing.take() {
                        self.gateway.finish_sync(&current);
                        self.ports.iter().for_each(Ports::finish_sync);
                        peer_proxies.note_answer(said_at);
                        metrics.link_up.set(1);
                        info!(services = current.len(), "connected to the controller");
                        frames.send(Up::Synced).await?;
                    },
                    Some(message) => {
                        if let (Down::Snapshot(snapshot), Some(current)) = (&message, &mut syncing) {
                            current.insert(snapshot.service.clone());
                        }
                        self.apply(message, is_synced);
                    }
                    None => return Ok(()),
                },
                Some(first) = self.report_requests.recv(), if is_synced => self.on_report_request(first, &mut frames).await?,
            }
        }
    }

    fn apply(&mut self, message: Down, is_synced: bool) {
        match message {
            Down::Roster(roster) => self.gateway.peer_proxies.set_roster(roster),
            Down::Limits(settings) => {
                self.reports_refusals = settings.takes_refusals;
                self.gateway.set_limits(settings.limits);
            }
            Down::Pools(pools) => {
                if let Some(functions) = &self.gateway.functions {
                    functions.serve_pools(pools);
                }
            }
            Down::Snapshot(snapshot) => {
                let service = snapshot.service.clone();
                let ends_change = is_synced && !snapshot.is_followed;
                self.gateway.apply(*snapshot, ends_change);
                self.follow_port(&service);
            }
            Down::Removed(service) => {
                self.gateway.remove(&service);
                self.follow_port(&service);
            }
            Down::Beat(said_at) => self.gateway.peer_proxies.note_answer(said_at),
            Down::Synced => {}
        }
    }

    fn follow_port(&self, service: &ServiceId) {
        if let Some(ports) = &self.ports {
            ports.follow(service);
        }
    }

    /// Takes every request for a report that is waiting, so that a burst leaves in one write.
    async fn on_report_request(
        &mut self,
        first: (ReportTrigger, Arc<Service>),
        frames: &mut Frames<impl AsyncRead + AsyncWrite + Unpin>,
    ) -> Result<(), LinkError> {
        let waiting = self.report_requests.len();
        let rest = std::iter::from_fn(|| self.report_requests.try_recv().ok()).take(waiting);
        let (now, soon): (Vec<_>, Vec<_>) = std::iter::once(first)
            .chain(rest)
            .partition(|(trigger, _)| *trigger == ReportTrigger::Now);
        if self.due.is_empty() {
            self.due_at = Instant::now() + REPORT_PERIOD;
        }
        self.due.extend(soon.into_iter().map(|(_, service)| service));
        self.report(ReportTrigger::Now, now.into_iter().map(|(_, service)| service), frames).await
    }

    /// A service that is gone says nothing more: its generation may be another controller's, and
    /// its name may already be another service's.
    async fn report(
        &self,
        trigger: ReportTrigger,
        services: impl IntoIterator<Item = Arc<Service>>,
        frames: &mut Frames<impl AsyncRead + AsyncWrite + Unpin>,
    ) -> Result<(), LinkError> {
        // All are made first. Making one is what lets its service ask again, and that must happen
        // even if the link breaks halfway.
        let current = services.into_iter().filter(|service| self.gateway.has(service));
        for message in
            current.map(|service| Up::Demand(service.demand(trigger))).collect::<Vec<_>>()
        {
            frames.feed(message).await?;
        }
        SinkExt::<Up>::flush(frames).await
    }
}
