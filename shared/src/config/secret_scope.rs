//! This keeps applications from each other's secrets, and from the gateway's own.

use std::collections::HashMap;

use super::environment::Secret;
use super::files::FileContent;
use super::platform::Platform;
use super::reader::Table;
use super::server::Server;
use super::service::Service;

/// Helm keeps each release's manifests and values in Secrets whose names begin like this.
const OF_HELM: &str = "sh.helm.release.";

#[derive(Default)]
pub(super) struct SecretScopes {
    /// This gives the first application that has named each secret.
    first_users: HashMap<String, String>,
}

impl SecretScopes {
    /// Gives the service's references their full names, and reports those that are not its own to use.
    pub fn apply(&mut self, service: &mut Service, table: &Table<'_>, server: &Server) {
        let app = service.id.app();
        let in_files =
            service.release.files.iter_mut().filter_map(|file| match &mut file.content {
                FileContent::Secret(secret) => Some(secret),
                FileContent::Text(_) => None,
            });
        for secret in service.release.secrets.values_mut().chain(in_files) {
            let Secret::Ref(reference) = secret else { continue };
            // An application's name has no dot, so no two come to the same full name.
            if server.scope_secrets {
                *reference = format!("{app}.{reference}");
            }
            let (name, _) = Secret::name_and_key(reference);
            let first_user = self.first_users.entry(name.into()).or_insert_with(|| app.into());
            if is_reserved(name, &server.platform) {
                table.refuse(
                    format!("names the Secret {name}, which is the gateway's own"),
                    "keep the service's secrets in a Secret of another name",
                );
            } else if first_user != app {
                table.warn(
                    format!("shares the secret {name} with the application {first_user}"),
                    "if each should have its own, set server.scope_secrets = true or rename one",
                );
            }
        }
    }
}

fn is_reserved(name: &str, platform: &Platform) -> bool {
    let Platform::Kubernetes(cluster) = platform else { return false };
    name.starts_with(OF_HELM)
        || name.strip_suffix("-peers") == Some(&cluster.installation)
        || cluster.reserved_secrets.iter().any(|reserved| reserved == name)
}
