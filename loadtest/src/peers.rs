//! This starts the proxies that Rouse is compared with, from the files in peers/.

use std::net::SocketAddr;
use std::process::Command;

use anyhow::Result;
use rouse_testkit::Site;
use rouse_testkit::process::free_address;

use crate::machine;
use crate::testbed::Contender;

pub const HOST: &str = "api.test.localhost";
pub const BACKEND_CONF: &str = include_str!("../peers/backend.conf");

pub struct Peer {
    name: &'static str,
    command: &'static str,
    version_command: &'static str,
    files: &'static [(&'static str, &'static str)],
}

pub const PEERS: [Peer; 4] = [
    Peer {
        name: "nginx",
        command: "nginx -p . -e stderr -c nginx.conf",
        version_command: "nginx -v",
        files: &[("nginx.conf", include_str!("../peers/nginx.conf"))],
    },
    Peer {
        name: "HAProxy",
        command: "haproxy -db -f haproxy.cfg",
        version_command: "haproxy -v",
        files: &[("haproxy.cfg", include_str!("../peers/haproxy.cfg"))],
    },
    Peer {
        name: "Traefik",
        command: "traefik --configFile=traefik.toml",
        version_command: "traefik version",
        files: &[
            ("traefik.toml", include_str!("../peers/traefik.toml")),
            ("traefik-routes.toml", include_str!("../peers/traefik-routes.toml")),
        ],
    },
    Peer {
        name: "Bare Pingora",
        command: "@SELF@ --bare @LISTEN@ @HTTP2@ @BACKEND@",
        version_command: "true",
        files: &[],
    },
];

/// The first is better at round trips, and the second at bulk.
pub const TCP_PEERS: [Peer; 2] = [
    Peer {
        name: "HAProxy",
        command: "haproxy -db -f tcp.cfg",
        version_command: "haproxy -v",
        files: &[("tcp.cfg", include_str!("../peers/haproxy-tcp.cfg"))],
    },
    Peer {
        name: "Splicing HAProxy",
        command: "haproxy -db -f splice.cfg",
        version_command: "haproxy -v",
        files: &[("splice.cfg", include_str!("../peers/haproxy-splice.cfg"))],
    },
];

impl Peer {
    pub fn start(&self, site: &Site, backend: SocketAddr, core: usize) -> Result<Contender> {
        let addresses @ [address, http2_address] = [free_address(), free_address()];
        for (name, text) in self.files {
            site.write(name, fill(text, addresses, backend));
        }
        let running = machine::on_core(core, || {
            site.spawn(command(&fill(self.command, addresses, backend)).current_dir(site.path("")))
        })?;
        let name = format!("{} {}", self.name, self.version()?).trim_end().into();
        Ok(Contender { name, address, http2_address, pids: vec![running.pid()], _running: running })
    }

    fn version(&self) -> Result<String> {
        let output = command(self.version_command).output()?;
        let text = String::from_utf8([output.stdout, output.stderr].concat())?;
        let mut numbers = text.split(|c: char| !c.is_ascii_digit() && c != '.');
        Ok(numbers.find(|number| number.contains('.')).unwrap_or_default().into())
    }
}

pub fn fill(template: &str, [listen, http2]: [SocketAddr; 2], backend: SocketAddr) -> String {
    template
        .replace("@LISTEN@", &listen.to_string())
        .replace("@BACKEND@", &backend.to_string())
        .replace("@HTTP2@", &http2.to_string())
        .replace("@HOST@", HOST)
}

fn command(line: &str) -> Command {
    let mut words = line.split(' ');
    let mut command = match words.next().unwrap_or_default() {
        "@SELF@" => Command::new(std::env::current_exe().unwrap_or_default()),
        program => Command::new(program),
    };
    command.args(words);
    command
}
