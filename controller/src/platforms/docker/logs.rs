//! This reads what containers have printed. A container of Rouse's takes its output with it when it is removed, so the
//! end of that is first copied into the state directory.

use std::collections::HashMap;
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bollard::query_parameters::LogsOptions;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use jiff::Timestamp;
use parking_lot::Mutex;
use rouse_shared::name::ServiceId;
use rouse_shared::state_dir::{StateDir, create_private};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::engine::{CONFLICT, Engine, NOT_FOUND};
use super::shared::Shared;
use crate::api::{InstanceKind, LogQuery};
use crate::platform::environment::LAST_LINES;
use crate::platform::{InstanceList, Logs, output};
use crate::task::unblock;

const KEPT_LINES: u32 = 1000;
/// So much is kept of one container, and a file that has so much becomes the older one.
const KEPT_BYTES: usize = 1 << 20;
const LAST_BYTES: usize = 8 * 1024;
/// A logging driver that is stuck must not hold up the next start.
const READ_TIMEOUT: Duration = Duration::from_secs(2);
const POLL_PERIOD: Duration = Duration::from_millis(200);

/// There is something to read once the controller has taken over.
#[derive(Clone, Default)]
pub struct ContainerLogs(pub Arc<OnceLock<Arc<Shared>>>);

/// This says which of a container's output is read.
#[derive(Clone, Copy, Default)]
struct Selection {
    after: Option<Timestamp>,
    tail: Option<u32>,
    follow: bool,
}

/// Returns the last lines that a container has printed.
pub async fn last_output(engine: &Engine, container: &str) -> Vec<u8> {
    end_of(
        engine,
        container,
        Selection { tail: Some(LAST_LINES as u32), ..Selection::default() },
        LAST_BYTES,
    )
    .await
}

/// Copies the end of a container's output into the state directory.
pub async fn keep(engine: &Engine, container: &str, service: &ServiceId, state_dir: &StateDir) {
    let output = end_of(
        engine,
        container,
        Selection { tail: Some(KEPT_LINES), ..Selection::default() },
        KEPT_BYTES,
    )
    .await;
    let [older, current] = state_dir.output(service);
    let append = move || -> io::Result<()> {
        static APPENDING: Mutex<()> = Mutex::new(());
        let _turn = APPENDING.lock();
        if current.metadata().is_ok_and(|file| file.len() >= KEPT_BYTES as u64) {
            fs::rename(&current, older)?;
        }
        current.parent().map_or(Ok(()), create_private)?;
        OpenOptions::new().create(true).append(true).mode(0o600).open(current)?.write_all(&output)
    };
    if let Err(cause) = unblock(append).await {
        warn!(%service, %cause, "cannot keep a container's output in the state directory");
    }
}

async fn end_of(
    engine: &Engine,
    container: &str,
    selection: Selection,
    most_bytes: usize,
) -> Vec<u8> {
    let mut output = Vec::new();
    let read = lines(engine, container, selection).for_each(|(_, line)| {
        output.extend(line);
        if output.len() > 2 * most_bytes {
            output.drain(..output.len() - most_bytes);
        }
        std::future::ready(())
    });
    let _ = timeout(READ_TIMEOUT, read).await;
    output.split_off(output.len().saturating_sub(most_bytes))
}

/// Returns each line with its time. An error ends the lines with one of Rouse's own, unless the container is gone.
fn lines(
    engine: &Engine,
    container: &str,
    selection: Selection,
) -> impl Stream<Item = (Option<Timestamp>, Vec<u8>)> + use<> {
    let Selection { after, tail, follow } = selection;
    let options = LogsOptions {
        follow,
        stdout: true,
        stderr: true,
        timestamps: true,
        since: after.and_then(|after| after.as_second().try_into().ok()).unwrap_or(0),
        tail: tail.map_or("all".into(), |lines| lines.to_string()),
        until: 0,
    };
    let frames = engine.client().map(|client| client.logs(container, Some(options)).boxed());
    let lines = stream::iter(frames).flatten().scan(false, |has_failed, frame| {
        let line = match frame {
            _ if *has_failed => None,
            Ok(frame) => Some(without_time(&frame.into_bytes())),
            Err(bollard::errors::Error::DockerResponseServerError { status_code, message })
                if ![NOT_FOUND, CONFLICT].contains(&status_code) =>
            {
                *has_failed = true;
                Some((None, format!("rouse: no output of a container: {message}\n").into()))
            }
            Err(_) => None,
        };
        std::future::ready(line)
    });
    lines.filter(move |(at, _)| std::future::ready(at.is_none() || *at > after))
}

fn without_time(line: &[u8]) -> (Option<Timestamp>, Vec<u8>) {
    let mut parts = line.splitn(2, |&byte| byte == b' ');
    let at = parts.next().and_then(|text| str::from_utf8(text).ok()?.parse().ok());
    (at, parts.next().filter(|_| at.is_some()).unwrap_or(line).into())
}

impl Logs for ContainerLogs {
    fn instance_kind(&self) -> InstanceKind {
        InstanceKind::Container
    }

    fn read(
        &self,
        service: ServiceId,
        query: LogQuery,
        _: Box<dyn InstanceList>,
    ) -> Result<BoxStream<'static, Vec<u8>>, &'static str> {
        let shared = self.0.get().ok_or("the controller is still starting")?.clone();
        let (sender, mut received) = mpsc::channel(64);
        tokio::spawn(async move {
            tokio::select! {
                () = read_all(&shared, &service, query, &sender) => {}
                () = sender.closed() => {}
            }
        });
        Ok(stream::poll_fn(move |context| received.poll_recv(context)).boxed())
    }
}

/// Sends what has been kept, and then what the service's containers have.
async fn read_all(
    shared: &Shared,
    service: &ServiceId,
    query: LogQuery,
    sender: &mpsc::Sender<Vec<u8>>,
) {
    let catalog = shared.catalog();
    let containers = match catalog.borrowed.get(service) {
        Some(borrowed) => borrowed.containers.clone(),
        None => running(shared, service),
    };
    // Each container has the last word on its own output, and what has been kept makes up the rest of the tail.
    let mut read_up_to: HashMap<String, Option<Timestamp>> = HashMap::new();
    let selection = Selection { tail: query.tail, ..Selection::default() };
    let mut kept_lines = query.tail.map_or(usize::MAX, |lines| lines as usize);
    for container in containers.iter().filter(|_| query.tail.is_some()) {
        kept_lines =
            kept_lines.saturating_sub(lines(&shared.engine, container, selection).count().await);
    }
    let (own_service, state_dir) = (service.clone(), shared.state_dir.clone());
    let _ = sender
        .send(unblock(move || output::tail(&own_service, &state_dir, kept_lines)).await)
        .await;
    for container in containers {
        let began = Timestamp::now();
        let last = pass_on(lines(&shared.engine, &container, selection), sender).await;
        read_up_to.insert(container, last.or(query.tail.map(|_| began)));
    }
    if query.follow {
        follow(shared, service, read_up_to, sender).await;
    }
}

/// Sends what each of the service's containers prints after the time up to which it has been read. It never returns.
async fn follow(
    shared: &Shared,
    service: &ServiceId,
    mut read_up_to: HashMap<String, Option<Timestamp>>,
    sender: &mpsc::Sender<Vec<u8>>,
) {
    let mut followed = Vec::new();
    let mut readers = JoinSet::new();
    loop {
        for container in running(shared, service) {
            if !followed.contains(&container) {
                let after = read_up_to.get(&container).copied().flatten();
                let output = lines(
                    &shared.engine,
                    &container,
                    Selection { after, tail: None, follow: true },
                );
                let sender = sender.clone();
                followed.push(container.clone());
                readers.spawn(async move { (container, pass_on(output, &sender).await.or(after)) });
            }
        }
        sleep(POLL_PERIOD).await;
        while let Some(Ok((container, last))) = readers.try_join_next() {
            followed.retain(|other| *other != container);
            read_up_to.insert(container, last);
        }
    }
}

/// Returns the ids of the containers that a service's instances have. A function's are its pool's.
fn running(shared: &Shared, service: &ServiceId) -> Vec<String> {
    let registry = shared.registry.lock();
    let own =
        registry.controls.values().filter(|control| control.service.label() == service.label());
    own.filter_map(|control| control.container.lock().clone()).collect()
}

/// Returns the time of the last line.
async fn pass_on(
    lines: impl Stream<Item = (Option<Timestamp>, Vec<u8>)>,
    sender: &mpsc::Sender<Vec<u8>>,
) -> Option<Timestamp> {
    let mut lines = pin!(lines);
    let mut last = None;
    while let Some((at, line)) = lines.next().await {
        last = last.max(at);
        let _ = sender.send(line).await;
    }
    last
}
