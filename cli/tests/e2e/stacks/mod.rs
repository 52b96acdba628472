//! These tests cover services that are not HTTP, that need each other, or that something else runs.

mod busy;
mod calls;
pub mod database;
mod dependencies;
mod external;
mod postgres;
mod tcp;

use std::net::SocketAddr;

use rouse_testkit::{Site, eventually};

/// Returns the address of a service's own port.
pub fn port_of(site: &Site, name: &str) -> SocketAddr {
    eventually(&format!("{name} has a port"), || site.status(name)["listen"].is_string());
    site.status(name)["listen"].as_str().unwrap().parse().unwrap()
}

/// Takes services through their proofs, and puts them to sleep in this order.
fn put_all_to_sleep(site: &Site, names: &[&str]) {
    for name in names {
        eventually(&format!("{name} is proven"), || site.status(name)["release"].is_string());
    }
    for name in names {
        site.put_to_sleep(name);
    }
}
