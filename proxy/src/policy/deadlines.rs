//! This says how long each part of a request may take, beyond what the settings state outright.

use std::time::Duration;

use http::Version;
use tokio::time::Instant;

use super::{Refusal, RequestContext};
use crate::message::{BodyLength, RequestHead};

/// This is longer than the usual load balancers keep an idle connection (60 to 600 s), so that they
/// are the ones to close it, and no request is sent just as it closes.
pub const KEEP_ALIVE: Duration = Duration::from_secs(620);

/// The rest of a request that has been answered is read and thrown away for this long.
pub const LINGER: Duration = Duration::from_secs(2);

/// A client that closes its sending side has usually left, but tools such as netcat do so and then
/// wait for the answer. The instance gets this long to give one.
pub const HALF_CLOSE_GRACE: Duration = Duration::from_millis(250);

/// A client may be quiet for this long in a tunnel that the instance has closed.
pub const CLOSED_TUNNEL_GRACE: Duration = Duration::from_secs(5);

/// These are the deadlines of a request that is being forwarded.
pub struct ExchangeDeadlines {
    response_ends_by: Option<Instant>,
    /// The client may send nothing of its body for this long.
    stall_timeout: Option<Duration>,
    body_resumes_by: Option<Instant>,
    /// Nothing may move, in either direction, for this long.
    silence_timeout: Option<Duration>,
    silence_ends_by: Option<Instant>,
}

impl ExchangeDeadlines {
    /// Starts the clock.
    pub fn start(context: &RequestContext, request: &RequestHead) -> Self {
        let timeout = context.request_timeout();
        let silence_timeout = context.silence_timeout();
        // A body of no stated length may be a stream of messages, with pauses between them. Over
        // HTTP/1 that is rare, so it is assumed only where every deadline has been lifted.
        let may_be_quiet = request.body == BodyLength::Unknown
            && (timeout.or(silence_timeout).is_none() || request.version == Version::HTTP_2);
        let can_stall = request.body != BodyLength::None && !may_be_quiet;
        Self {
            response_ends_by: timeout.map(|timeout| Instant::now() + timeout),
            stall_timeout: can_stall.then(|| context.gateway.stall_timeout()),
            body_resumes_by: None,
            silence_timeout,
            silence_ends_by: None,
        }
    }

    /// A stream may last, and be silent, for as long as its peers are there.
    pub fn lift(&mut self) {
        self.response_ends_by = None;
        self.silence_timeout = None;
        self.silence_ends_by = None;
    }

    pub fn note_response_progress(&mut self) {
        self.silence_ends_by = None;
    }

    /// The upload waits for the client. A wait that had already begun goes on.
    pub fn await_body(&mut self) {
        if self.body_resumes_by.is_none() {
            self.body_resumes_by = self.stall_timeout.map(|timeout| Instant::now() + timeout);
        }
    }

    pub fn note_body_progress(&mut self) {
        self.body_resumes_by = None;
        self.silence_ends_by = None;
    }

    /// Begins a wait, unless one goes on. Returns the deadline that comes first, with the refusal for
    /// missing it.
    pub fn wait(&mut self) -> Option<(Instant, Refusal)> {
        if self.silence_ends_by.is_none() {
            self.silence_ends_by = self.silence_timeout.map(|timeout| Instant::now() + timeout);
        }
        let response = self.response_ends_by.map(|at| (at, Refusal::RequestTimeout));
        let body = self.body_resumes_by.map(|at| (at, Refusal::BodyTimeout));
        let silence = self.silence_ends_by.map(|at| (at, Refusal::SilenceTimeout));
        response.into_iter().chain(body).chain(silence).min_by_key(|(at, _)| *at)
    }
}
