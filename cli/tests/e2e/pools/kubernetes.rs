//! These tests cover pools as Skipper's users have them.

use std::collections::HashSet;
use std::path::Path;

use rouse_testkit::cluster::Installation;
use rouse_testkit::eventually;
use rouse_testkit::http::{Connection, head};
use rouse_testkit::process::{self, Signal, is_alive, program};
use serde_json::{Value, json};

use super::{Pool, checked};
use crate::Platform;
use crate::guides::example_values;

impl Pool {
    fn pods(&self, selector: &str) -> Vec<Value> {
        self.site
            .installation()
            .list(&format!("pods --namespace {} --selector {selector}", self.namespace))
    }

    /// Does to a free pod what Skipper does, as far as `is_complete`, and returns its process.
    fn assign_as_skipper(&self, function: &Value, is_complete: bool) -> i32 {
        let mut free = Vec::new();
        eventually("a pod is ready", || {
            free = self.pods("!skipper/tenant");
            free.retain(|pod| pod["status"]["containerStatuses"][0]["ready"] == true);
            !free.is_empty()
        });
        let metadata = &free[0]["metadata"];
        let time = format!("{:.0}", jiff::Timestamp::now());
        let patch = json!({ "metadata": { "labels": { "skipper/tenant": function["tenant"] }, "annotations": {
            "skipper/function": function.to_string(),
            "skipper/replica-set": metadata["ownerReferences"][0]["name"],
            "skipper/assigned-at": time,
            "skipper/ready-at": is_complete.then_some(&time),
        } } });
        let name = metadata["name"].as_str().unwrap();
        self.site.installation().kubectl(&format!(
            "--namespace {} patch pod {name} --type merge --patch {patch}",
            self.namespace
        ));
        let address =
            format!("{}:3000", free[0]["status"]["podIP"].as_str().unwrap()).parse().unwrap();
        let headers = format!("X-Skipper-Function: {function}\r\nX-Skipper-Token: unread\r\n");
        Connection::open(address).send(head("POST", "a", "/__skipper/assign", &headers)).response();
        self.app.events("assign").last().unwrap()["pid"].as_i64().unwrap() as i32
    }
}

#[test]
fn a_claim_is_one_write_that_leaves_skippers_marks_and_frees_the_pod_from_its_replica_set() {
    let Some(platform) = Platform::kubernetes() else { return };
    let (pool, _up) = Pool::up(&platform, 1, "");
    let replica_set =
        pool.pods("skipper/deployment").remove(0)["metadata"]["ownerReferences"][0]["name"].take();
    let function =
        pool.function("t-42", json!({ "metadata": "\"}, \n", "scale": { "maxInstances": "4" } }));
    pool.ask(&function, "/print?text=hello");
    pool.await_unassigned(1);
    eventually("it is noted ready", || pool.site.installation().writes_but_history().len() == 2);
    let pod = pool.pods("skipper/tenant=t-42").remove(0)["metadata"].take();
    let note = |name: &str| pod["annotations"][format!("skipper/{name}")].as_str().unwrap();
    let noted: Value = serde_json::from_str(note("function")).unwrap();
    assert_eq!(
        (&noted["metadata"], &noted["scale"]["max_instances"]),
        (&function["metadata"], &4.into())
    );
    assert!(
        ["assigned-at", "ready-at"]
            .into_iter()
            .all(|key| note(key).ends_with('Z') && note(key).parse::<jiff::Timestamp>().is_ok())
    );
    assert_eq!(
        (note("replica-set"), &pod["ownerReferences"]),
        (replica_set.as_str().unwrap(), &Value::Null)
    );
    assert_eq!(pool.site.installation().writes_but_history(), ["patch pods"; 2]);
    assert_eq!(pool.site.rouse(&format!("logs {}/echo/t-42", pool.namespace)), "hello\n");

    let elsewhere = pool.function("a", json!({ "namespace": pool.site.installation().namespace }));
    pool.site.call(&elsewhere, "GET", "/").response().assert_refusal(404, "unknown_pool");
}

#[test]
fn skippers_pods_are_adopted_and_those_that_are_stuck_orphaned_or_restarted_are_deleted() {
    let Some(platform) = Platform::kubernetes() else { return };
    let pool = Pool::new(
        &platform,
        4,
        "function_assign_timeout = \"2s\"\nheartbeat_timeout = 3\nhpa_downscale_stabilization = \"1h\"",
    );
    let assign = |tenant, changes, is_complete| {
        pool.assign_as_skipper(&pool.function(tenant, changes), is_complete)
    };
    let restarted = assign("restarted", json!({}), true);
    let kept = assign("kept", json!({}), true);
    let stuck = assign("stuck", json!({}), false);
    let orphan = assign("orphan", json!({ "oneshot": true }), true);
    process::signal(restarted, Signal::KILL);
    eventually("it is ready again", || {
        let status = pool.pods("skipper/tenant=restarted").remove(0)["status"]["containerStatuses"]
            [0]
        .take();
        status["restartCount"] == 1 && status["ready"] == true
    });

    let found = crate::now();
    let _up = pool.site.up();
    assert_eq!(pool.pid_of("kept"), kept);
    assert_ne!(pool.ask(&pool.function("orphan", json!({ "oneshot": true })), "/")["pid"], orphan);
    pool.pid_of("restarted");
    eventually("only one tenant is left", || pool.pods("skipper/tenant").len() == 1);
    assert!(is_alive(kept) && !is_alive(stuck));
    let ended = pool.app.events("term").into_iter().find(|event| event["pid"] == orphan).unwrap();
    assert!(ended["time"].as_f64().unwrap() >= found + 3.0);
}

#[test]
fn two_controllers_that_race_for_the_same_pods_never_claim_one_twice() {
    let Some(platform) = Platform::kubernetes() else { return };
    let (pool, _up) = Pool::up(&platform, 1, "");
    let installation = pool.site.installation();
    installation.kubectl("create role other --verb get,update --resource leases");
    installation.kubectl(&format!(
        "create rolebinding other --role other --serviceaccount {}:rouse",
        installation.namespace
    ));
    let rival = crate::site().on(installation.clone());
    for name in ["rouse.toml", "key.pem"] {
        rival.write(name, pool.site.read(name));
    }
    let _rival = rival.up_with(&mut rival.command("up --installation other"));

    // Both wait in line, so both go for each pod the moment that it is ready.
    let clients = (0..8).map(|number| {
        let tenant = format!("t{number}");
        let client =
            [&pool.site, &rival][number % 2].call(&pool.function(&tenant, json!({})), "GET", "/");
        (tenant, client)
    });
    let pids: HashSet<Value> = clients
        .collect::<Vec<_>>()
        .iter_mut()
        .map(|(tenant, client)| checked(tenant, &client.response())["pid"].take())
        .collect();
    assert_eq!(
        (pids.len(), pool.app.count("assign"), pool.pods("skipper/tenant").len()),
        (8, 8, 8)
    );
    assert!(installation.calls().iter().any(|call| call["responseStatus"]["code"] == 409));
    assert!(
        [&pool.site, &rival].iter().all(|site| site.api("status")["functions"]
            .as_array()
            .unwrap()
            .len()
            == 4)
    );
}

#[test]
fn a_namespace_that_may_not_be_read_stops_the_start_unless_it_is_to_be_skipped_and_no_file_is_needed()
 {
    let Some(platform) = Platform::kubernetes() else { return };
    let pool = Pool::new(&platform, 1, "");
    std::fs::remove_file(pool.site.path("rouse.toml")).unwrap();
    let line = format!(
        "up --function-namespaces default,{} --paseto-private-key-file key.pem",
        pool.namespace
    );
    let outcome = pool.site.run(&line);
    assert!(
        outcome.code == 1 && outcome.stderr.contains("in the namespace default"),
        "{outcome:?}"
    );
    let _up = pool
        .site
        .up_with(pool.site.command(&line).env("SKIPPER_SKIP_FORBIDDEN_NAMESPACES", "true"));
    pool.pid_of("a");
}

#[test]
fn the_charts_gateway_serves_the_example_pool_and_only_its_controller_has_the_key() {
    let (Some(_), Some(Platform::Kubernetes(cluster))) = (program("node"), Platform::kubernetes())
    else {
        return;
    };
    cluster.add_image("built:here", Path::new(env!("CARGO_BIN_EXE_rouse")));
    let mut values = example_values("from-skipper");
    values["replicaCount"] = 1.into();
    values["image"] = json!({ "repository": "built", "tag": "here" });
    let mut site = crate::site();
    let installation = Installation::new(cluster, values);
    site.rouse("keygen");
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/../conf/pools");
    let shop = &installation.shop;
    installation.kubectl(&format!(
        "create secret generic paseto --from-file {}",
        site.path("key.pem").display()
    ));
    installation.kubectl(&format!(
        "--namespace {shop} create configmap echo --from-file {example}/tenant.mjs --from-file {}",
        site.path("key.pub.pem").display()
    ));
    installation.kubectl(&format!("--namespace {shop} apply --filename {example}/pool.yaml"));
    installation.kubectl("rollout status deployment/rouse --timeout 40s");

    let gateway = installation.list("pods").remove(0);
    site.pools_listen =
        format!("{}:8080", gateway["status"]["podIP"].as_str().unwrap()).parse().unwrap();
    let function = json!({ "namespace": shop, "deployment": "echo", "tenant": "alice", "scale": { "max_instances": 1 } });
    assert_eq!(site.call(&function, "GET", "/").response().json()["hello"], "alice");
    let mounts =
        |container: usize| gateway["spec"]["containers"][container]["volumeMounts"].to_string();
    assert!(!mounts(0).contains("key") && mounts(1).contains("key"));
}

#[test]
fn a_tenants_pod_that_is_not_ready_for_a_moment_leaves_routing_and_is_kept() {
    let Some(platform) = Platform::kubernetes() else { return };
    let (pool, _up) = Pool::up(&platform, 1, "");
    let pid = pool.pid_of("a");
    let pod = pool.pods("skipper/tenant=a").remove(0);
    let cluster = &pool.site.installation().cluster;
    cluster.set_blipping(&pod, true);
    eventually("it has left routing", || pool.site.metric("rouse_instances", &["ready"]) == 0.0);
    let mut held = pool.begin("a", "/");
    pool.site.await_held(1);
    cluster.set_blipping(&pod, false);
    assert_eq!(checked("a", &held.response())["pid"], pid);

    cluster.set_blipping(&pod, true);
    eventually("a pod that stays so is deleted", || !is_alive(pid));
}

#[test]
fn restoring_deletes_the_pods_that_have_tenants_and_leaves_the_pool() {
    let Some(platform) = Platform::kubernetes() else { return };
    let (pool, up) = Pool::up(&platform, 1, "");
    let pid = pool.pid_of("a");
    pool.await_unassigned(1);
    up.stop();
    pool.site.rouse("restore");
    eventually("the tenant's pod has gone", || pool.pods("skipper/tenant").is_empty());
    assert!(!is_alive(pid) && pool.pods("skipper/deployment").len() == 1);
}
