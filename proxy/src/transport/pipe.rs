//! These are pipes, through which the kernel moves a large body from socket to socket without
//! copying it.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use bytes::Bytes;
use parking_lot::Mutex;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use rustix::process::{Resource, getrlimit};

use super::{Budget, Reservation};

const PIPE_BYTES: usize = 256 * 1024;
/// Once a user's pipes add up to 64 MiB, Linux makes all their new ones tiny. These stay at half of that.
const MAX_PIPES: usize = 128;
/// Pipes take no more than this fraction of the open-file limit, at two descriptors each.
const SHARE_OF_DESCRIPTORS: u64 = 32;
/// A pipe is nearly always emptied as soon as it is filled, so a few serve many requests in turn.
const MAX_SPARE_PIPES: usize = 8;

static PIPES: Budget = Budget::new(0);
static SPARE: Mutex<Vec<Pipe>> = Mutex::new(Vec::new());

pub struct Pipe {
    outlet: OwnedFd,
    inlet: OwnedFd,
    length: usize,
    _counted: Reservation,
}

impl Pipe {
    /// Moves up to `most` bytes from a socket into a pipe. Returns nothing if there is no pipe to
    /// spare, or for whatever reason no byte was moved; an ordinary read then finds out more.
    pub fn fill_from(socket: BorrowedFd<'_>, most: u64) -> Option<Self> {
        let spare = SPARE.lock().pop();
        let mut pipe = spare.or_else(Self::new)?;
        let most = most.min(i32::MAX as u64) as usize;
        pipe.length =
            splice(socket, None, &pipe.inlet, None, most, SpliceFlags::NONBLOCK).unwrap_or(0);
        pipe.unless_empty()
    }

    fn new() -> Option<Self> {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        PIPES.set_capacity((descriptors / SHARE_OF_DESCRIPTORS / 2).min(MAX_PIPES as u64) as usize);
        let _counted = PIPES.reserve(1)?;
        let (outlet, inlet) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        fcntl_setpipe_size(&inlet, PIPE_BYTES).ok()?;
        Some(Self { outlet, inlet, length: 0, _counted })
    }

    pub fn length(&self) -> usize {
        self.length
    }

    /// Moves as much to a socket as that takes at once.
    pub fn drain_into(&mut self, socket: BorrowedFd<'_>) -> io::Result<()> {
        self.length -=
            splice(&self.outlet, None, socket, None, self.length, SpliceFlags::NONBLOCK)?;
        Ok(())
    }

    /// Takes a page or less out of the pipe, into memory.
    pub fn read_some(&mut self) -> io::Result<Bytes> {
        let mut page = vec![0; self.length.min(4096)];
        let count = rustix::io::read(&self.outlet, &mut page)?;
        page.truncate(count);
        self.length -= count;
        Ok(page.into())
    }

    /// Keeps an empty pipe for another request. One that is dropped instead is closed with its bytes.
    pub fn unless_empty(self) -> Option<Self> {
        if self.length > 0 {
            return Some(self);
        }
        let mut spare = SPARE.lock();
        if spare.len() < MAX_SPARE_PIPES {
            spare.push(self);
        }
        None
    }
}
