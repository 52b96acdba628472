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
    let unit: fn([u8; 2]) -> u16 = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => {
            let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
            return std::str::from_utf8(bytes)
                .map(String::from)
                .map_err(|cause| String::from_utf8_lossy(&bytes[..cause.valid_up_to()]).into());
        }
    };
    let (pairs, odd) = bytes[2..].as_chunks();
    let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
    String::from_utf16(&units).ok().filter(|_| odd.is_empty()).ok_or_else(String::new)
}
