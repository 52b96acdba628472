//! This reads the output that is kept in the state directory.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use rouse_shared::name::ServiceId;
use rouse_shared::state_dir::StateDir;

const TAIL_BYTES: u64 = 256 * 1024;

/// Returns the last `lines` lines that are kept, as far as they lie within a quarter of a megabyte.
pub fn tail(service: &ServiceId, state_dir: &StateDir, lines: usize) -> Vec<u8> {
    let [older, current] = state_dir.output(service);
    let kept = read_end(&[&older, &current], TAIL_BYTES);
    let all: Vec<&[u8]> = kept.split_inclusive(|&byte| byte == b'\n').collect();
    all[all.len().saturating_sub(lines)..].concat()
}

/// Returns at most the last `bytes` bytes of these files together.
pub fn read_end(paths: &[&Path], bytes: u64) -> Vec<u8> {
    let mut kept = Vec::new();
    for path in paths.iter().rev() {
        let mut end = Vec::new();
        let most = bytes - kept.len() as u64;
        let _ = path.metadata().and_then(|metadata| {
            read_from(path, metadata.len().saturating_sub(most), most)?.read_to_end(&mut end)
        });
        kept = [end, kept].concat();
    }
    kept
}

pub fn read_from(path: &Path, offset: u64, most: u64) -> io::Result<io::Take<File>> {
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(offset))?;
    Ok(file.take(most))
}
