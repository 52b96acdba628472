//! This makes gateways to test, on any platform.

use std::cell::Cell;
use std::sync::Arc;

use rouse_testkit::cluster::{Cluster, Installation};
use rouse_testkit::docker::Sandbox;
use rouse_testkit::process::{Running, program};
use rouse_testkit::{App, Site};
use serde_json::json;

pub enum Platform {
    Local,
    Docker(Arc<Sandbox>),
    Kubernetes(Arc<Cluster>),
}

/// Makes a test for each platform of each of these functions, which take a [`Platform`].
macro_rules! on_every_platform {
    ($($test:ident),+ $(,)?) => {
        mod local {
            $(#[test] fn $test() { super::$test(&crate::Platform::Local) })+
        }
        mod docker {
            $(#[test] fn $test() { if let Some(platform) = crate::Platform::docker() { super::$test(&platform); } })+
        }
        mod kubernetes {
            $(#[test] fn $test() { if let Some(platform) = crate::Platform::kubernetes() { super::$test(&platform); } })+
        }
    };
}

/// Makes two tests of each of these functions: through the relay, and with every request through
/// `ProxyHttp`. The second form is for those that `on_every_platform!` has, and adds the latter.
macro_rules! on_both_engines {
    ($($test:ident),+ $(,)?) => {
        mod relay {
            $(#[test] fn $test() { super::$test() })+
        }
        mod pingora {
            $(#[test] fn $test() { crate::platform::through_pingora(super::$test) })+
        }
    };
    (platform: $($test:ident),+ $(,)?) => {
        on_every_platform!($($test),+);
        mod pingora {
            $(#[test] fn $test() { crate::platform::through_pingora(|| super::$test(&crate::Platform::Local)) })+
        }
    };
}

thread_local! {
    static FAST_LANE: Cell<bool> = const { Cell::new(true) };
}

/// Turns the relay off in every gateway that `test` makes.
pub fn through_pingora<T>(test: impl FnOnce() -> T) -> T {
    FAST_LANE.set(false);
    let outcome = test();
    FAST_LANE.set(true);
    outcome
}

impl Platform {
    /// This and the next return `None` if a program is missing.
    pub fn docker() -> Option<Self> {
        Sandbox::new().map(Self::Docker)
    }

    pub fn kubernetes() -> Option<Self> {
        program("helm").and_then(|_| Cluster::shared()).map(Self::Kubernetes)
    }

    pub fn site(&self) -> Site {
        let mut site = Site::new(env!("CARGO_BIN_EXE_rouse"));
        site.fast_lane = FAST_LANE.get();
        match self {
            Self::Local => site,
            Self::Docker(sandbox) => site.on_docker(sandbox.clone()),
            Self::Kubernetes(cluster) => site.on(Installation::new(cluster.clone(), json!({}))),
        }
    }

    /// Returns a gateway with one service, `api`, which is running. `keys` may end with further
    /// tables.
    ///
    /// Bind the three in this order, so that they are dropped in the opposite one.
    pub fn warm(&self, keys: &str, serverless: &str) -> (Site, App, Running) {
        let site = self.site();
        let app = site.app("api");
        site.configure(&app.service(keys, serverless));
        let up = site.up();
        site.get(&app, "/healthz");
        (site, app, up)
    }

    /// Does as [`Self::warm`] does, but leaves the service proven and asleep.
    pub fn cold(&self, keys: &str, serverless: &str) -> (Site, App, Running) {
        let (site, app, up) = self.warm(keys, serverless);
        site.put_to_sleep("api");
        (site, app, up)
    }
}
