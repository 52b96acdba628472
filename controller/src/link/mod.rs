//! This is the controller's end of the link. The owner serves every proxy, and any other controller
//! relays to the owner.

mod connection;
mod local_proxies;
mod peer_record;
mod peers;
mod relay;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::{SinkExt, StreamExt};
use rouse_shared::link::{Codec, Down, Hello, LinkError, Up};
use rouse_shared::state_dir::SocketListener;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;
use tokio_util::codec::Framed;

pub use local_proxies::{ExitPlan, LocalProxies};
pub use peer_record::open_peer_record;
pub use peers::{PeerError, Peers};

use crate::driver::DriverHandle;
use crate::platform::Owner;
use crate::warnings::Warnings;

const RETRY_PERIOD: Duration = Duration::from_millis(100);

/// A link runs over any stream of bytes.
pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send> Stream for S {}

/// A controller that is not the owner reaches the owner through this.
#[async_trait]
pub trait OwnerConnector: Send + Sync {
    /// Opens a stream whose other end the owner hands to [`Links::serve_relayed`].
    async fn open_link(&self, owner: SocketAddr) -> Result<Box<dyn Stream>, PeerError>;
}

/// This is a connection with a proxy at its far end.
type Frames<S> = Framed<S, Codec<Up>>;

#[derive(Clone)]
pub struct Links {
    pub driver: DriverHandle,
    pub owner: watch::Receiver<Owner>,
    pub connector: Option<Arc<dyn OwnerConnector>>,
    pub local_proxies: LocalProxies,
    pub warnings: Warnings,
}

impl Links {
    /// Accepts the proxies beside this controller.
    pub async fn serve(self, mut listener: SocketListener) {
        loop {
            tokio::spawn(self.clone().serve_local(listener.accept().await));
        }
    }

    /// Serves a proxy whose link another gateway's controller relays.
    pub async fn serve_relayed(self, stream: impl AsyncRead + AsyncWrite + Unpin) {
        if let Some((frames, hello)) = self.read_hello(stream).await {
            connection::serve(frames, hello, &self.driver, None).await;
        }
    }

    /// Serves one connection of a proxy beside this controller, which waits until there is an owner to reach.
    pub async fn serve_local(mut self, stream: impl Stream) {
        let Some((mut frames, mut hello)) = self.read_hello(stream).await else { return };
        let mut local_proxy = self.local_proxies.register(hello.is_draining);
        let remote = loop {
            let owner = *self.owner.borrow_and_update();
            let reach_owner = async {
                match (owner, &self.connector) {
                    (Owner::This, _) => None,
                    (Owner::Other(address), Some(connector)) => {
                        Some(relay::connect_to_owner(&**connector, address, &self.warnings).await)
                    }
                    _ => std::future::pending().await,
                }
            };
            tokio::select! {
                biased;
                Ok(()) = self.owner.changed() => {}
                message = next_skipping_beats(&mut frames) => match message {
                    Some(Up::Draining) => {
                        hello.is_draining = true;
                        local_proxy.on_message(&Up::Draining);
                    }
                    _ => return,
                },
                remote = reach_owner => break remote,
            }
        };
        if let Some(remote) = remote {
            tokio::select! {
                biased;
                _ = self.owner.changed() => {}
                () = relay::relay(frames, hello, remote, &mut local_proxy, &self.warnings) => {}
            }
        } else {
            self.warnings.set(None, relay::TOPIC, None);
            connection::serve(frames, hello, &self.driver, Some(&mut local_proxy)).await;
        }
        local_proxy.on_disconnect().await;
    }

    async fn read_hello<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        stream: S,
    ) -> Option<(Frames<S>, Hello)> {
        let mut frames = Framed::new(stream, Codec::default());
        match frames.next().await? {
            Ok(Up::Hello(hello)) => {
                self.warnings.set(None, "link", None);
                Some((frames, hello))
            }
            Ok(_) | Err(LinkError::Io(_)) => None,
            Err(error) => {
                self.warnings.set(None, "link", Some(format!("a proxy is turned away: {error}")));
                // Any frame tells the other end which version this one speaks.
                let _ = frames.send(Down::Beat(0)).await;
                None
            }
        }
    }
}

async fn next_skipping_beats<S: AsyncRead + Unpin>(frames: &mut Frames<S>) -> Option<Up> {
    loop {
        match frames.next().await?.ok()? {
            Up::Beat(_) => {}
            message => return Some(message),
        }
    }
}
