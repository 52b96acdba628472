//! This asks PostgreSQL whether it takes logins, as `pg_isready` does. Its port opens before it does.

use std::io;
use std::net::SocketAddr;

use rouse_shared::postgres::{self, ACCEPTED, CANNOT_CONNECT_NOW, ERROR_RESPONSE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{FIRST_TIMEOUT, ProbeError};

const AUTHENTICATION: u8 = b'R';
/// An authentication message has this body when no password is needed.
const AUTHENTICATED: &[u8] = &[0; 4];
const TERMINATE: &[u8] = b"X\0\0\0\x04";
const MAX_MESSAGE_BYTES: u32 = 8192;

/// Any answer to a login is a pass, even a refusal of this user, except that the server is not ready for logins.
pub async fn try_login(mut stream: TcpStream) -> Result<(), ProbeError> {
    let (kind, body) = first_answer(&mut stream).await.or(Err(ProbeError::NotPostgres))?;
    match kind {
        ERROR_RESPONSE if postgres::sqlstate_in(&body) == Some(CANNOT_CONNECT_NOW.as_bytes()) => {
            Err(ProbeError::TakesNoLogins)
        }
        AUTHENTICATION if body == AUTHENTICATED => {
            tokio::spawn(timeout(FIRST_TIMEOUT, log_out(stream)));
            Ok(())
        }
        AUTHENTICATION | ERROR_RESPONSE => Ok(()),
        _ => Err(ProbeError::NotPostgres),
    }
}

pub async fn takes_tls(address: SocketAddr) -> io::Result<bool> {
    let mut stream = TcpStream::connect(address).await?;
    stream.write_all(&postgres::tls_request()).await?;
    Ok(stream.read_u8().await? == ACCEPTED)
}

async fn first_answer(stream: &mut TcpStream) -> io::Result<(u8, Vec<u8>)> {
    stream.write_all(&postgres::startup("postgres", "postgres")).await?;
    let kind = stream.read_u8().await?;
    let length =
        stream.read_u32().await?.checked_sub(4).filter(|length| *length <= MAX_MESSAGE_BYTES);
    let mut body = vec![0; length.ok_or(io::ErrorKind::InvalidData)? as usize];
    stream.read_exact(&mut body).await?;
    Ok((kind, body))
}

/// Otherwise the server would log a broken connection.
async fn log_out(mut stream: TcpStream) -> io::Result<u64> {
    stream.write_all(TERMINATE).await?;
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
}
