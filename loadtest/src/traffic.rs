//! These are the kinds of traffic that the proxies are compared on.

use std::net::SocketAddr;

use anyhow::Result;
use clap::ValueEnum;
use rouse_testkit::http::head;

use crate::load::{self, Load, LoadResult};
use crate::peers::{
    BARE_PINGORA, HAPROXY, HAPROXY_FOR_BULK, HAPROXY_FOR_TCP, HAPROXY_FOR_TCP_BULK, HOST, NGINX,
    Peer, TRAEFIK,
};
use crate::streams;
use crate::testbed::{
    ASSET_BYTES, Backend, CERTIFICATE, Contender, Front, LARGE_BYTES, Round, SMALL_BODY, Setup,
    Testbed, get,
};

const UPLOAD_BYTES: usize = 256 * 1024;
/// h2load is given a number of requests and not a time, so that it ends with every response counted.
const HTTP2_REQUESTS_PER_SECOND: f64 = 60_000.0;

const BROWSER: &str = "Connection: keep-alive\r\n\
    sec-ch-ua: \"Chromium\";v=\"140\", \"Not=A?Brand\";v=\"24\"\r\nsec-ch-ua-mobile: ?0\r\nsec-ch-ua-platform: \"Linux\"\r\n\
    Upgrade-Insecure-Requests: 1\r\n\
    User-Agent: Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0.0.0 Safari/537.36\r\n\
    Accept: text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,image/apng,*/*;q=0.8\r\n\
    Sec-Fetch-Site: same-origin\r\nSec-Fetch-Mode: navigate\r\nSec-Fetch-User: ?1\r\nSec-Fetch-Dest: document\r\n\
    Referer: https://api.test.localhost/orders?page=2\r\nAccept-Encoding: gzip, deflate, br, zstd\r\nAccept-Language: en-GB,en;q=0.9\r\n";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Traffic {
    Small,
    SmallTls,
    Browser,
    Post,
    Connect,
    ConnectDeferred,
    Http2,
    Http2Tls,
    Http2Streams,
    Grpc,
    Large,
    Upload,
    UploadTls,
    Websocket,
    Tcp,
    TcpBulk,
    TcpConnect,
}

impl Traffic {
    pub const TCP: [Self; 3] = [Self::Tcp, Self::TcpBulk, Self::TcpConnect];

    /// Returns the traffic's title, and the multiple that Rouse aims for of the better of nginx and HAProxy.
    pub fn describe(self) -> (&'static str, f64) {
        match self {
            Self::Small => ("Small GETs", 1.25),
            Self::SmallTls => ("Small GETs over TLS", 1.25),
            Self::Browser => ("A browser's headers", 1.0),
            Self::Post => ("1 KiB POSTs", 1.0),
            Self::Connect => ("A new connection each", 1.1),
            Self::ConnectDeferred => ("The same, with defer_accept", 1.1),
            Self::Http2 => ("HTTP/2 clients", 1.0),
            Self::Http2Tls => ("HTTP/2 over TLS", 1.0),
            Self::Http2Streams => ("HTTP/2, 8 streams of 2 KiB", 1.0),
            Self::Grpc => ("Unary gRPC", 0.8),
            Self::Large => ("1 MiB responses", 1.0),
            Self::Upload => ("256 KiB uploads", 1.0),
            Self::UploadTls => ("256 KiB uploads over TLS", 1.0),
            Self::Websocket => ("WebSocket messages", 1.0),
            Self::Tcp => ("TCP round trips", 1.0),
            Self::TcpBulk => ("TCP, 1 MiB of bulk", 1.0),
            Self::TcpConnect => ("TCP, a new connection each", 1.0),
        }
    }

    pub fn setup(self) -> Setup {
        let backend = match self {
            Self::Upload | Self::UploadTls | Self::Websocket => Backend::Streams,
            Self::Grpc => Backend::Grpc,
            _ => Backend::Nginx,
        };
        let front = match self {
            Self::SmallTls | Self::Http2Tls | Self::UploadTls => Front::Tls,
            Self::Tcp | Self::TcpBulk | Self::TcpConnect => Front::Tcp,
            _ => Front::Plain,
        };
        Setup { front, defers_accept: self == Self::ConnectDeferred, ..Setup::plain(backend) }
    }

    pub fn peers(self) -> &'static [Peer] {
        match self {
            Self::Tcp | Self::TcpBulk | Self::TcpConnect => {
                &[HAPROXY_FOR_TCP, HAPROXY_FOR_TCP_BULK]
            }
            Self::SmallTls | Self::Http2Tls | Self::Grpc => &[NGINX, HAPROXY, TRAEFIK],
            Self::UploadTls => &[NGINX, HAPROXY, HAPROXY_FOR_BULK, TRAEFIK],
            Self::Large | Self::Upload => {
                &[NGINX, HAPROXY, HAPROXY_FOR_BULK, TRAEFIK, BARE_PINGORA]
            }
            _ => &[NGINX, HAPROXY, TRAEFIK, BARE_PINGORA],
        }
    }

    /// Over TCP the bytes happen to be HTTP, which the proxies do not read.
    pub fn load(self) -> Load {
        let request = match self {
            Self::Browser => get(
                "/orders/1234?tab=items",
                &format!(
                    "{BROWSER}Cookie: session={}; theme=dark; consent={}\r\n",
                    "s".repeat(200),
                    "c".repeat(80)
                ),
            ),
            Self::Post => {
                head("POST", HOST, "/", "Content-Type: text/plain\r\nContent-Length: 1024\r\n")
                    + &"x".repeat(1024)
            }
            Self::Connect | Self::ConnectDeferred | Self::TcpConnect => {
                get("/", "Connection: close\r\n")
            }
            Self::Http2Streams => return Load::of(get("/asset", ""), ASSET_BYTES),
            Self::Large | Self::TcpBulk => return Load::of(get("/large", ""), LARGE_BYTES),
            Self::Upload | Self::UploadTls => {
                head("POST", HOST, "/upload", &format!("Content-Length: {UPLOAD_BYTES}\r\n"))
                    + &"x".repeat(UPLOAD_BYTES)
            }
            Self::Websocket => {
                let messages = Load::of(streams::message(), streams::MESSAGE_BYTES);
                return Load { is_websocket: true, ..messages };
            }
            _ => get("/", ""),
        };
        Load::of(request, SMALL_BODY.len())
    }

    pub fn send_over_http2(
        self,
        to: SocketAddr,
        load: &Load,
        requests: usize,
    ) -> Result<LoadResult> {
        let (target, streams) = if self == Self::Http2Streams { ("/asset", 8) } else { ("/", 1) };
        load::http2::run(to, load, target, streams, requests)
    }

    pub fn measure(self, testbed: &Testbed, contender: &Contender, seconds: f64) -> Result<Round> {
        let Contender { addresses, pids, .. } = contender;
        let mut load = self.load();
        let (mut http1, mut http2) = (addresses.plain, addresses.http2);
        if self.setup().front == Front::Tls {
            load.tls = Some(load::tls::trusting(&testbed.site.path(CERTIFICATE))?);
            (http1, http2) = (addresses.tls, addresses.tls);
        }
        match self {
            Self::Http2 | Self::Http2Tls | Self::Http2Streams => {
                let requests = (HTTP2_REQUESTS_PER_SECOND * seconds) as usize;
                Round::of(pids, || self.send_over_http2(http2, &load, requests))
            }
            Self::Grpc => {
                Round::of(pids, || load::grpc::run(http2, HOST, load.connections, seconds))
            }
            _ => {
                let clients = load.connect(http1)?;
                Round::of(pids, || clients.run(seconds))
            }
        }
    }
}
