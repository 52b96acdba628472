//! This reads `address`, `start_command` and `stop_command`: a service that something other than Rouse runs.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::Overrides;
use super::platform::Platform;
use super::program::read_command;
use super::reader::Table;
use super::setting::kinds::{custom, text, texts_shape};
use super::setting::settings;
use super::values::{accept, address};
use crate::host;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct External {
    /// This is `HOST:PORT`. A name is looked up at each start.
    pub address: String,
    /// With neither command, the service is always there.
    pub start_command: Option<Vec<String>>,
    pub stop_command: Option<Vec<String>>,
}

settings! {
    pub(super) struct ExternalSettings {
        /// Locally, something other than Rouse runs the service, and it listens at this `HOST:PORT`. Without the
        /// two commands it is taken to be always there.
        address: Option<String> = text("ADDRESS", host_and_port),
        /// This command has it started. The command may exit at once.
        start_command: Option<Vec<String>> = custom(texts_shape(), read_command),
        /// This command has it stopped.
        stop_command: Option<Vec<String>> = custom(texts_shape(), read_command),
    }
}

impl External {
    pub fn socket_address(&self) -> Option<SocketAddr> {
        address(&self.address).ok()
    }

    pub(super) fn is_described_in(table: &Table<'_>) -> bool {
        let entries = ExternalSettings::keys().into_iter().filter_map(|key| table.get(key.name));
        entries.count() > 0
    }

    pub(super) fn read(table: &Table<'_>, platform: &Platform) -> Option<Self> {
        let ExternalSettings { address, start_command, stop_command } =
            ExternalSettings::read(Some(table), &Overrides::default());
        for key in ["command", "source", "image", "args", "local_port", "socket_activation"] {
            if let Some(entry) = table.get(key) {
                entry.refuse(
                    "is for a program that Rouse runs, and this service is at an `address`",
                    "keep either this, or `address` and its commands",
                );
            }
        }
        let Some(entry) = ExternalSettings::address(table) else {
            return table
                .missing("address", "say where it listens, such as address = \"127.0.0.1:8096\"");
        };
        if !platform.capabilities().runs_commands {
            let fix = "use `container` or `workload` for something on this platform, or platform = \"local\"";
            return entry
                .error("only the local platform has services that something else runs", fix);
        }
        match (ExternalSettings::start_command(table), ExternalSettings::stop_command(table)) {
            (Some(_), None) => table.missing("stop_command", "add the command that stops it again"),
            (None, Some(_)) => table.missing("start_command", "add the command that starts it"),
            _ => Some(Self { address: address?, start_command, stop_command }),
        }
    }
}

fn host_and_port(text: &str) -> Result<String, &'static str> {
    let is_address = |text: &str| {
        text.rsplit_once(':')
            .is_some_and(|(_, port)| port.parse::<u16>().is_ok_and(|port| port > 0))
            && host::of_authority(text.as_bytes()).is_some()
    };
    accept(text, is_address, "use a host and a port, such as \"127.0.0.1:8096\" or \"nas.lan:445\"")
}
