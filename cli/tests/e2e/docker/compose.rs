//! These tests cover projects that the real Compose has made.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use rouse_testkit::docker::{inspect, output_of, own_user, state};
use rouse_testkit::process::program;
use rouse_testkit::{App, Site, eventually};
use serde_json::{Value, json};

use super::{await_container, await_warning, changes, docker_site, sandbox};
use crate::django;
use crate::guides::{copy_example, example};
use crate::routes::{HOST, is_from};
use crate::stacks::database::Database;
use crate::under_load;

/// A project has the sandbox's name.
pub struct Project<'a> {
    site: &'a Site,
    compose: PathBuf,
}

impl<'a> Project<'a> {
    pub fn new(site: &'a Site) -> Option<Self> {
        Some(Self { site, compose: program("compose")? })
    }

    fn define(&self, services: Value) {
        self.write("compose.yaml", services);
    }

    /// Takes the files of one of the examples, and lays these keys over its services.
    pub fn define_over_example(&self, directory: &str, services: Value) {
        copy_example(directory, self.site);
        self.write("compose.override.yaml", services);
    }

    /// Each service runs the machine's programs, and JSON is YAML too.
    fn write(&self, name: &str, mut services: Value) {
        let sandbox = sandbox(self.site);
        for service in services.as_object_mut().unwrap().values_mut() {
            let usual = json!({ "image": sandbox.image, "user": own_user(), "working_dir": self.site.path(""), "volumes": [] });
            for (key, value) in usual.as_object().unwrap() {
                service.as_object_mut().unwrap().entry(key).or_insert(value.clone());
            }
            let mounts = sandbox.mounts(&self.site.path("")).into_iter().map(Value::from);
            service["volumes"].as_array_mut().unwrap().extend(mounts);
        }
        let owned = json!({ "labels": [sandbox.label()] });
        let file = json!({ "services": services, "networks": { "default": owned }, "volumes": { "data": owned } });
        self.site.write(name, file.to_string());
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(&self.compose);
        command.args(["--project-name", &sandbox(self.site).name]).args(arguments.split(' '));
        command.current_dir(self.site.path(""));
        command
    }

    #[track_caller]
    pub fn run(&self, arguments: &str) -> String {
        output_of(&mut self.command(arguments))
    }

    pub fn container(&self, service: &str) -> String {
        format!("{}-{service}-1", sandbox(self.site).name)
    }

    pub fn service(&self, name: &str) -> String {
        format!("{}/{name}", sandbox(self.site).name)
    }

    pub fn host(&self, service: &str) -> String {
        format!("{service}.{}.localhost", sandbox(self.site).name)
    }

    #[track_caller]
    pub fn await_state(&self, services: &[&str], state: &str) {
        for name in services {
            self.site.await_state(&self.service(name), state);
        }
    }
}

/// Returns a labelled Compose service of the test application, with further keys.
fn labelled(app: &App, keys: Value) -> Value {
    let mut service = json!({
        "command": app.command(),
        "expose": [8080],
        "environment": { "HOST": "0.0.0.0", "PORT": 8080 },
        "labels": { "rouse.enabled": "true" },
    });
    for (key, value) in keys.as_object().unwrap() {
        match (service[key].as_object_mut(), value.as_object()) {
            (Some(usual), Some(more)) => usual.extend(more.clone()),
            _ => service[key] = value.clone(),
        }
    }
    service
}

#[test]
fn django_its_migration_and_postgresql_sleep_wake_on_one_request_and_keep_their_data() {
    let Some(site) = docker_site() else { return };
    let [Some(django_admin), Some(gunicorn), Some(pg_ctl)] =
        ["django-admin", "gunicorn", "pg_ctl"].map(program)
    else {
        return;
    };
    let Some(project) = Project::new(&site) else { return };
    let settings = example("database/settings.py") + "ALLOWED_HOSTS = ['*']\n";
    django::start_project(&site, &django_admin, &settings, django::COUNTING_PAGE);
    let database_image = format!("{}/postgres", sandbox(&site).name);
    sandbox(&site).import(&database_image, &["EXPOSE 5432"], |root| {
        let data = root.join("var/lib/postgresql/data");
        fs::create_dir_all(&data).unwrap();
        fs::set_permissions(data, Permissions::from_mode(0o777)).unwrap();
    });
    let programs = pg_ctl.canonicalize().unwrap().with_file_name("");
    // The official image's entry point does this.
    let serve = "test -d $$PGDATA || { initdb --no-sync -U shop && echo 'host all all all trust' >>$$PGDATA/pg_hba.conf \
                 && echo 'create database shop' | postgres --single -F postgres; } && exec postgres -h '*' -k /tmp";
    site.write(".env", "DB_PASSWORD=example");
    let python_path = json!({ "PATH": format!("{}:/usr/bin", gunicorn.canonicalize().unwrap().with_file_name("").display()) });
    project.define_over_example("database/compose", json!({
        "db": {
            "image": database_image,
            "user": Database::owner(),
            "command": ["sh", "-c", serve],
            "environment": { "PGDATA": "/var/lib/postgresql/data/15", "PATH": format!("{}:/usr/bin", programs.display()) },
            "stop_signal": "SIGINT",
            // Docker itself will not run the check while the test lasts.
            "healthcheck": { "interval": "1h" },
        },
        "migrate": { "environment": python_path },
        "web": { "environment": python_path, "labels": { "rouse.idle-seconds": "2" } },
    }));
    project.run("create");
    let up = site.up();
    let visit = |number: &str| {
        let response = site.get_host("shop.example.com");
        assert_eq!((response.text(), response.was_held()), (number.into(), true));
        project.await_state(&["web", "db"], "Sleeping");
        assert_eq!(project.run("ps --quiet"), "");
        assert_eq!(inspect(&project.container("db"))["State"]["ExitCode"], 0);
    };
    visit("1");
    visit("2");
    assert_eq!(changes(&site).join(" "), ["start start start stop stop"; 2].join(" "));

    project.run("down");
    eventually("the project has gone", || site.status(&project.service("db")).is_null());
    project.run("create");
    project.await_state(&["web", "db"], "Sleeping");
    visit("3");
    assert!(
        !site.rouse(&format!("logs {}", project.service("db"))).contains("not properly shut down")
    );

    up.stop();
    let [db, web] = ["db", "web"].map(|name| project.container(name));
    assert_eq!(site.rouse("restore"), format!("{db}: started\n{web}: started\n"));
}

#[test]
fn a_project_is_one_group_which_is_followed_through_up_replacement_and_down() {
    let Some(site) = docker_site() else { return };
    let Some(project) = Project::new(&site) else { return };
    let [web, worker, apart] = ["web", "worker", "apart"].map(|name| site.app(name));
    let define = |version: u32| {
        project.define(json!({
            "web": labelled(&web, json!({ "environment": { "V": version, "STOP_LISTENING_FIRST": 1 } })),
            "worker": labelled(&worker, json!({})),
            "apart": labelled(&apart, json!({ "labels": { "rouse.group": "none" } })),
        }));
    };
    let visit = || site.get_host(&project.host("web"));
    let _up = site.up();
    define(1);
    project.run("up --detach");
    project.await_state(&["web", "worker", "apart"], "Running");
    for name in ["web", "apart"] {
        site.rouse(&format!("sleep {}", project.service(name)));
    }
    await_container(&project.container("worker"), "exited");
    assert_eq!(visit().json()["env"]["V"], "1");
    project.await_state(&["worker"], "Running");
    assert_eq!(state(&project.container("apart")), "exited");

    // Compose signals the old container itself, so a request that is on it just then may be cut.
    // An answer to HEAD has no body, so it comes either whole or as a 502.
    let request = rouse_testkit::http::head("HEAD", &project.host("web"), "/", "");
    let knock = || site.connect().send(&request).head();
    let responses = under_load(1, knock, || {
        define(2);
        project.run("up --detach web");
        eventually("the new container serves", || visit().text().contains("\"V\": \"2\""));
    });
    let failures = Vec::from_iter(responses.iter().filter(|response| response.status != 200));
    assert!(
        failures.len() <= 1 && failures.iter().all(|failure| failure.status == 502),
        "{failures:?}"
    );
    assert_eq!(
        (web.count("start"), site.status(&project.service("web"))["last_failure"].take()),
        (3, Value::Null)
    );

    under_load(1, knock, || drop(project.run("down")));
    assert_eq!(sandbox(&site).list("container"), [""; 0]);
    eventually("its hosts are unknown", || visit().status == 404);
}

#[test]
fn a_changed_label_moves_the_weights_and_a_wrong_one_leaves_them_though_compose_replaces_the_container()
 {
    let Some(site) = docker_site() else { return };
    let Some(project) = Project::new(&site) else { return };
    let [web, next] = ["web", "next"].map(|name| site.app(name));
    let deploy = |weights: &str| {
        let routes = format!("{{ hosts = [{HOST:?}], services = {{ {weights} }} }}");
        project.define(json!({
            "web": labelled(&web, json!({ "labels": { "rouse.routes": routes } })),
            "next": labelled(&next, json!({})),
        }));
        project.run("up --detach");
    };
    let canaries = || (0..10).filter(|_| is_from(&site.get_host(HOST), &next)).count();
    deploy("web = 1, next = 0");
    let _up = site.up();
    assert_eq!(canaries(), 0);

    deploy("web = 0, next = 1");
    eventually("the canary has all", || canaries() == 10);
    under_load(
        1,
        || assert_eq!(canaries(), 10),
        || {
            deploy("web = 0, next = 0");
            await_warning(&site, "Its last good routes stay in force");
        },
    );
}

#[test]
fn a_side_wakes_with_its_project_while_it_has_a_weight_and_one_at_zero_only_for_its_own_requests() {
    let Some(site) = docker_site() else { return };
    let Some(project) = Project::new(&site) else { return };
    let [web, next, admin] = ["web", "next", "admin"].map(|name| site.app(name));
    let routes = format!("{{ hosts = [{HOST:?}], services = {{ web = 1, next = 0 }} }}");
    project.define(json!({
        "web": labelled(&web, json!({ "labels": { "rouse.routes": routes } })),
        "next": labelled(&next, json!({})),
        "admin": labelled(&admin, json!({})),
    }));
    project.run("create");
    let _up = site.up();
    assert!(is_from(&site.get_host(&project.host("admin")), &admin));
    project.await_state(&["web"], "Running");
    assert_eq!(site.status(&project.service("next"))["state"], "Sleeping");
    assert_eq!(next.count("start"), 0);
    assert!(is_from(&site.get_host(&project.host("next")), &next));
}

#[test]
fn a_dependent_waits_for_dockers_verdict_and_a_migration_that_fails_keeps_it_from_starting() {
    let Some(site) = docker_site() else { return };
    let Some(project) = Project::new(&site) else { return };
    let (web, search) = (site.app("web"), site.app("search"));
    let conditions = json!({
        "search": { "condition": "service_healthy" },
        "migrate": { "condition": "service_completed_successfully" },
    });
    project.define(json!({
        "web": labelled(&web, json!({ "depends_on": conditions })),
        "search": labelled(&search, json!({ "healthcheck": { "test": "test -e indexed", "interval": "100ms", "retries": 10_000 } })),
        "migrate": { "command": ["sh", "-c", "echo run >>runs; test -e mended || { echo no such column; exit 4; }"] },
    }));
    project.run("create");
    let _up = site.up();
    let mut waiting = site.connect();
    waiting.send(rouse_testkit::http::head("GET", &project.host("web"), "/", ""));
    eventually("it waits for the verdict", || {
        site.status(&project.service("search"))["reason"]
            == "it has not passed its Docker health check yet"
    });
    assert_eq!(site.read("runs"), "");

    site.write("indexed", "");
    assert_eq!((waiting.response().status, web.count("start")), (503, 0));
    let status = site.rouse(&format!("status {}", project.service("web")));
    let cause =
        format!("needs the container {}, which exited with status 4", project.container("migrate"));
    assert!(status.contains(&cause) && status.contains("no such column"), "{status}");

    site.write("mended", "");
    eventually("it serves", || site.get_host(&project.host("web")).status == 200);
    assert_eq!(inspect(&project.container("migrate"))["State"]["ExitCode"], 0);
}

#[test]
fn every_container_of_a_scaled_service_wakes_and_serves() {
    let Some(site) = docker_site() else { return };
    let Some(project) = Project::new(&site) else { return };
    let web = site.app("web");
    project.define(json!({ "web": labelled(&web, json!({ "scale": 2 })) }));
    project.run("create");
    let _up = site.up();
    let mut pids = std::collections::BTreeSet::new();
    eventually("both have answered", || {
        pids.insert(site.get_host(&project.host("web")).pid());
        pids.len() == 2
    });
    site.rouse(&format!("sleep {}", project.service("web")));
    assert_eq!((project.run("ps --quiet"), web.count("start")), (String::new(), 2));
}
