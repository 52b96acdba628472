//! This is the load generator's TLS. It offers one cipher suite, so that every proxy does the same work.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{ClientConfig, ClientConnection, RootCertStore};

use crate::peers::HOST;

/// Browsers prefer this one.
pub const CIPHER_SUITE: &str = "TLS_AES_128_GCM_SHA256";

/// Returns the settings of a client that trusts this certificate.
pub fn trusting(certificate: &Path) -> Result<Arc<ClientConfig>> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(certificate)?)?;
    let mut provider = CryptoProvider::clone(&rouse_shared::tls::provider());
    provider
        .cipher_suites
        .retain(|suite| suite.suite().as_str() == Some("TLS13_AES_128_GCM_SHA256"));
    let builder = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth().into())
}

pub struct Session(ClientConnection);

impl Session {
    /// Blocks until the handshake is over.
    pub fn open(config: &Arc<ClientConfig>, socket: &mut TcpStream) -> Result<Self> {
        socket.set_nodelay(true)?;
        let mut session = ClientConnection::new(config.clone(), HOST.try_into()?)?;
        session.set_buffer_limit(None);
        session.complete_io(socket)?;
        Ok(Self(session))
    }

    pub fn encrypt(&mut self, bytes: &[u8]) -> io::Result<Vec<u8>> {
        self.0.writer().write_all(bytes)?;
        let mut records = Vec::with_capacity(bytes.len() + 1024);
        while self.0.wants_write() {
            self.0.write_tls(&mut records)?;
        }
        Ok(records)
    }

    pub fn read(&mut self, socket: &mut impl Read, plaintext: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.0.reader().read(plaintext) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.0.read_tls(socket)?,
                outcome => return outcome,
            };
            self.0.process_new_packets().map_err(io::Error::other)?;
        }
    }
}
