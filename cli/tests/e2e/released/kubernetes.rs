//! These tests cover the objects that a release left in a cluster.

use std::path::Path;
use std::sync::Arc;

use rouse_testkit::cluster::Installation;
use rouse_testkit::{eventually, http};
use serde_json::{Value, json};

use super::{
    arrange_services, assert_carried_on, assert_sleeper_wakes, checkout_to_record, read_json,
    recorded_site, recordings, save_recording, services,
};
use crate::Platform;
use crate::kubernetes::OWNED;

/// The objects name their namespace, so that is the same whenever a release's are used.
fn install(release: &Path) -> Option<Arc<Installation>> {
    let Platform::Kubernetes(cluster) = Platform::kubernetes()? else { return None };
    let namespace = format!("released-{}", release.file_name().unwrap().display());
    Some(Installation::in_namespace(cluster, namespace, json!({})))
}

/// Returns what Rouse has made, in a form that can be created again.
pub fn owned_objects(installation: &Installation) -> Vec<Value> {
    installation.list(&format!("{OWNED} --show-managed-fields")).into_iter().map(as_new).collect()
}

fn as_new(mut object: Value) -> Value {
    object.as_object_mut().unwrap().remove("status");
    for key in ["uid", "resourceVersion", "creationTimestamp", "generation"] {
        object["metadata"].as_object_mut().unwrap().remove(key);
    }
    object
}

#[test]
#[ignore = "it records a release"]
fn record() {
    let installation = install(&checkout_to_record()).unwrap();
    let site = recorded_site().on(installation.clone());
    let settings = services("image = \"unused\"");
    site.configure(&settings);
    let up = site.up();
    let release_ids = arrange_services(&site);
    up.stop();

    let mut objects = owned_objects(&installation);
    objects.extend(installation.list("leases").into_iter().map(as_new));
    let recording = json!({ "settings": settings, "release_ids": release_ids, "objects": objects });
    save_recording("kubernetes.json", &format!("{recording:#}"));
}

#[test]
fn released_objects_are_taken_over_with_nothing_restarted_or_proven_again_and_a_stop_holds() {
    for folder in recordings() {
        let Some(installation) = install(&folder) else { return };
        let site = crate::site().on(installation.clone());
        let recording = read_json(&folder.join("kubernetes.json"));
        for object in recording["objects"].as_array().unwrap() {
            installation.cluster.create(object);
        }
        let mut answer = None;
        eventually("the pod of the service that is awake serves", || {
            answer = installation.list("pods").first().and_then(ask);
            answer.is_some()
        });
        site.configure(recording["settings"].as_str().unwrap());
        let _up = site.up();

        assert_carried_on(&site, &recording["release_ids"], answer.unwrap().pid());
        assert_eq!(installation.writes_but_history(), Vec::<String>::new());
        assert_sleeper_wakes(&site);
    }
}

fn ask(pod: &Value) -> Option<http::Response> {
    let port = &pod["spec"]["containers"][0]["ports"][0]["containerPort"];
    http::get(format!("{}:{port}", pod["status"]["podIP"].as_str()?).parse().unwrap(), "/")
}
