//! This fetches a secret's value, for one start.

use std::env;
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use rouse_shared::config::Secret;

/// Returns the value exactly as it is stored. The error names where it was looked for.
pub fn fetch(secret: &Secret, secrets_dir: &Path) -> Result<Vec<u8>, String> {
    let variable = |name: &str| env::var_os(name).map(OsString::into_vec);
    match secret {
        Secret::Env(name) => variable(name).ok_or_else(|| {
            format!("a secret's variable {name} is not set; set it where Rouse is started")
        }),
        Secret::File(path) => read(path)
            .map_err(|cause| format!("cannot read the secret file {}: {cause}", path.display())),
        Secret::Ref(name) => {
            let spelled =
                format!("ROUSE_SECRET_{}", name.to_ascii_uppercase().replace(['-', '.', '/'], "_"));
            let path = secrets_dir.join(name);
            variable(&spelled).map_or_else(|| read(&path), Ok).map_err(|cause| {
                format!(
                    "the secret {name} is missing ({cause}); set {spelled}, or write {}",
                    path.display()
                )
            })
        }
    }
}

/// Returns the value for a variable, without the byte order mark and the last line end that an
/// editor adds to a file.
pub fn as_variable(stored: &[u8]) -> OsString {
    let value = stored.strip_prefix("\u{feff}".as_bytes()).unwrap_or(stored);
    let value = value.strip_suffix(b"\r\n").or(value.strip_suffix(b"\n")).unwrap_or(value);
    OsString::from_vec(value.into())
}

/// Reads a regular file. A pipe or a device could block the controller for ever.
fn read(path: &Path) -> std::io::Result<Vec<u8>> {
    match fs::metadata(path)? {
        file if file.is_file() && file.len() <= 1 << 20 => fs::read(path),
        _ => Err(std::io::Error::other("not a regular file of at most 1 MiB")),
    }
}
