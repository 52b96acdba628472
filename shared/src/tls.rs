//! This is the listeners' certificate, which follows its files.

use std::error::Error;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::{ClientHello, ResolvesServerCert};
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::{self, ServerConfig};
use tracing::{info, warn};

use crate::config::{Listener, Server, Tls};
use crate::text;

const CERTIFICATE: (&str, &str) =
    ("tls.certificate_file", "name a PEM file with the certificate, and then its chain");
const KEY: (&str, &str) =
    ("tls.key_file", "name a PEM file with the certificate's private key, unencrypted");

/// The error never quotes a file, which may hold the key.
#[derive(Debug, thiserror::Error)]
#[error("cannot use {path} ({}): {cause}; {}", .setting.0, .setting.1)]
pub struct TlsError {
    path: PathBuf,
    setting: (&'static str, &'static str),
    cause: String,
}

#[derive(Debug)]
struct Certificate {
    files: Tls,
    in_force: Mutex<(Stamps, Arc<CertifiedKey>)>,
}

/// Stamps change when either file is written or replaced.
type Stamps = [Option<(u64, u64, i64, i64)>; 2];

#[expect(
    deprecated,
    reason = "it lacks post-quantum key exchange, but is the one that kube brings"
)]
pub fn provider() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

pub fn scheme(has_tls: bool) -> &'static str {
    if has_tls { "https" } else { "http" }
}

/// Returns `None` if that listener has no TLS.
pub fn for_listener(
    server: &Server,
    listener: Listener,
) -> Result<Option<Arc<ServerConfig>>, TlsError> {
    let Some(files) = server.tls.clone().filter(|_| server.has_tls(listener)) else {
        return Ok(None);
    };
    let path = files.certificate_file.clone();
    let unusable =
        |cause: rustls::Error| TlsError { path, setting: CERTIFICATE, cause: cause.to_string() };
    let in_force = Mutex::new((stamps(&files), read(&files)?));
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(unusable)?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(Certificate { files, in_force }));
    if matches!(listener, Listener::Services | Listener::Pools) {
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into(), b"http/1.0".into()];
    }
    Ok(Some(Arc::new(config)))
}

impl ResolvesServerCert for Certificate {
    /// Looking at two files costs a handshake next to nothing, and cannot miss a change as a watch can.
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let found = stamps(&self.files);
        let mut in_force = self.in_force.lock();
        if std::mem::replace(&mut in_force.0, found) != found {
            match read(&self.files) {
                Ok(certificate) => {
                    in_force.1 = certificate;
                    info!("certificate reloaded");
                }
                Err(error) => {
                    warn!(%error, "certificate not reloaded; the last good one stays in force")
                }
            }
        }
        Some(in_force.1.clone())
    }
}

fn stamps(files: &Tls) -> Stamps {
    let stamp = |file: fs::Metadata| (file.ino(), file.size(), file.ctime(), file.ctime_nsec());
    [&files.certificate_file, &files.key_file].map(|path| path.metadata().ok().map(stamp))
}

pub fn read(files: &Tls) -> Result<Arc<CertifiedKey>, TlsError> {
    let chain = parse(&files.certificate_file, CERTIFICATE, |pem| {
        let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
        let chain = chain.ok().filter(|chain| {
            chain
                .first()
                .is_some_and(|first| rustls::server::ParsedCertificate::try_from(first).is_ok())
        });
        Ok(chain.ok_or("it holds no whole certificate")?)
    })?;
    parse(&files.key_file, KEY, |pem| {
        let key = PrivateKeyDer::from_pem_slice(pem).or(Err("it holds no whole private key"))?;
        match CertifiedKey::from_der(chain, key, &provider()) {
            Err(rustls::Error::InconsistentKeys(_)) => {
                Err("it is not this certificate's key".into())
            }
            certified => Ok(Arc::new(
                certified.or(Err("it is not an RSA, ECDSA or Ed25519 key of a usual size"))?,
            )),
        }
    })
}

fn parse<T>(
    path: &Path,
    setting: (&'static str, &'static str),
    parse: impl FnOnce(&[u8]) -> Result<T, Box<dyn Error>>,
) -> Result<T, TlsError> {
    let read = || {
        let text = text::read(path)?;
        parse(text.lines().flat_map(|line| [line.trim(), "\n"]).collect::<String>().as_bytes())
    };
    read().map_err(|cause: Box<dyn Error>| TlsError {
        path: path.into(),
        setting,
        cause: cause.to_string(),
    })
}
