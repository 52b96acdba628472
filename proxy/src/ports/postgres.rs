//! This reads what a PostgreSQL client sends first, to learn which service it wants and whether it wants one at all.
//!
//! TLS passes through to the database, so that certificates and channel binding work as they do without a gateway.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Buf;
use futures_util::future::join_all;
use rouse_shared::config::ServicePort;
use rouse_shared::host;
use rouse_shared::postgres::{self, ACCEPTED, CANNOT_CONNECT_NOW, DECLINED, Opening};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use tokio_rustls::rustls::server::Acceptor;

use super::session::{Dialect, Session};
use super::tcp::reach_instance;
use super::transactions::Transactions;
use crate::admission::Service;
use crate::policy::{Answer, ConnectionContext, Gateway, Peer, Refusal};
use crate::transport::{self, Hangup, Wire};

/// This bounds what is kept of a client that has not been admitted. It has room for any ClientHello in use.
const MAX_GREETING_BYTES: usize = 16 * 1024;
/// A client may ask for GSSAPI encryption and then for TLS, before it logs in.
const MOST_OPENINGS: usize = 3;
const CANCEL_TIMEOUT: Duration = Duration::from_secs(5);

/// This is how a connection has begun. The bytes that said so are still unread in its wire.
enum Greeting {
    Cancel,
    Plain {
        database: Vec<u8>,
    },
    /// If the client `has_asked` first, the gateway has said yes in the database's place.
    Tls {
        server_name: Option<String>,
        has_asked: bool,
    },
    /// The client has asked for TLS, and only the database itself can answer.
    Unanswered,
}

pub async fn serve(
    mut client: Wire,
    peer: &Peer,
    services: &[Arc<Service>],
    gateway: &'static Gateway,
) {
    let allowed: Vec<_> = services.iter().filter(|service| peer.may_use_port_of(service)).collect();
    if allowed.is_empty() {
        ConnectionContext::turn_down(gateway, services.last(), peer, Refusal::NetworkNotAllowed);
        return;
    }
    // Whatever does not speak the protocol, such as a check of the port, wakes nothing.
    let Ok(Some(greeting)) =
        timeout(gateway.head_timeout(), Greeting::read(&mut client, services)).await
    else {
        return;
    };
    if matches!(greeting, Greeting::Cancel) {
        return pass_cancel_on(&client.unread, peer, &allowed).await;
    }
    let admitted = match greeting.choose(services) {
        Some(service) => ConnectionContext::admit(gateway, service, peer),
        None => Err(ConnectionContext::turn_down(gateway, None, peer, Refusal::UnknownDatabase)),
    };
    let reached = match admitted {
        Ok(context) => reach_instance(context, &client, Hangup::Closed).await,
        Err(answer) => Err(Some(answer)),
    };
    match reached {
        Ok((context, mut instance)) => {
            let negotiated =
                timeout(gateway.head_timeout(), greeting.repeat(&mut client, &mut instance));
            if let Ok(Some(dialect)) = negotiated.await {
                Session::new(context, client, instance, dialect).run().await;
            }
        }
        // Within TLS the gateway can say nothing. A client that only prefers TLS comes again without it.
        Err(Some(answer)) if !matches!(greeting, Greeting::Tls { .. }) => {
            let error = postgres::fatal_error(sqlstate_of(&answer), &answer.summary());
            let _ = client.socket.write_all(&error).await;
        }
        Err(_) => {}
    }
}

impl Greeting {
    /// Returns nothing if the client leaves, or does not speak the protocol.
    async fn read(client: &mut Wire, services: &[Arc<Service>]) -> Option<Self> {
        for _ in 0..MOST_OPENINGS {
            let (opening, length) = loop {
                match Opening::parse(&client.unread).ok()? {
                    Some(parsed) => break parsed,
                    None => read_more(client).await?,
                }
            };
            let takes_tls = |service: &Arc<Service>| service.view().snapshot.takes_tls;
            let answer = match (opening, services) {
                (Opening::Cancel, _) => return Some(Self::Cancel),
                (Opening::Startup { database }, _) => return Some(Self::Plain { database }),
                (Opening::DirectTls, _) => return Self::read_client_hello(client, false).await,
                (Opening::TlsRequest, [only]) if takes_tls(only).is_none() => {
                    client.unread.advance(length);
                    return Some(Self::Unanswered);
                }
                (Opening::TlsRequest, _)
                    if services.iter().any(|any| takes_tls(any) != Some(false)) =>
                {
                    ACCEPTED
                }
                (Opening::TlsRequest | Opening::GssRequest, _) => DECLINED,
            };
            client.unread.advance(length);
            client.socket.write_u8(answer).await.ok()?;
            if answer == ACCEPTED {
                return Self::read_client_hello(client, true).await;
            }
        }
        None
    }

    async fn read_client_hello(client: &mut Wire, has_asked: bool) -> Option<Self> {
        let mut acceptor = Acceptor::default();
        let mut parsed = 0;
        loop {
            if parsed == client.unread.len() {
                read_more(client).await?;
            }
            parsed +=
                acceptor.read_tls(&mut &client.unread[parsed..]).ok().filter(|count| *count > 0)?;
            if let Some(accepted) = acceptor.accept().ok()? {
                let hello = accepted.client_hello();
                let server_name = hello.server_name().and_then(host::normalize).map(String::from);
                return Some(Self::Tls { server_name, has_asked });
            }
        }
    }

    fn choose<'a>(&self, services: &'a [Arc<Service>]) -> Option<&'a Arc<Service>> {
        if let [only] = services {
            return Some(only);
        }
        let is_wanted = |port: &ServicePort| match self {
            Self::Plain { database } => {
                port.databases.iter().any(|name| name.as_bytes() == database)
            }
            Self::Tls { server_name: Some(name), .. } => port.hosts.contains(name),
            _ => false,
        };
        services.iter().rfind(|service| service.view().snapshot.ports.iter().any(is_wanted))
    }

    /// Brings the database to where the client is.
    async fn repeat(&self, client: &mut Wire, instance: &mut Wire) -> Option<Dialect> {
        let mut ask_for_tls = async || {
            instance.socket.write_all(&postgres::tls_request()).await.ok()?;
            instance.socket.read_u8().await.ok()
        };
        let is_encrypted = match self {
            Self::Cancel | Self::Plain { .. } => false,
            Self::Tls { has_asked: false, .. } => true,
            Self::Tls { has_asked: true, .. } => {
                (ask_for_tls().await? == ACCEPTED).then_some(true)?
            }
            Self::Unanswered => {
                let answer = ask_for_tls().await?;
                client.socket.write_u8(answer).await.ok()?;
                answer == ACCEPTED
            }
        };
        Some(if is_encrypted {
            Dialect::PostgresInTls
        } else {
            Dialect::Postgres(Transactions::default())
        })
    }
}

async fn read_more(client: &mut Wire) -> Option<()> {
    let room = MAX_GREETING_BYTES.checked_sub(client.unread.len()).filter(|room| *room > 0)?;
    matches!(poll_fn(|cx| client.poll_fill(cx, room)).await, Ok(1..)).then_some(())
}

/// A cancel request names no database, so every one that is running gets it. Only the one that made its secret key
/// acts on it. One that is asleep has nothing to cancel.
async fn pass_cancel_on(request: &[u8], peer: &Peer, services: &[&Arc<Service>]) {
    let instances = services.iter().flat_map(|service| service.running_instances());
    let side_port = peer.stand_in().and_then(|stand_in| stand_in.target);
    let pass_on = async |mut address: SocketAddr| {
        address.set_port(side_port.unwrap_or(address.port()));
        let mut instance = transport::connect(address).await?;
        instance.write_all(request).await?;
        // The client takes the close as word that its request has been dealt with.
        instance.read(&mut [0]).await
    };
    let _ = timeout(CANCEL_TIMEOUT, join_all(instances.map(pass_on))).await;
}

fn sqlstate_of(answer: &Answer) -> &'static str {
    const INVALID_AUTHORIZATION: &str = "28000";
    const INVALID_CATALOG_NAME: &str = "3D000";
    const TOO_MANY_CONNECTIONS: &str = "53300";
    match answer.refusal {
        Some(Refusal::NetworkNotAllowed) => INVALID_AUTHORIZATION,
        Some(Refusal::UnknownDatabase | Refusal::UnknownHost) => INVALID_CATALOG_NAME,
        Some(Refusal::ServiceBusy | Refusal::GatewayBusy) => TOO_MANY_CONNECTIONS,
        _ => CANNOT_CONNECT_NOW,
    }
}
