//! These tests cover Deployments and StatefulSets that someone else owns.

use std::collections::HashSet;

use rouse_testkit::eventually;
use rouse_testkit::process::is_alive;
use serde_json::json;

use super::{Workload, await_status, site};
use crate::routes::{HOST, is_from};
use crate::stacks::database::Database;
use crate::stacks::port_of;
use crate::{Platform, now, under_load};

#[test]
fn with_no_file_a_labelled_workload_sleeps_one_idle_period_after_it_is_found_and_only_its_scale_changes()
 {
    let Some(site) = super::confined_site() else { return };
    let installation = site.installation();
    let annotations =
        json!({ "rouse/hosts": "A.example.com, b.example.com", "rouse/idle-seconds": "2" });
    let api = Workload::new(&site, "Deployment", "api", 1).opting_in(annotations.clone());
    let unmanaged = Workload::new(&site, "Deployment", "other", 1);
    let mut unwatched = Workload::new(&site, "Deployment", "unwatched", 0).opting_in(json!({}));
    unwatched.manifest["metadata"]["namespace"] = "default".into();
    for workload in [&api, &unmanaged, &unwatched] {
        workload.apply();
    }
    api.app.await_count("start", 1);
    let mut spec = api.spec();

    let found = now();
    let _up = site.up();
    api.app.await_count("term", 1);
    assert!(api.app.times("term")[0] >= found + 2.0);
    spec["replicas"] = 0.into();
    assert_eq!(api.spec(), spec);

    site.await_state(&api.id(), "Sleeping");
    let scaled = now();
    api.kubectl("scale", "--replicas 1");
    api.app.await_count("term", 2);
    assert!(api.app.times("term")[1] >= scaled + 2.0);
    for host in ["a.example.com", "b.example.com", &format!("api.{}.localhost", installation.shop)]
    {
        assert_eq!(site.get_host(host).status, 200);
    }
    api.await_event("HTTPIdleSleep", "no requests for 2 s");
    api.await_event("HTTPIdleWake", "it has requests");

    assert_eq!(
        (site.api("status")["services"].as_array().unwrap().len(), unmanaged.app.count("term")),
        (1, 0)
    );
    let read: HashSet<String> = installation
        .calls()
        .iter()
        .map(|call| call["objectRef"]["namespace"].as_str().unwrap().into())
        .collect();
    assert_eq!(read, HashSet::from([installation.namespace.clone(), installation.shop.clone()]));
}

#[test]
fn a_bad_annotation_or_a_taken_host_affects_its_own_workload_only_and_also_after_a_restart() {
    let Some(site) = site() else { return };
    let host = json!({ "rouse/hosts": "shop.test" });
    let older = Workload::new(&site, "Deployment", "older", 0);
    let first = Workload::new(&site, "Deployment", "first", 0).opting_in(host.clone());
    let nosy = Workload::new(&site, "Deployment", "nosy", 1)
        .opting_in(json!({ "rouse/waiting-page": site.path("kubeconfig") }));
    for workload in [&older, &first, &nosy] {
        workload.apply();
    }
    let up = site.up();
    nosy.await_event("SettingsRefused", "rouse/waiting-page: an annotation cannot name a file");
    let served = site.get_host("shop.test").pid();

    let older = older.opting_in(host);
    older.apply();
    older.await_event(
        "SettingsRefused",
        &format!("the host shop.test already belongs to {}", first.id()),
    );
    first.kubectl("annotate", "rouse/idle-secs=5 rouse/max-concurrency=many");
    first.await_event(
        "SettingsRefused",
        "rouse/idle-secs: unknown key; did you mean `idle_seconds`?",
    );
    first.await_event("SettingsRefused", "rouse/max-concurrency: expected a whole number");
    up.stop();
    let _up = site.up();
    await_status(&site, "Its earlier settings stay in force");
    assert_eq!(site.get_host("shop.test").pid(), served);

    // Opting out frees the host, and leaves the pods as they are.
    first.kubectl("label", "rouse/enabled-");
    eventually("the host has moved", || {
        site.get_host("shop.test").status == 200 && older.app.count("request") > 0
    });
    assert!(is_alive(served) && first.spec()["replicas"] == 1 && nosy.app.count("term") == 0);

    site.configure(&site.app("own").service("hosts = [\"shop.test\"]", ""));
    older.await_event("SettingsRefused", "already belongs to test/own");
}

#[test]
fn a_stateful_set_shrinks_from_its_highest_pod_once_that_has_finished_its_work() {
    let Some(site) = site() else { return };
    let mut workload = Workload::new(&site, "StatefulSet", "api", 0);
    workload.manifest["spec"]["ordinals"] = json!({ "start": 5 });
    workload.apply();
    let app = &workload.app;
    site.configure(&workload.service(
        "max_replicas = 2\nmax_concurrency = 1\ntarget_concurrency = 1\nstable_window_seconds = 1",
    ));
    let _up = site.up();
    let mut clients = [0, 1].map(|number| {
        app.set(&format!("busy{number}"));
        let client = site.begin(app, &format!("/?while=busy{number}"));
        app.await_count("request", number + 1);
        client
    });
    app.clear("busy0");
    eventually("the busy one drains", || site.instances("api", "draining") == 1);
    assert_eq!(
        (site.status("api")["instances"][1]["placement"]["pod"].take(), app.count("term")),
        ("api-6".into(), 0)
    );
    app.clear("busy1");
    assert!(clients.iter_mut().all(|client| client.response().status == 200));
    workload.await_replicas(1);
    assert_eq!(site.get(app, "/").pid(), app.pids()[0]);
    site.rouse("stop api");
    assert!(workload.pods().is_empty() && app.requests_after_sigterm().is_empty());
}

#[test]
fn a_workloads_own_rollout_under_load_fails_no_request_and_is_not_interfered_with() {
    let Some(site) = site() else { return };
    let mut workload = Workload::new(&site, "Deployment", "api", 2);
    workload.set_variable("EXIT_DELAY", "1");
    workload.apply();
    site.configure(&workload.service("min_replicas = 2\nmax_replicas = 2"));
    let _up = site.up();
    site.await_ready("api", 2);
    let app = site.app("api");
    let old = workload.app.pids();
    let request = || site.get(&app, "/?sleep=0.02").status;
    let statuses = under_load(3, request, || {
        workload.set_variable("V", "2");
        workload.apply();
        eventually("the old pods are gone", || !old.iter().copied().any(is_alive));
        site.await_ready("api", 2);
    });
    assert!(statuses.iter().all(|&status| status == 200));
    assert_eq!(
        (site.get(&app, "/").json()["env"]["V"].take(), app.count("start")),
        ("2".into(), 4)
    );
    assert!(
        !site
            .installation()
            .writes()
            .iter()
            .any(|write| write.ends_with("scale") || write.ends_with("pods"))
    );
}

#[test]
fn a_workloads_pod_that_is_no_longer_ready_leaves_routing_and_comes_back_without_being_replaced() {
    let Some(site) = site() else { return };
    let workload = Workload::new(&site, "Deployment", "api", 1);
    workload.apply();
    workload.kubectl("rollout status", "--timeout 40s");
    site.configure(&workload.service(""));
    let _up = site.up();
    workload.app.set("sick");
    await_status(&site, "no longer passes its readiness probe");
    let mut held = site.begin(&workload.app, "/");
    site.await_held(1);
    workload.app.clear("sick");
    assert_eq!([held.response().pid()], workload.app.pids()[..]);
}

#[test]
fn another_writer_of_the_replica_count_is_reported_with_the_remedy_and_not_fought() {
    let Some(site) = site() else { return };
    let mut workload = Workload::new(&site, "Deployment", "api", 1);
    workload.set_variable("EXIT_DELAY", "1");
    workload.apply();
    let app = &workload.app;
    let spec = workload.spec();
    site.configure(
        &workload
            .service("idle_seconds = 1\nmax_replicas = 3\nmax_concurrency = 1\nqueue_depth = 3"),
    );
    let _up = site.up();
    let scalings = || site.installation().scalings();
    let reapply = || {
        workload.apply();
        std::thread::sleep(std::time::Duration::from_millis(300));
    };
    let began = now();
    under_load(1, reapply, || {
        await_status(&site, "(kubectl-client-side-apply) keeps setting the replica count");
        workload.await_event("ReplicasContested", "remove `replicas` from its manifest");
        let before = scalings();
        let request = || site.get(app, "/?sleep=0.1").status;
        let statuses = under_load(3, request, || {
            eventually("it has tried to grow", || scalings() > before);
            app.await_count("request", app.count("request") + 50);
        });
        assert!(
            statuses.iter().all(|&status| status == 200) && app.count("request") == statuses.len()
        );
    });
    // Two before it knows, and then one per pause, of which the shortest is 15 s.
    assert!(scalings() as f64 <= 3.0 + (now() - began) / 15.0, "{} writes", scalings());
    let mut after = workload.spec();
    after["replicas"] = spec["replicas"].clone();
    assert_eq!(after, spec);
}

#[test]
fn a_workload_that_does_not_exist_fails_by_name_until_it_does() {
    let Some(site) = site() else { return };
    let workload = Workload::new(&site, "Deployment", "api", 0);
    site.configure(&workload.service(""));
    let _up = site.up();
    await_status(&site, "deployment/api does not exist; create it");
    site.get(&workload.app, "/").assert_refusal(503, "start_failed");
    workload.apply();
    eventually("it answers", || site.get(&workload.app, "/").status == 200);
    assert!(!site.rouse("status").contains("Warning"));
}

#[test]
fn a_deployment_wakes_after_the_postgresql_statefulset_that_it_depends_on_and_both_go_back_to_zero()
{
    let Some(platform) = Platform::kubernetes() else { return };
    let site = platform.site();
    let Some(database) = Database::new(&site, "db") else { return };
    let web = Workload::new(&site, "Deployment", "web", 0);
    let mut db = Workload::new(&site, "StatefulSet", "db", 0);
    db.container()["command"] = database.server().into();
    db.container()["readinessProbe"] = json!(null);
    web.apply();
    db.apply();
    let with = |workload: &Workload, key: &str| {
        workload.service("idle_seconds = 2").replacen(
            "workload =",
            &format!("{key}\nworkload ="),
            1,
        )
    };
    site.configure(&(with(&web, "depends_on = [\"db\"]") + &with(&db, "protocol = \"postgres\"")));
    let _up = site.up();

    // Nothing is known yet of whether it offers TLS, so psql's request for that is passed on.
    let address = port_of(&site, "db");
    assert_eq!(database.query(address, "sslmode=prefer", "select 1").unwrap(), "1");
    site.await_state("db", "Sleeping");

    web.app.set("busy");
    let mut client = site.begin(&web.app, "/?while=busy");
    web.app.await_count("request", 1);
    let began = database
        .query(address, "", "select extract(epoch from pg_postmaster_start_time())")
        .unwrap();
    assert!(began.parse::<f64>().unwrap() < web.app.times("start")[0]);
    web.app.clear("busy");
    assert_eq!(client.response().status, 200);
    db.await_replicas(0);
    assert!(web.pods().is_empty());
    eventually("it has shut down", || database.was_shut_down_cleanly());
}

#[test]
fn annotations_split_a_host_and_name_a_fallback_and_a_mistake_leaves_the_last_good_routes() {
    let Some(site) = site() else { return };
    let routed = |services: &str| {
        let routes = format!("[{{ hosts = [{HOST:?}], services = {{ {services} }} }}]");
        let web = Workload::new(&site, "Deployment", "web", 1)
            .opting_in(json!({ "rouse/routes": routes }));
        web.apply();
        web
    };
    let next =
        Workload::new(&site, "Deployment", "next", 1).opting_in(json!({ "rouse/fallback": "web" }));
    next.apply();
    Workload::new(&site, "Deployment", "private", 0).apply();
    let web = routed("web = 1, next = 1");
    let _up = site.up();
    site.await_state(&next.id(), "Running");
    let canaries = || (0..10).filter(|_| is_from(&site.get_host(HOST), &next.app)).count();
    assert!((4..=6).contains(&canaries()));

    let mistakes = [
        ("web = 0, next = 0", "rouse/routes[0].services: the weights of"),
        ("web = 1, private = 1", "no Deployment or StatefulSet private that has opted in"),
        ("web = 1, \"other/web\" = 1", "cannot name a service of another application"),
    ];
    for (services, words) in mistakes {
        routed(services).await_event("SettingsRefused", words);
        assert!((4..=6).contains(&canaries()));
    }
    let statuses = under_load(
        2,
        || site.get_host(HOST).status,
        || {
            routed("web = 0, next = 1");
            eventually("the canary has all", || canaries() == 10);
        },
    );
    assert!(statuses.iter().all(|status| *status == 200));

    site.rouse(&format!("stop {}", next.id()));
    assert!(is_from(&site.get_host(HOST), &web.app));
}
