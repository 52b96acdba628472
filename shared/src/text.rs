//! This reads a text file, however an editor saved it.

use std::fs;
use std::io::{self, Read};
use std::path::Path;

const MAX_BYTES: u64 = 512 * 1024;

/// Reads a source file, a key, a certificate or a secret.
pub fn read(path: &Path) -> io::Result<String> {
    let bytes = read_limited(path, MAX_BYTES)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(io::Error::other("larger than 512 KiB"));
    }
    decode(&bytes).map_err(|_| io::Error::other("not UTF-8 text"))
}

/// Reads at most one byte more than `limit`, and nothing from a pipe or device, which could block.
pub(crate) fn read_limited(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    let mut bytes = Vec::new();
    fs::File::open(path)?.take(limit + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Decodes UTF-8, or UTF-16 with a byte order mark as PowerShell writes. The error is the readable
/// part.
pub fn decode(bytes: &[u8]) -> Result<String, String> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text.into()),
        (text, _, true) => Err(text.split(char::REPLACEMENT_CHARACTER).take(1).collect()),
    }
}
