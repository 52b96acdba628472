//! This finds the image for a start, and pulls it if the engine does not have it.

use std::collections::HashMap;
use std::env;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use bollard::Docker as Client;
use bollard::auth::DockerCredentials;
use bollard::query_parameters::{CreateImageOptions, InspectImageOptions};
use futures_util::TryStreamExt;
use rouse_shared::config::{Release, Secret};
use rouse_shared::text;
use serde::Deserialize;

use crate::platform::secrets;
use crate::platforms::docker::durable::Pin;
use crate::platforms::docker::engine::{Engine, EngineError, unless_missing};
use crate::task::unblock;

const DOCKER_HUB: &str = "index.docker.io";

pub struct Image {
    pub id: String,
    /// This is a reference with the image's digest, if it has come from a registry.
    pub digest: Option<String>,
    /// The image declares volumes at these paths.
    pub volumes: Vec<String>,
}

/// This is what is read of Docker's `config.json`.
#[derive(Default, Deserialize)]
struct Logins {
    #[serde(default)]
    auths: HashMap<String, DockerCredentials>,
}

/// `on_pull` is told when a pull begins and when it has ended.
pub async fn find(
    engine: &Engine,
    release: &Release,
    pin: Option<&Pin>,
    secrets_dir: &Path,
    on_pull: impl Fn(bool),
) -> Result<Image, String> {
    let pod = release.pod.as_ref().ok_or("it has no image")?;
    if let Some(image) =
        inspect(engine, pin.map_or(&pod.image, |pin| &pin.image_id), &pod.image).await?
    {
        return Ok(image);
    }
    let reference = match pin {
        None => &pod.image,
        Some(pin) => pin.digest.as_ref().ok_or_else(|| {
            format!(
                "the image that its release was proven with has been removed; change restart_nonce to prove what {} is now",
                pod.image
            )
        })?,
    };
    let (credential, secrets_dir) = (pod.registry_credential.clone(), secrets_dir.to_owned());
    let logins = unblock(move || Logins::read(credential, &secrets_dir)).await?;
    on_pull(true);
    let pulled = pull(engine, reference, logins.take(registry_of(reference))).await;
    on_pull(false);
    pulled.map_err(|cause| {
        format!("cannot pull {reference} ({cause}); correct `image`, or give a login as `registry_credential`")
    })?;
    inspect(engine, reference, reference)
        .await?
        .ok_or_else(|| format!("{reference} was removed just after its pull"))
}

/// `name` is how the user knows the image.
async fn inspect(
    engine: &Engine,
    reference: &str,
    name: &str,
) -> Result<Option<Image>, EngineError> {
    let found =
        engine
            .call(|client| async move {
                client.inspect_image(reference, None::<InspectImageOptions>).await
            })
            .await;
    Ok(unless_missing(found)?.map(|found| {
        let mut digests = found.repo_digests.into_iter().flatten();
        Image {
            id: found.id.unwrap_or_default(),
            digest: digests.find(|digest| registry_of(digest) == registry_of(name)),
            volumes: found.config.and_then(|config| config.volumes).unwrap_or_default(),
        }
    }))
}

async fn pull(
    engine: &Engine,
    reference: &str,
    login: Option<DockerCredentials>,
) -> Result<(), EngineError> {
    // Without a tag or a digest, the engine would pull every tag that there is.
    let has_version = reference.rsplit('/').next().is_some_and(|last| last.contains(':'));
    let tag = (!has_version).then(|| "latest".into());
    let options =
        CreateImageOptions { from_image: Some(reference.into()), tag, ..Default::default() };
    let pull = |client: Client| client.create_image(Some(options.clone()), None, login.clone());
    engine.call(|client| pull(client).try_for_each(async |_| Ok(()))).await
}

/// Returns the host of an image's registry.
fn registry_of(reference: &str) -> &str {
    match reference.split_once('/') {
        Some((host, _))
            if host != "docker.io" && (host.contains(['.', ':']) || host == "localhost") =>
        {
            host
        }
        _ => DOCKER_HUB,
    }
}

impl Logins {
    /// Reads the named secret, or else the file that `docker login` writes. This may block.
    fn read(credential: Option<String>, secrets_dir: &Path) -> Result<Self, String> {
        let Some(name) = credential else {
            let directory = env::var_os("DOCKER_CONFIG")
                .map(PathBuf::from)
                .or(env::home_dir().map(|home| home.join(".docker")));
            let own =
                directory.and_then(|directory| text::read(&directory.join("config.json")).ok());
            return Ok(own.and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default());
        };
        let stored = secrets::fetch(&Secret::Ref(name.clone()), secrets_dir)?;
        let logins = text::decode(&stored).ok().and_then(|text| serde_json::from_str(&text).ok());
        logins.ok_or_else(|| format!("the secret {name} is not a Docker config.json; copy the one that `docker login` writes"))
    }

    fn take(self, registry: &str) -> Option<DockerCredentials> {
        let is_wanted = |address: &str| {
            let host = address.rsplit("://").next().and_then(|rest| rest.split('/').next());
            host.is_some_and(|host| registry_of(&format!("{host}/")) == registry)
        };
        let (address, mut login) =
            self.auths.into_iter().find(|(address, _)| is_wanted(address))?;
        // The file has the two joined in `auth`, and the engine takes them only apart.
        let joined = login
            .auth
            .take()
            .and_then(|auth| String::from_utf8(BASE64_STANDARD.decode(auth).ok()?).ok());
        if let Some((user, password)) = joined.as_deref().and_then(|joined| joined.split_once(':'))
        {
            (login.username, login.password) = (Some(user.into()), Some(password.into()));
        }
        Some(DockerCredentials { serveraddress: Some(address), ..login })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_goes_only_to_its_own_registry() {
        let user_for = |image: &str| {
            let file = r#"{"auths": {
                "https://index.docker.io/v1/": {"auth": "aHViOmE6Yg=="},
                "ghcr.io": {"username": "octo", "password": "x"}
            }}"#;
            let login = serde_json::from_str::<Logins>(file).unwrap().take(registry_of(image))?;
            Some(format!("{} {}", login.username?, login.password?))
        };
        for image in ["postgres:17", "team/api", "docker.io/team/api@sha256:00"] {
            assert_eq!(user_for(image).as_deref(), Some("hub a:b"), "{image}");
        }
        assert_eq!(user_for("ghcr.io/team/api:1").as_deref(), Some("octo x"));
        for image in ["ghcr.io.example.com/api", "ghcr.io:8443/api", "localhost/api"] {
            assert_eq!(user_for(image), None, "{image}");
        }
    }
}
