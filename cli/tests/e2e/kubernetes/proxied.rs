//! These tests cover reaching the API server while `HTTPS_PROXY` is set.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;

use rouse_testkit::http::Connection;
use rouse_testkit::process::{free_address, free_listener};
use serde_json::Value;

use crate::Platform;

/// No resolver knows this name, so only the proxy can lead there.
const NAME: &str = "api.cluster.invalid:443";

/// Acts as an HTTP proxy that knows only `NAME`, for as long as the tests run.
fn serve_as_proxy(listener: TcpListener, server: SocketAddr) {
    let copy = |mut from: TcpStream, mut to: TcpStream| {
        thread::spawn(move || io::copy(&mut from, &mut to))
    };
    for client in listener.incoming().flatten() {
        let mut connection = Connection::new(client.try_clone().unwrap()).unwrap();
        assert_eq!(connection.request().line, format!("CONNECT {NAME} HTTP/1.1"));
        connection.send("HTTP/1.1 200 OK\r\n\r\n");
        let server = TcpStream::connect(server).unwrap();
        copy(client.try_clone().unwrap(), server.try_clone().unwrap());
        copy(server, client);
    }
}

#[test]
fn the_proxy_is_used_as_kubectl_uses_it_for_every_server_but_one_on_loopback() {
    let Some(platform) = Platform::kubernetes() else { return };
    let site = platform.site();
    let app = site.app("api");
    site.configure(&app.service("", ""));
    let serves_with = |proxy: String| {
        let mut command = site.command("up");
        let _up = site.up_with(
            command.env("HTTPS_PROXY", proxy).env_remove("NO_PROXY").env_remove("no_proxy"),
        );
        site.get(&app, "/").status == 200
    };
    assert!(serves_with(format!("http://{}", free_address())));

    let mut kubeconfig: Value = serde_json::from_str(&site.read("kubeconfig")).unwrap();
    let url = &mut kubeconfig["clusters"][0]["cluster"]["server"];
    let server = url.as_str().unwrap().strip_prefix("https://").unwrap().parse().unwrap();
    *url = format!("https://{NAME}").into();
    site.write("kubeconfig", kubeconfig.to_string());
    let listener = free_listener();
    let proxy = listener.local_addr().unwrap();
    thread::spawn(move || serve_as_proxy(listener, server));
    assert!(serves_with(proxy.to_string()));
}
