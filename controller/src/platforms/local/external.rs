//! This is for a service at an `address`, which something other than Rouse runs.
//!
//! Its start command runs as any program does, but may exit. What makes it an instance is its record, which stays until
//! the stop command has run, so that a controller which dies in between leaves nothing running for good.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rouse_shared::config::{External, Release};
use rouse_shared::state_dir::StateDir;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::CancellationToken;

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
    let found =
        address.to_socket_addrs().ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
    external
        .socket_address()
        .or(found)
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
        let seconds = record.grace_seconds;
        let deadline = Instant::now() + Duration::from_secs(seconds.into());
        let launch = Launch::of_stop_command(self, record, state_dir);
        let mut probe = record.probe.clone();
        let record = record.clone();
        let mut child = unblock(move || launch.spawn_stop_command(&record)).await?;
        let mut tree =
            ProcessTree { group: Group::led_by(child.program_pid), shim: child.id(), cgroup: None };
        let exit = hurry.run_until_cancelled(timeout_at(deadline, child.program_exit())).await;
        let Some(Ok(status)) = exit else {
            tree.kill().await;
            child.reap().await;
            return Err(format!(
                "was killed, because it had not ended in time; it has {seconds} s"
            ));
        };
        tokio::spawn(child.reap());
        if let Some(status) = status.filter(|status| !status.success()) {
            return Err(format!("has failed with {status}; `rouse logs` has its output"));
        }
        let gone = async {
            while probe.ask(KNOCK_TIMEOUT).await.is_ok() {
                sleep(KNOCK_PERIOD).await;
            }
        };
        match hurry.run_until_cancelled(timeout_at(deadline, gone)).await {
            Some(Err(_)) => {
                Err(format!("has ended, but {seconds} s after it began the service still answers"))
            }
            _ => Ok(()),
        }
    }
}
