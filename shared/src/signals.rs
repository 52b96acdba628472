//! These are the signals that ask a process to stop.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// These are SIGTERM and SIGINT, which mean the same: the first drains, and the second hurries.
pub struct StopSignals([Signal; 2]);

impl StopSignals {
    pub fn new() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub async fn recv(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// Keeps the signals that Rouse handles pending. They stay blocked across an `exec`, while their
/// handlers do not.
pub fn block() {
    change_mask(libc::SIG_BLOCK);
}

pub fn unblock() {
    change_mask(libc::SIG_UNBLOCK);
}

fn change_mask(how: libc::c_int) {
    #[expect(unsafe_code, reason = "neither std nor rustix's stable API can mask signals")]
    // SAFETY: the set is initialised by `sigemptyset` before it is used, and outlives the calls.
    unsafe {
        let mut set = std::mem::MaybeUninit::<libc::sigset_t>::uninit();
        libc::sigemptyset(set.as_mut_ptr());
        for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP] {
            libc::sigaddset(set.as_mut_ptr(), signal);
        }
        libc::pthread_sigmask(how, set.as_ptr(), std::ptr::null_mut());
    }
}
