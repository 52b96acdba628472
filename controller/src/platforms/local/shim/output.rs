//! This copies what a program prints into its service's file, and rotates that before it passes its cap.
//!
//! The shims of a service's instances share the file. Each holds a lock on it from looking at its size to
//! the end of the write, so the cap is exact and a rotation loses nothing.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, PipeReader, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rouse_shared::state_dir::create_private;
use rustix::event::{PollFd, PollFlags, poll};

/// Each of the two files may be this large.
pub const CAP_BYTES: u64 = 1 << 20;
/// This is as much as a pipe holds, so one read takes whole writes and lines of two instances do not mix.
const READ_BYTES: usize = 64 * 1024;

pub struct OutputPump {
    pipe: PipeReader,
    older: PathBuf,
    current: PathBuf,
    /// Whoever reads the pipe holds this until it has written what it read.
    buffer: Mutex<Vec<u8>>,
}

impl OutputPump {
    pub fn start(pipe: PipeReader, [older, current]: [PathBuf; 2]) -> io::Result<Arc<Self>> {
        rustix::io::ioctl_fionbio(&pipe, true)?;
        let pump = Arc::new(Self { pipe, older, current, buffer: Mutex::new(vec![0; READ_BYTES]) });
        let running = pump.clone();
        std::thread::Builder::new().spawn(move || {
            while running.copy() {
                let _ = poll(&mut [PollFd::new(&running.pipe, PollFlags::IN)], None);
            }
        })?;
        Ok(pump)
    }

    /// Returns when all that has been printed so far is in the file.
    pub fn catch_up(&self) {
        self.copy();
    }

    /// Copies what is in the pipe, and says whether more may come.
    fn copy(&self) -> bool {
        let mut buffer = self.buffer.lock();
        match (&self.pipe).read(&mut buffer) {
            Ok(length) => {
                // What a full disk refuses is lost, so that the program is not held up by it.
                let _ = self.append(&buffer[..length]);
                length > 0
            }
            Err(error) => matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted),
        }
    }

    fn append(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let mut file = open(&self.current)?;
            file.lock()?;
            let metadata = file.metadata()?;
            // Another shim may have rotated the file while this one waited for the lock.
            if !fs::metadata(&self.current).is_ok_and(|at_path| at_path.ino() == metadata.ino()) {
                continue;
            }
            let room = CAP_BYTES.saturating_sub(metadata.len()) as usize;
            if bytes.len() <= room {
                return file.write_all(bytes);
            }
            let whole_lines =
                bytes[..room].iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
            file.write_all(&bytes[..whole_lines])?;
            fs::rename(&self.current, &self.older)?;
            bytes = &bytes[whole_lines..];
        }
        Ok(())
    }
}

fn open(path: &Path) -> io::Result<File> {
    let open = || OpenOptions::new().create(true).append(true).mode(0o600).open(path);
    open().or_else(|_| create_private(path.parent().unwrap_or(path)).and_then(|()| open()))
}
