//! This is the listeners' TLS: which of the certificates a client gets.

mod certificate;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::server::{ClientHello, ResolvesServerCert};
use tokio_rustls::rustls::sign::CertifiedKey;

use certificate::Certificate;
pub use certificate::TlsError;

use crate::config::{Listener, Server, Tls};

/// A renewal can add names to a certificate that no handshake would otherwise choose. So all files are looked at, but at
/// most this often.
const SURVEY_PERIOD: Duration = Duration::from_secs(1);

#[derive(Debug)]
struct Resolver(Mutex<Certificates>);

#[derive(Debug)]
struct Certificates {
    /// The first is for every name that none has.
    all: Vec<Certificate>,
    surveyed_at: Instant,
}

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

/// Reads every certificate and its key.
pub fn check(settings: &Tls) -> Result<(), TlsError> {
    Certificates::read(settings).map(drop)
}

/// Returns `None` if that listener has no TLS.
pub fn for_listener(
    server: &Server,
    listener: Listener,
) -> Result<Option<Arc<ServerConfig>>, TlsError> {
    let Some(settings) = server.tls.as_ref().filter(|_| server.has_tls(listener)) else {
        return Ok(None);
    };
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(|cause| TlsError::of_certificate(&settings.first, cause))?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(Resolver(Mutex::new(Certificates::read(settings)?))));
    if matches!(listener, Listener::Services | Listener::Pools) {
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into(), b"http/1.0".into()];
    }
    Ok(Some(Arc::new(config)))
}

impl ResolvesServerCert for Resolver {
    /// Looking at two files costs a handshake next to nothing, and cannot miss a change as a watch can.
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = hello.server_name().unwrap_or_default();
        let mut certificates = self.0.lock();
        let has_changed = certificates.for_name(name)?.follow_files();
        if has_changed || certificates.surveyed_at.elapsed() >= SURVEY_PERIOD {
            certificates.survey();
        }
        Some(certificates.for_name(name)?.key())
    }
}

impl Certificates {
    fn read(settings: &Tls) -> Result<Self, TlsError> {
        let all = settings.certificates().map(Certificate::read).collect::<Result<_, _>>()?;
        Ok(Self { all, surveyed_at: Instant::now() })
    }

    fn survey(&mut self) {
        self.surveyed_at = Instant::now();
        for certificate in &mut self.all {
            certificate.follow_files();
        }
    }

    /// The name itself beats a wildcard, which in a certificate stands for exactly one label.
    fn for_name(&mut self, name: &str) -> Option<&mut Certificate> {
        let with_name = |name: &str| self.all.iter().position(|own| own.has_name(name));
        let with_wildcard = || with_name(&format!("*.{}", name.split_once('.')?.1));
        let index = with_name(name).or_else(with_wildcard);
        self.all.get_mut(index.unwrap_or(0))
    }
}
