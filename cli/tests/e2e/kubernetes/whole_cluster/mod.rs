//! These tests need the cluster to themselves, since they count every node and pod
//! or restart the API server.

mod ceilings;
mod fission;
mod loopback_node;
mod outages;
mod previews;
mod scheduler;

use std::sync::Arc;

use rouse_testkit::cluster::Cluster;
use rouse_testkit::process::program;

/// Returns `None` if a program is missing.
fn empty_cluster(nodes: &[&str]) -> Option<Arc<Cluster>> {
    program("helm")?;
    Cluster::exclusive(nodes)
}

fn fission_cluster(nodes: &[&str]) -> Option<Arc<Cluster>> {
    let cluster = empty_cluster(nodes)?;
    rouse_testkit::cluster::fission::install(&cluster);
    Some(cluster)
}
