//! This says what comes before HTTP on a connection: a PROXY header, and then a TLS handshake.

use std::future::poll_fn;

use bytes::{Buf, BytesMut};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_rustls::TlsAcceptor;

use super::{ListenerContext, ProxyHeader, connection};
use crate::message::Malformed;
use crate::policy::memory::{SMALL_HEAD_BYTES, TLS_SESSION_BYTES};
use crate::policy::{Gateway, Peer, Refusal};
use crate::transport::{Reservation, Socket, Wire};

/// rustls keeps at most this much of what the socket has not taken. Its own default is twice this.
const TLS_SEND_BUFFER_BYTES: usize = 32 * 1024;

pub struct Established {
    pub wire: Wire,
    pub has_chosen_http2: bool,
    /// This covers the TLS session, if there is one.
    pub memory: Option<Reservation>,
}

/// Returns nothing if the connection is over. A client that can understand it has then been told why.
pub async fn run(
    mut wire: Wire,
    peer: &mut Peer,
    listener: &ListenerContext,
    deadline: Instant,
) -> Option<Established> {
    let gateway = listener.dispatcher.gateway;
    let outcome = tokio::select! {
        outcome = read_opening(&mut wire, peer, listener) => Some(outcome),
        () = expiry(deadline, gateway) => None,
    };
    let late = (!wire.unread.is_empty()).then_some(Refusal::HeadTimeout);
    if let Err(refusal) = outcome.unwrap_or(Err(late)) {
        wire.unread = BytesMut::new();
        connection::refuse(wire, refusal?, peer, listener).await;
        return None;
    }
    let Some(acceptor) = &listener.tls else {
        return Some(Established { wire, has_chosen_http2: false, memory: None });
    };
    peer.is_secure = true;
    tokio::select! {
        established = accept_tls(wire, acceptor, gateway) => established,
        () = expiry(deadline, gateway) => None,
    }
}

/// Ends at the deadline, or sooner if the gateway is draining.
async fn expiry(deadline: Instant, gateway: &Gateway) {
    tokio::select! {
        () = sleep_until(deadline) => {}
        () = async { sleep(*gateway.drain.wait().await).await } => {}
    }
}

/// Takes the PROXY header if one is due, and checks that TLS follows if that is. The error is the
/// refusal to give, or nothing if the client has left without a word.
async fn read_opening(
    wire: &mut Wire,
    peer: &mut Peer,
    listener: &ListenerContext,
) -> Result<(), Option<Refusal>> {
    let mut buffered = listener.dispatcher.gateway.memory.heads.reserve_nothing();
    while listener.front.proxy_protocol && peer.is_trusted {
        if let Some(header) = ProxyHeader::find(&wire.unread).map_err(Refusal::Malformed)? {
            wire.unread.advance(header.length);
            wire.unread = BytesMut::from(&wire.unread[..]);
            if header.source.is_some() {
                let named = Peer::new(header.source, &listener.front);
                *peer = Peer { is_secure: header.is_secure, ..named };
            }
            break;
        }
        if wire.unread.len() > SMALL_HEAD_BYTES && !buffered.grow_to(wire.unread.capacity()) {
            return Err(Some(Refusal::TooManyHeads));
        }
        read_more(wire).await?;
    }
    if listener.tls.is_some() {
        if wire.unread.is_empty() {
            read_more(wire).await?;
        }
        // A TLS record begins with a control character, and a request with its method.
        if wire.unread.first().is_some_and(u8::is_ascii_alphabetic) {
            return Err(Some(Refusal::Malformed(Malformed::PlainOnTlsPort)));
        }
    }
    Ok(())
}

async fn read_more(wire: &mut Wire) -> Result<(), Option<Refusal>> {
    match poll_fn(|cx| wire.poll_fill(cx, SMALL_HEAD_BYTES)).await {
        Ok(1..) => Ok(()),
        Ok(0) if !wire.unread.is_empty() => Err(Some(Refusal::Malformed(Malformed::Truncated))),
        _ => Err(None),
    }
}

/// A handshake that fails is answered by rustls, with an alert.
async fn accept_tls(
    wire: Wire,
    acceptor: &TlsAcceptor,
    gateway: &'static Gateway,
) -> Option<Established> {
    let Some(memory) = gateway.memory.sessions.reserve(TLS_SESSION_BYTES) else {
        gateway.count_refusal(None, Refusal::TooManyConnections);
        return None;
    };
    let mut stream = acceptor.accept(wire.rewind()).await.ok()?;
    let (_, session) = stream.get_mut();
    session.set_buffer_limit(Some(TLS_SEND_BUFFER_BYTES));
    let has_chosen_http2 = session.alpn_protocol() == Some(b"h2");
    let wire = Wire::new(Socket::Tls(Box::new(stream)));
    Some(Established { wire, has_chosen_http2, memory: Some(memory) })
}
