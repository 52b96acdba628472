//! This says where things are in the state directory.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};

use crate::name::ServiceId;

/// A running process looks this often for a socket or a lock of its own that has been deleted.
pub const REPAIR_PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StateDir(PathBuf);

/// This listens on one of the directory's sockets, and makes it again if it is deleted.
pub struct SocketListener {
    state_dir: StateDir,
    socket: Socket,
    listener: UnixListener,
}

#[derive(Clone, Copy, Debug)]
pub enum Socket {
    Link,
    Admin,
    /// On this socket and the next two, each process waits for what will take its place.
    Proxy,
    Controller,
    Supervisor,
    /// Here the proxy gives its successor the services' own ports.
    Ports,
}

impl Socket {
    fn file_name(self) -> &'static str {
        match self {
            Self::Link => "link.sock",
            Self::Admin => "admin.sock",
            Self::Proxy => "proxy.sock",
            Self::Controller => "controller.sock",
            Self::Supervisor => "up.sock",
            Self::Ports => "ports.sock",
        }
    }
}

impl StateDir {
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Returns the services that have a directory.
    pub fn stored_services(&self) -> io::Result<Vec<ServiceId>> {
        let id = |path: &PathBuf| path.file_name()?.to_str()?.replacen('.', "/", 1).parse().ok();
        Ok(list(&self.0.join("services"))?.iter().filter_map(id).collect())
    }

    /// Returns a service's directory. A function's is its pool's.
    pub fn service(&self, id: &ServiceId) -> PathBuf {
        self.0.join("services").join(id.label().replace('/', "."))
    }

    /// Returns the files of what the service's instances printed: the older one, then the current
    /// one.
    pub fn output(&self, id: &ServiceId) -> [PathBuf; 2] {
        ["output.log.1", "output.log"].map(|name| self.service(id).join(name))
    }

    /// Calls `act` with a path to the socket. A socket's address holds only 107 bytes, so the path
    /// goes through a descriptor of the directory, and works however deep that lies.
    pub fn with_socket<T>(
        &self,
        socket: Socket,
        act: impl FnOnce(&Path) -> io::Result<T>,
    ) -> io::Result<T> {
        let directory = File::open(&self.0)?;
        act(Path::new(&format!("/proc/self/fd/{}/{}", directory.as_raw_fd(), socket.file_name())))
    }

    /// Says whether a file has been deleted and should be made again. It should not be if the directory
    /// around the state directory has gone too, since somebody is then removing it all.
    pub fn has_lost(&self, name: &str) -> bool {
        !self.0.join(name).exists() && self.0.parent().is_some_and(Path::exists)
    }

    /// A socket that is already there is replaced, so the caller must be the one in charge.
    pub fn listen(&self, socket: Socket) -> io::Result<SocketListener> {
        Ok(SocketListener { state_dir: self.clone(), socket, listener: self.bind(socket)? })
    }

    /// The socket is made under another name and moved into place once it is private, so that nobody else can
    /// connect in between, even in a state directory that others may enter.
    fn bind(&self, socket: Socket) -> io::Result<UnixListener> {
        create_private(&self.0)?;
        self.with_socket(socket, |path| {
            let private = tempfile::Builder::new()
                .permissions(Permissions::from_mode(0o700))
                .tempdir_in(path.with_file_name(""))?;
            let fresh = private.path().join("socket");
            let listener = UnixListener::bind(&fresh)?;
            fs::set_permissions(&fresh, Permissions::from_mode(0o600))?;
            fs::rename(fresh, path).map(|()| listener)
        })
    }

    pub fn connect(&self, socket: Socket) -> io::Result<UnixStream> {
        let stream =
            self.with_socket(socket, |path| std::os::unix::net::UnixStream::connect(path))?;
        stream.set_nonblocking(true)?;
        UnixStream::from_std(stream)
    }
}

impl SocketListener {
    pub async fn accept(&mut self) -> UnixStream {
        loop {
            match timeout(REPAIR_PERIOD, self.listener.accept()).await {
                Ok(Ok((stream, _))) => return stream,
                // The process is out of descriptors, which passes.
                Ok(Err(_)) => sleep(REPAIR_PERIOD / 10).await,
                Err(_) => {
                    if self.state_dir.has_lost(self.socket.file_name())
                        && let Ok(listener) = self.state_dir.bind(self.socket)
                    {
                        self.listener = listener;
                    }
                }
            }
        }
    }
}

impl axum::serve::Listener for SocketListener {
    type Io = UnixStream;
    type Addr = ();

    async fn accept(&mut self) -> (UnixStream, ()) {
        (Self::accept(self).await, ())
    }

    fn local_addr(&self) -> io::Result<()> {
        Ok(())
    }
}

/// Returns the entries of a directory that may not exist yet.
pub fn list(directory: &Path) -> io::Result<Vec<PathBuf>> {
    match std::fs::read_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.path())).collect(),
    }
}

/// Creates a directory and its missing parents, for this user only.
pub fn create_private(directory: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)
}
