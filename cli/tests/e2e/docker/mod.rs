//! These tests cover what is particular to Docker, against the machine's own engine.

pub mod compose;
mod engine;
mod health;
pub mod image;
mod labelled;
mod made;
mod pulling;
mod sablier;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use rouse_testkit::docker::{Sandbox, docker, own_user, state};
use rouse_testkit::{App, Site, eventually};

use crate::Platform;

/// Returns a gateway without a file, which reaches the engine through a proxy.
pub fn docker_site() -> Option<Site> {
    let site = Platform::docker()?.site().with_socket_proxy();
    // Containers of other users write here too.
    fs::set_permissions(site.path(""), Permissions::from_mode(0o777)).unwrap();
    Some(site)
}

pub fn sandbox(site: &Site) -> &Sandbox {
    site.sandbox.as_ref().unwrap()
}

/// Makes a container of the test application, as its owner would, and returns its name. It is not started.
fn create(site: &Site, app: &App, labels: &[&str], options: &[&str]) -> String {
    let sandbox = sandbox(site);
    let name = format!("{}-{}", sandbox.name, app.name);
    let mut words =
        vec!["create".into(), format!("--name={name}"), format!("--user={}", own_user())];
    if !options.iter().any(|option| option.starts_with("--network")) {
        words.push(format!("--network={}", sandbox.network("apps")));
    }
    let usual =
        ["--env=HOST=0.0.0.0", "--env=PORT=8080", "--env=PYTHONUNBUFFERED=1", "--expose=8080"];
    words.extend(usual.iter().chain(options).map(|&option| option.into()));
    words.extend(labels.iter().map(|label| format!("--label={label}")));
    words.extend(sandbox.mounts(&site.path("")).iter().map(|mount| format!("--volume={mount}")));
    docker(words.into_iter().chain([sandbox.image.clone()]).chain(app.command()));
    name
}

/// Does the same for a container that opts in, under the name that a file would give its service.
fn create_labelled(site: &Site, app: &App, labels: &[&str], options: &[&str]) -> String {
    let name = format!("rouse.name=test/{}", app.name);
    create(site, app, &[&["rouse.enabled=true", &name], labels].concat(), options)
}

#[track_caller]
fn await_container(name: &str, wanted: &str) {
    eventually(&format!("the container {name} is {wanted}"), || state(name) == wanted);
}

#[track_caller]
fn await_warning(site: &Site, text: &str) {
    eventually(&format!("status says {text:?}"), || site.rouse("status").contains(text));
}

/// Returns the last word of each call by which the gateway has changed something.
fn changes(site: &Site) -> Vec<String> {
    let calls = site.socket_proxy().calls();
    let writes = calls.iter().filter(|call| !call.starts_with("GET "));
    let word = |call: &String| {
        call.strip_prefix("POST ")
            .map_or(call.as_str(), |path| path.rsplit('/').next().unwrap())
            .into()
    };
    writes.map(word).collect()
}
