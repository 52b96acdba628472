//! These tests cover what only the Kubernetes platform does, under the chart's own RBAC.

mod chart;
mod claims;
mod faults;
mod gateways;
pub mod installed;
mod mishaps;
mod objects;
mod proxied;
mod sizes;
mod starting;
mod whole_cluster;
mod workload;
mod workloads;

use rouse_testkit::cluster::Installation;
use rouse_testkit::{Site, eventually};
use serde_json::json;

pub use workload::Workload;

use crate::Platform;

/// These are the objects that Rouse makes for services, as `kubectl get` would ask for them.
pub const OWNED: &str =
    "deployments,configmaps,networkpolicies --selector rouse/installation,!rouse/history";

fn site() -> Option<Site> {
    Platform::kubernetes().map(|platform| platform.site())
}

/// Returns a site without ceilings, for which Rouse would read the whole cluster.
fn confined_site() -> Option<Site> {
    let Platform::Kubernetes(cluster) = Platform::kubernetes()? else { return None };
    Some(crate::site().on(Installation::new(cluster, json!({ "ceilings": { "enabled": false } }))))
}

#[track_caller]
fn await_status(site: &Site, words: &str) {
    eventually(&format!("`rouse status` says {words:?}"), || {
        let status = site.run("status");
        (status.stdout + &status.stderr).contains(words)
    });
}

/// Waits for the writes that follow a release's first sleep.
#[track_caller]
fn await_pinned_image(site: &Site) {
    for kinds in ["configmaps", "deployments"] {
        let owned = || site.installation().list(&format!("{kinds} --selector rouse/installation"));
        eventually("the image is pinned", || json!(owned()).to_string().contains("sha256:"));
    }
}
