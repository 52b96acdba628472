//! This follows the engine's events, and notices when the engine goes away and when it is back.
//!
//! An event only says that a container is worth another look. What is true of it is always read from the engine, so a
//! missed or repeated event is harmless.

use std::collections::HashMap;
use std::pin::pin;
use std::time::Duration;

use bollard::Docker as Client;
use bollard::models::EventMessage;
use bollard::query_parameters::EventsOptions;
use futures_util::StreamExt;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::container::{Labels, Summary};
use super::engine::{self, Engine};

/// Every health check makes three further events, which are left out.
const ACTIONS: [&str; 9] =
    ["create", "start", "kill", "die", "pause", "unpause", "rename", "destroy", "health_status"];
/// A subscription may take effect after the list that follows it, so the engine is asked to repeat this much.
const OVERLAP_SECONDS: i64 = 2;
/// An engine that has vanished from the network closes nothing, so it is asked this often.
const PING_PERIOD: Duration = Duration::from_secs(15);
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

pub struct ContainerEvent {
    pub container: String,
    pub action: String,
    /// This is on the engine's clock.
    pub at: Timestamp,
    /// These are the container's labels, with its `name` and for a kill the `signal`.
    pub attributes: Labels,
}

pub enum EngineNews {
    Changed(ContainerEvent),
    /// This says why, with the fix.
    Away(String),
    /// Events may have been missed, so everything has to be listed again.
    Back,
}

/// Never returns.
pub async fn follow(engine: Engine, on_news: impl Fn(EngineNews)) {
    let mut pause = SHORTEST_PAUSE;
    loop {
        if let Some(client) = engine.client() {
            let began = Instant::now();
            let complaint = tokio::select! {
                complaint = pass_on(&client, &on_news) => complaint,
                () = until_silent(&client) => None,
            };
            if began.elapsed() > LONGEST_PAUSE {
                pause = SHORTEST_PAUSE;
            }
            if let Some(complaint) = complaint {
                engine.mark_away();
                on_news(EngineNews::Away(complaint));
                sleep(LONGEST_PAUSE).await;
            }
        }
        // A proxy before the socket may close a stream that is quiet, which is no outage if the engine answers.
        match engine.reconnect().await {
            Ok(_) => on_news(EngineNews::Back),
            Err(cause) => {
                engine.mark_away();
                on_news(EngineNews::Away(cause));
            }
        }
        sleep(pause).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

/// Returns when the stream ends, with a complaint if it was refused.
async fn pass_on(client: &Client, on_news: &impl Fn(EngineNews)) -> Option<String> {
    let filters = HashMap::from([
        ("type".into(), vec!["container".into()]),
        ("event".into(), ACTIONS.map(String::from).into()),
    ]);
    let since =
        Timestamp::now().as_second() - OVERLAP_SECONDS - LONGEST_PAUSE.as_secs().cast_signed();
    let options =
        EventsOptions { since: Some(since.to_string()), until: None, filters: Some(filters) };
    let mut events = pin!(client.events(Some(options)));
    loop {
        match events.next().await? {
            Ok(message) => on_news(EngineNews::Changed(message.into())),
            Err(bollard::errors::Error::DockerResponseServerError {
                status_code: status @ 400..500,
                ..
            }) => {
                return Some(format!(
                    "the Docker engine's events are refused with status {status}; allow them in the proxy before its socket"
                ));
            }
            Err(_) => return None,
        }
    }
}

async fn until_silent(client: &Client) {
    loop {
        sleep(PING_PERIOD).await;
        if !engine::answers(client).await {
            return;
        }
    }
}

impl ContainerEvent {
    pub fn summary(&self) -> Summary {
        let name = self.attributes.get("name").cloned().unwrap_or_default();
        Summary { id: self.container.clone(), name, labels: self.attributes.clone() }
    }
}

impl From<EventMessage> for ContainerEvent {
    fn from(message: EventMessage) -> Self {
        let actor = message.actor.unwrap_or_default();
        Self {
            container: actor.id.unwrap_or_default(),
            action: message.action.unwrap_or_default(),
            at: Timestamp::from_nanosecond(message.time_nano.unwrap_or_default().into())
                .unwrap_or_default(),
            attributes: actor.attributes.into_iter().flatten().collect(),
        }
    }
}
