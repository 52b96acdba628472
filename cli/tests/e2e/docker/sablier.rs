//! This covers containers that are labelled for Sablier and Traefik, and not for Rouse.

use rouse_testkit::docker::state;

use super::{await_container, await_warning, create, docker_site, sandbox};

#[test]
fn sabliers_labels_serve_a_group_as_it_is_but_not_a_router_that_may_have_a_login() {
    let Some(site) = docker_site() else { return };
    let [web, worker, guarded] = ["web", "worker", "guarded"].map(|name| site.app(name));
    // Groups and middlewares are named across the whole engine.
    let name = &sandbox(&site).name;
    let member = ["sablier.enable=true", &format!("sablier.group={name}")];
    let router = [
        "traefik.http.routers.web.rule=Host(`shop.example.com`)",
        "traefik.http.services.web.loadbalancer.server.port=9000",
        &format!("traefik.http.routers.web.middlewares={name}@docker"),
        &format!("traefik.http.middlewares.{name}.plugin.sablier.group={name}"),
        &format!("traefik.http.middlewares.{name}.plugin.sablier.sessionDuration=2s"),
    ];
    let containers = [
        create(&site, &web, &[&member[..], &router].concat(), &["--env=PORT=9000"]),
        create(&site, &worker, &member, &[]),
    ];
    let login = [
        "sablier.enable=true",
        "traefik.http.routers.admin.rule=Host(`admin.example.com`)",
        "traefik.http.routers.admin.middlewares=auth@file",
    ];
    let guarded_container = create(&site, &guarded, &login, &[]);
    let _up = site.up();

    assert_eq!(site.get_host("shop.example.com").pid(), web.pids()[0]);
    assert_ne!(state(&containers[1]), "created");
    for container in &containers {
        await_container(container, "exited");
    }

    await_warning(&site, "\"auth@file\" may be a login");
    let hosts = [
        "admin.example.com",
        &format!("{guarded_container}.docker.localhost"),
        &format!("{}.docker.localhost", containers[1]),
    ];
    assert_eq!(hosts.map(|host| site.get_host(host).status), [404; 3]);
    assert_eq!(state(&guarded_container), "created");
}
