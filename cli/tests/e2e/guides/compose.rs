//! These tests run the guides' Compose files. Each image is replaced by one that runs the machine's copy of its program.

use std::process::Command;

use rouse_testkit::docker::state;
use rouse_testkit::eventually;
use rouse_testkit::http::{get_from, head};
use rouse_testkit::process::{free_address, program};
use serde_json::json;

use super::{example_with, nginx_command};
use crate::docker::compose::Project;
use crate::docker::{docker_site, sandbox};

#[test]
fn a_first_container_is_woken_by_a_request_and_given_back() {
    let (Some(site), Some(nginx)) = (docker_site(), program("nginx")) else { return };
    let Some(project) = Project::new(&site) else { return };
    let web = json!({ "command": nginx_command(&nginx, &site), "expose": [80] });
    project.define_over_example("first-container", json!({ "web": web }));
    project.run("create");
    let up = site.up();
    let response = site.get_host(&project.host("web"));
    assert_eq!((response.text(), response.was_held()), ("Welcome".into(), true));
    site.rouse("sleep web");
    assert_eq!(state(&project.container("web")), "exited");
    up.stop();
    site.rouse("restore");
    assert_eq!(state(&project.container("web")), "running");
}

#[test]
fn a_project_stays_awake_until_its_worker_has_finished_the_queue_and_then_sleeps() {
    let Some(site) = docker_site() else { return };
    let Some(project) = Project::new(&site) else { return };
    let [Some(gunicorn), Some(rq), Some(redis)] = ["gunicorn", "rq", "redis-server"].map(program)
    else {
        return;
    };
    let directories = [gunicorn, rq, redis].map(|program| program.with_file_name(""));
    let path = std::env::join_paths(directories).unwrap().into_string().unwrap() + ":/usr/bin";
    let environment = json!({ "PATH": path });
    project.define_over_example(
        "background-work",
        json!({
            "web": { "environment": environment, "labels": { "rouse.idle-seconds": "1" } },
            "worker": { "environment": environment },
            "redis": { "environment": environment, "expose": [6379] },
        }),
    );
    project.run("create");
    let _up = site.up();
    let host = project.host("web");
    // A worker that is told to stop finishes its job, but takes no further one.
    for _ in 0..3 {
        assert_eq!(site.connect().send(head("POST", &host, "/?2", "")).response().status, 200);
    }
    project.await_state(&["web", "worker", "redis"], "Sleeping");
    let response = site.get_host(&host);
    assert_eq!((response.json(), response.was_held()), (json!({ "reports": 3 }), true));
}

#[test]
fn traefik_leads_a_container_with_sabliers_labels_through_rouse_awake_or_not() {
    let Some(site) = docker_site() else { return };
    let Some(project) = Project::new(&site) else { return };
    let [Some(nginx), Some(traefik)] = ["nginx", "traefik"].map(program) else { return };
    project.define_over_example(
        "from-sablier",
        json!({ "web": { "command": nginx_command(&nginx, &site) } }),
    );
    site.write(
        "rouse.yml",
        example_with("from-sablier/rouse.yml", &[("127.0.0.1:8082", &site.listen.to_string())]),
    );
    project.run("create");
    let _up = site.up();

    let front = free_address();
    let mut command = Command::new(traefik);
    command.current_dir(site.path("")).args([
        "--global.checkNewVersion=false",
        "--providers.file.filename=rouse.yml",
        &format!("--entryPoints.web.address={front}"),
        &format!(
            "--providers.docker.constraints=Label(`rouse.installation`, `{}`)",
            sandbox(&site).name
        ),
    ]);
    let _traefik = site.spawn(&mut command);
    let visit = || get_from(front, "blog.localhost", "/").filter(|response| response.status == 200);
    eventually("it is woken", || visit().is_some_and(|response| response.was_held()));
    let warm = visit().unwrap();
    assert!(warm.text() == "Welcome" && warm.header("x-request-id").is_some(), "{warm:?}");
    let activity = site.api(&format!("services/{}/activity", project.service("web")));
    assert_eq!(activity["runtime"]["idle_seconds"], 300.0);
}
