//! `rouse up` becomes a new release by trying the program, and then executing it in its own place.
//!
//! Both the variable and the exchange on the socket are between releases, so they only ever gain fields.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rouse_shared::signals;
use rouse_shared::state_dir::{Socket, StateDir};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::mpsc::Sender;
use tokio::time::timeout;
use tracing::warn;

use super::child::Child;

/// This request is answered only if it fails. Otherwise the connection closes with the old release.
pub const UPGRADE: u8 = b'U';
/// This request asks how the last upgrade ended.
pub const OUTCOME: u8 = b'?';
const TIMEOUT: Duration = Duration::from_secs(20);

/// Either request is answered with this, as JSON.
pub type UpgradeResult = Result<(), String>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Upgrade {
    pub program: PathBuf,
    pub state_dir: StateDir,
    /// This is `None` in the trial.
    pub children: Option<Children>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Children {
    pub proxy: Option<Child>,
    pub controller: Option<Child>,
    pub retiring: Vec<Child>,
}

/// Someone is waiting for an upgrade, and the trial has passed.
pub struct UpgradeRequest(UnixStream, Upgrade);

impl Upgrade {
    pub const VARIABLE: &str = "ROUSE_SUCCESSION";
    /// A trial that passes prints this.
    pub const TRIAL_PASSED: &str = "ready to take over";

    pub fn receive() -> Result<Option<Self>> {
        let text = std::env::var(Self::VARIABLE).ok();
        text.map(|json| serde_json::from_str(&json))
            .transpose()
            .context("this release cannot take over from the running one; restart instead")
    }

    /// Answers `rouse upgrade` for as long as the process runs.
    pub async fn serve(self, last: UpgradeResult, requests: Sender<UpgradeRequest>) {
        let listening = self.state_dir.listen(Socket::Supervisor);
        let Ok(mut listener) = listening.inspect_err(|cause| warn!(%cause, "cannot listen in the state directory, so `rouse upgrade` will fail")) else { return };
        loop {
            let mut asker = listener.accept().await;
            match timeout(TIMEOUT, asker.read_u8()).await {
                Ok(Ok(UPGRADE)) => match self.run_trial().await {
                    Ok(()) => {
                        let _ = requests.send(UpgradeRequest(asker, self.clone())).await;
                    }
                    Err(error) => answer(asker, &Err(format!("{error:#}"))).await,
                },
                Ok(Ok(OUTCOME)) => answer(asker, &last).await,
                _ => {}
            }
        }
    }

    async fn run_trial(&self) -> Result<()> {
        let mut command = tokio::process::Command::from(self.command()?);
        let ended =
            timeout(TIMEOUT, command.stdin(Stdio::null()).kill_on_drop(true).output()).await;
        let name = self.program.display();
        let output = ended
            .context("the new program does not answer")?
            .with_context(|| format!("cannot run {name}"))?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.stdout.trim_ascii() == Self::TRIAL_PASSED.as_bytes(),
            "{name} would not take over, so nothing has changed\n{}",
            complaint.trim()
        );
        Ok(())
    }

    fn command(&self) -> Result<Command> {
        let mut command = Command::new(&self.program);
        command.args(std::env::args_os().skip(1)).env(Self::VARIABLE, serde_json::to_string(self)?);
        Ok(command)
    }
}

impl UpgradeRequest {
    /// Executes the new program, and returns only if that fails.
    pub async fn execute(self, children: Children) {
        let Self(asker, upgrade) = self;
        signals::block();
        let command = Upgrade { children: Some(children), ..upgrade }.command();
        let error = command.map_or_else(|error| error, |mut command| anyhow!(command.exec()));
        signals::unblock();
        answer(asker, &Err(format!("cannot run the new program: {error:#}"))).await;
    }
}

async fn answer(mut asker: UnixStream, outcome: &UpgradeResult) {
    let _ =
        timeout(TIMEOUT, asker.write_all(&serde_json::to_vec(outcome).unwrap_or_default())).await;
}
