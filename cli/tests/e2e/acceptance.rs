//! These tests cover Hakopod's acceptance run, through a real HAProxy with the configuration in
//! deploy/.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use rouse_testkit::cluster::Installation;
use rouse_testkit::http::{Connection, head};
use rouse_testkit::process::{Running, free_address, program};
use rouse_testkit::{Site, eventually};
use serde_json::{Value, json};

use crate::{Platform, site};

#[test]
fn behind_haproxy_one_function_sleeps_wakes_once_per_request_and_stays_stopped() {
    let (Some(haproxy), Some(_)) = (program("haproxy"), program("node")) else { return };
    let site = functions();
    let _up = site.up();
    accept(&site, &haproxy);
}

/// The gateways are the chart's own pods, which the loopback node runs with this binary as its image.
#[test]
fn on_kubernetes_the_charts_gateways_pass_the_same_run_on_two_nodes_and_are_upgraded_without_touching_a_pod()
 {
    let (Some(haproxy), Some(_), Some(Platform::Kubernetes(cluster))) =
        (program("haproxy"), program("node"), Platform::kubernetes())
    else {
        return;
    };
    cluster.add_image("built:here", Path::new(env!("CARGO_BIN_EXE_rouse")));
    let mut site = functions();
    let files = json!({ "hello.py": site.read("hello.py"), "hello.mjs": site.read("hello.mjs") });
    let image = json!({ "repository": "built", "tag": "here" });
    let installation = Installation::with_helm(
        cluster,
        json!({ "replicaCount": 2, "image": image, "config": site.read("rouse.toml"), "files": files }),
    );
    let enter_gateway = |site: &mut Site| {
        installation.kubectl("rollout status deployment/rouse --timeout 40s");
        // Requests and commands go to the one that is not the owner.
        let at = |pod: &Value, port| {
            format!("{}:{port}", pod["status"]["podIP"].as_str().unwrap()).parse().unwrap()
        };
        let mut pods = Vec::new();
        eventually("one of the two gateways is the owner", || {
            pods = installation.list("pods --selector rouse/gateway");
            pods.rotate_left(fastrand::usize(..2));
            site.admin_listen = at(&pods[0], 9083);
            pods.len() == 2 && site.is_owner()
        });
        let pod = &pods[1];
        site.listen = at(pod, 8082);
        site.metrics_listen = at(pod, 9082);
        let _ = std::fs::remove_file(site.path(".rouse"));
        std::os::unix::fs::symlink(
            installation.cluster.path_in(pod, "/run/rouse"),
            site.path(".rouse"),
        )
        .unwrap();
    };
    enter_gateway(&mut site);
    let placement = |site: &Site, service| site.status(service)["instances"][0]["placement"].take();
    site.rouse("wake python");
    assert_eq!(placement(&site, "python")["node"], "one");
    accept(&site, &haproxy);

    let before = placement(&site, "node");
    let upgraded = installation.helm("upgrade --reuse-values", &json!({ "drainSeconds": 30 }));
    assert!(upgraded.status.success(), "{upgraded:?}");
    enter_gateway(&mut site);
    assert_eq!((&before["node"], &before), (&"two".into(), &placement(&site, "node")));
    site.get_host("python.test.localhost").assert_refusal(503, "stopped");
}

fn functions() -> Site {
    let site = site();
    site.rouse("init --name test");
    site.configure(&format!(
        "[server]\naccess_log = {:?}\n\
         [services.python]\nsource = \"hello.py\"\nnode_name = \"one\"\nserverless = {{ idle_seconds = 3 }}\n\
         [services.node]\nsource = \"hello.mjs\"\nnode_name = \"two\"\nserverless = {{ idle_seconds = 1, min_replicas = 1 }}",
        site.path("access.log"),
    ));
    site
}

/// Starts HAProxy in front of the site's gateway, and returns the address at which it listens.
pub fn start_haproxy(site: &Site, haproxy: &Path) -> (Running, SocketAddr) {
    let public = free_address();
    let running = site.spawn(
        Command::new(haproxy)
            .args(["-db", "-f", concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/haproxy.cfg")])
            .env("HAPROXY_BIND", public.to_string())
            .env("ROUSE_LISTEN", site.listen.to_string()),
    );
    eventually("HAProxy listens", || Connection::try_open(public).is_ok());
    (running, public)
}

fn accept(site: &Site, haproxy: &Path) {
    let (_haproxy, public) = start_haproxy(site, haproxy);
    let post = |service: &str, path: &str| {
        let mut client = Connection::open(public);
        client.send(
            head("POST", &format!("{service}.test.localhost"), path, "Content-Length: 2\r\n")
                + "hi",
        );
        client
    };

    site.await_state("python", "Sleeping");
    site.await_state("node", "Running");

    let paths = ["/one", "/two", "/three"];
    let answers = paths
        .map(|path| post("python", &format!("{path}?token=PRIVATE")))
        .map(|mut client| client.response());
    assert!(
        answers.iter().all(|answer| answer.json()["bytes"] == 2)
            && answers.iter().any(|answer| answer.was_held())
    );
    // Snapshots arrive in order, so a proxy that has heard of that wake knows that `node` runs too.
    let answer = post("node", "/").response();
    assert!(answer.json()["hello"] == "from Node" && !answer.was_held());

    let output = site.rouse("logs python");
    for path in paths {
        assert_eq!(output.matches(&format!("POST {path}\n")).count(), 1);
        eventually("the access log has it", || {
            site.read("access.log").contains(&format!("\"{path}\""))
        });
    }
    assert!(!(site.read("access.log") + &site.read("stdout")).contains("PRIVATE"));

    site.rouse("stop python");
    post("python", "/").response().assert_refusal(503, "stopped");
    assert_eq!(site.metric("rouse_instances", &["test/python"]), 0.0);
    assert_eq!(site.metric("rouse_sleeps_total", &["test/node"]), 0.0);
}
