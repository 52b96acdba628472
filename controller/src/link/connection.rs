//! This is one connection between a proxy and this controller's driver.

use std::future::pending;

use futures_util::{SinkExt, StreamExt, stream};
use rouse_shared::link::{Down, Hello, LinkError, SILENCE, Up};

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tracing::warn;

use super::Frames;
use super::local_proxies::LocalProxy;
use crate::driver::{DriverHandle, DriverInput, LinkId};

/// Serves one link until it ends. `local_proxy` is given for a proxy on this controller's own
/// socket, which closes that only by exiting.
pub async fn serve<S: AsyncRead + AsyncWrite + Unpin>(
    frames: Frames<S>,
    hello: Hello,
    driver: &DriverHandle,
    mut local_proxy: Option<&mut LocalProxy>,
) {
    let is_own_proxy = local_proxy.is_some();
    let link =
        LinkId { proxy: hello.proxy, connection: fastrand::u64(..), is_relayed: !is_own_proxy };
    let (outbox, mut outgoing) = mpsc::unbounded_channel::<Down>();
    driver.send(DriverInput::Linked(link, hello, outbox));

    // The halves run side by side, so that neither end waits to write while the other does too.
    let (mut wire, mut incoming) = frames.split();
    let write_half = async {
        if wire.send_all(&mut stream::poll_fn(|cx| outgoing.poll_recv(cx)).map(Ok)).await.is_err() {
            // What is still to be read tells how it ended.
            pending().await
        }
    };
    let mut pass_on = |message: Up| {
        if let Some(local_proxy) = &mut local_proxy {
            local_proxy.on_message(&message);
        }
        driver.send(DriverInput::Message(link, message));
    };
    let read_half = async {
        loop {
            match timeout(SILENCE, incoming.next()).await {
                Ok(Some(Ok(message))) => pass_on(message),
                Ok(None | Some(Err(LinkError::Io(_)))) if is_own_proxy => break pass_on(Up::Gone),
                Ok(Some(Err(error @ (LinkError::Version(_) | LinkError::Malformed(_))))) => {
                    break warn!(%error, "dropping a proxy");
                }
                _ => break,
            }
        }
    };
    tokio::select! {
        biased;
        () = read_half => {}
        () = write_half => {}
    }
    driver.send(DriverInput::Unlinked(link));
    // One that was only paused speaks again, and is then cut off so that it starts afresh.
    if is_own_proxy && matches!(incoming.next().await, None | Some(Err(LinkError::Io(_)))) {
        pass_on(Up::Gone);
    }
}
