//! These tests cover what earlier releases offered and stored, which this one must still offer and
//! open.
//!
//! Each folder of `tests/released` was written by the release that it is named after, through the
//! `record` tests here. CONTRIBUTING.md says how to add one.

mod interface;
mod kubernetes;
mod kubernetes_chart;
mod local;

use std::fs;
use std::path::{Path, PathBuf};

use rouse_testkit::{Site, eventually};
use serde_json::{Value, json};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released");
const SERVICES: [&str; 3] = ["awake", "asleep", "stopped"];

fn recordings() -> Vec<PathBuf> {
    let entries = fs::read_dir(FOLDER).unwrap().map(|entry| entry.unwrap().path());
    let folders: Vec<PathBuf> = entries.filter(|path| path.is_dir()).collect();
    assert!(!folders.is_empty());
    folders
}

/// `RECORD` names a checkout of a release, which has been built and is named after that release.
fn checkout_to_record() -> PathBuf {
    std::env::var_os("RECORD").unwrap().into()
}

fn recorded_site() -> Site {
    Site::new(checkout_to_record().join("target/debug/rouse"))
}

fn save_recording(name: &str, text: &str) {
    let folder = Path::new(FOLDER).join(checkout_to_record().file_name().unwrap());
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join(name), format!("{text}\n")).unwrap();
}

fn read_json(path: &Path) -> Value {
    fs::read_to_string(path).unwrap().parse().unwrap()
}

/// Nothing in the program's settings names this machine, so its release has the same id everywhere.
fn program_keys() -> String {
    let command = ["python3", "-c", include_str!("../../released/server.py")];
    format!("command = {command:?}\nworking_dir = \"/\"\n")
}

fn services(more_keys: &str) -> String {
    let service = |name| {
        let keys = program_keys();
        format!("[services.{name}]\n{keys}{more_keys}\nserverless.idle_seconds = 3600\n")
    };
    SERVICES.map(service).concat()
}

/// Brings each service into the state that it is named after, and returns their releases' ids.
fn arrange_services(site: &Site) -> Value {
    for name in SERVICES {
        site.put_to_sleep(name);
    }
    site.rouse("wake awake");
    site.rouse("stop stopped");
    release_ids(site)
}

fn release_ids(site: &Site) -> Value {
    json!(SERVICES.map(|name| site.status(name)["release"].take()))
}

/// Checks that the services are as [`arrange_services`] left them, and that nothing was started to get there.
fn assert_carried_on(site: &Site, recorded_ids: &Value, awake_pid: i32) {
    site.await_state("awake", "Running");
    eventually("the proxy has the instance", || {
        site.get_host("awake.test.localhost").status == 200
    });
    assert_eq!(site.get_host("awake.test.localhost").pid(), awake_pid);
    site.get_host("stopped.test.localhost").assert_refusal(503, "stopped");

    assert_eq!(release_ids(site), *recorded_ids);
    for (name, state, instances) in
        [("awake", "Running", 1), ("asleep", "Sleeping", 0), ("stopped", "Stopped", 0)]
    {
        let status = site.status(name);
        assert_eq!(status["state"], state, "{status}");
        assert_eq!(status["instances"].as_array().unwrap().len(), instances, "{status}");
        assert_eq!(status["pending_release"], Value::Null, "{status}");
        assert_eq!(site.wakes(name), 0.0, "{name} was woken");
    }
}

fn assert_sleeper_wakes(site: &Site) {
    assert!(site.get_host("asleep.test.localhost").was_held());
    assert_eq!(site.wakes("asleep"), 1.0);
}
