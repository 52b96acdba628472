//! This is the `ProxyHttp` itself: where it connects, and what its errors mean.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;
use pingora::apps::HttpServerApp;
use pingora::connectors::L4Connect;
use pingora::http::RequestHeader;
use pingora::modules::http::HttpModules;
use pingora::protocols::ALPN;
use pingora::protocols::http::ServerSession;
use pingora::protocols::l4::socket::SocketAddr;
use pingora::protocols::l4::stream::Stream;
use pingora::server::configuration::ServerConf;
use pingora::upstreams::peer::{HttpPeer, HttpUpstreamRequestPolicy};
use pingora::{Error, ErrorType, Result};
use pingora_proxy::{FailToProxy, HttpProxy, ProxyHttp, Session};
use rouse_shared::link::Endpoint;
use tokio::sync::watch;

use super::channel::{Channel, SharedChannel};
use super::heads;
use super::session::ChannelSession;
use super::socket::{ChannelSocket, Http1Connection};
use super::upstream::ProxyHttpUpstream;
use crate::message::{BadResponse, BodyLength, RequestHead};
use crate::relay::UpstreamError;
use crate::transport::{self, Budget, Wire};

/// All HTTP/2 instances together may have this many idle connections. Past this the oldest is
/// closed.
const POOL_SIZE: usize = 4096;
/// An HTTP/2 instance may send this much of a response before the client takes it.
const WINDOW_BYTES: u32 = 256 * 1024;
/// Pingora takes nothing of a response while it waits to send more of the request. Where both may
/// be long, a wide window lets the instance go on answering meanwhile, and so go on reading.
const WIDE_WINDOW_BYTES: u32 = 8 << 20;

pub struct ProxyHttpEngine(Arc<HttpProxy<Hooks>>);

/// The chosen peer reaches the hooks in the extensions of the request's head.
#[derive(Clone)]
struct ChosenPeer {
    peer: HttpPeer,
    channel: SharedChannel,
}

impl ProxyHttpEngine {
    pub fn new() -> Self {
        // Pingora by itself would send an idempotent request again. The dispatcher alone decides that.
        let conf = ServerConf {
            max_retries: 1,
            upstream_keepalive_pool_size: POOL_SIZE,
            ..ServerConf::default()
        };
        Self(Arc::new(pingora_proxy::http_proxy(&Arc::new(conf), Hooks)))
    }

    /// Without `reuse`, the instance is asked to close the connection after its response.
    pub fn to_http1(
        &self,
        endpoint: Endpoint,
        wire: Wire,
        request: &RequestHead,
        reuse: bool,
    ) -> ProxyHttpUpstream {
        let connection = Some(Http1Connection::new(wire, request));
        let channel = SharedChannel::new(Channel { connection, ..Channel::default() }.into());
        let mut peer = new_peer(endpoint);
        peer.options.custom_l4 = Some(Arc::new(ChannelSocket(channel.clone())));
        self.start(heads::http1_request(request, reuse), request, ChosenPeer { peer, channel })
    }

    pub fn to_http2(
        &self,
        endpoint: Endpoint,
        request: &RequestHead,
        idle_timeout: Duration,
        wide_windows: &'static Budget,
    ) -> ProxyHttpUpstream {
        let may_be_long = match request.body {
            BodyLength::None => false,
            BodyLength::Exact(length) => length > u64::from(u16::MAX),
            BodyLength::Unknown => true,
        };
        let reservation = may_be_long.then(|| wide_windows.reserve(WIDE_WINDOW_BYTES as usize));
        let reservation = reservation.flatten();
        let mut peer = new_peer(endpoint);
        peer.options.alpn = ALPN::H2;
        peer.options.custom_l4 = Some(Arc::new(Dialer));
        peer.options.idle_timeout = Some(idle_timeout);
        let mut window = WINDOW_BYTES;
        if reservation.is_some() {
            // A connection keeps the window that it was made with, so the two kinds are pooled apart.
            peer.group_key = !peer.group_key;
            window = WIDE_WINDOW_BYTES;
        }
        peer.options.h2_stream_window_size = Some(window);
        peer.options.h2_connection_window_size = Some(window);
        let chosen = ChosenPeer { peer, channel: SharedChannel::default() };
        self.start(heads::http2_request(request), request, chosen).with_window(reservation)
    }

    fn start(
        &self,
        header: Result<RequestHeader>,
        request: &RequestHead,
        chosen: ChosenPeer,
    ) -> ProxyHttpUpstream {
        let proxy = self.0.clone();
        let channel = chosen.channel.clone();
        let session = header.map(|mut header| {
            header.extensions_mut().insert(chosen);
            ChannelSession::new(header, request.body.is_empty(), channel.clone())
        });
        let forwarding = async move {
            if let Ok(session) = session {
                // The gateway drains its connections itself, so Pingora is never told to.
                let (_, is_shutting_down) = watch::channel(false);
                let session = ServerSession::new_custom(Box::new(session));
                proxy.process_new_http(session, &is_shutting_down).await;
            }
        };
        ProxyHttpUpstream::new(forwarding.boxed(), channel, request.body.is_empty())
    }
}

fn new_peer(endpoint: Endpoint) -> HttpPeer {
    let mut peer = HttpPeer::new(endpoint.address, false, String::new());
    // Pooled connections belong to the instance, not to its address, which may be used again.
    peer.group_key = endpoint.instance.0;
    // The header rules have been applied already.
    peer.options.http_upstream_request_policy = HttpUpstreamRequestPolicy::preserve();
    peer
}

#[derive(Debug)]
struct Dialer;

#[async_trait]
impl L4Connect for Dialer {
    async fn connect(&self, address: &SocketAddr) -> Result<Stream> {
        let Some(&address) = address.as_inet() else { return Error::err(ErrorType::SocketError) };
        transport::connect(address).await.map(Stream::from).map_err(|cause| match cause.kind() {
            ErrorKind::ConnectionRefused => Error::new(ErrorType::ConnectRefused),
            _ => Error::new(ErrorType::ConnectError),
        })
    }
}

struct Hooks;

/// Tells the exchange why it will get no more, unless it has been told already.
fn report(channel: &Option<SharedChannel>, error: UpstreamError) {
    if let Some(channel) = channel {
        channel.lock().error.get_or_insert(error);
    }
}

#[async_trait]
impl ProxyHttp for Hooks {
    type CTX = Option<SharedChannel>;

    fn new_ctx(&self) -> Self::CTX {
        None
    }

    /// The default is a compression module, which runs even while it is off.
    fn init_downstream_modules(&self, _: &mut HttpModules) {}

    async fn upstream_peer(
        &self,
        session: &mut Session,
        channel: &mut Self::CTX,
    ) -> Result<Box<HttpPeer>> {
        let chosen = session.req_header_mut().extensions_mut().remove::<ChosenPeer>();
        let chosen = chosen.ok_or_else(|| Error::new(ErrorType::InternalError))?;
        *channel = Some(chosen.channel);
        Ok(Box::new(chosen.peer))
    }

    fn fail_to_connect(
        &self,
        _: &mut Session,
        _: &HttpPeer,
        channel: &mut Self::CTX,
        mut error: Box<Error>,
    ) -> Box<Error> {
        let was_refused = error.root_etype() == &ErrorType::ConnectRefused;
        report(channel, UpstreamError::NotConnected { was_refused });
        error.set_retry(false);
        error
    }

    fn error_while_proxy(
        &self,
        _: &HttpPeer,
        _: &mut Session,
        mut error: Box<Error>,
        channel: &mut Self::CTX,
        _: bool,
    ) -> Box<Error> {
        let cause = error.root_cause().downcast_ref().map(UpstreamError::of_http2);
        if cause == Some(UpstreamError::NotProcessed) {
            report(channel, UpstreamError::NotProcessed);
        }
        error.set_retry(false);
        error
    }

    async fn fail_to_proxy(
        &self,
        _: &mut Session,
        error: &Error,
        channel: &mut Self::CTX,
    ) -> FailToProxy {
        report(channel, UpstreamError::BadResponse(BadResponse(error.etype.as_str())));
        FailToProxy { error_code: 0, can_reuse_downstream: false }
    }

    /// Pingora's log would quote the query.
    fn suppress_error_log(&self, _: &Session, _: &Self::CTX, _: &Error) -> bool {
        true
    }
}
