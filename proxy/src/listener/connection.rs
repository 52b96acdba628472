//! This is one client's connection, from its first byte to its close.

use std::pin::{Pin, pin};
use std::sync::Arc;

use tokio::time::{Instant, Sleep, sleep, sleep_until};

use super::ListenerContext;
use super::handshake::{self, Established};
use crate::dispatch::{AdmittedRequest, Dispatched, Reply};
use crate::downstream::{Downstream, Http1Client, Http2Connection, Incoming};
use crate::policy::deadlines::KEEP_ALIVE;
use crate::policy::{Peer, Refusal};
use crate::relay::Tunnel;
use crate::transport::Wire;

/// What is boxed here is rare or slow anyway, and would otherwise take room in every idle connection.
pub async fn serve(mut wire: Wire, mut peer: Peer, listener: &Arc<ListenerContext>) {
    let gateway = listener.dispatcher.gateway;
    let deadline = Instant::now() + gateway.head_timeout();
    let mut _tls_memory = None;
    if listener.front.proxy_protocol || listener.tls.is_some() {
        let handshake = Box::pin(handshake::run(wire, &mut peer, listener, deadline));
        let Some(established) = handshake.await else { return };
        let has_chosen_http2;
        Established { wire, has_chosen_http2, memory: _tls_memory } = established;
        if has_chosen_http2 {
            return Box::pin(serve_http2(wire, &Arc::new(peer), listener, deadline)).await;
        }
    }
    let peer = Arc::new(peer);
    let mut client = Http1Client::new(wire, &peer, gateway, deadline);
    let mut timer = pin!(sleep_until(deadline));
    loop {
        let admitted = match client.next_request(timer.as_mut()).await {
            Incoming::Request(head) => listener.dispatcher.admit(head, &peer, &mut client),
            Incoming::Http2Preface => {
                return Box::pin(serve_http2(client.into_wire(), &peer, listener, deadline)).await;
            }
            Incoming::Closed => return,
        };
        if let Some(tunnel) = finish_request(admitted, &mut client, listener, timer.as_mut()).await
        {
            // On a task of its own, a message does not pass through all the futures around this one.
            return drop(tokio::spawn(tunnel.run(client)).await);
        }
        if !client.end_request().await {
            return client.close().await;
        }
    }
}

/// Each stream that may have to wait gets a task of its own.
async fn serve_http2(
    wire: Wire,
    peer: &Arc<Peer>,
    listener: &Arc<ListenerContext>,
    deadline: Instant,
) {
    let gateway = listener.dispatcher.gateway;
    let Some(memory) = Http2Connection::reserve(gateway) else {
        return gateway.count_refusal(None, Refusal::TooManyConnections);
    };
    let handshake = Http2Connection::handshake(wire.rewind(), memory, peer, gateway, deadline);
    let Some(mut connection) = Box::pin(handshake).await else { return };
    let mut timer = pin!(sleep_until(deadline));
    while let Some((head, mut stream)) = connection.accept(timer.as_mut()).await {
        match listener.dispatcher.admit(head, peer, &mut stream) {
            Err(reply) if !reply.may_wait() => reply.send(&mut stream).await,
            admitted => {
                let listener = listener.clone();
                tokio::spawn(async move {
                    finish_request(admitted, &mut stream, &listener, pin!(sleep(KEEP_ALIVE))).await;
                });
            }
        }
    }
}

/// Returns a tunnel if the protocol has been switched, which only an HTTP/1 client can ask for.
async fn finish_request(
    admitted: Result<AdmittedRequest, Reply>,
    client: &mut impl Downstream,
    listener: &ListenerContext,
    timer: Pin<&mut Sleep>,
) -> Option<Tunnel> {
    let outcome = match admitted {
        Ok(request) => listener.dispatcher.forward(request, client, timer).await,
        Err(reply) => Dispatched::Reply(reply),
    };
    match outcome {
        Dispatched::Finished => {}
        Dispatched::Reply(reply) => reply.send(client).await,
        Dispatched::Tunnel(tunnel) => return Some(tunnel),
    }
    None
}

/// Answers in HTTP/1 a connection that has not got as far as a request, and closes it.
pub async fn refuse(wire: Wire, refusal: Refusal, peer: &Peer, listener: &ListenerContext) {
    let mut client = Http1Client::new(wire, peer, listener.dispatcher.gateway, Instant::now());
    listener.dispatcher.refuse(refusal, &mut client).send(&mut client).await;
    client.close().await;
}
