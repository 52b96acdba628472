//! These tests cover StatefulSets whose volumes Kubernetes deletes when they are scaled down.

use rouse_testkit::{Site, eventually};
use serde_json::{Value, json};

use super::{Workload, await_status, site};

const CAUSE: &str = "whenScaled is Delete";

/// Returns a StatefulSet of one replica, with a claim that is bound to a volume of its own.
fn stateful_set<'a>(site: &'a Site, name: &str, when_scaled: &str) -> Workload<'a> {
    let installation = site.installation();
    let storage = json!({ "storage": "1Mi" });
    installation.cluster.apply(&json!({
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": { "name": format!("{}-{name}", installation.shop) },
        "spec": {
            "capacity": storage,
            "accessModes": ["ReadWriteOnce"],
            "hostPath": { "path": site.path(name) },
            "claimRef": { "namespace": installation.shop, "name": format!("data-{name}-0") },
        },
    }));
    let mut workload = Workload::new(site, "StatefulSet", name, 1);
    workload.manifest["spec"]["volumeClaimTemplates"] = json!([{
        "metadata": { "name": "data" },
        "spec": { "accessModes": ["ReadWriteOnce"], "resources": { "requests": storage } },
    }]);
    workload.manifest["spec"]["persistentVolumeClaimRetentionPolicy"] =
        json!({ "whenScaled": when_scaled });
    workload
}

fn set_policy(workload: &Workload<'_>, when_scaled: &str) {
    let policy = json!({ "persistentVolumeClaimRetentionPolicy": { "whenScaled": when_scaled } });
    workload.kubectl("patch", &format!("--type merge --patch {}", json!({ "spec": policy })));
}

/// Returns the claims that exist and are not being deleted.
fn claims(site: &Site) -> Vec<Value> {
    let installation = site.installation();
    let mut claims =
        installation.list(&format!("persistentvolumeclaims --namespace {}", installation.shop));
    claims.retain(|claim| claim["metadata"]["deletionTimestamp"].is_null());
    claims.iter().map(|claim| claim["metadata"]["uid"].clone()).collect()
}

#[test]
fn a_stateful_set_that_deletes_its_claims_is_never_scaled_whether_it_opts_in_or_is_named() {
    let Some(site) = site() else { return };
    let labelled =
        stateful_set(&site, "labelled", "Delete").opting_in(json!({ "rouse/idle-seconds": "1" }));
    let named = stateful_set(&site, "named", "Delete");
    for workload in [&labelled, &named] {
        workload.apply();
        workload.app.await_count("start", 1);
    }
    let before = claims(&site);
    site.configure(&named.service("idle_seconds = 1"));
    let _up = site.up();
    labelled.await_event("SettingsRefused", CAUSE);
    named.await_event("SettingsRefused", CAUSE);
    await_status(&site, "set it to Retain");
    assert!(site.status(&labelled.id()).is_null());

    eventually("the named one would sleep", || site.instances("named", "stopping") == 1);
    assert_eq!([site.get(&named.app, "/").pid()], named.app.pids()[..]);
    assert_eq!(site.installation().scalings(), 0);

    for workload in [&labelled, &named] {
        set_policy(workload, "Retain");
        workload.await_replicas(0);
        eventually("its pod is gone", || workload.pods().is_empty());
    }
    assert_eq!((before.len(), claims(&site)), (2, before));
}

#[test]
fn a_policy_that_changes_to_delete_stops_the_scaling_even_before_the_watch_has_shown_it() {
    let Some(site) = site() else { return };
    let workload = stateful_set(&site, "api", "Retain").opting_in(json!({}));
    workload.apply();
    let _up = site.up();
    site.await_ready(&workload.id(), 1);
    // Rouse lowers no count that it has not stored.
    eventually("the count is recorded", || workload.annotation("rouse/found-replicas") == "1");
    let before = claims(&site);

    site.access().set_delayed(true);
    set_policy(&workload, "Delete");
    site.rouse(&format!("sleep {} --no-wait", workload.id()));
    eventually("Rouse tries to scale it down", || site.installation().scalings() > 0);
    site.access().set_delayed(false);

    workload.await_event("SettingsRefused", CAUSE);
    let host = format!("api.{}.localhost", site.installation().shop);
    assert_eq!([site.get_host(&host).pid()], workload.app.pids()[..]);
    assert_eq!((workload.spec()["replicas"].take(), claims(&site)), (1.into(), before));
}
