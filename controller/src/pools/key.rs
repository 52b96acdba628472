//! This is the key that signs assignment tokens.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use ed25519_compact::KeyPair;
use pasetors::keys::AsymmetricSecretKey;
use pasetors::{version2, version4};
use rouse_shared::config::{KeySource, Server, TokenVersion};
use rouse_shared::state_dir::create_private;

/// The key has no `Debug`, so that it cannot end up in a log.
#[derive(Clone)]
pub struct SigningKey(KeyPair);

#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error(
        "the PASETO private key{0} is not an unencrypted Ed25519 key in PKCS#8 PEM, which begins \
         \"BEGIN PRIVATE KEY\"; make one with `rouse keygen` or `openssl genpkey -algorithm ed25519`"
    )]
    Format(String),
    #[error(
        "cannot use the PASETO private key{0}: {1}; set paseto_private_key_file to a file that Rouse may read"
    )]
    Unreadable(String, io::Error),
    #[error(
        "pools on Kubernetes need a key; make one with `rouse keygen`, and set paseto_private_key_file in [pools]"
    )]
    Missing,
}

impl SigningKey {
    pub fn generate() -> Self {
        Self(KeyPair::generate())
    }

    /// Returns `None` without pools. Locally, a key is made in the state directory if none is set.
    pub fn for_server(
        server: &Server,
        source: Option<&KeySource>,
    ) -> Result<Option<Self>, KeyError> {
        let own = server.state_dir.path().join("paseto-private.pem");
        match source {
            _ if server.pools.is_none() => return Ok(None),
            Some(source) => return Self::read(source).map(Some),
            None if server.platform.capabilities().has_own_pools => return Err(KeyError::Missing),
            None if own.exists() => {}
            None => {
                let fresh = own.with_extension("new");
                let _ = std::fs::remove_file(&fresh);
                let made = create_private(server.state_dir.path())
                    .and_then(|()| Self::generate().save(&fresh))
                    .and_then(|()| std::fs::rename(&fresh, &own));
                made.map_err(|cause| KeyError::Unreadable(format!(" {}", own.display()), cause))?;
            }
        }
        Self::read(&KeySource::File(own)).map(Some)
    }

    pub fn read(source: &KeySource) -> Result<Self, KeyError> {
        let place = match source {
            KeySource::File(path) => format!(" {}", path.display()),
            KeySource::Text(_) => String::new(),
        };
        let text = source.text().map_err(|cause| KeyError::Unreadable(place.clone(), cause))?;
        // A variable often has its line ends spelled out.
        KeyPair::from_pem(&text.replace("\\n", "\n")).map(Self).or(Err(KeyError::Format(place)))
    }

    /// Saves the key for this user only, and overwrites nothing.
    pub fn save(&self, path: &Path) -> io::Result<()> {
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
        file.write_all(self.0.sk.to_pem().as_bytes()).and_then(|()| file.sync_all())
    }

    /// Returns the public key as SPKI.
    pub fn public_pem(&self) -> String {
        self.0.pk.to_pem()
    }

    /// Returns a public token without a footer.
    pub fn sign(
        &self,
        version: TokenVersion,
        claims: &[u8],
    ) -> Result<String, pasetors::errors::Error> {
        let secret = self.0.sk.as_slice();
        match version {
            TokenVersion::V2 => {
                version2::PublicToken::sign(&AsymmetricSecretKey::from(secret)?, claims, None)
            }
            TokenVersion::V4 => {
                version4::PublicToken::sign(&AsymmetricSecretKey::from(secret)?, claims, None, None)
            }
        }
    }
}
