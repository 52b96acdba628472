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
use super::{InstallationTables, Overrides};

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
        /// Only these addresses and networks are believed about the client. By default everyone is.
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

impl FrontProxy {
    pub fn trusts(&self, address: Option<IpAddr>) -> bool {
        let Some(trusted) = &self.trusted_proxies else { return true };
        address.is_some_and(|address| trusted.iter().any(|network| network.contains(&address)))
    }
}
