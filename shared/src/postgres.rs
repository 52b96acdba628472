//! This is as much of PostgreSQL's protocol as it takes to begin a connection, or to turn one down. It does no I/O.
//!
//! See <https://www.postgresql.org/docs/current/protocol-message-formats.html>.

/// PostgreSQL itself takes no longer first message.
const MAX_OPENING_BYTES: usize = 10_000;
const CANCEL_CODE: u32 = 1234 << 16 | 5678;
const TLS_CODE: u32 = 1234 << 16 | 5679;
const GSS_CODE: u32 = 1234 << 16 | 5680;
const MAJOR_VERSION: u32 = 3;
/// A TLS record with this type begins a handshake.
const TLS_HANDSHAKE: u8 = 0x16;

/// A server answers a request for encryption with one of these bytes.
pub const ACCEPTED: u8 = b'S';
pub const DECLINED: u8 = b'N';
pub const ERROR_RESPONSE: u8 = b'E';
/// A server gives this SQLSTATE while it starts, recovers or shuts down.
pub const CANNOT_CONNECT_NOW: &str = "57P03";

/// A client sends one or more of these before anything else.
#[derive(Debug, PartialEq)]
pub enum Opening {
    TlsRequest,
    GssRequest,
    /// The client has begun a TLS handshake without asking, as it may from version 17.
    DirectTls,
    Cancel,
    Startup {
        database: Vec<u8>,
    },
}

#[derive(Debug, PartialEq)]
pub struct NotPostgres;

impl Opening {
    /// Returns the first message and its length, or nothing until all of it is there.
    pub fn parse(bytes: &[u8]) -> Result<Option<(Self, usize)>, NotPostgres> {
        if bytes.first() == Some(&TLS_HANDSHAKE) {
            return Ok(Some((Self::DirectTls, 0)));
        }
        let Some(length) = bytes.first_chunk() else { return Ok(None) };
        let length = u32::from_be_bytes(*length) as usize;
        if !(8..=MAX_OPENING_BYTES).contains(&length) {
            return Err(NotPostgres);
        }
        let Some((code, body)) = bytes.get(4..length).and_then(<[u8]>::split_first_chunk) else {
            return Ok(None);
        };
        let opening = match u32::from_be_bytes(*code) {
            TLS_CODE if body.is_empty() => Self::TlsRequest,
            GSS_CODE if body.is_empty() => Self::GssRequest,
            CANCEL_CODE => Self::Cancel,
            version if version >> 16 == MAJOR_VERSION => {
                Self::Startup { database: database_in(body).ok_or(NotPostgres)?.into() }
            }
            _ => return Err(NotPostgres),
        };
        Ok(Some((opening, length)))
    }
}

/// The parameters are names and values, each ended by a NUL. Without a database, the user's name is meant.
fn database_in(parameters: &[u8]) -> Option<&[u8]> {
    let mut parts = parameters.strip_suffix(b"\0\0")?.split(|byte| *byte == 0);
    let (mut user, mut database) = (None, None);
    while let Some(name) = parts.next() {
        let value = Some(parts.next()?).filter(|value| !value.is_empty());
        match name {
            b"user" => user = value,
            b"database" => database = value,
            _ => {}
        }
    }
    user.map(|user| database.unwrap_or(user))
}

pub fn tls_request() -> Vec<u8> {
    with_length(&TLS_CODE.to_be_bytes())
}

pub fn startup(user: &str, database: &str) -> Vec<u8> {
    let parameters =
        format!("user\0{user}\0database\0{database}\0application_name\0rouse-probe\0\0");
    with_length(&[&(MAJOR_VERSION << 16).to_be_bytes(), parameters.as_bytes()].concat())
}

/// Returns the message with which a server ends a connection.
pub fn fatal_error(sqlstate: &str, message: &str) -> Vec<u8> {
    let fields = format!("SFATAL\0VFATAL\0C{sqlstate}\0M{}\0\0", message.replace('\0', ""));
    [vec![ERROR_RESPONSE], with_length(fields.as_bytes())].concat()
}

/// Finds the SQLSTATE among the fields of an error message.
pub fn sqlstate_in(fields: &[u8]) -> Option<&[u8]> {
    fields.split(|byte| *byte == 0).find_map(|field| field.strip_prefix(b"C"))
}

/// A length counts itself.
fn with_length(content: &[u8]) -> Vec<u8> {
    [&(content.len() as u32 + 4).to_be_bytes(), content].concat()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn database_of(parameters: &str) -> Result<Option<(Opening, usize)>, NotPostgres> {
        Opening::parse(&with_length(&[b"\0\x03\0\x02", parameters.as_bytes()].concat()))
    }

    #[test]
    fn a_startup_names_its_database_or_else_its_user() {
        for (parameters, wanted) in [
            ("user\0ann\0database\0shop\0\0", "shop"),
            ("database\0shop\0options\0\0user\0ann\0\0", "shop"),
            ("user\0ann\0\0", "ann"),
            ("user\0ann\0database\0\0\0", "ann"),
        ] {
            let opening = Opening::Startup { database: wanted.into() };
            assert_eq!(database_of(parameters), Ok(Some((opening, parameters.len() + 8))));
        }
    }

    #[test]
    fn what_postgresql_would_not_take_is_no_opening() {
        for parameters in ["", "\0", "database\0shop\0\0", "user\0ann", "user\0ann\0odd\0\0"] {
            assert_eq!(database_of(parameters), Err(NotPostgres), "{parameters:?}");
        }
        for bytes in [&b"GET / HTTP/1.1\r\n"[..], b"\0\0\0\x04", b"\0\0\0\x08\0\x02\0\0"] {
            assert_eq!(Opening::parse(bytes), Err(NotPostgres));
        }
    }

    #[test]
    fn an_opening_is_awaited_until_its_last_byte() {
        for message in [tls_request(), startup("ann", "shop")] {
            assert!((0..message.len()).all(|end| Opening::parse(&message[..end]) == Ok(None)));
            assert_eq!(Opening::parse(&message).unwrap().unwrap().1, message.len());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_opening_is_longer_than_its_bytes(body in prop::collection::vec(0..4u8, 0..40)) {
            let message = with_length(&body);
            if let Ok(Some((_, length))) = Opening::parse(&message) {
                prop_assert_eq!(length, message.len());
            }
        }
    }
}
