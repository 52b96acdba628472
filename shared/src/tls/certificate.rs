//! This is one certificate with its key, which follows its files.

use std::error::Error;
use std::fmt::Display;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use tokio_rustls::rustls;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::sign::CertifiedKey;
use tracing::{info, warn};
use webpki::EndEntityCert;

use super::provider;
use crate::config::CertificateFiles;
use crate::text;

/// The error never quotes a file, which may hold the key.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TlsError(String);

#[derive(Debug)]
pub(super) struct Certificate {
    files: CertificateFiles,
    stamps: Stamps,
    /// These are the certificate's DNS names, wildcards among them.
    names: Vec<String>,
    key: Arc<CertifiedKey>,
}

/// Stamps change when either file is written or replaced.
type Stamps = [Option<(u64, u64, i64, i64)>; 2];

type Chain = Vec<CertificateDer<'static>>;

impl TlsError {
    pub(super) fn of_certificate(files: &CertificateFiles, cause: impl Display) -> Self {
        Self(format!(
            "cannot use {} ({}): {cause}; name a PEM file with the certificate, and then its chain",
            files.certificate_file.display(),
            files.setting_name("certificate_file"),
        ))
    }

    fn of_key(files: &CertificateFiles, cause: impl Display) -> Self {
        Self(format!(
            "cannot use {} ({}) as the key of {} ({}): {cause}; name a PEM file with the certificate's private key, unencrypted",
            files.key_file.display(),
            files.setting_name("key_file"),
            files.certificate_file.display(),
            files.setting_name("certificate_file"),
        ))
    }
}

impl Certificate {
    pub fn read(files: &CertificateFiles) -> Result<Self, TlsError> {
        let stamps = stamps(files);
        let (chain, names) = read_chain(&files.certificate_file)
            .map_err(|cause| TlsError::of_certificate(files, cause))?;
        let key =
            read_key(&files.key_file, chain).map_err(|cause| TlsError::of_key(files, cause))?;
        Ok(Self { files: files.clone(), stamps, names, key: Arc::new(key) })
    }

    pub fn key(&self) -> Arc<CertifiedKey> {
        self.key.clone()
    }

    pub fn has_name(&self, name: &str) -> bool {
        self.names.iter().any(|own| own.eq_ignore_ascii_case(name))
    }

    /// Reads the files again if they have changed, and says whether they had.
    pub fn follow_files(&mut self) -> bool {
        let found = stamps(&self.files);
        if std::mem::replace(&mut self.stamps, found) == found {
            return false;
        }
        match Self::read(&self.files) {
            Ok(renewed) => {
                *self = renewed;
                info!(file = %self.files.certificate_file.display(), "certificate reloaded");
            }
            Err(error) => {
                warn!(%error, "certificate not reloaded; the last good one stays in force")
            }
        }
        true
    }
}

fn stamps(files: &CertificateFiles) -> Stamps {
    let stamp = |file: fs::Metadata| (file.ino(), file.size(), file.ctime(), file.ctime_nsec());
    [&files.certificate_file, &files.key_file].map(|path| path.metadata().ok().map(stamp))
}

/// Returns a chain, and the names of its first certificate.
fn read_chain(path: &Path) -> Result<(Chain, Vec<String>), Box<dyn Error>> {
    const NOT_WHOLE: &str = "it holds no whole certificate";
    let chain: Result<Chain, _> = CertificateDer::pem_slice_iter(&read_pem(path)?).collect();
    let chain = chain.or(Err(NOT_WHOLE))?;
    let first = EndEntityCert::try_from(chain.first().ok_or(NOT_WHOLE)?).or(Err(NOT_WHOLE))?;
    let names = first.valid_dns_names().map(String::from).collect();
    Ok((chain, names))
}

fn read_key(path: &Path, chain: Chain) -> Result<CertifiedKey, Box<dyn Error>> {
    let key =
        PrivateKeyDer::from_pem_slice(&read_pem(path)?).or(Err("it holds no whole private key"))?;
    match CertifiedKey::from_der(chain, key, &provider()) {
        Ok(certified) => Ok(certified),
        Err(rustls::Error::InconsistentKeys(_)) => Err("it is not this certificate's key".into()),
        Err(_) => Err("it is not an RSA, ECDSA or Ed25519 key of a usual size".into()),
    }
}

/// Takes off the indentation that a file gets when it is pasted.
fn read_pem(path: &Path) -> Result<Vec<u8>, Box<dyn Error>> {
    let text = text::read(path)?;
    Ok(text.lines().flat_map(|line| [line.trim(), "\n"]).collect::<String>().into())
}
