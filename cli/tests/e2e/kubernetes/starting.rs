//! These tests cover pods that are nearly ready, and pods that cannot be.

use rouse_testkit::eventually;
use rouse_testkit::http::head;
use rouse_testkit::process::{self, Signal};
use serde_json::json;

use super::{Workload, await_status, site};
use crate::Platform;

#[test]
fn a_pod_serves_ahead_of_its_ready_condition_unless_only_the_kubelet_can_ask_its_probe() {
    let Some(site) = site() else { return };
    let [mut plain, mut opaque] =
        ["plain", "opaque"].map(|name| Workload::new(&site, "Deployment", name, 0));
    plain.container()["readinessProbe"]["initialDelaySeconds"] = 3600.into();
    opaque.container()["readinessProbe"] =
        json!({ "exec": { "command": ["test", "-e", site.path("warm")] }, "periodSeconds": 1 });
    plain.app.set("sick");
    for workload in [&plain, &opaque] {
        workload.apply();
    }
    site.configure(&(plain.service("") + &opaque.service("")));
    let _up = site.up();
    let mut clients = [&plain, &opaque].map(|workload| site.begin(&workload.app, "/"));
    for workload in [&plain, &opaque] {
        eventually("it listens", || {
            let address = site.status(&workload.app.name)["instances"][0]["address"].clone();
            address.as_str().is_some_and(|address| {
                rouse_testkit::http::get(address.parse().unwrap(), "/healthz").is_some()
            })
        });
    }
    site.await_held(2);

    plain.app.clear("sick");
    assert_eq!(clients[0].response().status, 200);
    assert_eq!(plain.pods()[0]["status"]["containerStatuses"][0]["ready"], false);
    assert_eq!(opaque.app.count("request"), 0);
    site.write("warm", "");
    assert_eq!(clients[1].response().status, 200);
}

#[test]
fn a_post_to_a_pod_that_is_called_ready_before_it_listens_waits_and_runs_once() {
    let Some(site) = site() else { return };
    let mut workload = Workload::new(&site, "Deployment", "api", 1);
    workload.container()["readinessProbe"].take();
    workload.app.set("hold");
    workload.apply();
    workload.kubectl("rollout status", "--timeout 40s");
    site.configure(&workload.service(""));
    let _up = site.up();
    // First the pod is found as ready when Rouse starts, and then it is woken.
    for posts in 1..=2 {
        let mut client = site.connect();
        client.send(head("POST", &workload.app.host(), "/", "Content-Length: 2\r\n") + "hi");
        eventually("Kubernetes calls it ready", || {
            json!(workload.pods()).to_string().contains("\"ready\":true")
        });
        site.await_state("api", "Waking");
        workload.app.clear("hold");
        assert_eq!((client.response().status, workload.app.count("request")), (200, posts));
        site.rouse("sleep api");
        workload.app.set("hold");
    }
}

#[test]
fn a_pod_that_cannot_start_shows_why_and_fails_its_waiters_only_if_waiting_cannot_help() {
    let Some(site) = site() else { return };
    let installation = site.installation();
    let [variable, file, crash, nowhere] =
        ["variable", "file", "crash", "nowhere"].map(|name| site.app(name));
    crash.set("fail");
    let patient = "startup_timeout_seconds = 3600";
    let hopeful = "capacity.cluster_autoscaler = true\n".to_owned();
    site.configure(&[
        hopeful.clone(),
        format!("[services.image]\nimage = \"example/absent\"\n[services.image.serverless]\n{patient}\n"),
        variable.service("secrets = { A = { ref = \"a\" } }", patient),
        file.service("files.a = { mount_path = \"/a\", secret = \"a\" }", patient),
        crash.service("", patient),
        nowhere.service("resources = { cpu_request = \"2000\", cpu_limit = \"2000\" }", patient),
    ].concat());
    let _up = site.up();
    let mut waiting = site.begin(&nowhere, "/");
    let causes = [
        ("image", "cannot pull its image (ErrImagePull)"),
        ("variable", "secret \"a\" not found"),
        ("file", "(FailedMount): MountVolume.SetUp failed"),
        ("crash", "exited with status 3 while starting\n  | cannot reach the database"),
        ("nowhere", "cannot be scheduled: 0/2 nodes are available: 2 Insufficient cpu"),
    ];
    for (name, cause) in causes {
        if name != "nowhere" {
            let refused = site.get_host(&format!("{name}.test.localhost"));
            assert!(
                ["start_failed", "unavailable"]
                    .contains(&refused.header("x-rouse-reason").unwrap())
            );
        }
        await_status(&site, cause);
        eventually(cause, || site.rouse(&format!("explain {name}")).contains(cause));
    }
    assert_eq!(site.metric("rouse_requests_held", &["test/nowhere"]), 1.0);

    installation.kubectl("create secret generic a --from-literal value=x");
    crash.clear("fail");
    for name in ["variable", "file", "crash"] {
        site.await_state(name, "Running");
    }
    site.configure(&(hopeful + &nowhere.service("", patient)));
    assert_eq!(waiting.response().status, 200);
}

#[test]
fn without_ceilings_a_quota_that_keeps_a_pod_from_being_made_is_shown_and_waited_out() {
    let Some(platform) = Platform::kubernetes() else { return };
    let (site, app, _up) = platform.cold("[capacity]\nmodel = \"none\"", "");
    let installation = site.installation();
    installation.create_quota(&installation.namespace, "none", "pods=0");
    let mut held = site.begin(&app, "/");
    await_status(&site, "exceeded quota");
    installation.kubectl("delete quota none");
    assert_eq!(held.response().status, 200);
}

#[test]
fn a_container_that_crashes_and_a_pod_that_is_deleted_are_replaced_by_kubernetes_with_no_write() {
    let Some(platform) = Platform::kubernetes() else { return };
    let (site, app, _up) = platform.warm("", "");
    let installation = site.installation();
    site.get(&app, "/print?text=last+words");
    process::signal(app.pids()[0], Signal::KILL);
    eventually("the exit shows", || {
        site.rouse("status api").contains("137 while running\n  | last words")
    });
    assert_eq!(site.get(&app, "/").pid(), app.pids()[1]);
    installation.kubectl("delete pods --all");
    assert_eq!(site.get(&app, "/").pid(), app.pids()[2]);
    assert_eq!(
        (installation.scalings(), site.metric("rouse_instance_failures_total", &[])),
        (1, 1.0)
    );
}

#[test]
fn shrinking_waits_while_the_replica_set_would_take_a_busy_pod_that_it_does_not_know_to_be_ready() {
    let Some(site) = site() else { return };
    let mut workload = Workload::new(&site, "Deployment", "api", 0);
    workload.container()["readinessProbe"]["initialDelaySeconds"] = 3600.into();
    workload.apply();
    let app = &workload.app;
    site.configure(&workload.service(
        "max_replicas = 2\nmax_concurrency = 1\ntarget_concurrency = 1\nstable_window_seconds = 1",
    ));
    let _up = site.up();
    let call_ready = |number: usize| {
        let pod = site.status("api")["instances"][number]["placement"].take();
        let patch = json!({ "status": { "conditions": [{ "type": "Ready", "status": "True" }] } });
        let [namespace, name] =
            ["namespace", "pod"].map(|key| pod[key].as_str().unwrap().to_owned());
        site.installation().kubectl(&format!(
            "--namespace {namespace} patch pod {name} --subresource status --patch {patch}"
        ));
    };
    let mut clients = [0, 1].map(|number| {
        app.set(&format!("busy{number}"));
        let client = site.begin(app, &format!("/?while=busy{number}"));
        app.await_count("request", number + 1);
        client
    });
    call_ready(0);
    app.clear("busy0");
    eventually("the idle one is stopped", || site.instances("api", "stopping") == 1);
    assert_eq!((workload.spec()["replicas"].take(), app.count("term")), (2.into(), 0));

    call_ready(1);
    app.await_count("term", 1);
    app.clear("busy1");
    assert_eq!(clients.each_mut().map(|client| client.response().pid()), app.pids()[..]);
    assert_eq!(app.events("term")[0]["pid"], app.pids()[0]);
}
