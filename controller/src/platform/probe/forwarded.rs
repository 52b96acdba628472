//! This asks through a forwarder that accepts every connection, and closes it if the program does not listen.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{FIRST_TIMEOUT, Probe, ProbeError};

/// A connection that stays open this long has reached a program, which waits for its client to speak.
const CLOSED_WITHIN: Duration = Duration::from_millis(250);
/// This is HTTP/2's preface, with an empty SETTINGS frame.
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
const MAX_ANSWER_BYTES: u64 = 1 << 20;

/// Any answer is a pass. HTTP is asked about the server as a whole, which runs none of the application's routes.
pub async fn knock(mut stream: TcpStream, probe: &Probe) -> Result<(), ProbeError> {
    let (question, patience) = match (probe.protocol.is_http(), probe.http2) {
        (false, _) => (Vec::new(), CLOSED_WITHIN),
        (true, true) => (HTTP2_PREFACE.into(), Duration::MAX),
        (true, false) => {
            let host = probe.host();
            let head = format!(
                "OPTIONS * HTTP/1.1\r\nHost: {host}\r\nUser-Agent: rouse-probe\r\nConnection: close\r\n\r\n"
            );
            (head.into(), Duration::MAX)
        }
    };
    stream.write_all(&question).await.or(Err(ProbeError::Closed))?;
    if let Ok(Err(_)) = timeout(patience, stream.read_u8()).await {
        return Err(ProbeError::Closed);
    }
    // Read to the end, or the program would log a broken pipe.
    tokio::spawn(timeout(FIRST_TIMEOUT, async move {
        stream.shutdown().await?;
        tokio::io::copy(&mut stream.take(MAX_ANSWER_BYTES), &mut tokio::io::sink()).await
    }));
    Ok(())
}

/// A check that the forwarder has closed looks as if the program spoke another protocol.
pub fn reinterpret(error: ProbeError) -> ProbeError {
    match error {
        ProbeError::Garbled | ProbeError::NotPostgres => ProbeError::Closed,
        error => error,
    }
}
