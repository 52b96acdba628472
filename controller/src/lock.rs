//! A state directory has one owner. The kernel holds the lock, so it ends with its process.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rouse_shared::state_dir::{REPAIR_PERIOD, StateDir, create_private};

/// This is longer than a controller spends on its last writes.
const PREDECESSORS_TIME: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug)]
pub enum LockRole {
    Controller,
    /// This is `rouse up`, which keeps the directory even while it is restarting its controller.
    Supervisor,
}

#[derive(Debug, thiserror::Error)]
pub enum OwnerError {
    #[error(
        "another Rouse (process {pid}) is already running and owns the state directory {directory}; \
         stop it, or give this one its own state_dir and ports"
    )]
    Taken { directory: PathBuf, pid: String },
    #[error(
        "cannot use the state directory {directory}: {cause}; set state_dir to one that Rouse may write"
    )]
    Unusable { directory: PathBuf, cause: io::Error },
}

#[must_use]
pub struct Lock {
    _held: File,
    state_dir: StateDir,
    role: LockRole,
}

impl LockRole {
    fn file_name(self) -> &'static str {
        match self {
            Self::Controller => "controller.lock",
            Self::Supervisor => "up.lock",
        }
    }
}

impl Lock {
    /// Holds the lock for as long as the process runs, and takes it again if its file is deleted.
    pub async fn keep(mut self) {
        loop {
            tokio::time::sleep(REPAIR_PERIOD).await;
            if self.state_dir.has_lost(self.role.file_name())
                && let Ok(again) = Self::take(&self.state_dir, self.role)
            {
                tracing::warn!("the state directory was deleted; making it again");
                self = again;
            }
        }
    }

    /// Takes the lock from an owner that is about to release it.
    pub async fn inherit(state_dir: &StateDir, role: LockRole) -> Result<Self, OwnerError> {
        let deadline = Instant::now() + PREDECESSORS_TIME;
        loop {
            match Self::take(state_dir, role) {
                Err(OwnerError::Taken { .. }) if Instant::now() < deadline => {
                    tokio::time::sleep(Duration::from_millis(2)).await
                }
                outcome => return outcome,
            }
        }
    }

    pub fn take(state_dir: &StateDir, role: LockRole) -> Result<Self, OwnerError> {
        let directory = state_dir.path().to_owned();
        let path = directory.join(role.file_name());
        let lock = || -> Result<File, TryLockError> {
            let mut options = OpenOptions::new();
            let open = create_private(&directory)
                .and_then(|()| options.create(true).append(true).open(&path));
            let mut file = open.map_err(TryLockError::Error)?;
            file.try_lock()?;
            // The number only helps the message below, so a full disk need not stop the owner.
            let _ = file.set_len(0).and_then(|()| write!(file, "{}", std::process::id()));
            Ok(file)
        };
        match lock() {
            Ok(file) => Ok(Self { _held: file, state_dir: state_dir.clone(), role }),
            Err(TryLockError::Error(cause)) => Err(OwnerError::Unusable { directory, cause }),
            Err(TryLockError::WouldBlock) => Err(OwnerError::Taken {
                directory,
                pid: fs::read_to_string(path).unwrap_or_default(),
            }),
        }
    }
}
