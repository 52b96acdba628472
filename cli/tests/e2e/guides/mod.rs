//! These tests run the files in examples/, which the guides print, with the programs that they name.
//!
//! Three guides' files are run elsewhere, beside the fixtures that they need: the database's in `stacks::postgres` and
//! `docker::compose`, Skipper's in `pools::kubernetes`, and Autofission's in `kubernetes::whole_cluster::fission`.

mod applications;
mod canary;
mod compose;
mod kubernetes;
mod models;
mod notebooks;

use std::fs;
use std::path::Path;
use std::process::Command;

use rouse_testkit::Site;
use rouse_testkit::docker::output_of;
use serde_json::Value;

use crate::manual::in_project;

pub fn example(path: &str) -> String {
    fs::read_to_string(in_project("examples").join(path)).unwrap()
}

/// Returns an example with some of its text replaced, such as a time that is too long for a test.
#[track_caller]
pub fn example_with(path: &str, changes: &[(&str, &str)]) -> String {
    changes.iter().fold(example(path), |text, (old, new)| {
        assert!(text.contains(old), "{path} lacks {old:?}");
        text.replace(old, new)
    })
}

pub fn example_values(directory: &str) -> Value {
    serde_saphyr::from_str(&example(&format!("{directory}/values.yaml"))).unwrap()
}

pub fn copy_example(directory: &str, site: &Site) {
    let contents = in_project("examples").join(directory).join(".");
    output_of(Command::new("cp").arg("--recursive").arg(contents).arg(site.path("")));
}

/// Runs a program in the site's directory, and returns what it printed.
#[track_caller]
pub fn run(site: &Site, program: &Path, arguments: &str) -> String {
    let mut command = Command::new(program);
    command.args(arguments.split(' ')).current_dir(site.path(""));
    let output = command.env("HOME", site.path("")).env("no_proxy", "*").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Returns a command that stands in for the image `nginx`: the machine's own, which says "Welcome" on port 80.
fn nginx_command(nginx: &Path, site: &Site) -> Vec<String> {
    // nginx makes and removes these, so they are all in the site's directory.
    let keys = [
        "pid",
        "client_body_temp_path",
        "proxy_temp_path",
        "fastcgi_temp_path",
        "uwsgi_temp_path",
        "scgi_temp_path",
    ];
    let [pid, temporary @ ..] = keys.map(|key| format!("{key} {};", site.path(key).display()));
    let server = format!(
        "access_log off; {} server {{ listen 80; return 200 Welcome; }}",
        temporary.concat()
    );
    let settings = format!(
        "daemon off; master_process off; user root root; {pid} events {{}} http {{ {server} }}"
    );
    site.write("nginx.conf", settings);
    let [nginx, settings] =
        [nginx, &site.path("nginx.conf")].map(|path| path.display().to_string());
    vec![nginx, "-e".into(), "stderr".into(), "-c".into(), settings]
}

#[track_caller]
fn assert_nothing_was_refused(site: &Site) {
    site.await_no_requests();
    assert!(site.metric("rouse_requests_total", &["200"]) > 0.0);
    assert_eq!(site.metric("rouse_refusals_total", &[]), 0.0);
}
