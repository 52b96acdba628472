//! These tests cover the fault run, with each fault once. `make soak` is the same at length.

use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use rouse_loadtest::faults::{self, Plan, run};

use crate::Platform;

/// Two of these runs at once would leave the tests beside them almost no CPU.
static TURN: Mutex<()> = Mutex::new(());

on_every_platform!(no_fault_loses_repeats_or_misdelivers_a_request_or_leaves_anything_behind);

fn no_fault_loses_repeats_or_misdelivers_a_request_or_leaves_anything_behind(platform: &Platform) {
    let _turn = TURN.lock();
    let report = run(&Plan {
        binary: Path::new(env!("CARGO_BIN_EXE_rouse")),
        platform: match platform {
            Platform::Local => faults::Platform::Local,
            Platform::Docker(sandbox) => faults::Platform::Docker(sandbox.clone()),
            Platform::Kubernetes(cluster) => faults::Platform::Kubernetes(cluster.clone()),
        },
        seed: 1,
        length: Duration::ZERO,
    });
    assert!(report.violations.is_empty() && report.counts["requests answered"] > 100, "{report}");
}
