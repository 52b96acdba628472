//! These tests cover several certificates on one listener, and plain HTTP beside HTTPS.

use rouse_testkit::http::{Connection, head};
use rouse_testkit::process::{free_address, program};
use rouse_testkit::{Site, eventually};

use crate::edge::{curl, issue_for};
use crate::site;

/// Says whether a client that trusts only this certificate is served when it asks for this host.
fn shows(site: &Site, certificate: &str, host: &str) -> bool {
    let arguments = format!("--fail --connect-to ::{} https://{host}/", site.listen);
    curl(site, certificate, &arguments).status.success()
}

fn listed(certificate: &str, key: &str) -> String {
    format!(
        "[[tls.certificates]]\ncertificate_file = \"{certificate}.crt\"\nkey_file = \"{key}.key\"\n"
    )
}

#[test]
fn each_name_gets_its_own_certificate_before_a_wildcard_and_a_renewal_can_add_names() {
    let Some(_) = program("openssl").and(program("curl")) else { return };
    let site = site();
    let app = site.app("api");
    let names = [
        ("first", &format!("IP:{}", site.listen.ip())[..]),
        ("wild", "DNS:*.shop.test"),
        ("own", "DNS:blog.test,DNS:WWW.shop.test"),
    ];
    for (name, hosts) in names {
        issue_for(&site, name, hosts);
    }
    let service = app.service(&format!("hosts = [\"*.test\", \"{}\"]", site.listen.ip()), "");
    site.configure(&(service + &names.map(|(name, _)| listed(name, name)).concat()));
    let _up = site.up();
    assert!(shows(&site, "wild", "a.shop.test") && shows(&site, "own", "www.shop.test"));
    assert!(
        shows(&site, "own", "BLOG.test") && shows(&site, "first", &site.listen.ip().to_string())
    );
    assert!(!shows(&site, "own", "news.test"));

    issue_for(&site, "own", "DNS:news.test");
    eventually("the new name is served", || shows(&site, "own", "news.test"));
    assert!(shows(&site, "wild", "www.shop.test"));
}

#[test]
fn a_certificate_without_its_key_is_an_error_that_names_both_files_and_an_upgrade_then_changes_nothing()
 {
    let Some(_) = program("openssl").and(program("curl")) else { return };
    let site = site();
    let service = site.app("api").service("hosts = [\"*.test\"]", "") + &listed("a", "a");
    issue_for(&site, "a", "DNS:a.test");
    issue_for(&site, "b", "DNS:b.test");
    site.configure(&service);
    let _up = site.up();
    let mistakes = [
        (listed("b", "a"), "a.key", "not this certificate's key"),
        (listed("b", "lost"), "lost.key", "No such file"),
        (
            "[[tls.certificates]]\ncertificate_file = \"b.crt\"".into(),
            "b.crt",
            "no whole private key",
        ),
    ];
    for (entry, key, cause) in mistakes {
        site.configure(&format!("{service}{entry}"));
        let key = format!("{key} (tls.certificates[1].key_file)");
        for outcome in ["check", "upgrade"].map(|command| site.run(command)) {
            let words = [&key, "b.crt (tls.certificates[1].certificate_file)", cause];
            assert!(
                outcome.code != 0 && words.iter().all(|part| outcome.stderr.contains(part)),
                "{outcome:?}"
            );
        }
        assert!(shows(&site, "a", "a.test"));
    }
    site.configure(&(service + &listed("b", "b")));
    site.rouse("upgrade");
    assert!(shows(&site, "a", "a.test") && shows(&site, "b", "b.test"));
}

#[test]
fn plain_http_is_served_beside_https_or_redirected_to_it_without_waking_anything() {
    let Some(_) = program("openssl").and(program("curl")) else { return };
    let site = site();
    let app = site.app("api");
    let plain = free_address();
    issue_for(&site, "a", "DNS:api.test.localhost");
    let configure = |keys: &str| {
        site.configure(&format!(
            "{}[tls]\nplain_listen = \"{plain}\"\n{keys}\n{}",
            app.service("", ""),
            listed("a", "a")
        ));
    };
    let post = |headers: &str| {
        Connection::open(plain)
            .send(head("POST", "API.test.localhost:80", "/a//b?c=d", headers))
            .response()
    };
    configure("");
    let _up = site.up();
    assert_eq!(post("").json()["headers"]["x-forwarded-proto"], "http");
    assert!(shows(&site, "a", &app.host()));
    let explain = |scheme: &str| site.rouse(&format!("explain {scheme}{}/", app.host()));
    assert!(!explain("http://").contains("redirected"));

    site.put_to_sleep("api");
    let own_port = format!(":{}", site.listen.port());
    for (keys, port) in
        [("redirect = true", &own_port[..]), ("redirect = true\nredirect_port = 443", "")]
    {
        configure(keys);
        site.rouse("upgrade");
        let location = format!("https://api.test.localhost{port}/a//b?c=d");
        eventually("it redirects", || post("").header("location") == Some(&location));
        assert_eq!(post("").status, 308);
    }
    assert!(explain("http://").starts_with("Plain HTTP is redirected to HTTPS on port 443,"));
    for scheme in ["https://", ""] {
        assert!(explain(scheme).starts_with("The request takes the route"), "{scheme}");
    }
    site.put_to_sleep("api");
    post("");
    assert_eq!(site.status("api")["state"], "Sleeping");
    // A proxy in front that has ended TLS would otherwise be redirected for ever.
    assert!(post("X-Forwarded-Proto: https\r\n").was_held());
}
