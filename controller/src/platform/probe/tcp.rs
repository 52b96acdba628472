//! This asks a TCP service in the words of its own `healthcheck`.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::ProbeError;

const MAX_ANSWER_BYTES: u64 = 4096;
const BETWEEN_LINES: Duration = Duration::from_millis(250);

/// A wrong answer has no end of its own. So one that ends a line, and is not soon continued, is taken as whole.
pub async fn converse(mut stream: TcpStream, text: &str, expected: &str) -> Result<(), ProbeError> {
    stream.write_all(text.as_bytes()).await.or(Err(ProbeError::Unexpected))?;
    let mut stream = stream.take(MAX_ANSWER_BYTES);
    let mut answer = Vec::new();
    while !String::from_utf8_lossy(&answer).contains(expected) {
        let patience = if answer.ends_with(b"\n") { BETWEEN_LINES } else { Duration::MAX };
        if !matches!(timeout(patience, stream.read_buf(&mut answer)).await, Ok(Ok(1..))) {
            return Err(ProbeError::Unexpected);
        }
    }
    Ok(())
}
