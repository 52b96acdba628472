//! These tests cover TLS, the PROXY protocol, and whose word about the client is believed.

use std::process::{Command, Output};

use rouse_testkit::http::{Connection, head};
use rouse_testkit::process::{Running, free_address, program};
use rouse_testkit::{App, Site, eventually};
use serde_json::{Value, json};

use crate::{site, warm};

on_both_engines!(
    every_http_version_is_served_over_tls_and_large_bodies_come_through_whole,
    haproxy_names_the_client_and_its_tls_in_either_version_of_the_proxy_protocol,
    only_a_trusted_proxy_is_believed_about_the_client,
);

const TLS: &str = "[tls]\ncertificate_file = \"cert.pem\"\nkey_file = \"key.pem\"\n";

/// Writes NAME.crt and NAME.key, for every service and for the gateway's own addresses.
pub fn issue(site: &Site, name: &str) {
    let names = format!(
        "DNS:*.test.localhost,IP:{},IP:{}",
        site.metrics_listen.ip(),
        site.admin_listen.ip()
    );
    issue_for(site, name, &names);
}

/// The `names` are written as OpenSSL has them in `subjectAltName`.
pub fn issue_for(site: &Site, name: &str, names: &str) {
    let arguments = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -addext subjectAltName={names} -out {name}.crt -keyout {name}.key"
    );
    assert!(
        Command::new("openssl")
            .args(arguments.split(' '))
            .current_dir(site.path(""))
            .output()
            .unwrap()
            .status
            .success()
    );
}

fn install(site: &Site, certificate: &str, key: &str) {
    site.write("cert.pem", site.read(&format!("{certificate}.crt")));
    site.write("key.pem", site.read(&format!("{key}.key")));
}

/// Starts a gateway with the certificate `first`, or returns `None` if a program is missing.
fn secure(more: &str) -> Option<(Site, App, Running)> {
    program("openssl").and(program("curl"))?;
    let site = site();
    let app = site.app("api");
    issue(&site, "first");
    install(&site, "first", "first");
    site.configure(&format!("{TLS}{more}\n{}", app.service("", "")));
    let up = site.up();
    Some((site, app, up))
}

/// Runs curl, which trusts only the certificate `trusted`.
pub fn curl(site: &Site, trusted: &str, arguments: &str) -> Output {
    let options = format!(
        "--silent --show-error --max-time 40 --noproxy * --cacert {trusted}.crt --connect-to api.test.localhost:443:{} {arguments}",
        site.listen
    );
    Command::new("curl").args(options.split(' ')).current_dir(site.path("")).output().unwrap()
}

#[track_caller]
fn forwarding(output: &Output) -> Value {
    let seen: Value =
        serde_json::from_slice(&output.stdout).unwrap_or(json!(format!("{output:?}")));
    assert!(seen.is_object(), "{seen}");
    json!([seen["headers"]["x-forwarded-for"], seen["headers"]["x-forwarded-proto"]])
}

fn every_http_version_is_served_over_tls_and_large_bodies_come_through_whole() {
    let Some((site, app, _up)) = secure("") else { return };
    assert!(site.read("stdout").contains("https://api.test.localhost:"));
    site.write("upload", vec![7; 3 << 20]);
    for (flag, version) in [("--http1.0", "1.1"), ("--http1.1", "1.1"), ("--http2", "2")] {
        let ask = |rest: &str| curl(&site, "first", &format!("{flag} {rest}"));
        let small = ask("--write-out %{stderr}%{http_version} https://api.test.localhost/");
        assert_eq!(
            (forwarding(&small), &small.stderr[..]),
            (json!(["127.0.0.1", "https"]), version.as_bytes())
        );
        let download = ask("https://api.test.localhost/flood?mib=3");
        assert!(download.status.success() && download.stdout == vec![0; 3 << 20]);
        let echo = ask("--data-binary @upload https://api.test.localhost/echo");
        assert!(
            echo.status.success() && echo.stdout == vec![7; 3 << 20],
            "{flag}: {} bytes that begin with {:?}: {}",
            echo.stdout.len(),
            String::from_utf8_lossy(&echo.stdout[..echo.stdout.len().min(200)]),
            String::from_utf8_lossy(&echo.stderr)
        );
    }
    let plain = site.get(&app, "/plain");
    plain.assert_refusal(400, "bad_request");
    assert!(plain.text().contains("use https://") && !app.paths().contains(&"/plain".into()));
}

#[test]
fn a_new_certificate_is_used_without_a_restart_and_one_that_is_half_installed_is_not() {
    let Some((site, _, _up)) = secure("listeners = [\"services\", \"metrics\", \"admin\"]") else {
        return;
    };
    let urls = [
        "https://api.test.localhost/".into(),
        format!("https://{}/readyz", site.metrics_listen),
        format!("https://{}/readyz", site.admin_listen),
    ];
    let shows = |name| {
        urls.each_ref().map(|url| curl(&site, name, &format!("--fail {url}")).status.success())
    };
    issue(&site, "second");
    install(&site, "second", "first");
    assert_eq!((shows("first"), shows("second")), ([true; 3], [false; 3]));
    site.await_log("it is not this certificate's key");
    let checked = site.run("check");
    assert!(checked.code == 2 && checked.stderr.contains("tls.key_file"), "{checked:?}");

    site.write("key.pem", format!("\u{feff}{}", site.read("second.key").replace('\n', "\r\n")));
    assert_eq!((shows("first"), shows("second")), ([false; 3], [true; 3]));
    assert!(!site.read("log").contains(site.read("first.key").lines().nth(1).unwrap()));
}

fn haproxy_names_the_client_and_its_tls_in_either_version_of_the_proxy_protocol() {
    let Some(haproxy) = program("haproxy") else { return };
    let Some((secure_site, _, _secure_up)) = secure("[server]\nproxy_protocol = true") else {
        return;
    };
    let site = site();
    let app = site.app("api");
    site.configure(&format!("[server]\nproxy_protocol = true\n{}", app.service("", "")));
    let _up = site.up();
    secure_site.write("both.pem", secure_site.read("first.crt") + &secure_site.read("first.key"));

    let ssl = format!("ssl crt {}", secure_site.path("both.pem").display());
    let ways = [
        ("", site.listen, "send-proxy", "--http1.1 http", "http"),
        ("", site.listen, "send-proxy-v2", "--http2-prior-knowledge http", "http"),
        (&ssl, site.listen, "send-proxy-v2-ssl", "--http1.1 https", "https"),
        ("", secure_site.listen, "send-proxy-v2", "--http2 https", "https"),
    ];
    for (terminates, gateway, option, client, scheme) in ways {
        let public = free_address();
        site.write("haproxy.cfg", format!("listen public\n timeout client 60s\n timeout connect 60s\n timeout server 60s\n bind {public} {terminates}\n server gateway {gateway} {option}\n"));
        let _haproxy =
            site.spawn(Command::new(&haproxy).args(["-db", "-f"]).arg(site.path("haproxy.cfg")));
        eventually("HAProxy listens", || Connection::try_open(public).is_ok());
        let answer = curl(
            &secure_site,
            "first",
            &format!(
                "--interface 127.0.0.9 --connect-to :1:{public} {client}://api.test.localhost:1/"
            ),
        );
        assert_eq!(forwarding(&answer), json!(["127.0.0.9", scheme]), "{option}");
    }
    site.get(&app, "/").assert_refusal(400, "bad_request");
}

fn only_a_trusted_proxy_is_believed_about_the_client() {
    let claims = "X-Forwarded-For: 192.0.2.1\r\nX-Forwarded-Proto: https\r\nX-Forwarded-Host: a\r\nForwarded: for=b\r\nX-Real-IP: c\r\nX_Forwarded_For: d\r\nX-Request-Id: given\r\n";
    let seen = |site: &Site, before: &str| {
        let request = before.to_owned() + &head("GET", "api.test.localhost", "/", claims);
        let mut headers = site.connect().send(request).response().json()["headers"].take();
        assert_eq!(headers["x-request-id"].take() == "given", headers["forwarded"].is_string());
        headers
    };
    let bare = |address| json!({ "host": "api.test.localhost", "x-forwarded-for": address, "x-forwarded-proto": "http", "x-request-id": null });
    let proxied = |source| format!("PROXY TCP4 {source} 192.0.2.2 1 2\r\n");

    let (site, app, _up) =
        warm("[server]\nproxy_protocol = true\ntrusted_proxies = [\"10.0.0.0/8\"]", "");
    assert_eq!(seen(&site, ""), bare("127.0.0.1"));
    site.connect()
        .send(proxied("10.0.0.1") + &head("GET", &app.host(), "/", ""))
        .response()
        .assert_refusal(400, "bad_request");

    let (site, _, _up) = warm(
        "[server]\nproxy_protocol = true\ntrusted_proxies = [\"10.0.0.0/8\", \"127.0.0.1\"]",
        "",
    );
    assert_eq!(seen(&site, &proxied("198.51.100.1")), bare("198.51.100.1"));
    let believed = seen(&site, &proxied("10.0.0.1"));
    assert_eq!(
        [&believed["x-forwarded-for"], &believed["x-forwarded-proto"], &believed["x-real-ip"]],
        ["192.0.2.1, 10.0.0.1", "https", "c"]
    );
}
