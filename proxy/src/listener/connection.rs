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
use crate::transport::{Socket, Wire};

/// An idle connection holds this future, so whatever takes room only during a handshake or a request is boxed.
pub async fn serve(socket: Socket, mut peer: Arc<Peer>, listener: &Arc<ListenerContext>) {
    let gateway = listener.dispatcher.gateway;
    let deadline = Instant::now() + gateway.head_timeout();
    let mut _tls_memory = None;
    let wire = if listener.front.proxy_protocol || listener.tls.is_some() {
        let handshake =
            handshake::run(Wire::new(socket), Arc::make_mut(&mut peer), listener, deadline);
        let Some(Established { wire, has_chosen_http2, memory }) = Box::pin(handshake).await else {
            return;
        };
        _tls_memory = memory;
        if has_chosen_http2 {
            return Box::pin(serve_http2(wire, &peer, listener, deadline)).await;
        }
        wire
    } else {
        Wire::new(socket)
    };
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
        let request = Box::pin(finish_request(admitted, &mut client, listener, timer.as_mut()));
        if let Some(tunnel) = request.await {
            return Box::pin(tunnel.run(client)).await;
        }
        if !client.end_request().await {
            return Box::pin(client.close()).await;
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
    let handshake = Http2Connection::handshake(wire, memory, peer, gateway, deadline);
    let Some(mut connection) = Box::pin(handshake).await else { return };
    let mut timer = pin!(sleep_until(deadline));
    while let Some((head, mut stream)) = connection.accept(timer.as_mut()).await {
        match listener.dispatcher.admit(head, peer, &mut stream) {
            Err(reply) if !reply.may_wait() => reply.send(&mut stream).await,
            admitted => {
                let listener = listener.clone();
                // Tokio would copy a future of this size several times, and is slow to find it an aligned place.
                tokio::spawn(Box::pin(async move {
                    finish_request(admitted, &mut stream, &listener, pin!(sleep(KEEP_ALIVE))).await;
                }));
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
