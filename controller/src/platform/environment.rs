//! This works out the variables and the files of one start, for a platform that does not keep secrets itself.

use std::net::SocketAddr;
use std::path::Path;

use rouse_shared::config::{FileContent, MountedFile, Release};

use super::expand::{Variables, expand};
use super::secrets;

pub const LAST_LINES: usize = 20;

/// These are kept out of what is shown of an instance's output.
#[derive(Default)]
pub struct SecretValues(Vec<String>);

/// Returns the variables that Rouse sets unless the service does. Only a pool's members have a `public_key`.
pub fn defaults(public_key: Option<&str>) -> Variables {
    // Python would otherwise keep its output back, since that does not go to a terminal.
    let mut defaults = Variables::from([("PYTHONUNBUFFERED".into(), "1".into())]);
    defaults.extend(public_key.map(|pem| ("ROUSE_PASETO_PUBLIC_KEY".into(), pem.into())));
    defaults
}

/// Returns the service's own variables, which `$(NAME)` can refer to. The program is to listen at `address`, and
/// `adapt` may change a value of `env` before it is expanded. This may block.
pub fn variables(
    release: &Release,
    address: SocketAddr,
    secrets_dir: &Path,
    adapt: impl Fn(&str) -> String,
) -> Result<Variables, String> {
    let mut known = Variables::from([
        ("HOST".into(), address.ip().to_string().into()),
        ("PORT".into(), address.port().to_string().into()),
    ]);
    known.extend(release.links.iter().map(|(name, value)| (name.clone(), value.into())));
    for (name, secret) in &release.secrets {
        known.insert(name.clone(), secrets::as_variable(&secrets::fetch(secret, secrets_dir)?));
    }
    let expanded =
        |(name, value): (&String, &String)| (name.clone(), expand(&adapt(value), &known));
    let env: Variables = release.env.iter().map(expanded).collect();
    known.extend(env);
    Ok(known)
}

/// This may block.
pub fn content_of(file: &MountedFile, secrets_dir: &Path) -> Result<Vec<u8>, String> {
    match &file.content {
        FileContent::Text(text) => Ok(text.clone().into_bytes()),
        FileContent::Secret(secret) => secrets::fetch(secret, secrets_dir),
    }
}

impl SecretValues {
    pub fn of(release: &Release, variables: &Variables) -> Self {
        let values = release.secrets.keys().filter_map(|name| variables.get(name)?.to_str());
        Self(values.filter(|value| !value.is_empty()).map(String::from).collect())
    }

    pub fn hide_in(&self, text: &str) -> String {
        self.0.iter().fold(text.into(), |text, secret| text.replace(secret, "[secret]"))
    }

    /// Returns the end of some output, to be shown with a failure.
    pub fn last_lines_of(&self, output: &[u8]) -> Vec<String> {
        let text = self.hide_in(&String::from_utf8_lossy(output));
        let lines: Vec<&str> = text.lines().collect();
        lines[lines.len().saturating_sub(LAST_LINES)..].iter().map(|&line| line.into()).collect()
    }
}
