//! This implements `rouse upgrade`, which has a running `rouse up` become the program that is now
//! at its path.

use std::io;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rouse_shared::state_dir::{Socket, StateDir};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use super::up::upgrade::{OUTCOME, UPGRADE, UpgradeResult};
use crate::args::GatewayArgs;
use crate::client::Client;
use crate::terminal;

const TIMEOUT: Duration = Duration::from_secs(120);

pub async fn run(config: &Path, gateway: &GatewayArgs) -> Result<()> {
    let state_dir = Client::locate(config, gateway)?.state_dir;
    let upgrade = async {
        let mut outcome = ask(&state_dir, UPGRADE).await.with_context(|| {
            format!(
                "no `rouse up` is running in {}; if the two parts are run apart, start \
                 `rouse controller --upgrade` and then `rouse proxy --upgrade`",
                state_dir.path().display()
            )
        })?;
        loop {
            if let Some(outcome) = outcome {
                return outcome.map_err(|message| anyhow!(message));
            }
            sleep(Duration::from_millis(10)).await;
            outcome = ask(&state_dir, OUTCOME).await.ok().flatten();
        }
    };
    timeout(TIMEOUT, upgrade).await.context("the gateway has not answered; see its log")??;
    terminal::say("Upgraded. The old proxy exits when its requests have ended.");
    Ok(())
}

async fn ask(state_dir: &StateDir, question: u8) -> io::Result<Option<UpgradeResult>> {
    let mut stream = state_dir.connect(Socket::Supervisor)?;
    let mut answer = Vec::new();
    stream.write_u8(question).await?;
    stream.read_to_end(&mut answer).await?;
    Ok(serde_json::from_slice(&answer).ok())
}
