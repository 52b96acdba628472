//! This says how clients reach the listeners: `[tls]`, and what is believed of proxies in front.

use std::net::IpAddr;
use std::path::PathBuf;

use clap::ValueEnum;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::reader::Table;
use super::setting::kinds::{choice, list, path, shown_by_name, switch, text};
use super::setting::settings;
use super::values::network;
use super::{InstallationTables, Overrides, Profile};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tls {
    pub certificate_file: PathBuf,
    pub key_file: PathBuf,
    pub listeners: Vec<Listener>,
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
        /// These listeners speak TLS.
        listeners: Option<Vec<Listener>> =
            list(choice()).showing(&DEFAULT_LISTENERS.to_vec()).flag_named("tls-listeners"),
    }
}

const DEFAULT_LISTENERS: [Listener; 1] = [Listener::Services];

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
    pub(super) fn read(root: &Table<'_>, flags: &Overrides) -> Option<Self> {
        Table::with(InstallationTables::tls(root), |table| {
            let TlsSettings { certificate_file, key_file, listeners } =
                TlsSettings::read(table, flags);
            match certificate_file {
                // One file may hold both, as HAProxy's do.
                Some(file) => Some(Self {
                    key_file: key_file.unwrap_or_else(|| file.clone()),
                    certificate_file: file,
                    listeners: listeners.unwrap_or(DEFAULT_LISTENERS.into()),
                }),
                None if table.is_none() && key_file.is_none() && listeners.is_none() => None,
                None => table
                    .unwrap_or(root)
                    .error("TLS needs a certificate", "set tls.certificate_file"),
            }
        })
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
