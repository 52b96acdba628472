//! These are connections between the controllers of one installation: HTTP over mutual TLS 1.3.
//!
//! Each derives the same key and certificate from the shared secret, and trusts that certificate
//! alone. The secret itself never leaves the process.

use std::error::Error;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use axum::body::Body;
use ed25519_compact::{KeyPair, Seed};
use http::header::{CONNECTION, HOST, UPGRADE};
use http::{Request, Response};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use rouse_shared::text;
use rouse_shared::tls::provider;
use sha2::{Digest, Sha256};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::{PrivatePkcs8KeyDer, ServerName};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::version::TLS13;
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore, ServerConfig};

use super::{OwnerConnector, Stream};

const NAME: &str = "peer.rouse.invalid";
/// The secret must be long, since whoever can connect can try guesses at leisure.
const LEAST_SECRET_BYTES: usize = 32;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum PeerError {
    #[error(
        "cannot use {path} (kubernetes.peer_secret_file): {cause}; give every gateway the same \
         random text of at least {LEAST_SECRET_BYTES} characters, such as `openssl rand -hex 32` prints"
    )]
    Secret { path: PathBuf, cause: String },
    #[error("the owner at {0} has another secret; give every gateway the same peer_secret_file")]
    WrongSecret(SocketAddr),
    #[error(
        "cannot reach the owner at {0} ({1}); let the gateways connect to each other's peer_listen"
    )]
    Unreachable(SocketAddr, String),
}

#[derive(Clone)]
pub struct Peers {
    pub server: Arc<ServerConfig>,
    client: TlsConnector,
}

impl Peers {
    pub const LINK_PATH: &str = "/link";
    pub const LINK_PROTOCOL: &str = "rouse-link";

    pub fn read(path: &Path) -> Result<Self, PeerError> {
        let read = || -> Result<Self, Box<dyn Error>> {
            let text = text::read(path)?;
            Self::of(
                Some(text.trim())
                    .filter(|secret| secret.len() >= LEAST_SECRET_BYTES)
                    .ok_or("it is too short")?,
            )
        };
        read().map_err(|cause| PeerError::Secret { path: path.into(), cause: cause.to_string() })
    }

    fn of(secret: &str) -> Result<Self, Box<dyn Error>> {
        let seed = Sha256::new().chain_update(NAME).chain_update(secret).finalize();
        let key = PrivatePkcs8KeyDer::from(KeyPair::from_seed(Seed::new(seed.into())).sk.to_der());
        let signer = rcgen::KeyPair::from_pkcs8_der_and_sign_algo(&key, &rcgen::PKCS_ED25519)?;
        let certificate =
            rcgen::CertificateParams::new([NAME.into()])?.self_signed(&signer)?.der().clone();
        let mut roots = RootCertStore::empty();
        roots.add(certificate.clone())?;
        let roots = Arc::new(roots);
        let server = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(
                WebPkiClientVerifier::builder_with_provider(roots.clone(), provider()).build()?,
            )
            .with_single_cert(vec![certificate.clone()], key.clone_key().into())?;
        let client = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(roots)
            .with_client_auth_cert(vec![certificate], key.into())?;
        Ok(Self { server: Arc::new(server), client: Arc::new(client).into() })
    }

    /// Sends a request to the owner, on a connection of its own.
    pub async fn ask(
        &self,
        owner: SocketAddr,
        request: Request<Body>,
    ) -> Result<Response<Incoming>, PeerError> {
        let unreachable = |cause: &dyn Error| PeerError::Unreachable(owner, cause.to_string());
        let connect = async {
            let socket = TcpStream::connect(owner).await?;
            socket.set_nodelay(true)?;
            self.client
                .connect(ServerName::try_from(NAME).map_err(std::io::Error::other)?, socket)
                .await
        };
        let stream = timeout(CONNECT_TIMEOUT, connect)
            .await
            .map_err(|error| unreachable(&error))?
            .map_err(|cause| match cause.get_ref().and_then(|error| error.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(_)) => PeerError::WrongSecret(owner),
                _ => unreachable(&cause),
            })?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream))
            .await
            .map_err(|error| unreachable(&error))?;
        tokio::spawn(connection.with_upgrades());
        sender.send_request(request).await.map_err(|error| unreachable(&error))
    }
}

#[async_trait]
impl OwnerConnector for Peers {
    async fn open_link(&self, owner: SocketAddr) -> Result<Box<dyn Stream>, PeerError> {
        let unreachable = |cause: &str| PeerError::Unreachable(owner, cause.into());
        let request =
            Request::get(Self::LINK_PATH).header(HOST, NAME).header(CONNECTION, "upgrade");
        let request = request
            .header(UPGRADE, Self::LINK_PROTOCOL)
            .body(Body::empty())
            .map_err(|error| unreachable(&error.to_string()))?;
        let response = timeout(2 * CONNECT_TIMEOUT, self.ask(owner, request))
            .await
            .map_err(|_| unreachable("it does not answer"))??;
        let stream = hyper::upgrade::on(response)
            .await
            .map_err(|_| unreachable("it has not taken over yet"))?;
        Ok(Box::new(TokioIo::new(stream)))
    }
}
