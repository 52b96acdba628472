//! One request on its way through Pingora's `ProxyHttp`.

use std::sync::Arc;
use std::time::Duration;

use http::header::{CONNECTION, CONTENT_LENGTH};
use http::{Method, StatusCode, Version};
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::protocols::ALPN;
use pingora::upstreams::peer::HttpPeer;
use pingora::{Error, ErrorSource, ErrorType, Result};
use pingora_proxy::Session;
use tokio::time::Instant;

use crate::admission::Slot;
use crate::dial::Dialer;
use crate::policy::answer::Answer;
use crate::policy::context::RequestContext;
use crate::policy::refusal::Refusal;
use crate::progress::{Progress, Step};
use crate::request::Peer;
use crate::{heads, http1, policy::headers};

/// An HTTP/2 stream is lost with its exchange, so only Pingora can answer 504 on it. Its own
/// timeout gets this head start.
const HTTP2_HEAD_START: Duration = Duration::from_millis(100);

pub struct Exchange {
    pub passage: RequestContext,
    peer: Peer,
    progress: Arc<Progress>,
    body_bytes: u64,
}

impl Exchange {
    pub fn new(passage: RequestContext, peer: Peer, progress: Arc<Progress>) -> Self {
        progress.reach(Step::Seen);
        Self { passage, peer, progress, body_bytes: 0 }
    }

    /// The error is what to answer instead. The lane may have done this already.
    pub fn admit(&mut self, session: &Session) -> Result<(), Answer> {
        if self.passage.admitted.is_none() {
            self.passage.admit(session.req_header(), &self.peer)?;
        }
        let _ = self.progress.request_id.set(self.passage.tags.request_id.clone());
        Ok(())
    }

    /// Where to connect, once a slot is free. Called again after each failure to connect.
    pub async fn peer(&mut self, session: &mut Session) -> Result<HttpPeer> {
        let slot = match self.passage.hold(departure(session)).await {
            Some(Ok(slot)) => slot,
            Some(Err(answer)) => return Err(self.abort(answer)),
            None => return Err(Error::new_down(ErrorType::ConnectionClosed)),
        };
        let (endpoint, view) = (slot.endpoint(), slot.view());
        let mut peer = HttpPeer::new(endpoint.address, false, String::new());
        if endpoint.http2 {
            peer.options.alpn = ALPN::H2;
            self.progress.leave(Step::Duplex);
        }
        let duplex = self.progress.reached(Step::Duplex).then(|| self.progress.clone());
        // Pooled connections belong to the instance, not to its address, which may be used again.
        // A duplex exchange looks where there are none.
        peer.group_key = if duplex.is_some() { !endpoint.instance.0 } else { endpoint.instance.0 };
        peer.options.custom_l4 = Some(Arc::new(Dialer { duplex, idle: slot.pool().clone() }));
        peer.options.idle_timeout = Some(view.snapshot.policy.upstream_idle);
        peer.options.read_timeout =
            view.snapshot.policy.request_timeout.filter(|_| session.is_http2());
        Ok(peer)
    }

    /// Says whether the request goes on waiting.
    pub fn connect_failed(&mut self, error: &Error) -> bool {
        let outcome = self.passage.connect_failed(error.etype == ErrorType::ConnectRefused);
        self.passage.answer = outcome.err().map(Answer::from);
        outcome.is_ok()
    }

    pub async fn begin_request(
        &mut self,
        session: &mut Session,
        request: &mut RequestHeader,
    ) -> Result<()> {
        if let Some(view) = self.passage.slot.as_ref().map(Slot::view) {
            let policy = &view.snapshot.policy;
            let head_start = if session.is_http2() { HTTP2_HEAD_START } else { Duration::ZERO };
            self.progress
                .set_deadline(policy.request_timeout.map(|it| Instant::now() + it + head_start));
            let is_single_use =
                policy.upstream_idle.is_zero() || self.progress.reached(Step::Duplex);
            if is_single_use
                && request.version != Version::HTTP_2
                && !heads::asks_for_websocket(request)
            {
                request.insert_header(CONNECTION, "close")?;
            }
        }
        heads::prepare_request(request, session.req_header(), &self.passage, &self.peer)?;
        // Answered here, because a program that speaks HTTP/1.0 never would.
        if heads::expects_continue(session.req_header()) && !session.is_body_done() {
            session.set_close_on_response_before_downstream_finish(false);
            session.write_continue_response().await.map_err(Error::into_down)?;
            session.set_close_on_response_before_downstream_finish(true);
        }
        Ok(())
    }

    /// A body that passes the limit is broken off, so the instance never sees it end.
    pub fn count_request_body(&mut self, bytes: usize) -> Result<()> {
        self.body_bytes += bytes as u64;
        let is_over =
            self.passage.admitted.as_ref().is_some_and(|it| self.body_bytes > it.max_body_bytes);
        if is_over && !self.progress.reached(Step::Upgraded) {
            return Err(self.abort(Refusal::BodyTooLarge.into()));
        }
        Ok(())
    }

    pub async fn begin_response(
        &mut self,
        session: &mut Session,
        response: &mut ResponseHeader,
    ) -> Result<()> {
        let request = session.req_header();
        if response.status == StatusCode::SWITCHING_PROTOCOLS {
            if !heads::asks_for_websocket(request) || response.version != Version::HTTP_11 {
                return Err(self.abort(Refusal::UpstreamFailed.into()));
            }
            self.progress.reach(Step::Upgraded);
            self.progress.set_deadline(None);
        } else if response.status.is_informational() {
            return Ok(());
        }
        let would_be_chunked =
            request.version == Version::HTTP_10 && response.version == Version::HTTP_2;
        heads::prepare_response(response, request.version, &self.passage)?;
        self.passage.note_status(response.status.as_u16());
        let bodiless = request.method == Method::HEAD
            || matches!(response.status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED)
            || response.headers.get(CONTENT_LENGTH).and_then(|it| headers::number(it.as_bytes()))
                == Some(0);
        self.begin_answering(session);
        if bodiless && !self.progress.reached(Step::Upgraded) {
            self.complete(session);
        }
        // Pingora adds chunking to such a response after this hook, and skips a second head.
        if would_be_chunked {
            session.write_response_header_ref(response, false).await.map_err(Error::into_down)?;
        }
        Ok(())
    }

    /// The instance has said all that it will.
    pub fn complete(&mut self, session: &mut Session) {
        self.progress.reach(Step::Complete);
        if session.is_body_done() {
            self.passage.settle();
        }
    }

    /// Tells the client why, if it is still there and no response has begun.
    pub async fn fail(&mut self, session: &mut Session, error: &Error) {
        let refusal = match (&error.esource, &error.etype) {
            (ErrorSource::Downstream, _) if self.progress.reached(Step::BadBody) => {
                Some(Refusal::BadRequest)
            }
            (ErrorSource::Downstream, _) if self.progress.reached(Step::StalledBody) => {
                Some(Refusal::BodyTimeout)
            }
            (ErrorSource::Downstream, ErrorType::InvalidHTTPHeader) => Some(Refusal::BadRequest),
            (ErrorSource::Downstream, _) => None,
            (_, ErrorType::ReadTimedout) => Some(Refusal::RequestTimeout),
            _ => Some(Refusal::UpstreamFailed),
        };
        if self.passage.answer.is_none() && refusal == Some(Refusal::UpstreamFailed) {
            self.passage.note_failure(error.etype.as_str());
        }
        match self.passage.answer.take().or(refusal.map(Answer::from)) {
            Some(answer) if !self.progress.reached(Step::Answering) => {
                session.set_keepalive(None);
                // If this fails the client has gone, and there is nobody left to tell.
                let _ = self.send(session, answer).await;
            }
            cut => self.passage.answer = cut,
        }
    }

    /// Answers in the service's place.
    pub async fn send(&mut self, session: &mut Session, answer: Answer) -> Result<()> {
        self.passage.answer = Some(answer.clone());
        self.passage.settle();
        let (head, body) = answer.into_response(&self.passage.tags.request_id)?;
        self.begin_answering(session);
        self.progress.reach(Step::Complete);
        self.progress.set_deadline(Some(Instant::now() + http1::REFUSAL_TIMEOUT));
        let has_body = !body.is_empty() && session.req_header().method != Method::HEAD;
        session.write_response_header(Box::new(head), !has_body).await?;
        session.write_response_body(has_body.then_some(body), true).await
    }

    /// Pingora asks whether it is draining only when a request arrives, which may have been long ago.
    fn begin_answering(&self, session: &mut Session) {
        self.progress.reach(Step::Answering);
        if self.passage.gateway.is_draining() {
            session.set_keepalive(None);
        }
    }

    /// The error that makes Pingora end the request and call [`Self::fail`].
    fn abort(&mut self, answer: Answer) -> Box<Error> {
        Error::new(ErrorType::HTTPStatus(self.passage.answer.insert(answer).status))
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if self.progress.reached(Step::TimedOut) {
            self.passage.answer = Some(Refusal::RequestTimeout.into());
        }
    }
}

async fn departure(session: &mut Session) {
    if session.is_http2() {
        // With no body expected, this only waits for the stream to be reset.
        let _ = session.read_body_or_idle(true).await;
    } else {
        http1::departure(session).await;
    }
}
