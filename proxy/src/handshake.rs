//! What comes before HTTP on a connection: a PROXY header, and then a TLS handshake.

use std::future::poll_fn;
use std::net::IpAddr;

use bytes::Buf;
use pingora::protocols::Stream;
use ppp::{v1, v2};
use rouse_shared::config::Front;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::http1::Client;
use crate::layer::Layer;
use crate::listener::ListenerContext;
use crate::policy::refusal::Refusal;
use crate::request::Peer;

const LONGEST_TEXT_HEADER: usize = 107;
/// In the first byte of the SSL field.
const CLIENT_USED_TLS: u8 = 1;

/// `None` if the connection is over.
pub async fn hear(
    mut client: Client,
    mut peer: Peer,
    entrance: &ListenerContext,
) -> Option<(Client, Peer)> {
    if entrance.front.proxy_protocol && peer.is_trusted {
        loop {
            match take_proxy_header(&mut client, &mut peer, &entrance.front) {
                Ok(true) => break,
                Ok(false) => {
                    _ = poll_fn(|cx| client.poll_fill(cx)).await.ok().filter(|count| *count > 0)?
                }
                Err(refusal) => {
                    client.turn_away(refusal, entrance.gateway).await;
                    return None;
                }
            }
        }
    }
    match &entrance.tls {
        Some(tls) => Some((shake_hands(client, tls).await?, Peer { is_secure: true, ..peer })),
        None => Some((client, peer)),
    }
}

/// False until it has all arrived.
fn take_proxy_header(client: &mut Client, peer: &mut Peer, front: &Front) -> Result<bool, Refusal> {
    let Some(Proxied { length, source, is_secure }) = Proxied::find(&client.unread)? else {
        return Ok(false);
    };
    client.unread.advance(length);
    if source.is_some() {
        *peer = Peer { is_secure, ..Peer::new(source, front) };
    }
    Ok(true)
}

#[derive(Debug, PartialEq)]
struct Proxied {
    length: usize,
    /// `None` for the proxy's own connections, such as health checks.
    source: Option<IpAddr>,
    is_secure: bool,
}

impl Proxied {
    fn find(bytes: &[u8]) -> Result<Option<Self>, Refusal> {
        let may_begin =
            |prefix: &[u8]| bytes.iter().zip(prefix).all(|(byte, wanted)| byte == wanted);
        if may_begin(v2::PROTOCOL_PREFIX) {
            match v2::Header::try_from(bytes) {
                Ok(header) => Ok(Some(Self::of_binary(&header))),
                Err(v2::ParseError::Incomplete(_) | v2::ParseError::Partial(..)) => Ok(None),
                Err(_) => Err(Refusal::BadProxyHeader),
            }
        } else if !may_begin(b"PROXY ") {
            Err(Refusal::BadProxyHeader)
        } else if let Some(end) =
            bytes.iter().take(LONGEST_TEXT_HEADER).position(|byte| *byte == b'\n')
        {
            let source = match v1::Header::try_from(&bytes[..=end])
                .or(Err(Refusal::BadProxyHeader))?
                .addresses
            {
                v1::Addresses::Tcp4(it) => Some(it.source_address.into()),
                v1::Addresses::Tcp6(it) => Some(it.source_address.into()),
                v1::Addresses::Unknown => None,
            };
            Ok(Some(Self { length: end + 1, source, is_secure: false }))
        } else {
            (bytes.len() < LONGEST_TEXT_HEADER).then_some(None).ok_or(Refusal::BadProxyHeader)
        }
    }

    fn of_binary(header: &v2::Header<'_>) -> Self {
        let source = match (header.command, header.addresses) {
            (v2::Command::Proxy, v2::Addresses::IPv4(it)) => Some(it.source_address.into()),
            (v2::Command::Proxy, v2::Addresses::IPv6(it)) => Some(it.source_address.into()),
            _ => None,
        };
        let ssl = header.tlvs().map_while(Result::ok).find(|it| it.kind == v2::Type::SSL as u8);
        let is_secure = ssl
            .is_some_and(|it| it.value.first().is_some_and(|flags| flags & CLIENT_USED_TLS != 0));
        Self { length: header.len(), source, is_secure }
    }
}

async fn shake_hands(client: Client, tls: &TlsAcceptor) -> Option<Client> {
    let stream = tls.accept(client.rewind()?).await.ok()?;
    let has_chosen_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
    Some(Client::encrypted(stream.into_stream(), has_chosen_http2))
}

impl Layer for TlsStream<Stream> {
    fn below(&self) -> Option<&Stream> {
        Some(self.get_ref().0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_that_arrives_byte_by_byte_is_found_at_its_last_byte() {
        let binary = [
            v2::PROTOCOL_PREFIX,
            &[0x21, 0x11, 0, 20, 192, 0, 2, 1, 192, 0, 2, 2, 0, 1, 0, 2, 0x20, 0, 5, 1, 0, 0, 0, 0],
        ]
        .concat();
        for (header, source, is_secure) in [
            (&b"PROXY TCP6 2001:db8::1 ::1 1 2\r\n"[..], Some("2001:db8::1"), false),
            (b"PROXY UNKNOWN\r\n", None, false),
            (&binary, Some("192.0.2.1"), true),
        ] {
            (0..header.len())
                .for_each(|length| assert_eq!(Proxied::find(&header[..length]), Ok(None)));
            let found = Proxied {
                length: header.len(),
                source: source.map(|it| it.parse().unwrap()),
                is_secure,
            };
            assert_eq!(Proxied::find(&[header, b"GET /"].concat()), Ok(Some(found)));
        }
    }

    #[test]
    fn anything_else_is_refused_without_waiting_for_more() {
        let endless = format!("PROXY {}", "a".repeat(101));
        for bad in
            ["G", "PROXY TCP4 1.2.3 1.2.3.4 1 2\r\n", "PROXY TCP4 1.2.3.4 1.2.3.4 1 2\n", &endless]
        {
            assert_eq!(Proxied::find(bad.as_bytes()), Err(Refusal::BadProxyHeader), "{bad:?}");
        }
    }
}
