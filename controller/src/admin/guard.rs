//! The guard decides who may use the API over TCP.

use std::fs::OpenOptions;
use std::io::Write;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::extract::{ConnectInfo, Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use ed25519_compact::Seed;
use http::header::WWW_AUTHENTICATE;
use http::{HeaderMap, StatusCode};
use rouse_shared::config::Server;
use rouse_shared::{host, text};
use sha2::{Digest, Sha256};

use super::Error;

const LEAST_CHARACTERS: usize = 16;

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot use {0} (server.admin_token_file): {1}; put in it one word of at least \
     {LEAST_CHARACTERS} letters and digits, such as `openssl rand -hex 32` prints"
)]
pub struct TokenError(PathBuf, String);

#[derive(Clone)]
pub struct Token(pub(super) Arc<str>);

impl Token {
    /// Reads the user's token, or else makes one. If that cannot be stored, it lasts as long as the
    /// process.
    pub fn for_server(server: &Server) -> Result<Self, TokenError> {
        let own = server.state_dir.path().join("admin-token");
        let make = |_| {
            let token = format!("{:x}", Sha256::digest(*Seed::generate()));
            let file =
                OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&own);
            let _ = file.and_then(|mut file| writeln!(file, "{token}"));
            Ok(Self(token.into()))
        };
        server
            .admin_token_file
            .as_deref()
            .map_or_else(|| Self::read(&own).or_else(make), Self::read)
    }

    pub fn read(path: &Path) -> Result<Self, TokenError> {
        let unusable = |cause: &str| TokenError(path.into(), cause.into());
        let text = text::read(path).map_err(|error| unusable(&error.to_string()))?;
        match text.trim() {
            word if word.len() < LEAST_CHARACTERS => Err(unusable("it is too short")),
            word if !word
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-._~+/=".contains(&byte)) =>
            {
                Err(unusable("it has other characters"))
            }
            word => Ok(Self(word.into())),
        }
    }

    /// Says whether an `Authorization` header carries the token. Digests are compared, so that the
    /// time taken tells nothing.
    fn is_in(&self, authorization: &str) -> bool {
        let (scheme, given) = authorization.split_once(' ').unwrap_or_default();
        scheme.eq_ignore_ascii_case("bearer")
            && Sha256::digest(given.trim()) == Sha256::digest(&*self.0)
    }
}

pub async fn guard(
    State(token): State<Token>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    request: Request,
    next: Next,
) -> Response {
    match authorize(&token, peer.ip(), request.method().is_safe(), request.headers()) {
        Ok(()) => next.run(request).await,
        Err((status, why)) => {
            ([(WWW_AUTHENTICATE, "Bearer")], Error(status, why.into())).into_response()
        }
    }
}

fn authorize(
    token: &Token,
    peer: IpAddr,
    only_reads: bool,
    headers: &HeaderMap,
) -> Result<(), (StatusCode, &'static str)> {
    let header = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let authority = header("host").unwrap_or_default();
    let is_elsewhere = |origin: &str| {
        !origin
            .split_once("://")
            .is_some_and(|(_, origin_host)| origin_host.eq_ignore_ascii_case(authority))
    };
    // A site can have its own name lead here, and its pages then pass for this one's.
    let is_own_name =
        |host: &str| host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    let is_relayed = header("x-forwarded-for").or(header("forwarded")).is_some();
    let is_from_this_machine = peer.to_canonical().is_loopback()
        && !is_relayed
        && host::of_authority(authority.as_bytes()).is_some_and(|host| is_own_name(&host));
    if header("origin").is_some_and(is_elsewhere)
        || matches!(header("sec-fetch-site"), Some("cross-site" | "same-site"))
    {
        return Err((
            StatusCode::FORBIDDEN,
            "another site's pages may not use the admin API; a proxy in front must pass Host on",
        ));
    }
    let why = match header("authorization") {
        Some(given) if token.is_in(given) => return Ok(()),
        _ if is_from_this_machine && only_reads => return Ok(()),
        Some(_) => "that is not the admin token; `rouse dashboard` prints it",
        None if only_reads => {
            "from another machine, or under another name, reading needs the admin token; `rouse dashboard` prints it"
        }
        None => "a change needs the admin token; `rouse dashboard` prints it",
    };
    Err((StatusCode::UNAUTHORIZED, why))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn from_another_machine_even_reading_needs_the_token() {
        let token = Token("secret".into());
        let stranger = "192.0.2.1".parse().unwrap();
        let mut headers =
            HeaderMap::from_iter([(http::header::HOST, "127.0.0.1:9083".parse().unwrap())]);
        assert!(authorize(&token, "::ffff:127.0.0.1".parse().unwrap(), true, &headers).is_ok());
        assert_eq!(authorize(&token, stranger, true, &headers).unwrap_err().0, 401);
        headers.insert("authorization", "bearer secret".parse().unwrap());
        assert!(authorize(&token, stranger, false, &headers).is_ok());
    }
}
