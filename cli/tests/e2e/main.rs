//! These tests cover the real binary, with real programs behind it and real sockets in front.
#![expect(clippy::unwrap_used, reason = "panicking is how a test fails")]

#[macro_use]
mod platform;

mod abandoning;
mod acceptance;
mod admin;
mod app_profile;
mod browser;
mod capacity;
mod ceilings;
mod certificates;
mod commands;
mod dashboard;
mod django;
mod docker;
mod edge;
mod engines;
mod fallbacks;
mod faults;
mod frames;
mod framing;
mod front;
mod guides;
mod h2_client;
mod health;
mod holding;
mod http2;
mod http2_instances;
mod kubernetes;
mod limits;
mod manual;
mod monitoring;
mod observing;
mod pools;
mod probation;
mod process_trees;
mod programs;
mod recovery;
mod refusals;
mod relaying;
mod released;
mod reloading;
mod resending;
mod resting;
mod rig;
mod routes;
mod routing;
mod scaling;
mod stacks;
mod streaming;
mod terminal;
mod tracing;
mod tunnels;
mod upgrading;

use std::sync::atomic::{AtomicBool, Ordering};

use rouse_testkit::process::Running;
use rouse_testkit::{App, Site, now};

use platform::Platform;

fn site() -> Site {
    Platform::Local.site()
}

fn warm(keys: &str, serverless: &str) -> (Site, App, Running) {
    Platform::Local.warm(keys, serverless)
}

fn cold(keys: &str, serverless: &str) -> (Site, App, Running) {
    Platform::Local.cold(keys, serverless)
}

/// Has `clients` threads call `request` over and over for as long as `meanwhile` runs, and returns
/// what all the calls gave.
fn under_load<T: Send>(
    clients: usize,
    request: impl Fn() -> T + Sync,
    meanwhile: impl FnOnce(),
) -> Vec<T> {
    struct Done<'a>(&'a AtomicBool);
    impl Drop for Done<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let client = || {
            Vec::from_iter(std::iter::from_fn(|| (!is_done.load(Ordering::Relaxed)).then(&request)))
        };
        let clients: Vec<_> = (0..clients).map(|_| scope.spawn(client)).collect();
        let done = Done(&is_done);
        meanwhile();
        drop(done);
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
    })
}
