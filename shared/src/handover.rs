//! This passes listeners from a running process to the one that takes its place.
//!
//! The successor asks, and is sent the sockets. Both then have them, so no connection is refused. When
//! it is ready it says so, and only then does the other begin to leave. If it fails first, nothing has
//! changed. Every release must keep to this exchange.
//!
//! Pingora's own transfer is not used: its socket is open to all users, and it has no word of readiness.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use tokio::io::AsyncReadExt;
use tracing::warn;

use crate::listen::{self, ListenError};
use crate::name::ProxyId;
use crate::state_dir::{Socket, StateDir};

const ASK: u8 = b'?';
const READY: u8 = b'!';
/// Linux passes at most 253 descriptors in one message.
const SOCKETS_PER_MESSAGE: usize = 250;
const SOCKETS_BYTES: usize = rustix::cmsg_space!(ScmRights(SOCKETS_PER_MESSAGE));
const ROSTER_BYTES: usize = 64 * 1024;
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
#[error("the running process did not hand over its listeners ({0}); it goes on as it is")]
pub struct Error(#[from] io::Error);

/// A process starts with these listeners from its predecessor.
#[derive(Default)]
pub struct InheritedListeners {
    /// The predecessor knew of these proxies.
    pub roster: BTreeSet<ProxyId>,
    predecessor: Option<UnixStream>,
    inherited: Vec<TcpListener>,
    handoff: ListenerHandoff,
}

/// This holds a second descriptor of each listener in use, which keeps it open until this is
/// dropped.
#[derive(Default)]
pub struct ListenerHandoff(Vec<TcpListener>);

impl InheritedListeners {
    /// Asks the running process for its listeners. There are none if nothing runs there.
    pub fn ask(state_dir: &StateDir, socket: Socket) -> Result<Self, Error> {
        let Some(mut predecessor) = connect(state_dir, socket)? else { return Ok(Self::default()) };
        predecessor.write_all(&[ASK])?;
        let inherited = Self::receive(&predecessor)?;
        Ok(Self { predecessor: Some(predecessor), ..inherited })
    }

    /// Takes the listeners that have been sent over a socket with [`ListenerHandoff::send`].
    pub fn receive(sender: impl AsFd) -> Result<Self, Error> {
        let mut text = vec![0; ROSTER_BYTES];
        let (length, inherited) = receive_message(sender, &mut text)?;
        Ok(Self {
            inherited,
            roster: serde_json::from_slice(&text[..length]).map_err(io::Error::from)?,
            predecessor: None,
            handoff: ListenerHandoff::default(),
        })
    }

    pub fn has_predecessor(&self) -> bool {
        self.predecessor.is_some()
    }

    /// Returns the predecessor's listener at `address`, the value of the setting `key`, or else a
    /// new one.
    pub fn listener(
        &mut self,
        key: &'static str,
        address: SocketAddr,
    ) -> Result<TcpListener, ListenError> {
        let listener = match self
            .inherited
            .iter()
            .position(|listener| listener.local_addr().is_ok_and(|bound| bound == address))
        {
            Some(index) => self.inherited.swap_remove(index),
            None => listen::bind(key, address)?,
        };
        self.handoff.0.push(listener.try_clone().map_err(|cause| ListenError {
            key: key.into(),
            address,
            cause,
        })?);
        Ok(listener)
    }

    /// Returns these listeners, inherited or new, and leaves the predecessor as it is.
    pub fn copy(
        mut self,
        listeners: Vec<(&'static str, SocketAddr)>,
    ) -> Result<ListenerHandoff, ListenError> {
        for (key, address) in listeners {
            self.listener(key, address)?;
        }
        Ok(self.handoff)
    }

    /// Tells the predecessor to leave. If that fails it has left already.
    pub fn take_over(self) -> ListenerHandoff {
        if let Some(mut predecessor) = self.predecessor {
            let _ = predecessor.write_all(&[READY]);
        }
        self.handoff
    }
}

impl ListenerHandoff {
    /// Returns when a successor is ready.
    pub async fn offer(
        self,
        state_dir: &StateDir,
        socket: Socket,
        roster: impl Fn() -> BTreeSet<ProxyId>,
    ) {
        let Ok(mut listener) = state_dir.listen(socket).inspect_err(|error| warn!(%error, "cannot listen in the state directory, so an upgrade in place will fail")) else {
            return std::future::pending().await;
        };
        while self.pass_to(listener.accept().await, &roster).await.is_err() {}
    }

    async fn pass_to(
        &self,
        mut successor: tokio::net::UnixStream,
        roster: impl Fn() -> BTreeSet<ProxyId>,
    ) -> io::Result<()> {
        successor.read_u8().await?;
        self.send(&successor, &roster())?;
        successor.read_u8().await.map(drop)
    }

    pub fn send(&self, successor: impl AsFd, roster: &BTreeSet<ProxyId>) -> io::Result<()> {
        send_message(successor, &serde_json::to_vec(roster)?, &self.0)
    }
}

/// Takes the services' own ports from the running proxy. There may be thousands, so they have an exchange of their
/// own: as many messages as it takes, and then a close.
pub fn ask_for_ports(state_dir: &StateDir) -> io::Result<Vec<TcpListener>> {
    let mut ports = Vec::new();
    let Some(predecessor) = connect(state_dir, Socket::Ports)? else { return Ok(ports) };
    while let (1, more) = receive_message(&predecessor, &mut [0])? {
        ports.extend(more);
    }
    Ok(ports)
}

pub fn send_ports(successor: impl AsFd, ports: &[impl AsFd]) -> io::Result<()> {
    ports.chunks(SOCKETS_PER_MESSAGE).try_for_each(|some| send_message(&successor, &[0], some))
}

/// Returns nothing if no process is running there.
fn connect(state_dir: &StateDir, socket: Socket) -> io::Result<Option<UnixStream>> {
    match state_dir.with_socket(socket, |path| UnixStream::connect(path)) {
        Ok(stream) => stream.set_read_timeout(Some(TIMEOUT)).map(|()| Some(stream)),
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
        {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

fn send_message(receiver: impl AsFd, text: &[u8], sockets: &[impl AsFd]) -> io::Result<()> {
    let sockets = Vec::from_iter(sockets.iter().map(AsFd::as_fd));
    let mut space = [MaybeUninit::uninit(); SOCKETS_BYTES];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(&sockets));
    Ok(sendmsg(receiver, &[IoSlice::new(text)], &mut attached, SendFlags::NOSIGNAL).map(drop)?)
}

/// Returns the length of the text, and the sockets that came with it.
fn receive_message(sender: impl AsFd, text: &mut [u8]) -> io::Result<(usize, Vec<TcpListener>)> {
    let mut space = [MaybeUninit::uninit(); SOCKETS_BYTES];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let receive =
        || recvmsg(&sender, &mut [IoSliceMut::new(text)], &mut attached, RecvFlags::CMSG_CLOEXEC);
    let length = rustix::io::retry_on_intr(receive)?.bytes;
    let sockets = attached.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(sockets) => Some(sockets),
        _ => None,
    });
    Ok((length, sockets.flatten().map(TcpListener::from).collect()))
}

/// Returns the process that has most recently taken charge there, if it is alive.
pub fn current_owner(state_dir: &StateDir, socket: Socket) -> Option<i32> {
    state_dir.connect(socket).ok()?.peer_cred().ok()?.pid()
}
