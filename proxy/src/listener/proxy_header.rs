//! This parses the header of HAProxy's PROXY protocol, in either version. It does no I/O.

use std::net::IpAddr;

use ppp::{v1, v2};

use crate::message::Malformed;

const LONGEST_TEXT_HEADER: usize = 107;
/// This flag is in the first byte of the SSL field.
const CLIENT_USED_TLS: u8 = 1;

#[derive(Debug, PartialEq)]
pub struct ProxyHeader {
    pub length: usize,
    /// There is none for the proxy's own connections, such as health checks.
    pub source: Option<IpAddr>,
    pub is_secure: bool,
}

impl ProxyHeader {
    /// Returns the header that `bytes` begins with, or nothing until it has all arrived.
    pub fn find(bytes: &[u8]) -> Result<Option<Self>, Malformed> {
        let may_begin =
            |prefix: &[u8]| bytes.iter().zip(prefix).all(|(byte, wanted)| byte == wanted);
        if may_begin(v2::PROTOCOL_PREFIX) {
            match v2::Header::try_from(bytes) {
                Ok(header) => Ok(Some(Self::of_binary(&header))),
                Err(v2::ParseError::Incomplete(_) | v2::ParseError::Partial(..)) => Ok(None),
                Err(_) => Err(Malformed::ProxyHeader),
            }
        } else if !may_begin(b"PROXY ") {
            Err(Malformed::ProxyHeader)
        } else if let Some(end) =
            bytes.iter().take(LONGEST_TEXT_HEADER).position(|byte| *byte == b'\n')
        {
            let source = match v1::Header::try_from(&bytes[..=end])
                .or(Err(Malformed::ProxyHeader))?
                .addresses
            {
                v1::Addresses::Tcp4(addresses) => Some(addresses.source_address.into()),
                v1::Addresses::Tcp6(addresses) => Some(addresses.source_address.into()),
                v1::Addresses::Unknown => None,
            };
            Ok(Some(Self { length: end + 1, source, is_secure: false }))
        } else {
            (bytes.len() < LONGEST_TEXT_HEADER).then_some(None).ok_or(Malformed::ProxyHeader)
        }
    }

    fn of_binary(header: &v2::Header<'_>) -> Self {
        let source = match (header.command, header.addresses) {
            (v2::Command::Proxy, v2::Addresses::IPv4(addresses)) => {
                Some(addresses.source_address.into())
            }
            (v2::Command::Proxy, v2::Addresses::IPv6(addresses)) => {
                Some(addresses.source_address.into())
            }
            _ => None,
        };
        let ssl =
            header.tlvs().map_while(Result::ok).find(|field| field.kind == v2::Type::SSL as u8);
        let is_secure = ssl.is_some_and(|field| {
            field.value.first().is_some_and(|flags| flags & CLIENT_USED_TLS != 0)
        });
        Self { length: header.len(), source, is_secure }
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
            for length in 0..header.len() {
                assert_eq!(ProxyHeader::find(&header[..length]), Ok(None));
            }
            let found = ProxyHeader {
                length: header.len(),
                source: source.map(|text| text.parse().unwrap()),
                is_secure,
            };
            assert_eq!(ProxyHeader::find(&[header, b"GET /"].concat()), Ok(Some(found)));
        }
    }

    #[test]
    fn anything_else_is_refused_without_waiting_for_more() {
        let endless = format!("PROXY {}", "a".repeat(101));
        for bad in
            ["G", "PROXY TCP4 1.2.3 1.2.3.4 1 2\r\n", "PROXY TCP4 1.2.3.4 1.2.3.4 1 2\n", &endless]
        {
            assert_eq!(ProxyHeader::find(bad.as_bytes()), Err(Malformed::ProxyHeader), "{bad:?}");
        }
    }
}
