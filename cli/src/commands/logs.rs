//! This implements `rouse logs`. Local output is read from its files, so that works while the
//! gateway is down too.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, Write, stdout};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use http_body_util::BodyExt;
use rouse_controller::api::Status;
use rouse_shared::name::ServiceId;
use serde_json::json;

use crate::args::{Logs, Output};
use crate::client::{Client, resolve};
use crate::terminal;

const POLL: Duration = Duration::from_millis(100);

pub async fn run(config: &Path, options: &Logs) -> Result<()> {
    let client = Client::locate(config, &options.gateway)?;
    let status = client.status().await;
    let is_down = status.is_err();
    let known: Vec<ServiceId> = match status {
        Ok(status) if status.has_pods || status.has_containers => {
            return of_platform(&client, &status, options).await;
        }
        Ok(status) => status.names().cloned().collect(),
        Err(down) => Some(client.state_dir.stored_services()?)
            .filter(|stored| !stored.is_empty())
            .ok_or(down)?,
    };
    let [older, current] = client.state_dir.output(&resolve(&options.name, known.iter())?);
    let failed = || format!("cannot read {}", current.display());

    let mut followed = None;
    let mut kept = read_new(&older, &mut followed).with_context(failed)?;
    kept.extend(read_new(&current, &mut followed).with_context(failed)?);
    if is_down && kept.is_empty() {
        terminal::report_notice(
            "Rouse is not running and has kept no output of it; for a container, see `docker logs`",
        );
    }
    let lines: Vec<&[u8]> = kept.split_inclusive(|&byte| byte == b'\n').collect();
    let mut unprinted =
        lines[lines.len().saturating_sub(options.tail.unwrap_or(usize::MAX))..].concat();
    while print(&unprinted, options.format.output).is_ok() && options.follow {
        tokio::time::sleep(POLL).await;
        unprinted = read_new(&current, &mut followed).with_context(failed)?;
    }
    Ok(())
}

async fn of_platform(client: &Client, status: &Status, options: &Logs) -> Result<()> {
    let id = resolve(&options.name, status.names())?;
    if status.services.iter().any(|service| service.name == id && service.instances.is_empty())
        && status.has_pods
        && !options.follow
    {
        terminal::report_notice(&format!(
            "{id} has no pods, and a pod's output goes with it; --follow waits for the next"
        ));
    }
    let mut body = client.logs(&id, options.follow, options.tail).await?;
    let mut pending = Vec::new();
    while let Some(frame) = body.frame().await.transpose().context("the controller broke off")? {
        pending.extend(frame.into_data().unwrap_or_default());
        let whole_lines = pending.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        if print(pending.drain(..whole_lines).as_slice(), options.format.output).is_err() {
            return Ok(());
        }
    }
    let _ = print(&pending, options.format.output);
    Ok(())
}

fn print(text: &[u8], output: Output) -> io::Result<()> {
    let mut stdout = stdout().lock();
    match output {
        Output::Text => stdout.write_all(text)?,
        Output::Json => {
            for line in String::from_utf8_lossy(text).lines() {
                writeln!(stdout, "{}", json!({ "line": line }))?;
            }
        }
    }
    stdout.flush()
}

/// Returns what is new in the file that is being followed. If another is at `path` by now, that is followed
/// from here on, so a rotation loses nothing.
fn read_new(path: &Path, followed: &mut Option<File>) -> io::Result<Vec<u8>> {
    let mut next = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        file => Some(file?),
    };
    let mut bytes = Vec::new();
    if let Some(file) = followed {
        let metadata = file.metadata()?;
        // The file of a program without a shim is emptied rather than renamed.
        if metadata.len() < file.stream_position()? {
            file.rewind()?;
        }
        file.read_to_end(&mut bytes)?;
        next.take_if(|next| next.metadata().is_ok_and(|next| next.ino() == metadata.ino()));
    }
    if let Some(next) = next {
        followed.insert(next).read_to_end(&mut bytes)?;
    }
    Ok(bytes)
}
