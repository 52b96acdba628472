//! This holds a TCP connection until it has an instance. What its client sends meanwhile stays in the kernel.

use std::future::poll_fn;
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::sync::Arc;

use super::session::{Dialect, Session};
use crate::admission::Service;
use crate::policy::{Answer, ConnectionContext, Gateway, Peer, Refusal};
use crate::transport::{self, Hangup, HangupWatch, Socket, Wire};

/// A connection that is refused is only closed, since nothing is known that its client would understand.
pub async fn serve(client: Wire, peer: &Peer, service: &Arc<Service>, gateway: &'static Gateway) {
    let Ok(context) = ConnectionContext::admit(gateway, service, peer) else { return };
    // A client that has closed its sending side may well be waiting for an answer.
    if let Ok((context, instance)) =
        Box::pin(reach_instance(context, &client, Hangup::Failed)).await
    {
        Session::new(context, client, instance, Dialect::Unknown).run().await;
    }
}

/// Waits for a slot and connects. The error is what to tell the client, unless that has left with this `hangup`.
pub async fn reach_instance(
    mut context: ConnectionContext,
    client: &Wire,
    hangup: Hangup,
) -> Result<(ConnectionContext, Wire), Option<Answer>> {
    let mut watch = HangupWatch::default();
    let connected = tokio::select! {
        biased;
        connected = connect(&mut context) => connected,
        () = poll_fn(|cx| watch.poll(client.socket.as_fd(), hangup, cx)) => return Err(None),
    };
    match connected {
        Ok(instance) => Ok((context, instance)),
        Err(refusal) => Err(Some(context.refuse(refusal))),
    }
}

async fn connect(context: &mut ConnectionContext) -> Result<Wire, Refusal> {
    loop {
        match transport::connect(context.hold().await?).await {
            Ok(stream) => {
                context.note_connected();
                return Ok(Wire::new(Socket::Tcp(stream)));
            }
            Err(cause) => context.connect_failed(cause.kind() == ErrorKind::ConnectionRefused)?,
        }
    }
}
