//! This is Pingora's `ProxyHttp` with no policy at all, to tell the framework's cost from Rouse's.

use std::net::SocketAddr;

use async_trait::async_trait;
use pingora::apps::HttpServerOptions;
use pingora::modules::http::HttpModules;
use pingora::server::Server;
use pingora::server::configuration::ServerConf;
use pingora::upstreams::peer::HttpPeer;
use pingora_proxy::{ProxyHttp, Session, http_proxy_service};

struct Bare(SocketAddr);

#[async_trait]
impl ProxyHttp for Bare {
    type CTX = ();

    fn new_ctx(&self) {}

    fn init_downstream_modules(&self, _: &mut HttpModules) {}

    async fn upstream_peer(&self, _: &mut Session, (): &mut ()) -> pingora::Result<Box<HttpPeer>> {
        Ok(Box::new(HttpPeer::new(self.0, false, String::new())))
    }
}

pub fn serve(listen: SocketAddr, http2: SocketAddr, backend: SocketAddr) -> ! {
    let grace_period_seconds = Some(0);
    let graceful_shutdown_timeout_seconds = Some(0);
    let conf = ServerConf {
        work_stealing: false,
        grace_period_seconds,
        graceful_shutdown_timeout_seconds,
        ..ServerConf::default()
    };
    let mut server = Server::new_with_opt_and_conf(None, conf);
    for address in [listen, http2] {
        let mut service = http_proxy_service(&server.configuration, Bare(backend));
        let mut options = HttpServerOptions::default();
        options.h2c = address == http2;
        for (app, options) in service.app_logic_mut().into_iter().zip([options]) {
            app.server_options = Some(options);
        }
        service.add_tcp(&address.to_string());
        server.add_service(service);
    }
    server.run_forever()
}
