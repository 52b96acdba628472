//! This is one connection of the load generator, with one HTTP/1.1 request or WebSocket message at
//! a time.

use std::io::{ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use mio::net::TcpStream;
use mio::{Interest, Registry, Token};
use rouse_testkit::http::Connection;

use super::Load;
use super::tls::Session;
use crate::streams;

pub struct ClientConnection {
    socket: TcpStream,
    tls: Option<Session>,
    token: Token,
    /// A message comes back as this, if the connection is a WebSocket.
    echo: Option<Vec<u8>>,
    /// This is the part of a request that the socket has not taken yet.
    unsent: Vec<u8>,
    /// The request that is out was due then.
    due: Option<Instant>,
    /// This is the response so far, with how much of its body has come.
    reply: Option<(Reply, usize)>,
}

#[derive(Clone, Copy)]
pub struct Reply {
    pub due: Instant,
    pub status: u16,
    pub length: usize,
    pub closes: bool,
    pub was_held: bool,
}

impl ClientConnection {
    pub fn open(
        address: SocketAddr,
        load: &Load,
        registry: &Registry,
        token: Token,
    ) -> Result<Self> {
        let mut socket = std::net::TcpStream::connect(address)?;
        let tls = load.tls.as_ref().map(|tls| Session::open(tls, &mut socket)).transpose()?;
        if load.is_websocket {
            let response =
                Connection::new(socket.try_clone()?)?.send(streams::handshake()).try_response()?;
            ensure!(response.status == 101, "a WebSocket's handshake got {}", response.status);
        }
        socket.set_nonblocking(true)?;
        let mut socket = TcpStream::from_std(socket);
        registry.register(&mut socket, token, Interest::READABLE)?;
        let echo = load.is_websocket.then(streams::echo);
        Ok(Self { socket, tls, token, echo, unsent: Vec::new(), due: None, reply: None })
    }

    pub fn send(&mut self, request: &[u8], due: Instant, registry: &Registry) -> Result<()> {
        self.due = Some(due);
        match self.tls.as_mut().map(|tls| tls.encrypt(request)).transpose()? {
            Some(records) => self.write(&records, registry),
            None => self.write(request, registry),
        }
    }

    /// Sends more of a request that the socket did not take whole.
    pub fn resume(&mut self, registry: &Registry) -> Result<()> {
        let unsent = std::mem::take(&mut self.unsent);
        registry.reregister(&mut self.socket, self.token, Interest::READABLE)?;
        self.write(&unsent, registry)
    }

    fn write(&mut self, bytes: &[u8], registry: &Registry) -> Result<()> {
        let count = match self.socket.write(bytes) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            count => count?,
        };
        if count < bytes.len() {
            self.unsent = bytes[count..].into();
            let interest = Interest::READABLE | Interest::WRITABLE;
            registry.reregister(&mut self.socket, self.token, interest)?;
        }
        Ok(())
    }

    /// Returns the response, once it is whole and, if it says so, the connection has been closed.
    pub fn receive(&mut self, scratch: &mut [u8], is_closed: bool) -> Result<Option<Reply>> {
        loop {
            let read = match &mut self.tls {
                Some(tls) => tls.read(&mut self.socket, scratch),
                None => self.socket.read(scratch),
            };
            let count = match read {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                count => count?,
            };
            let (reply, received) = match self.reply.take() {
                Some((reply, received)) => (reply, received + count),
                None => {
                    let due =
                        self.due.take().context("a connection was closed, or spoke unasked")?;
                    match &self.echo {
                        Some(echo) => parse_echo(&scratch[..count], echo, due)?,
                        None => parse(&scratch[..count], due)?,
                    }
                }
            };
            ensure!(
                received <= reply.length && (count > 0 || received == reply.length),
                "a body is not of its stated length"
            );
            if received == reply.length && (!reply.closes || is_closed || count == 0) {
                return Ok(Some(reply));
            }
            self.reply = Some((reply, received));
            if count < scratch.len() && !is_closed && self.tls.is_none() {
                return Ok(None);
            }
        }
    }
}

/// Every proxy here passes a short message on at once.
fn parse_echo(bytes: &[u8], echo: &[u8], due: Instant) -> Result<(Reply, usize)> {
    ensure!(bytes == echo, "a message did not come back as it was sent");
    let length = streams::MESSAGE_BYTES;
    Ok((Reply { due, status: 200, length, closes: false, was_held: false }, length))
}

/// Parses a head, and says how much of the body came with it. Every server here writes a head at
/// once.
fn parse(bytes: &[u8], due: Instant) -> Result<(Reply, usize)> {
    let mut headers = [httparse::EMPTY_HEADER; 16];
    let mut response = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(head) = response.parse(bytes)? else {
        bail!("a request got no whole head")
    };
    let value = |name: &str| {
        response
            .headers
            .iter()
            .find(|header| header.name.eq_ignore_ascii_case(name))
            .map(|header| header.value)
    };
    let reply = Reply {
        due,
        status: response.code.unwrap_or_default(),
        length: str::from_utf8(value("content-length").context("a response has no length")?)?
            .parse()?,
        closes: value("connection").is_some_and(|value| value.eq_ignore_ascii_case(b"close")),
        was_held: value("server-timing").is_some(),
    };
    Ok((reply, bytes.len() - head))
}
