//! This is for a service at an `address`, which something other than Rouse runs.
//!
//! Its start command runs as any program does, but may exit. What makes it an instance is its record, which stays until
//! the stop command has run, so that a controller which dies in between leaves nothing running for good.

use std::fs::File;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rouse_shared::config::{External, Release};
use rouse_shared::state_dir::StateDir;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::child::ShimChild;
use super::group::Group;
use super::launch::Launch;
use super::record::InstanceRecord;
use super::tree::ProcessTree;
use crate::task::unblock;

const KNOCK_PERIOD: Duration = Duration::from_millis(50);
const KNOCK_TIMEOUT: Duration = Duration::from_secs(1);

/// An instance is stopped as the release that started it says, whatever has become of the files.
#[derive(Clone, Serialize, Deserialize)]
pub struct StopCommand {
    pub release: Arc<Release>,
    pub secrets_dir: PathBuf,
}

/// Looks the host up, and so may block. A name with both kinds of address is reached by IPv4.
pub fn resolve(external: &External) -> Result<SocketAddr, String> {
    let External { address, .. } = external;
    let look_up = || address.to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6);
    external
        .socket_address()
        .or_else(look_up)
        .ok_or_else(|| format!("the host of {address} is not known; correct `address`"))
}

impl StopCommand {
    /// Runs the command, and waits until the service no longer answers. A wake would otherwise take the instance that
    /// is going for the one that is coming. The error is worded to follow "it".
    pub async fn run(
        self,
        record: &InstanceRecord,
        state_dir: &StateDir,
        hurry: &CancellationToken,
    ) -> Result<(), String> {
        let grace = Duration::from_secs(record.grace_seconds.into());
        let marker = record.stop_marker(state_dir);
        // An earlier controller has begun the command, unless it died just before. Running it again is the last resort.
        if unblock(move || marker.exists()).await {
            let waited = hurry.run_until_cancelled(timeout(grace, until_silent(record))).await;
            if !matches!(waited, Some(Err(_))) {
                return Ok(());
            }
        }
        let deadline = Instant::now() + grace;
        let launch = Launch::of_stop_command(self, record, state_dir);
        let own_record = record.clone();
        let child = unblock(move || {
            // Without the marker, the worst is that the command runs twice.
            let _ = File::create(own_record.stop_marker(&launch.state_dir));
            launch.spawn_stop_command(&own_record)
        });
        let child = child.await?;
        let finished = async {
            await_success(child, deadline).await?;
            let silent = timeout_at(deadline, until_silent(record)).await;
            silent
                .or(Err("has ended, but the service still answers after termination_grace_seconds"
                    .into()))
        };
        // A gateway that must exit at once leaves the command to finish by itself.
        hurry.run_until_cancelled(finished).await.unwrap_or(Ok(()))
    }
}

async fn await_success(mut child: ShimChild, deadline: Instant) -> Result<(), String> {
    let mut tree =
        ProcessTree { group: Group::led_by(child.program_pid), shim: child.id(), cgroup: None };
    let outcome = match timeout_at(deadline, child.program_exit()).await {
        Ok(Some(status)) if !status.success() => {
            Err(format!("has failed with {status}; `rouse logs` has its output"))
        }
        Ok(_) => Ok(()),
        Err(_) => {
            tree.kill().await;
            Err("was killed, because it had not ended within termination_grace_seconds".into())
        }
    };
    tokio::spawn(child.reap());
    outcome
}

async fn until_silent(record: &InstanceRecord) {
    let mut probe = record.probe.clone();
    while probe.ask(KNOCK_TIMEOUT).await.is_ok() {
        sleep(KNOCK_PERIOD).await;
    }
}
