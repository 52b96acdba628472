//! These tests cover ceilings that come from the nodes.

use rouse_testkit::cluster::Installation;
use rouse_testkit::eventually;
use serde_json::{Value, json};

use super::empty_cluster;
use crate::ceilings::{ELASTIC, await_ceiling};

#[test]
fn the_ceiling_follows_the_nodes_and_their_pods_and_a_partial_view_turns_nobody_away() {
    let Some(cluster) = empty_cluster(&["one", "two"]) else {
        return;
    };
    let installation = Installation::new(cluster, json!({ "ceilings": { "yield": true } }));
    let site = crate::site().on(installation.clone());
    let cluster = &installation.cluster;
    let app = site.app("api");
    let service =
        app.service("resources = { cpu_request = \"400\", cpu_limit = \"400\" }", ELASTIC);
    site.configure(&format!("kubernetes.priority_class = \"rouse-runtime\"\n{service}"));
    let up = site.up();
    await_ceiling(&site, "api", 4);
    site.get(&app, "/");
    assert_eq!(installation.list("pods")[0]["spec"]["priority"], -10);
    site.put_to_sleep("api");
    crate::kubernetes::await_pinned_image(&site);

    cluster.kubectl("taint node one special=yes:NoSchedule", "");
    await_ceiling(&site, "api", 2);
    let container =
        json!({ "name": "c", "image": "absent", "resources": { "requests": { "cpu": "700" } } });
    cluster.apply(&json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "other" }, "spec": { "containers": [container] } }));
    await_ceiling(&site, "api", 0);
    let writes = installation.writes().len();
    let refusal = site.get(&app, "/");
    refusal.assert_refusal(503, "no_capacity");
    assert!(
        !refusal.was_held()
            && installation.writes()[writes..].iter().all(|write| !write.contains("deployments"))
    );
    let node = |name: &str, why: &str| json!({ "node": name, "replicas": 0, "bound_by": why });
    assert_eq!(
        site.api("services/test/api/explain")["room"]["nodes"],
        json!([node("one", "a taint"), node("two", "cpu")])
    );
    assert!(site.rouse("explain api").contains("one   0    a taint"));

    up.stop();
    site.configure(&format!("kubernetes.priority_class = \"rouse-runtime\"\ncapacity.cluster_autoscaler = true\n{service}"));
    let up = site.up();
    await_ceiling(&site, "api", 1);
    let mut waiting = site.begin(&app, "/");
    eventually("its pod is Pending, for an autoscaler to see", || {
        json!(installation.list("pods")).to_string().contains("Unschedulable")
    });
    cluster.kubectl("taint node one special-", "");
    assert_eq!(waiting.response().status, 200);

    up.stop();
    cluster.kubectl(&format!("delete clusterrolebinding {}:rouse", installation.namespace), "");
    site.configure(&service);
    let _up = site.up();
    eventually("the status says what is missing", || {
        site.api("status")["warnings"].to_string().contains("may not list nodes")
    });
    assert_eq!(site.get(&app, "/").status, 200);
    assert_eq!(site.api("services/test/api/explain")["room"], Value::Null);
}
