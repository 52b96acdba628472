//! Every call to the Docker engine passes through here, so that an engine which is away is not taken for one that
//! has said no.

use std::error::Error as _;
use std::sync::Arc;
use std::time::Duration;

use bollard::Docker as Client;
use bollard::errors::Error;
use bollard::query_parameters::{ListContainersOptions, StopContainerOptions};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::container::{Container, Summary};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_PERIOD: Duration = Duration::from_millis(250);
/// The engine answers a stop only when the container has ended, and may take this long beyond its grace period.
const STOP_MARGIN: Duration = Duration::from_secs(120);

// The engine refuses a call with these statuses.
pub const NOT_FOUND: u16 = 404;
pub const CONFLICT: u16 = 409;

#[derive(Clone)]
pub struct Engine {
    host: Option<Arc<str>>,
    /// There is no client while the engine is away.
    client: watch::Sender<Option<Client>>,
    is_patient: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum EngineError {
    #[error("Docker says: {message}")]
    Refused { status: Option<u16>, message: String },
    /// A patient engine never returns this.
    #[error("the Docker engine cannot be reached")]
    Away,
}

impl Engine {
    /// The error names the cause and the fix.
    pub async fn connect(host: Option<&str>) -> Result<Self, String> {
        let client = watch::Sender::new(None);
        let engine = Self { host: host.map(Arc::from), client, is_patient: false };
        engine.reconnect().await?;
        Ok(engine)
    }

    /// Returns an engine whose calls wait out its absence and are then made again, so each must be safe to repeat.
    /// Something has to call [`Self::reconnect`] meanwhile.
    pub fn patient(&self) -> Self {
        Self { is_patient: true, ..self.clone() }
    }

    /// Agrees on a version of the API anew, since the engine may have been upgraded while it was away.
    pub async fn reconnect(&self) -> Result<Client, String> {
        let negotiate = async {
            let client = match &self.host {
                Some(host) => Client::connect_with_host(host),
                None => Client::connect_with_defaults(),
            };
            client?.negotiate_version().await
        };
        let negotiated = timeout(ANSWER_TIMEOUT, negotiate).await;
        let client = negotiated.unwrap_or(Err(Error::RequestTimeoutError)).map_err(|error| {
            format!(
                "cannot reach the Docker engine at {}: {}; start it, give Rouse's user access to its socket, or set \
                 `host` in [docker]",
                self.host().unwrap_or("its usual socket".into()),
                innermost_cause(&error)
            )
        })?;
        self.client.send_replace(Some(client.clone()));
        Ok(client)
    }

    /// Returns the engine's address, if that was given.
    pub fn host(&self) -> Option<String> {
        let given = self.host.as_deref().map(String::from);
        given.or_else(|| std::env::var("DOCKER_HOST").ok().filter(|host| !host.is_empty()))
    }

    pub fn client(&self) -> Option<Client> {
        self.client.borrow().clone()
    }

    pub fn mark_away(&self) {
        self.client.send_replace(None);
    }

    /// Returns when the engine is away, or with `false` when it is there.
    pub async fn until_away(&self, is_away: bool) {
        let _ = self.client.subscribe().wait_for(|client| client.is_none() == is_away).await;
    }

    pub async fn call<T, Answer: Future<Output = Result<T, Error>>>(
        &self,
        request: impl Fn(Client) -> Answer,
    ) -> Result<T, EngineError> {
        loop {
            match self.call_once(&request).await {
                Err(EngineError::Away) if self.is_patient => {
                    sleep(RETRY_PERIOD).await;
                    self.until_away(false).await;
                }
                outcome => return outcome,
            }
        }
    }

    async fn call_once<T, Answer: Future<Output = Result<T, Error>>>(
        &self,
        request: &impl Fn(Client) -> Answer,
    ) -> Result<T, EngineError> {
        let client = self.client().ok_or(EngineError::Away)?;
        // The answers of the client crate are large, and most tasks spend their lives without one.
        let outcome = tokio::select! {
            outcome = Box::pin(request(client.clone())) => outcome,
            () = self.until_away(true) => return Err(EngineError::Away),
        };
        let error = match outcome {
            Ok(answer) => return Ok(answer),
            Err(error) => error,
        };
        Err(match error {
            // A proxy before the socket answers so for an engine that it cannot reach.
            Error::DockerResponseServerError { status_code: 502..=504, .. }
                if !answers(&client).await =>
            {
                EngineError::Away
            }
            Error::DockerResponseServerError { status_code, message } => {
                EngineError::Refused { status: Some(status_code), message }
            }
            Error::DockerStreamError { error } => {
                EngineError::Refused { status: None, message: error }
            }
            Error::HyperLegacyError { .. }
            | Error::HyperResponseError { .. }
            | Error::IOError { .. }
            | Error::RequestTimeoutError => EngineError::Away,
            // The parser's own message could quote a container's variables.
            Error::JsonDataError { .. } | Error::JsonSerdeError { .. } => EngineError::Refused {
                status: None,
                message: "something that Rouse cannot read".into(),
            },
            other => EngineError::Refused { status: None, message: other.to_string() },
        })
    }

    /// Returns every container, or those with a label such as `name=value`.
    pub async fn list(&self, label: Option<&str>) -> Result<Vec<Summary>, EngineError> {
        let filters = label.map(|label| [("label".into(), vec![label.into()])].into());
        let options = &ListContainersOptions { all: true, filters, ..Default::default() };
        let list =
            |client: Client| async move { client.list_containers(Some(options.clone())).await };
        Ok(self.call(list).await?.into_iter().map(Summary::from).collect())
    }

    /// Returns `None` if there is no such container.
    pub async fn inspect(&self, container: &str) -> Result<Option<Container>, EngineError> {
        let found =
            self.call(|client| async move { client.inspect_container(container, None).await });
        Ok(unless_missing(found.await)?.map(Container::from))
    }

    pub async fn start(&self, container: &str) -> Result<(), EngineError> {
        self.call(|client| async move { client.start_container(container, None).await })
            .await
            .map(drop)
    }

    /// Returns when the container has ended. One that is not there has ended too.
    pub async fn stop(&self, container: &str, grace_seconds: u32) -> Result<(), EngineError> {
        let stop = |client: Client| async move {
            let t = Some(grace_seconds.try_into().unwrap_or(i32::MAX));
            let client =
                client.with_timeout(Duration::from_secs(grace_seconds.into()) + STOP_MARGIN);
            client.stop_container(container, Some(StopContainerOptions { t, signal: None })).await
        };
        unless_missing(self.call(stop).await).map(drop)
    }

    /// Pauses a container or resumes it. The engine refuses both for one that is so already, so a refusal is checked.
    pub async fn set_paused(&self, container: &str, is_paused: bool) -> Result<(), EngineError> {
        let change = |client: Client| async move {
            if is_paused {
                client.pause_container(container).await
            } else {
                client.unpause_container(container).await
            }
        };
        let Err(refusal) = self.call(change).await else { return Ok(()) };
        let found = self.inspect(container).await?;
        if found.is_some_and(|found| found.is_paused()) == is_paused {
            Ok(())
        } else {
            Err(refusal)
        }
    }
}

impl EngineError {
    pub fn status(&self) -> Option<u16> {
        match self {
            Self::Refused { status, .. } => *status,
            Self::Away => None,
        }
    }
}

impl From<EngineError> for String {
    fn from(error: EngineError) -> Self {
        error.to_string()
    }
}

pub fn unless_missing<T>(outcome: Result<T, EngineError>) -> Result<Option<T>, EngineError> {
    match outcome {
        Err(error) if error.status() == Some(NOT_FOUND) => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub async fn answers(client: &Client) -> bool {
    matches!(timeout(ANSWER_TIMEOUT, client.ping()).await, Ok(Ok(_)))
}

/// The outer errors only say which layer of the client has failed.
fn innermost_cause(error: &Error) -> String {
    let causes = std::iter::successors(error.source(), |cause| (*cause).source());
    causes.last().map_or_else(|| error.to_string(), ToString::to_string)
}
