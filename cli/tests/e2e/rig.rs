//! This is a gateway whose instance is the test itself, so that both ends of a request can be seen
//! and steered.

use std::net::{SocketAddr, TcpListener};

use rouse_testkit::http::Connection;
use rouse_testkit::process::Running;
use rouse_testkit::{Site, TIMEOUT, eventually};
use socket2::SockRef;

pub const HOST: &str = "api.test.localhost";

/// The test takes the port of a program that does nothing.
pub struct Rig {
    pub up: Running,
    pub site: Site,
    pub instance: TcpListener,
}

impl Rig {
    /// `keys` are the service's own, and `serverless` may end with further tables.
    pub fn new(keys: &str, serverless: &str) -> Self {
        Self::on(crate::site(), keys, serverless)
    }

    pub fn on(site: Site, keys: &str, serverless: &str) -> Self {
        site.configure(&format!(
            "[services.api]\ncommand = [\"sleep\", \"3600\"]\n{keys}\n\
             [services.api.serverless]\nupstream_idle_seconds = 60\n{serverless}"
        ));
        let up = site.up();
        let mut address = None;
        eventually("it has a port", || {
            let status = site.status("api");
            address = status["instances"][0]["address"].as_str().map(str::parse::<SocketAddr>);
            address.is_some()
        });
        let instance = TcpListener::bind(address.unwrap().unwrap()).unwrap();
        SockRef::from(&instance).listen(4096).unwrap();
        SockRef::from(&instance).set_read_timeout(Some(TIMEOUT)).unwrap();
        // Otherwise it would sleep after its proof, and wake on another port.
        site.rouse("wake api");
        Self { up, site, instance }
    }

    /// Returns the gateway's next connection. The controller's probes, which carry nothing, are passed over.
    #[track_caller]
    pub fn accept(&self) -> Connection {
        loop {
            let (stream, _) = self.instance.accept().unwrap();
            if stream.peek(&mut [0]).is_ok_and(|count| count > 0) {
                return Connection::new(stream).unwrap();
            }
        }
    }
}
