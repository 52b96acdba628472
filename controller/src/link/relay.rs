//! This passes a proxy's link on to the owner, for a controller that is not the owner.

use std::future::pending;
use std::net::SocketAddr;

use futures_util::{SinkExt, StreamExt};
use rouse_shared::link::{Codec, Down, Hello, LinkError, SILENCE, Up};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{sleep, timeout};
use tokio_util::codec::Framed;

use super::local_proxies::LocalProxy;
use super::{Frames, OwnerConnector, RETRY_PERIOD, Stream};
use crate::warnings::Warnings;

pub const TOPIC: &str = "owner";
/// An owner that is exiting is out of reach for a moment, which is not worth a warning.
const QUIET_FAILURES: u32 = 10;

/// Connects to the owner, trying until it succeeds.
pub async fn connect_to_owner(
    connector: &dyn OwnerConnector,
    owner: SocketAddr,
    warnings: &Warnings,
) -> Box<dyn Stream> {
    let mut failures = 0;
    loop {
        match connector.open_link(owner).await {
            Ok(stream) => return stream,
            Err(_) if failures < QUIET_FAILURES => failures += 1,
            Err(error) => {
                warnings.set(None, TOPIC, Some(error.to_string()));
            }
        }
        sleep(RETRY_PERIOD).await;
    }
}

/// Relays frames both ways, until either side ends or the owner falls silent.
pub async fn relay<S: AsyncRead + AsyncWrite + Unpin>(
    frames: Frames<S>,
    hello: Hello,
    owner: impl AsyncRead + AsyncWrite + Unpin,
    local_proxy: &mut LocalProxy,
    warnings: &Warnings,
) {
    let (mut to_proxy, mut from_proxy) = frames.split();
    let (mut to_owner, mut from_owner) = Framed::new(owner, Codec::<Down>::default()).split();
    let upward = async {
        to_owner.send(Up::Hello(hello)).await?;
        while let Some(Ok(message)) = from_proxy.next().await {
            local_proxy.on_message(&message);
            to_owner.send(message).await?;
        }
        local_proxy.on_message(&Up::Gone);
        to_owner.send(Up::Gone).await
    };
    let downward = async {
        while let Ok(Some(message)) = timeout(SILENCE, from_owner.next()).await {
            let message = match message {
                Ok(message) => message,
                Err(LinkError::Io(_)) => return,
                Err(error) => {
                    warnings.set(None, TOPIC, Some(format!("cannot follow the owner: {error}")));
                    return;
                }
            };
            if message == Down::Synced {
                warnings.set(None, TOPIC, None);
            }
            if to_proxy.send(message).await.is_err() {
                // It has exited, which the other half has yet to tell the owner.
                pending::<()>().await;
            }
        }
    };
    tokio::select! {
        biased;
        _ = upward => {}
        () = downward => {}
    }
}
