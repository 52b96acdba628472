//! Pingora's hooks, each handed to the request's [`Exchange`].

use std::cell::Cell;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::{HeaderMap, Version};
use pingora::apps::HttpServerApp;
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::modules::http::HttpModules;
use pingora::protocols::http::ServerSession;
use pingora::server::ShutdownWatch;
use pingora::server::configuration::ServerConf;
use pingora::upstreams::peer::HttpPeer;
use pingora::{Error, Result};
use pingora_proxy::{FailToProxy, HttpProxy, ProxyHttp, Session};
use rouse_shared::config::Front;
use tokio::time::Sleep;

use crate::exchange::Exchange;
use crate::listener::ListenerKind;
use crate::policy::context::RequestContext;
use crate::policy::gateway::Gateway;
use crate::progress::Progress;
use crate::request::Peer;

/// Idle connections to all instances together. Past this the oldest is closed.
const POOL_SIZE: usize = 4096;

pub type Proxy = HttpProxy<Forwarder>;

pub struct Forwarder(&'static Gateway, ListenerKind);

pub fn proxy(gateway: &'static Gateway, door: ListenerKind) -> Arc<Proxy> {
    let conf = ServerConf {
        // Only connecting is tried again, and the hold's deadline bounds that.
        max_retries: usize::MAX,
        upstream_keepalive_pool_size: POOL_SIZE,
        ..ServerConf::default()
    };
    Arc::new(pingora_proxy::http_proxy(&Arc::new(conf), Forwarder(gateway, door)))
}

tokio::task_local! {
    /// Pingora passes nothing from its caller to its hooks, but runs them on the same task.
    static SO_FAR: Cell<Option<(RequestContext, Peer, Arc<Progress>)>>;
}

/// Has Pingora handle one request, and says whether its connection may carry another.
pub async fn request(
    proxy: &Arc<Proxy>,
    session: ServerSession,
    passage: RequestContext,
    peer: &Peer,
    progress: &Arc<Progress>,
    timer: Pin<&mut Sleep>,
    shutdown: &ShutdownWatch,
) -> bool {
    let exchange = SO_FAR.scope(
        Cell::new(Some((passage, peer.clone(), progress.clone()))),
        proxy.process_new_http(session, shutdown),
    );
    progress.within_deadline(timer, exchange).await.flatten().is_some()
}

#[async_trait]
impl ProxyHttp for Forwarder {
    type CTX = Exchange;

    fn new_ctx(&self) -> Exchange {
        let so_far = SO_FAR.try_with(Cell::take).ok().flatten();
        let (passage, peer, progress) = so_far.unwrap_or_else(|| {
            (
                RequestContext::new(self.0, self.1),
                Peer::new(None, &Front::default()),
                Arc::default(),
            )
        });
        self.0.metrics.off_lane.inc();
        Exchange::new(passage, peer, progress)
    }

    /// The default is a compression module, which runs even while it is off.
    fn init_downstream_modules(&self, _: &mut HttpModules) {}

    async fn request_filter(&self, session: &mut Session, exchange: &mut Exchange) -> Result<bool> {
        // Deadlines cover the whole exchange instead; this one would also end a quiet WebSocket.
        session.set_read_timeout(None);
        let knows_no_interim_responses = session.req_header().version == Version::HTTP_10;
        session.set_ignore_info_resp(knows_no_interim_responses);
        match exchange.admit(session) {
            Ok(()) => Ok(false),
            Err(answer) => exchange.send(session, answer).await.map(|()| true),
        }
    }

    async fn upstream_peer(
        &self,
        session: &mut Session,
        exchange: &mut Exchange,
    ) -> Result<Box<HttpPeer>> {
        exchange.peer(session).await.map(Box::new)
    }

    fn fail_to_connect(
        &self,
        _: &mut Session,
        _: &HttpPeer,
        exchange: &mut Exchange,
        mut error: Box<Error>,
    ) -> Box<Error> {
        let again = exchange.connect_failed(&error);
        error.set_retry(again);
        error
    }

    async fn upstream_request_filter(
        &self,
        session: &mut Session,
        request: &mut RequestHeader,
        exchange: &mut Exchange,
    ) -> Result<()> {
        exchange.begin_request(session, request).await
    }

    async fn request_body_filter(
        &self,
        _: &mut Session,
        body: &mut Option<Bytes>,
        _: bool,
        exchange: &mut Exchange,
    ) -> Result<()> {
        exchange.count_request_body(body.as_ref().map_or(0, Bytes::len))
    }

    async fn response_filter(
        &self,
        session: &mut Session,
        response: &mut ResponseHeader,
        exchange: &mut Exchange,
    ) -> Result<()> {
        exchange.begin_response(session, response).await
    }

    fn response_body_filter(
        &self,
        session: &mut Session,
        body: &mut Option<Bytes>,
        end: bool,
        exchange: &mut Exchange,
    ) -> Result<Option<Duration>> {
        exchange.passage.note_bytes(body.as_ref().map_or(0, Bytes::len));
        if end {
            exchange.complete(session);
        }
        Ok(None)
    }

    async fn response_trailer_filter(
        &self,
        session: &mut Session,
        _: &mut HeaderMap,
        exchange: &mut Exchange,
    ) -> Result<Option<Bytes>> {
        exchange.complete(session);
        Ok(None)
    }

    /// An HTTP/2 response can end without any of the hooks above being told.
    async fn logging(&self, session: &mut Session, error: Option<&Error>, exchange: &mut Exchange) {
        if error.is_none() {
            exchange.complete(session);
        }
    }

    /// The default sends an idempotent request again. Once a byte may have arrived, Rouse never does.
    fn error_while_proxy(
        &self,
        _: &HttpPeer,
        _: &mut Session,
        mut error: Box<Error>,
        _: &mut Exchange,
        _: bool,
    ) -> Box<Error> {
        error.set_retry(false);
        error
    }

    async fn fail_to_proxy(
        &self,
        session: &mut Session,
        error: &Error,
        exchange: &mut Exchange,
    ) -> FailToProxy {
        exchange.fail(session, error).await;
        FailToProxy { error_code: 0, can_reuse_downstream: false }
    }

    /// Pingora's log would quote the query.
    fn suppress_error_log(&self, _: &Session, _: &Exchange, _: &Error) -> bool {
        true
    }

    fn request_summary(&self, _: &Session, _: &Exchange) -> String {
        String::new()
    }
}
