//! This reads what a service's instances have printed, which their shims append to one file.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use rouse_shared::name::ServiceId;
use rouse_shared::state_dir::{StateDir, create_private};

use super::shim::CAP_BYTES;
use crate::api::{InstanceKind, LogQuery};
use crate::platform::environment::SecretValues;
use crate::platform::output::{read_end, read_from, tail};
use crate::platform::{InstanceList, Logs};
use crate::task::unblock;
use crate::timer;

const LOOKS_AFTER_FLOOD: u32 = 50;
const LAST_BYTES: u64 = 8 * 1024;

pub struct OutputLog {
    older: PathBuf,
    current: PathBuf,
    /// This instance's part of the file begins here, for as long as the file has this inode.
    start: u64,
    inode: u64,
    /// These are the values of the instance's secrets, if they are known.
    pub hidden: SecretValues,
}

/// The admin API reads the files through this.
pub struct OutputFiles(pub StateDir);

impl Logs for OutputFiles {
    fn instance_kind(&self) -> InstanceKind {
        InstanceKind::Process
    }

    fn read(
        &self,
        service: ServiceId,
        query: LogQuery,
        _: Box<dyn InstanceList>,
    ) -> Result<BoxStream<'static, Vec<u8>>, &'static str> {
        if query.follow {
            return Err("local output is followed by `rouse logs --follow`");
        }
        let lines = query.tail.map_or(usize::MAX, |lines| lines as usize);
        let state_dir = self.0.clone();
        Ok(stream::once(unblock(move || tail(&service, &state_dir, lines))).boxed())
    }
}

impl OutputLog {
    pub fn of(service: &ServiceId, state_dir: &StateDir) -> Self {
        let [older, current] = state_dir.output(service);
        let (start, inode) = current.metadata().map_or((0, 0), |file| (file.len(), file.ino()));
        Self { older, current, start, inode, hidden: SecretValues::default() }
    }

    /// Makes sure that the file can be written, so that a start fails rather than lose all its output.
    pub fn create(&mut self) -> io::Result<()> {
        self.inode = self.open()?.metadata()?.ino();
        Ok(())
    }

    fn open(&self) -> io::Result<File> {
        if let Some(directory) = self.current.parent() {
            create_private(directory)?;
        }
        OpenOptions::new().create(true).append(true).mode(0o600).open(&self.current)
    }

    /// Keeps the file within its cap, and never returns. This is for a program that an earlier release of
    /// Rouse started, which has no shim and writes to the file itself. It looks once a second, and far more
    /// often while the program prints a lot.
    pub async fn keep_capped(self: &Arc<Self>) -> std::convert::Infallible {
        // The kernel knows the size of an open file without asking the disk.
        let path = self.current.clone();
        let file = unblock(move || File::open(path).ok()).await;
        let is_over = || {
            file.as_ref()
                .is_none_or(|file| file.metadata().is_ok_and(|metadata| metadata.len() > CAP_BYTES))
        };
        loop {
            timer::next(Duration::from_secs(1)).await;
            let mut calm_looks = if is_over() { 0 } else { LOOKS_AFTER_FLOOD };
            while calm_looks < LOOKS_AFTER_FLOOD {
                let output = self.clone();
                let was_over = unblock(move || output.cap()).await;
                calm_looks = if was_over { 0 } else { calm_looks + 1 };
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        }
    }

    /// Moves the end of a file that is over the cap into the older file, and says whether it did.
    ///
    /// The programs hold the file open, so it is emptied rather than renamed. What they print in
    /// the moment between the copy and that is lost.
    fn cap(&self) -> bool {
        let length = self.length();
        if length <= CAP_BYTES {
            return false;
        }
        let keep_end = || {
            let mut older = OpenOptions::new()
                .create(true)
                .write(true)
                .truncate(true)
                .mode(0o600)
                .open(&self.older)?;
            io::copy(&mut read_from(&self.current, length - CAP_BYTES, 2 * CAP_BYTES)?, &mut older)
        };
        // Emptied even if the copy failed: the likely cause is a full disk.
        let _ = keep_end();
        self.open().and_then(|file| file.set_len(0)).is_ok()
    }

    pub fn last_lines(&self) -> Vec<String> {
        let is_same_file = self
            .current
            .metadata()
            .is_ok_and(|file| file.ino() == self.inode && file.len() >= self.start);
        let bytes = if is_same_file {
            let own_bytes = self.length().saturating_sub(self.start);
            read_end(&[&self.current], own_bytes.min(LAST_BYTES))
        } else {
            read_end(&[&self.older, &self.current], LAST_BYTES)
        };
        self.hidden.last_lines_of(&bytes)
    }

    fn length(&self) -> u64 {
        self.current.metadata().map_or(0, |file| file.len())
    }
}
