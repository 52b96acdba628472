//! This keeps the Functions of a real cluster at their ceilings, for one cycle or continuously.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use kube::config::{KubeConfigOptions, Kubeconfig};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

pub use super::room::Pace;

use super::api::{self, Api, ApiError, Scope};
use super::lease::Lease;
use super::room::ClusterRoom;
use crate::allocator::{LiveView, RoomSource};
use crate::capacity::{CeilingResult, Settings, ViewKind, calculate};
use crate::warnings::Warnings;

/// Changes come in bursts, which one cycle should take together.
const BEFORE_CYCLE: Duration = Duration::from_millis(100);
const BETWEEN_CYCLES: Duration = Duration::from_millis(700);
const BETWEEN_WRITES: Duration = Duration::from_millis(20);

pub enum Credentials {
    InCluster,
    /// Each `None` stands for kubectl's default.
    Kubeconfig {
        path: Option<PathBuf>,
        context: Option<String>,
    },
}

/// A marker is a file whose age a probe reads.
#[derive(Clone, Copy)]
pub enum Marker {
    /// A cycle had no errors.
    Ready,
    /// A cycle ended.
    Live,
}

pub struct CeilingWriter {
    client: kube::Client,
    settings: Settings,
    pace: Pace,
    source: ClusterRoom,
    room: LiveView,
}

impl CeilingWriter {
    pub async fn open(
        credentials: Credentials,
        settings: Settings,
        pace: Pace,
    ) -> Result<Self, String> {
        let unusable = |cause: &dyn std::fmt::Display| {
            format!(
                "cannot use the Kubernetes credentials: {cause}; give --kubeconfig, or --in-cluster in a pod"
            )
        };
        let config = match credentials {
            Credentials::InCluster => {
                kube::Config::incluster().map_err(|error| unusable(&error))?
            }
            Credentials::Kubeconfig { path, context } => {
                let file = path
                    .map_or_else(Kubeconfig::read, Kubeconfig::read_from)
                    .map_err(|error| unusable(&error))?;
                let options = KubeConfigOptions { context, ..KubeConfigOptions::default() };
                kube::Config::from_custom_kubeconfig(file, &options)
                    .await
                    .map_err(|error| unusable(&error))?
            }
        };
        let client = super::client::from_config(config).map_err(|error| unusable(&error))?;
        let source =
            ClusterRoom { client: client.clone(), pace, functions: Some(settings.selection()) };
        Ok(Self { client, settings, pace, source, room: LiveView::default() })
    }

    /// Runs one cycle, which takes no Lease. A write that fails becomes its Function's error.
    pub async fn once(&self) -> Result<BTreeMap<String, CeilingResult>, String> {
        self.source
            .read_once(self.settings.model, &self.room)
            .await
            .map_err(|api_error| api_error.message)?;
        let mut results = calculate(&self.room.view.borrow(), &self.settings);
        self.write(&Api::without_lease(self.client.clone()), &mut results, Duration::ZERO, |_| {})
            .await;
        Ok(results)
    }

    /// Runs until `stop`. Every copy calculates, and the one that has the Lease writes.
    pub async fn keep(&self, directory: &Path, stop: &CancellationToken) -> io::Result<()> {
        fs::create_dir_all(directory)?;
        for marker in [Marker::Ready, Marker::Live] {
            fs::remove_file(marker.path(directory)).or_else(|error| {
                if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) }
            })?;
        }
        let room = &self.room;
        let selection = self.settings.selection();
        let mut lease = Lease::among_copies(
            self.client.clone(),
            "rouse-capacity",
            &selection,
            Warnings::default(),
        );
        let leased = Api::new(self.client.clone(), lease.term());
        let (may_elect, api) = match lease.check_access().await {
            Err(ApiError { code: 403, message, .. }) => {
                warn!("{message}. Until then no writer is elected, so run only one copy");
                (false, Api::without_lease(self.client.clone()))
            }
            _ => (true, leased),
        };
        let elect = async {
            while may_elect && !stop.is_cancelled() {
                lease.acquire().await;
                room.changed.notify_one();
                warn!("{}; this copy no longer writes", lease.keep().await);
            }
        };
        let cycle = async {
            loop {
                let _ = timeout(self.pace.interval, room.changed.notified()).await;
                sleep(BEFORE_CYCLE).await;
                let began = Instant::now();
                if let Some(completeness) = room.completeness() {
                    let is_whole = completeness
                        .inspect_err(|cause| {
                            error!(cause, "part of the cluster is not known, so nothing is changed")
                        })
                        .is_ok();
                    let is_clean = is_whole && self.cycle(&api).await;
                    for marker in
                        [Marker::Live].into_iter().chain(is_clean.then_some(Marker::Ready))
                    {
                        fs::write(marker.path(directory), "\n").unwrap_or_else(
                            |cause| error!(%cause, "cannot write in the state directory"),
                        );
                    }
                    sleep_until(began + BETWEEN_CYCLES).await;
                }
            }
        };
        let follow = self.source.follow(self.settings.model, room);
        stop.run_until_cancelled(async { tokio::join!(elect, follow, cycle) }).await;
        let _ = timeout(self.pace.request_timeout, lease.release()).await;
        Ok(())
    }

    /// Runs one cycle, and says whether it had no errors.
    async fn cycle(&self, api: &Api) -> bool {
        let mut results = calculate(&self.room.view.borrow(), &self.settings);
        if api.may_write() {
            // The answer is taken at once, or the next cycle would write the same with a stale version.
            self.write(api, &mut results, BETWEEN_WRITES, |function| {
                self.room.view.borrow_mut().put(ViewKind::Function, function);
            })
            .await;
        }
        for cause in results.values().filter_map(|result| result.as_ref().err()) {
            error!("{cause}");
        }
        results.values().all(Result::is_ok)
    }

    async fn write(
        &self,
        api: &Api,
        results: &mut BTreeMap<String, CeilingResult>,
        pause: Duration,
        written: impl Fn(&str),
    ) {
        for (function, result) in results {
            let Some((ceiling, patch)) =
                result.as_ref().ok().and_then(|ceiling| Some((ceiling, ceiling.patch.as_ref()?)))
            else {
                continue;
            };
            let (namespace, name) = function.split_once('/').unwrap_or_default();
            let write = api.merge(Scope::of(api::Kind::Function, namespace), name, patch);
            match timeout(self.pace.request_timeout, write)
                .await
                .unwrap_or(Err(ApiError::transient("the write was not answered in time")))
            {
                Ok(object) => {
                    info!(
                        function,
                        from = ceiling.current,
                        to = ceiling.max_scale,
                        bound_by = ceiling.bound_by,
                        "MaxScale written"
                    );
                    written(&serde_json::to_string(&object).unwrap_or_default());
                }
                Err(ApiError { code: 409, .. }) => {
                    *result = Err(format!(
                        "Function {function}: it changed after it was read (409); the next cycle tries again"
                    ))
                }
                Err(api_error) => {
                    *result = Err(format!("Function {function}: {}", api_error.message))
                }
            }
            if !pause.is_zero() {
                sleep(pause).await;
            }
        }
    }
}

impl Marker {
    /// Says whether the marker is recent. One from the future is not.
    pub fn is_fresh(self, directory: &Path, max_age: Duration) -> bool {
        let written = fs::metadata(self.path(directory)).and_then(|metadata| metadata.modified());
        written.is_ok_and(|at| SystemTime::now().duration_since(at).is_ok_and(|age| age <= max_age))
    }

    fn path(self, directory: &Path) -> PathBuf {
        directory.join(match self {
            Self::Ready => "ready",
            Self::Live => "live",
        })
    }
}
