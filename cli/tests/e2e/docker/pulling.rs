//! These tests cover which image a release runs, with a real registry on loopback.

use std::net::SocketAddr;
use std::process::Command;

use rouse_testkit::docker::{docker, output_of};
use rouse_testkit::process::{Running, free_address, program};
use rouse_testkit::{App, Site, eventually, http};
use serde_json::json;

use super::{docker_site, sandbox};

/// These are the user `tester` with the password `letmein`, as the registry and as Docker store them.
const HTPASSWD: &str = "tester:$2b$04$TLyxwTySTE7XXNJBJ3kvKOHWjQqbdz1or1FSfJf9xah57HgzKS.xu";
const AUTH: &str = "dGVzdGVyOmxldG1laW4=";

/// The engine speaks plain HTTP to a registry on loopback.
fn start_registry(site: &Site) -> Option<(SocketAddr, Running)> {
    let address = free_address();
    site.write("htpasswd", HTPASSWD);
    let settings = json!({
        "version": 0.1,
        "log": { "level": "error", "accesslog": { "disabled": true } },
        "storage": { "inmemory": {} },
        "http": { "addr": address },
        "auth": { "htpasswd": { "realm": "test", "path": site.path("htpasswd") } },
    });
    site.write("registry.yml", settings.to_string());
    site.write(
        "login/config.json",
        json!({ "auths": { address.to_string(): { "auth": AUTH } } }).to_string(),
    );
    let registry = site.spawn(
        Command::new(program("docker-registry")?).arg("serve").arg(site.path("registry.yml")),
    );
    eventually("the registry answers", || http::get(address, "/v2/").is_some());
    Some((address, registry))
}

/// Gives the name to an image that has `version` in the variable V, and returns the image's id.
fn tag(site: &Site, image: &str, version: u32) -> String {
    sandbox(site).import(image, &[&format!("ENV V={version}")], |_| {})
}

fn configure(site: &Site, app: &App, image: &str, keys: &str) {
    site.configure(
        &app.service(keys, "probation_seconds = 0").replace(&sandbox(site).image, image),
    );
}

fn version(site: &Site, app: &App) -> String {
    site.get(app, "/").json()["env"]["V"].as_str().unwrap().into()
}

#[test]
fn an_absent_image_is_pulled_with_its_login_and_again_by_the_digest_that_was_proven() {
    let Some(site) = docker_site() else { return };
    let Some((registry, _registry)) = start_registry(&site) else { return };
    let (app, image) = (site.app("api"), format!("{registry}/shop/api"));
    let publish = |version| {
        let id = tag(&site, &image, version);
        output_of(
            Command::new("docker").arg("--config").arg(site.path("login")).args(["push", &image]),
        );
        docker(["image", "rm", "--force", &id]);
        id
    };
    let first = publish(1);
    configure(&site, &app, &image, "");
    let _up = site.up();
    eventually("status says what to do", || {
        site.rouse("status api").contains("give a login as `registry_credential`")
    });

    site.write("secrets/registry", site.read("login/config.json"));
    configure(&site, &app, &image, "registry_credential = \"registry\"");
    eventually("it is proven", || site.status("api")["release"].is_string());
    assert_eq!(version(&site, &app), "1");

    site.put_to_sleep("api");
    docker(["image", "rm", "--force", &first]);
    publish(2);
    assert_eq!(version(&site, &app), "1");
    assert!(!site.status("api")["last_failure"].to_string().contains("is pulling"));
    assert!(!site.read("log").contains("letmein") && !site.read("log").contains(AUTH));
}

#[test]
fn a_release_keeps_its_image_when_the_tag_moves_until_a_new_release_is_proven() {
    let Some(site) = docker_site() else { return };
    let (app, image) = (site.app("api"), format!("{}/api", sandbox(&site).name));
    tag(&site, &image, 1);
    configure(&site, &app, &image, "");
    let up = site.up();
    site.put_to_sleep("api");
    tag(&site, &image, 2);
    assert_eq!(version(&site, &app), "1");
    up.stop();
    let _up = site.up();
    assert_eq!(version(&site, &app), "1");

    configure(&site, &app, &image, "restart_nonce = \"again\"");
    eventually("the new release serves", || version(&site, &app) == "2");
}
