//! This is a backend that reads each upload to its end before it answers, and echoes WebSocket
//! messages. nginx does neither.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpSocket, TcpStream};

use crate::testbed::{SMALL_BODY, get};

/// This is the longest message whose length fits in a frame's second byte.
pub const MESSAGE_BYTES: usize = 125;
const BINARY: u8 = 0x82;
const MASKED: u8 = 0x80;
/// The key is the example in RFC 6455, and this is its answer.
const SWITCHING: &str = "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\
    Connection: Upgrade\r\nSec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n\r\n";

pub fn handshake() -> String {
    get(
        "/websocket",
        "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\n\
         Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n",
    )
}

/// Returns a message as a client sends it.
pub fn message() -> Vec<u8> {
    let mask = [1, 2, 3, 4];
    let payload = mask.iter().cycle().take(MESSAGE_BYTES).map(|mask| b'x' ^ mask);
    [BINARY, MASKED | MESSAGE_BYTES as u8].into_iter().chain(mask).chain(payload).collect()
}

/// Returns that message as it comes back.
pub fn echo() -> Vec<u8> {
    [&[BINARY, MESSAGE_BYTES as u8][..], &[b'x'; MESSAGE_BYTES]].concat()
}

#[tokio::main(flavor = "current_thread")]
pub async fn serve(address: SocketAddr) -> Result<()> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    let listener = socket.listen(4096)?;
    loop {
        let (stream, _) = listener.accept().await?;
        stream.set_nodelay(true)?;
        tokio::spawn(answer(BufReader::new(stream)));
    }
}

async fn answer(mut stream: BufReader<TcpStream>) -> Result<()> {
    let response =
        format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{SMALL_BODY}", SMALL_BODY.len());
    let mut body = Vec::new();
    loop {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            ensure!(stream.read_line(&mut head).await? > 0, "the connection has ended");
        }
        head.make_ascii_lowercase();
        let value = |name| head.lines().find_map(|line| line.strip_prefix(name));
        if value("upgrade: ").is_some() {
            stream.write_all(SWITCHING.as_bytes()).await?;
            return echo_messages(stream).await;
        }
        body.resize(value("content-length: ").unwrap_or("0").parse()?, 0);
        stream.read_exact(&mut body).await?;
        stream.write_all(response.as_bytes()).await?;
    }
}

async fn echo_messages(mut stream: BufReader<TcpStream>) -> Result<()> {
    let message = message();
    let echo = echo();
    let mut received = message.clone();
    loop {
        stream.read_exact(&mut received).await?;
        ensure!(received == message, "a message was changed on its way");
        stream.write_all(&echo).await?;
    }
}
