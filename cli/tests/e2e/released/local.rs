//! These tests cover a state directory as a release left it when it was killed.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rouse_testkit::process::{PYTHON, Running, free_address, start_ticks};
use rouse_testkit::{Site, eventually, http};
use serde_json::{Map, Value, json};

use super::{
    FOLDER, arrange_services, assert_carried_on, assert_sleeper_wakes, program_keys, read_json,
    recorded_site, recordings, save_recording, services,
};

fn function() -> Value {
    json!({ "namespace": "default", "deployment": "echo", "tenant": "alice", "scale": { "max_instances": 1 } })
}

/// The id of a local release covers the directory of its file, so the file is named by a path that
/// is the same for every site.
fn up(site: &Site) -> Running {
    site.up_with(&mut site.command("up --config /proc/self/cwd/rouse.toml"))
}

#[test]
#[ignore = "it records a release"]
fn record() {
    let site = recorded_site();
    let settings = format!("{}[pools.local.echo]\nsize = 1\n{}", services(""), program_keys());
    site.configure(&settings);
    let _up = up(&site);
    let release_ids = arrange_services(&site);
    let tenant_pid = site.call(&function(), "GET", "/").response().pid();
    let awake_pid = site.get_host("awake.test.localhost").pid();
    site.await_ready("default/echo", 1);

    let mut files = Map::new();
    eventually("the three instances' records are complete", || {
        files.clear();
        collect(&site.path(".rouse"), Path::new(""), &mut files);
        files.values().filter(|file| file["state"] == "ready").count() == 3
    });
    let recording = json!({ "settings": settings, "release_ids": release_ids, "awake_pid": awake_pid, "tenant_pid": tenant_pid, "files": files });
    save_recording("local.json", &format!("{recording:#}"));
}

/// Collects the JSON documents of the services and the instances.
fn collect(root: &Path, folder: &Path, files: &mut Map<String, Value>) {
    for entry in fs::read_dir(root.join(folder)).unwrap() {
        let name = folder.join(entry.unwrap().file_name());
        if root.join(&name).is_dir() {
            collect(root, &name, files);
        } else if folder != Path::new("")
            && let Ok(Ok(document)) = fs::read_to_string(root.join(&name)).map(|text| text.parse())
        {
            files.insert(name.display().to_string(), document);
        }
    }
}

/// Starts a process in the place of a recorded one, and points the record at it.
fn revive(site: &Site, record: &mut Value) -> Running {
    let address = free_address();
    let mut command = Command::new(&*PYTHON);
    command.arg(Path::new(FOLDER).join("server.py")).process_group(0);
    command.env("HOST", address.ip().to_string()).env("PORT", address.port().to_string());
    let process = site.spawn(&mut command);
    eventually("it listens", || http::get(address, "/").is_some());
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    record["probe"]["address"] = address.to_string().into();
    record["leader"]["pid"] = process.pid().into();
    record["leader"]["start_ticks"] = start_ticks(process.pid()).into();
    record["leader"]["boot"] = boot.trim().into();
    process
}

#[test]
fn a_released_state_directory_opens_with_nothing_restarted_or_proven_again_and_a_stop_holds() {
    for folder in recordings() {
        let site = crate::site();
        let mut recording = read_json(&folder.join("local.json"));
        let mut processes = Vec::new();
        for (name, document) in recording["files"].as_object_mut().unwrap() {
            if document["leader"].is_object() {
                let recorded_pid = document["leader"]["pid"].clone();
                processes.push((recorded_pid, revive(&site, document)));
            }
            site.write(&format!(".rouse/{name}"), document.to_string());
        }
        let pid_now = |key: &str| {
            let found = processes.iter().find(|(recorded_pid, _)| *recorded_pid == recording[key]);
            found.unwrap().1.pid()
        };
        site.configure(recording["settings"].as_str().unwrap());
        let _up = up(&site);

        assert_carried_on(&site, &recording["release_ids"], pid_now("awake_pid"));
        assert_eq!(site.call(&function(), "GET", "/").response().pid(), pid_now("tenant_pid"));
        let members = site.status("default/echo")["instances"].take();
        assert_eq!(members.as_array().unwrap().len(), 1);
        assert!(
            processes.iter().any(|(_, process)| members[0]["pid"] == process.pid()),
            "{members}"
        );
        assert_sleeper_wakes(&site);
        assert!(processes.iter_mut().all(|(_, process)| !process.has_exited()));
    }
}
