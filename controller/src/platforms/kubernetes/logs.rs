//! This reads what pods have printed, as the kubelet keeps it.

use std::collections::HashSet;

use std::pin::pin;
use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use futures_util::{AsyncBufReadExt, AsyncReadExt, StreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::api::LogParams;
use rouse_shared::name::ServiceId;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::Handles;
use super::api::{Api, ApiError, Kind, Scope};
use crate::api::{InstanceKind, LogQuery};
use crate::planner::{Event, Placement};
use crate::platform::environment::LAST_LINES;
use crate::platform::{InstanceList, Logs};

const LAST_BYTES: i64 = 64 * 1024;
/// A longer line is passed on in pieces, between which another pod's may come.
const LINE_BYTES: u64 = 64 * 1024;
const POLL: Duration = Duration::from_millis(200);

/// Tells the planner how a container that has exited ended its output, if that can be read.
pub(super) fn report_last_lines(handles: Handles, service: ServiceId, placement: Placement) {
    tokio::spawn(async move {
        // `previous` is refused until the kubelet has moved on from the exit.
        for previous in [true, false] {
            let params = LogParams {
                previous,
                tail_lines: Some(LAST_LINES as i64),
                limit_bytes: Some(LAST_BYTES),
                ..params(&placement)
            };
            let pods = pods(&handles.api, &placement);
            if let Ok(text) = handles
                .api
                .read("get", scope(&placement), pods.logs(&placement.name, &params))
                .await
            {
                return handles
                    .inbox
                    .send(Event::LastLines(service, text.lines().map(String::from).collect()));
            }
        }
    });
}

impl Logs for Api {
    fn instance_kind(&self) -> InstanceKind {
        InstanceKind::Pod
    }

    fn read(
        &self,
        _: ServiceId,
        query: LogQuery,
        instances: Box<dyn InstanceList>,
    ) -> Result<BoxStream<'static, Vec<u8>>, &'static str> {
        let (lines, mut received) = mpsc::channel(64);
        tokio::spawn(read_all(self.clone(), query, instances, lines));
        Ok(stream::poll_fn(move |context| received.poll_recv(context)).boxed())
    }
}

/// Sends the output of a service's pods, in whole lines. Following takes in each new instance, and goes
/// on until nobody listens.
async fn read_all(
    api: Api,
    query: LogQuery,
    instances: Box<dyn InstanceList>,
    lines: mpsc::Sender<Vec<u8>>,
) {
    let mut opened = HashSet::new();
    let mut readers = JoinSet::new();
    let mut tail = query.tail;
    while !lines.is_closed()
        && let Some(launched) = instances.launched().await
    {
        for (instance, placement) in launched {
            let is_new = opened.insert(instance);
            if !is_new {
                continue;
            }
            let params = LogParams {
                follow: query.follow,
                tail_lines: tail.map(i64::from),
                ..params(&placement)
            };
            readers.spawn(read(api.clone(), placement, params, lines.clone()));
            if !query.follow {
                readers.join_next().await;
            }
        }
        if !query.follow {
            break;
        }
        tail = None;
        while readers.try_join_next().is_some() {}
        tokio::time::sleep(POLL).await;
    }
}

async fn read(api: Api, placement: Placement, params: LogParams, lines: mpsc::Sender<Vec<u8>>) {
    let pods = pods(&api, &placement);
    let mut output = pin!(loop {
        match api.read("get", scope(&placement), pods.log_stream(&placement.name, &params)).await {
            Ok(output) => break output,
            // Its container has not started.
            Err(ApiError { code: 400, .. }) if params.follow => tokio::time::sleep(5 * POLL).await,
            Err(ApiError { code: 400 | 404, .. }) => return,
            Err(ApiError { message, .. }) => {
                let line = format!("rouse: no output of {}: {message}\n", placement.name);
                let _ = lines.send(line.into()).await;
                return;
            }
        }
    });
    loop {
        let mut line = Vec::new();
        let length = output.as_mut().take(LINE_BYTES).read_until(b'\n', &mut line).await;
        if !matches!(length, Ok(1..)) || lines.send(line).await.is_err() {
            return;
        }
    }
}

fn pods(api: &Api, placement: &Placement) -> kube::Api<Pod> {
    kube::Api::namespaced(api.client.clone(), &placement.namespace)
}

fn scope(placement: &Placement) -> Scope<'_> {
    Scope::of(Kind::Pod, &placement.namespace).under("log")
}

fn params(placement: &Placement) -> LogParams {
    LogParams { container: Some(placement.container.clone()), ..LogParams::default() }
}
