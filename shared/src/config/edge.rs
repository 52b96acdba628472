//! This says how clients reach the listeners: `[tls]`, and what is believed of proxies in front.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::{PathBuf, absolute};

use clap::ValueEnum;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::reader::{Entry, Position, Table};
use super::setting::kinds::{
    Optional, choice, custom, list, path, shown_by_name, switch, text, whole,
};
use super::setting::{Shape, settings};
use super::values::{address, network};
use super::{InstallationTables, Overrides, Profile};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tls {
    /// This certificate is for every name that none of the others has.
    #[serde(flatten)]
    pub first: CertificateFiles,
    #[serde(default)]
    pub others: Vec<CertificateFiles>,
    pub listeners: Vec<Listener>,
    /// The services also answer here, without TLS.
    #[serde(default)]
    pub plain_listen: Option<SocketAddr>,
    /// Requests that come there are redirected to HTTPS on this port.
    #[serde(default)]
    pub redirect_port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CertificateFiles {
    pub certificate_file: PathBuf,
    pub key_file: PathBuf,
    /// This is the pair's place in `tls.certificates`, if that is where it stands.
    #[serde(default)]
    pub index: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
pub enum Listener {
    Services,
    Pools,
    Metrics,
    Admin,
}

shown_by_name!(Listener);

settings! {
    pub(super) struct TlsSettings {
        /// This file has the certificate and then its chain, as PEM.
        certificate_file: Option<PathBuf> = path("FILE").flag_named("tls-certificate-file"),
        /// This file has the certificate's private key, as unencrypted PEM. By default it is the same file.
        key_file: Option<PathBuf> = path("FILE").flag_named("tls-key-file"),
        /// These are further certificates. A client gets the one that has the name it asks for, and otherwise the
        /// first of all. As a flag, each is `CERTIFICATE` or `CERTIFICATE:KEY`.
        certificates: Option<Vec<CertificateFiles>> =
            list(CertificateFiles::setting()).flag_named("tls-certificates"),
        /// These listeners speak TLS.
        listeners: Option<Vec<Listener>> =
            list(choice()).showing(&DEFAULT_LISTENERS.to_vec()).flag_named("tls-listeners"),
        /// The services also answer here, without TLS.
        plain_listen: Option<SocketAddr> = text("ADDRESS", address).flag_named("tls-plain-listen"),
        /// Requests to `plain_listen` are redirected to HTTPS.
        redirect: bool = switch().or(false).flag_named("tls-redirect"),
        /// Clients reach HTTPS at this port. By default it is that of `listen`.
        redirect_port: Option<u16> = whole(1..=u16::MAX).flag_named("tls-redirect-port"),
    }
}

settings! {
    struct CertificateSettings {
        /// This file has the certificate and then its chain, as PEM.
        certificate_file: Option<PathBuf> = path("FILE"),
        /// This file has its private key, as unencrypted PEM. By default it is the same file.
        key_file: Option<PathBuf> = path("FILE"),
    }
}

const DEFAULT_LISTENERS: [Listener; 1] = [Listener::Services];
/// A handshake is compared with every certificate's names, and all the files are looked at once a second.
const MOST_CERTIFICATES: usize = 256;
const NO_CERTIFICATE_FIX: &str = "set tls.certificate_file";

settings! {
    /// This describes whatever is in front of the services' listener.
    #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
    pub struct FrontProxy {
        /// A trusted proxy begins each connection with a PROXY header.
        proxy_protocol: bool = switch().or(false).flag(),
        /// Only these addresses and networks are believed about the client. By default everyone is, and
        /// under the `app` profile loopback and private networks are.
        trusted_proxies: Option<Vec<IpNet>> = list(text("NETWORK", network)).flag(),
    }
}

impl Tls {
    /// `https_port` is that at which clients reach the services' listener.
    pub(super) fn read(root: &Table<'_>, flags: &Overrides, https_port: u16) -> Option<Self> {
        Table::with(InstallationTables::tls(root), |table| {
            let settings = TlsSettings::read(table, flags);
            let position = table.unwrap_or(root);
            let is_asked_for = table.is_some()
                || settings.listeners.is_some()
                || settings.plain_listen.is_some()
                || settings.redirect;
            let own = match (settings.certificate_file, settings.key_file) {
                (Some(certificate), key) => Some(CertificateFiles::new(certificate, key)),
                (None, Some(_)) => {
                    return position
                        .error("TLS needs a certificate for tls.key_file", NO_CERTIFICATE_FIX);
                }
                (None, None) => None,
            };
            let listed = settings.certificates.into_iter().flatten().enumerate();
            let listed =
                listed.map(|(index, files)| CertificateFiles { index: Some(index), ..files });
            let mut certificates = own.into_iter().chain(listed);
            let Some(first) = certificates.next() else {
                if is_asked_for {
                    position.refuse("TLS needs a certificate", NO_CERTIFICATE_FIX);
                }
                return None;
            };
            let tls = Self {
                first,
                others: certificates.collect(),
                listeners: settings.listeners.unwrap_or(DEFAULT_LISTENERS.into()),
                plain_listen: settings.plain_listen,
                redirect_port: settings
                    .redirect
                    .then(|| settings.redirect_port.unwrap_or(https_port)),
            };
            if settings.redirect_port.is_some() && !settings.redirect {
                position.warn("tls.redirect_port has no effect", "set tls.redirect = true");
            }
            tls.check(position);
            Some(tls)
        })
    }

    pub fn certificates(&self) -> impl Iterator<Item = &CertificateFiles> {
        std::iter::once(&self.first).chain(&self.others)
    }

    fn check(&self, position: &Position<'_>) {
        if self.others.len() >= MOST_CERTIFICATES {
            let message = format!("there are more than {MOST_CERTIFICATES} certificates");
            position.refuse(message, "use wildcards, or end TLS in the proxy in front");
        }
        if self.plain_listen.is_none() && self.redirect_port.is_some() {
            let fix = "set tls.plain_listen, such as \"0.0.0.0:80\"";
            position.refuse("tls.redirect has no plain listener to redirect from", fix);
        }
        if self.plain_listen.is_some() && !self.listeners.contains(&Listener::Services) {
            let fix = "add \"services\" to tls.listeners, or remove tls.plain_listen";
            position.refuse("tls.plain_listen is beside a listener that is plain itself", fix);
        }
    }
}

impl CertificateFiles {
    /// One file may hold both, as HAProxy's do.
    fn new(certificate_file: PathBuf, key_file: Option<PathBuf>) -> Self {
        let key_file = key_file.unwrap_or_else(|| certificate_file.clone());
        Self { certificate_file, key_file, index: None }
    }

    fn setting() -> Optional<Self> {
        let read = |entry: &Entry<'_>| {
            let table = entry.table()?;
            let settings = CertificateSettings::read(Some(&table), &Overrides::default());
            table.finish();
            if CertificateSettings::certificate_file(&table).is_none() {
                return table.missing("certificate_file", "name the PEM file with the certificate");
            }
            Some(Self::new(settings.certificate_file?, settings.key_file))
        };
        custom(Shape::Table(CertificateSettings::keys()), read).parsed_by("FILES", |text| {
            let (certificate, key) = text.split_once(':').unwrap_or((text, text));
            io::Result::Ok(Self::new(absolute(certificate)?, Some(absolute(key)?)))
        })
    }

    /// Returns the full name of the setting that has this pair's `certificate_file` or `key_file`.
    pub fn setting_name(&self, key: &str) -> String {
        match self.index {
            Some(index) => format!("tls.certificates[{index}].{key}"),
            None => format!("tls.{key}"),
        }
    }
}

/// These are loopback, the private networks of RFC 1918 and RFC 4193, and the range of RFC 6598 that
/// overlay networks and some clusters use.
const PRIVATE_NETWORKS: [&str; 7] = [
    "127.0.0.0/8",
    "10.0.0.0/8",
    "172.16.0.0/12",
    "192.168.0.0/16",
    "100.64.0.0/10",
    "::1/128",
    "fc00::/7",
];

impl FrontProxy {
    pub(super) fn under(mut self, profile: Profile) -> Self {
        if profile == Profile::App {
            let private = PRIVATE_NETWORKS.iter().filter_map(|network| network.parse().ok());
            self.trusted_proxies.get_or_insert_with(|| private.collect());
        }
        self
    }

    pub fn trusts(&self, address: Option<IpAddr>) -> bool {
        let Some(trusted) = &self.trusted_proxies else { return true };
        address.is_some_and(|address| trusted.iter().any(|network| network.contains(&address)))
    }
}
