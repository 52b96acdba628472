//! These are the platforms. Each is one folder, which nothing outside this module looks into.

mod docker;
mod kubernetes;
mod local;

use rouse_shared::config::{self, Server};

pub use kubernetes::{autofission, render};

use crate::platform::Platform;

/// Returns the platform that the settings name. It has not been contacted yet.
pub fn choose(server: &Server) -> Box<dyn Platform> {
    match &server.platform {
        config::Platform::Local => Box::new(local::Local::new(server)),
        config::Platform::Docker(settings) => Box::new(docker::Docker::new(server, settings)),
        config::Platform::Kubernetes(settings) => {
            Box::new(kubernetes::Kubernetes::new(server, settings))
        }
    }
}

pub use local::run_if_shim;
