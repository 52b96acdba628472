//! These tests cover the examples in deploy/ for a proxy in front, each with the real program.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::process::Command;

use rouse_testkit::http::{Connection, get_from, head};
use rouse_testkit::process::{Running, free_address, program};
use rouse_testkit::{Site, eventually};
use serde_json::{Value, json};

use crate::acceptance::start_haproxy;
use crate::cold;
use crate::manual::in_project;

#[derive(Clone, Copy, Debug)]
pub enum Example {
    Haproxy,
    Caddy,
    Traefik,
}

pub struct Front {
    _running: Running,
    pub plain: SocketAddr,
    secure: Option<SocketAddr>,
}

pub const EXAMPLES: [Example; 3] = [Example::Haproxy, Example::Caddy, Example::Traefik];

impl Example {
    /// Returns `None` if the program is missing.
    pub fn start(self, site: &Site) -> Option<Front> {
        let plain = free_address();
        let secure = free_address();
        let mut command = match self {
            Self::Haproxy => {
                let (_running, plain) = start_haproxy(site, &program("haproxy")?);
                return Some(Front { _running, plain, secure: None });
            }
            Self::Caddy => {
                let mut command = Command::new(program("caddy")?);
                command.args(["run", "--config"]).arg(in_project("deploy/Caddyfile"));
                let sites = format!(
                    "http://:{} https://api.test.localhost:{}",
                    plain.port(),
                    secure.port()
                );
                command
                    .env("CADDY_SITES", sites)
                    .env("CADDY_BIND", format!("{} {}", plain.ip(), secure.ip()));
                command.env("CADDY_HTTP_PORT", free_address().port().to_string());
                command.envs(
                    ["XDG_DATA_HOME", "XDG_CONFIG_HOME"].map(|name| (name, site.path("caddy"))),
                );
                command
            }
            Self::Traefik => {
                let read =
                    |name| fs::read_to_string(in_project("deploy/traefik").join(name)).unwrap();
                let ports = read("traefik.yml").replace("127.0.0.1:8000", &plain.to_string());
                site.write(
                    "traefik/traefik.yml",
                    ports.replace("127.0.0.1:8443", &secure.to_string()),
                );
                site.write("traefik/rouse.yml", read("rouse.yml"));
                let mut command = Command::new(program("traefik")?);
                command.arg("--configFile=traefik.yml").current_dir(site.path("traefik"));
                command
            }
        };
        let _running = site.spawn(command.env("ROUSE_LISTEN", site.listen.to_string()));
        eventually(&format!("{self:?} forwards"), || {
            get_from(plain, "unknown.test", "/")
                .is_some_and(|answer| answer.header("x-rouse-reason").is_some())
        });
        Some(Front { _running, plain, secure: Some(secure) })
    }
}

#[test]
fn each_example_waits_for_a_wake_passes_websockets_and_drops_whatever_a_client_claims_about_itself()
{
    let claims = [
        "X-Forwarded-For",
        "X-Forwarded-Proto",
        "X-Forwarded-Host",
        "X-Forwarded-Port",
        "x-forwarded-PREFIX",
        "X_Forwarded_For",
        "Forwarded",
        "X-Real-IP",
        "X_Real_IP",
        "X-Client-IP",
        "True-Client-IP",
    ];
    let claims = claims.map(|name| format!("{name}: 192.0.2.1\r\n")).concat();
    for example in EXAMPLES {
        let (site, app, _up) = cold("", "");
        let Some(front) = example.start(&site) else { continue };
        let response = Connection::open(front.plain)
            .send(head("GET", &app.host(), "/a%2Fb?c", &claims))
            .response();
        let headers = response.json()["headers"].to_string();
        assert!(response.was_held() && response.json()["path"] == "/a%2Fb?c", "{example:?}");
        assert!(
            headers.contains("x-forwarded-for") && !headers.contains("192.0.2.1"),
            "{example:?}: {headers}"
        );

        let url = format!("ws://{}/websocket", app.host());
        let (mut socket, _) =
            tungstenite::client(url, TcpStream::connect(front.plain).unwrap()).unwrap();
        socket.send("hello".into()).unwrap();
        assert_eq!(socket.read().unwrap(), "hello".into(), "{example:?}");
    }
}

#[test]
fn caddy_and_traefik_end_tls_and_the_service_learns_who_the_client_is() {
    let Some(curl) = program("curl") else { return };
    let (site, _, _up) = cold("", "");
    for example in [Example::Caddy, Example::Traefik] {
        let Some(front) = example.start(&site) else { continue };
        let secure = front.secure.unwrap();
        let arguments = format!(
            "--silent --insecure --max-time 40 --noproxy * --interface 127.0.0.9 --connect-to ::{secure} https://api.test.localhost/"
        );
        let mut seen = Value::Null;
        eventually(&format!("{example:?} has a certificate"), || {
            let output = Command::new(&curl).args(arguments.split(' ')).output().unwrap();
            seen = serde_json::from_slice(&output.stdout).unwrap_or_default();
            seen.is_object()
        });
        assert_eq!(
            json!([seen["headers"]["x-forwarded-proto"], seen["headers"]["x-forwarded-for"]]),
            json!(["https", "127.0.0.9, 127.0.0.1"]),
            "{example:?}"
        );
    }
}
