//! This is the one cluster of a test run.
//!
//! Most tests use it side by side, each in namespaces of its own. A test that counts every node or
//! pod, or that restarts the API server, waits until it has the cluster to itself.

use std::cell::RefCell;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::Cluster;

const NODES: [&str; 2] = ["one", "two"];

static RUNNING: Mutex<Option<Running>> = Mutex::new(None);
static USERS: RwLock<()> = RwLock::new(());

thread_local! {
    // Each test has a thread of its own, so these locks are held until the test ends.
    static SHARED_USE: RefCell<Option<RwLockReadGuard<'static, ()>>> = const { RefCell::new(None) };
    static EXCLUSIVE_USE: RefCell<Option<RwLockWriteGuard<'static, ()>>> = const { RefCell::new(None) };
}

struct Running {
    cluster: Arc<Cluster>,
    /// This is false after a test has had the cluster to itself.
    has_usual_layout: bool,
}

impl Cluster {
    /// Returns the run's cluster, with the nodes `one` and `two` and with metrics, or `None` if a
    /// program is missing. Other tests use it at the same time.
    pub fn shared() -> Option<Arc<Self>> {
        EXCLUSIVE_USE.take();
        SHARED_USE.with_borrow_mut(|guard| {
            guard.get_or_insert_with(|| USERS.read());
        });
        let mut running = RUNNING.lock();
        let running = start_once(&mut running)?;
        if !running.has_usual_layout {
            running.cluster.reset(&NODES);
            running.cluster.serve_metrics();
            running.has_usual_layout = true;
        }
        Some(running.cluster.clone())
    }

    /// Returns the run's cluster for this test alone. It has no pods, no metrics, and only these of
    /// the nodes `one` and `two`.
    pub fn exclusive(nodes: &[&str]) -> Option<Arc<Self>> {
        SHARED_USE.take();
        EXCLUSIVE_USE.with_borrow_mut(|guard| {
            guard.get_or_insert_with(|| USERS.write());
        });
        let mut running = RUNNING.lock();
        let running = start_once(&mut running)?;
        running.has_usual_layout = false;
        running.cluster.reset(nodes);
        Some(running.cluster.clone())
    }
}

fn start_once(running: &mut Option<Running>) -> Option<&mut Running> {
    if running.is_none() {
        let cluster = Arc::new(Cluster::start(&NODES)?);
        *running = Some(Running { cluster, has_usual_layout: false });
        #[expect(
            unsafe_code,
            reason = "the test harness has no other way to act after its last test"
        )]
        // SAFETY: The handler is a plain function that lives as long as the process.
        unsafe {
            libc::atexit(stop);
        }
    }
    running.as_mut()
}

extern "C" fn stop() {
    // By now the main thread has lost its thread-local values, which Tokio needs to shut down.
    let _ = std::thread::spawn(|| drop(RUNNING.lock().take())).join();
}
