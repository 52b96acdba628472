//! This starts the proxies that Rouse is compared with, from the files in peers/.

use std::net::SocketAddr;
use std::process::Command;

use anyhow::Result;
use rouse_testkit::Site;
use rouse_testkit::process::free_address;

use crate::testbed::{ASSET_BYTES, Addresses, Contender};

pub const HOST: &str = "api.test.localhost";
pub const BACKEND_CONF: &str = include_str!("../peers/backend.conf");
/// By default glibc gives large buffers back to the kernel after each request, which doubles nginx's cost of an upload.
const KEEP_FREED_MEMORY: &str =
    "glibc.malloc.trim_threshold=1073741824:glibc.malloc.mmap_threshold=4194304";

/// A peer is a program with one configuration. Where two have the same name, the better one counts.
pub struct Peer {
    name: &'static str,
    command: &'static str,
    version_command: &'static str,
    files: &'static [(&'static str, &'static str)],
}

pub const NGINX: Peer = Peer {
    name: "nginx",
    command: "nginx -p . -e stderr -c nginx.conf",
    version_command: "nginx -v",
    files: &[("nginx.conf", include_str!("../peers/nginx.conf"))],
};

pub const HAPROXY: Peer = Peer {
    name: "HAProxy",
    command: "haproxy -db -f haproxy.cfg",
    version_command: "haproxy -v",
    files: &[("haproxy.cfg", include_str!("../peers/haproxy.cfg"))],
};

pub const HAPROXY_FOR_BULK: Peer = Peer {
    command: "haproxy -db -f bulk.cfg",
    files: &[("bulk.cfg", include_str!("../peers/haproxy-bulk.cfg"))],
    ..HAPROXY
};

pub const HAPROXY_FOR_TCP: Peer = Peer {
    command: "haproxy -db -f tcp.cfg",
    files: &[("tcp.cfg", include_str!("../peers/haproxy-tcp.cfg"))],
    ..HAPROXY
};

pub const HAPROXY_FOR_TCP_BULK: Peer = Peer {
    command: "haproxy -db -f splice.cfg",
    files: &[("splice.cfg", include_str!("../peers/haproxy-splice.cfg"))],
    ..HAPROXY
};

pub const TRAEFIK: Peer = Peer {
    name: "Traefik",
    command: "traefik --configFile=traefik.toml",
    version_command: "traefik version",
    files: &[
        ("traefik.toml", include_str!("../peers/traefik.toml")),
        ("traefik-routes.toml", include_str!("../peers/traefik-routes.toml")),
    ],
};

/// This one has no TLS, and speaks only HTTP/1 to the backend.
pub const BARE_PINGORA: Peer = Peer {
    name: "Bare Pingora",
    command: "@SELF@ --bare @LISTEN@ @HTTP2@ @BACKEND@",
    version_command: "true",
    files: &[],
};

impl Peer {
    /// Only HAProxy heeds the number of `threads`.
    pub fn start(&self, site: &Site, backend: SocketAddr, threads: usize) -> Result<Contender> {
        let addresses =
            Addresses { plain: free_address(), http2: free_address(), tls: free_address() };
        let fill = |template: &str| {
            fill(template, backend)
                .replace("@LISTEN@", &addresses.plain.to_string())
                .replace("@HTTP2@", &addresses.http2.to_string())
                .replace("@TLS@", &addresses.tls.to_string())
                .replace("@THREADS@", &threads.to_string())
        };
        for (name, text) in self.files {
            site.write(name, fill(text));
        }
        let mut command = command(&fill(self.command));
        let running =
            site.spawn(command.current_dir(site.path("")).env("GLIBC_TUNABLES", KEEP_FREED_MEMORY));
        let pids = vec![running.pid()];
        Ok(Contender {
            name: self.name,
            version: self.version()?,
            addresses,
            pids,
            _running: running,
        })
    }

    fn version(&self) -> Result<String> {
        let output = command(self.version_command).output()?;
        let text = String::from_utf8([output.stdout, output.stderr].concat())?;
        let mut numbers = text.split(|c: char| !c.is_ascii_digit() && c != '.');
        Ok(numbers.find(|number| number.contains('.')).unwrap_or_default().into())
    }
}

pub fn fill(template: &str, backend: SocketAddr) -> String {
    let asset = "x".repeat(ASSET_BYTES);
    template
        .replace("@BACKEND@", &backend.to_string())
        .replace("@HOST@", HOST)
        .replace("@ASSET@", &asset)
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
