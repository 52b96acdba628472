//! This implements `make cluster`: the test cluster, for a person to try.

use rouse_testkit::cluster::{Cluster, EVERY_NAMESPACE};
use tokio::signal::unix::{SignalKind, signal};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listen = |kind| runtime.block_on(async { signal(kind) });
    let mut interrupt = listen(SignalKind::interrupt())?;
    let mut terminate = listen(SignalKind::terminate())?;
    let cluster =
        Cluster::start(&["one", "two"]).ok_or("a program is missing; use `make cluster`")?;
    cluster.serve_metrics();
    let charts_image = concat!("rouse:", env!("CARGO_PKG_VERSION"));
    cluster.add_image(charts_image, &std::env::current_exe()?.with_file_name("rouse"));
    if cluster.connect_namespace(EVERY_NAMESPACE, false).is_none() {
        println!("Its pods are on loopback, so its Services have no endpoints.");
    }
    println!(
        "The cluster is up, with the nodes one and two. Ctrl-C ends it. In another terminal:\n"
    );
    println!(
        "  export KUBECONFIG={}\n  .tools/bin/kubectl get nodes",
        cluster.kubeconfig().display()
    );
    runtime.block_on(async {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    });
    Ok(())
}
