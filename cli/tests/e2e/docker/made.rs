//! These tests cover the containers that Rouse makes from an image.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rouse_testkit::docker::{docker, engine_socket, inspect, output_of, state};
use rouse_testkit::process::{PYTHON, Signal, signal, skip};
use rouse_testkit::{Site, eventually};
use serde_json::{Value, json};

use super::{await_warning, create, docker_site, sandbox};
use crate::stacks::port_of;

fn container_of(site: &Site, service: &str) -> String {
    site.rouse(&format!("wake {service}"));
    site.status(service)["instances"][0]["container"].as_str().unwrap().into()
}

/// Runs a line of shell with the container's own user and privileges. Returns what it printed, unless it failed.
fn inside(container: &str, line: &str) -> Option<String> {
    let output =
        Command::new("docker").args(["exec", container, "sh", "-c", line]).output().unwrap();
    output.status.success().then(|| String::from_utf8(output.stdout).unwrap().trim().into())
}

/// Returns a service that runs the test application as the default user, with further volumes and keys.
fn unprivileged(site: &Site, volumes: &[&str], keys: &str) -> String {
    let app = site.app("api");
    let journal = File::options().create(true).append(true).open(site.path("api/journal.jsonl"));
    journal.unwrap().set_permissions(Permissions::from_mode(0o666)).unwrap();
    let mut mounts = sandbox(site).mounts(&site.path(""));
    mounts.extend(volumes.iter().map(|&volume| volume.into()));
    let image = if keys.contains("image =") {
        String::new()
    } else {
        format!("image = {:?}", sandbox(site).image)
    };
    format!(
        "[services.api]\ncommand = {:?}\n{image}\nvolumes = {mounts:?}\nserverless = {{}}\n{keys}\n",
        app.command()
    )
}

#[test]
fn a_container_has_no_privileges_but_those_that_its_file_names_and_the_limits_of_its_size() {
    let Some(site) = docker_site() else { return };
    site.configure(&unprivileged(&site, &[], "size = \"medium\""));
    let _up = site.up();
    let container = container_of(&site, "api");
    let privileges =
        "id -u; id -g; grep -E '^(CapBnd|NoNewPrivs|Seccomp):' /proc/self/status | cut -f2";
    assert_eq!(inside(&container, privileges).unwrap(), "10001\n10001\n0000000000000000\n1\n2");
    let limits = inspect(&container)["HostConfig"].take();
    assert_eq!(
        ["Memory", "MemorySwap", "CpuQuota", "CpuPeriod", "PidsLimit"]
            .map(|key| limits[key].as_u64().unwrap()),
        [615 << 20, 615 << 20, 120_000, 100_000, 4096]
    );

    site.configure(&unprivileged(&site, &[], "user = \"root\"\ncapabilities = [\"CHOWN\"]"));
    let mut found = String::new();
    eventually("the new release runs as root", || {
        let instances = site.status("api")["instances"].take();
        let newest = instances.as_array().unwrap().last().unwrap()["container"].as_str();
        found = newest.and_then(|container| inside(container, privileges)).unwrap_or_default();
        found.starts_with("0\n")
    });
    assert_eq!(found, "0\n0\n0000000000000001\n1\n2");
}

#[test]
fn a_container_that_passes_its_memory_limit_is_said_to_and_its_output_outlasts_it() {
    let Some(site) = docker_site() else { return };
    let app = site.app("api");
    site.configure(
        &app.service("resources = { memory_request = \"32Mi\", memory_limit = \"64Mi\" }", ""),
    );
    let _up = site.up();
    site.get(&app, "/print?text=hungry");
    let container = container_of(&site, "api");
    assert_eq!(site.get(&app, "/hoard?mib=200").status, 502);
    eventually("status has the cause", || site.rouse("status api").contains("ran out of memory"));
    eventually("its container has been removed", || {
        docker(["ps", "-aq", "--filter", &format!("name={container}")]).is_empty()
    });
    assert_eq!(site.rouse("logs api"), "hungry\n");
}

#[test]
fn secrets_and_files_reach_a_read_only_container_and_no_log_or_label() {
    let Some(site) = docker_site() else { return };
    site.write("secrets/token", "hush-variable\n");
    site.write("secrets/key", "hush-file");
    let keys = "read_only_root_filesystem = true\nsecrets.TOKEN = { ref = \"token\" }\n\
                files.plain = { mount_path = \"/srv/app/a b.conf\", content = \"$HOME 'é'\" }\n\
                files.key = { mount_path = \"/run/keys/key\", secret = \"key\", mode = 288 }";
    site.configure(&unprivileged(&site, &[], keys));
    let up = site.up();
    let container = container_of(&site, "api");
    let read = "echo $TOKEN; cat '/srv/app/a b.conf'; echo; cat /run/keys/key; stat -c ' %a' /run/keys/key";
    assert_eq!(inside(&container, read).unwrap(), "hush-variable\n$HOME 'é'\nhush-file 440");
    let may_write = |path: &str| inside(&container, &format!("echo >>'{path}'")).is_some();
    assert_eq!(
        ["/tmp/new", "/new", "/srv/app/a b.conf", "/run/keys/new"].map(may_write),
        [true, false, false, false]
    );

    let inspected = inspect(&container);
    assert!(!(site.read("log") + &inspected["Config"]["Labels"].to_string()).contains("hush"));
    let mounts = inspected["Mounts"].as_array().unwrap().iter();
    let holders: Vec<&str> = mounts.filter_map(|mount| mount["Name"].as_str()).collect();
    up.stop();
    let volumes = docker(["volume", "ls", "--quiet"]);
    assert!(holders.len() == 2 && holders.iter().all(|name| !volumes.contains(name)));
}

#[test]
fn a_file_that_would_land_in_a_volume_or_a_read_only_root_is_refused_before_anything_is_made() {
    let Some(site) = docker_site() else { return };
    let image = format!("{}/declaring", sandbox(&site).name);
    sandbox(&site).import(&image, &["VOLUME /data"], |_| {});
    let service = |name: &str, path: &str| {
        format!(
            "[services.{name}]\nimage = {image:?}\nread_only_root_filesystem = true\nserverless = {{}}\n\
             files.key = {{ mount_path = {path:?}, content = 'x' }}\n"
        )
    };
    site.configure(&(service("inside", "/data/keys/key") + &service("top", "/key")));
    let _up = site.up();
    await_warning(&site, "the file /data/keys/key would be written into the volume at /data");
    await_warning(&site, "the file /key cannot be written into a read-only root");
    assert!(sandbox(&site).list("volume").is_empty());
}

#[test]
fn data_in_a_volume_outlasts_sleep_a_release_the_service_and_the_gateway() {
    let Some(site) = docker_site() else { return };
    let image = format!("{}/declaring", sandbox(&site).name);
    sandbox(&site).import(&image, &["VOLUME /var/declared"], |_| {});
    let configure = |version: u32| {
        site.configure(&unprivileged(
            &site,
            &["data:/data"],
            &format!("image = {image:?}\nenv.V = \"{version}\""),
        ));
    };
    let add_line = || {
        let line =
            "for file in /data/lines /var/declared/lines; do echo >>$file && wc -l <$file; done";
        inside(&container_of(&site, "api"), line).unwrap().replace('\n', " ")
    };
    configure(1);
    let up = site.up();
    assert_eq!(add_line(), "1 1");
    site.rouse("sleep api");
    assert_eq!(add_line(), "2 2");
    configure(2);
    let app = site.app("api");
    eventually("the new release serves", || site.get(&app, "/").json()["env"]["V"] == "2");
    assert_eq!(add_line(), "3 3");
    assert!(app.times("term")[1] < app.times("start")[2], "two releases had the volume at once");

    site.configure("");
    eventually("its container has gone", || sandbox(&site).list("container").is_empty());
    up.stop();
    assert_eq!((sandbox(&site).list("volume").len(), sandbox(&site).remove_networks()), (2, 0));
    fs::remove_dir_all(site.path(".rouse")).unwrap();
    configure(2);
    let _up = site.up();
    assert_eq!(add_line(), "4 4");
}

#[test]
fn two_releases_never_have_the_volume_at_once_that_only_their_image_declares() {
    let Some(site) = docker_site() else { return };
    let image = format!("{}/declaring", sandbox(&site).name);
    sandbox(&site).import(&image, &["VOLUME /data"], |_| {});
    let mut mounts = sandbox(&site).mounts(&site.path(""));
    mounts.retain(|mount| mount.ends_with(":ro"));
    let roll_out = |version: &str| {
        // A release that finds the lock taken exits, and leaves no line.
        let line = format!(
            "exec 9>/data/lock; flock -n 9 && echo {version} >>/data/lines && exec python3 -m http.server -d /data 8080"
        );
        site.configure(&format!(
            "[services.api]\nimage = {image:?}\ncommand = ['sh', '-c', {line:?}]\nvolumes = {mounts:?}\n\
             serverless = {{ probation_seconds = 0, min_replicas = 1 }}"
        ));
    };
    let app = site.app("api");
    let await_lines = |lines: &str| {
        eventually(&format!("the volume has {lines:?}"), || {
            site.get(&app, "/lines").text() == lines
        });
        assert_eq!(site.status("api")["last_failure"], Value::Null);
    };
    roll_out("1");
    let up = site.up();
    await_lines("1\n");
    roll_out("2");
    await_lines("1\n2\n");
    signal(up.child("controller").unwrap(), Signal::KILL);
    roll_out("3");
    await_lines("1\n2\n3\n");
}

#[test]
fn a_network_that_the_engine_keeps_is_warned_of_and_used_again() {
    let Some(site) = docker_site() else { return };
    let app = site.app("api");
    site.configure(&app.service("", ""));
    let up = site.up();
    container_of(&site, "api");
    let networks = sandbox(&site).list("network");
    let guest = create(&site, &site.app("guest"), &[], &[&format!("--network={}", networks[0])]);
    docker(["start", &guest]);
    assert!(up.stop().success());
    assert!(site.read("log").contains("cannot remove a network"));

    let _up = site.up();
    assert_eq!(site.get(&app, "/").status, 200);
    assert_eq!((sandbox(&site).list("network"), state(&guest)), (networks, "running".into()));
}

#[test]
fn of_two_networks_that_the_engine_has_made_under_one_name_the_one_in_use_is_kept() {
    let Some(site) = docker_site() else { return };
    let (api, web) = (site.app("api"), site.app("web"));
    site.configure(&(api.service("", "") + &web.service("", "")));
    let _up = site.up();
    assert_eq!(site.get(&web, "/").status, 200);
    site.put_to_sleep("web");
    container_of(&site, "api");
    let networks = sandbox(&site).list("network");

    // This is what becomes of a request that is repeated while the engine is still at the first. The `docker` command
    // would ask for a check of the name.
    let first = docker(["network", "inspect", "--format={{json .}}", &networks[0]]);
    let first: Value = serde_json::from_str(&first).unwrap();
    let request = json!({ "Name": first["Name"], "Labels": first["Labels"] });
    let answer = output_of(
        Command::new("curl")
            .args(["--silent", "--header", "Content-Type: application/json", "--unix-socket"])
            .arg(engine_socket())
            .args(["--write-out", "%{http_code}"])
            .args(["--data", &request.to_string(), "http://localhost/networks/create"]),
    );
    if answer.ends_with("409") {
        return skip("this engine makes no two networks of one name");
    }
    assert_eq!(sandbox(&site).list("network").len(), 2, "{answer}");

    assert_eq!(site.get(&web, "/").status, 200);
    assert_eq!(sandbox(&site).list("network"), networks);
}

#[test]
fn tenants_containers_reach_neither_each_other_nor_services_nor_the_gateways_ports_for_those() {
    let Some(site) = docker_site() else { return };
    let [web, db, echo] = ["web", "db", "echo"].map(|name| site.app(name));
    site.rouse("keygen");
    site.configure(&format!(
        "pools.paseto_private_key_file = \"key.pem\"\n[pools.local.echo]\ncommand = {:?}\n{}size = 2\n{}{}",
        echo.command(),
        echo.platform_keys,
        web.service("depends_on = [\"db\"]", ""),
        db.service("", "")
    ));
    let _up = site.up();
    let function = json!({ "namespace": "default", "deployment": "echo", "tenant": "a", "scale": { "max_instances": 1 } });
    assert_eq!(site.call(&function, "GET", "/").response().status, 200);
    let tenant = site.api("status")["functions"][0]["instances"][0]["container"].take();
    site.await_ready("default/echo", 2);
    let address_of = |service: &str| {
        site.status(service)["instances"][0]["address"].as_str().unwrap().to_owned()
    };
    let web_container = container_of(&site, "web");
    let gateway = inside(&web_container, "getent hosts $DB_SERVICE_HOST | cut -d' ' -f1").unwrap();
    let db_port = format!("{gateway}:{}", port_of(&site, "db").port());

    let is_answered = |container: &str, address: &str| {
        let script = format!(
            "import urllib.request; urllib.request.urlopen('http://{address}/healthz', timeout=2)"
        );
        inside(container, &format!("{} -c \"{script}\"", *PYTHON)).is_some()
    };
    eventually("what is allowed works", || {
        is_answered(&web_container, &db_port)
            && is_answered(tenant.as_str().unwrap(), "127.0.0.1:8080")
    });
    for address in [address_of("default/echo"), address_of("db"), db_port] {
        // The engine lifts its rule between networks for a moment whenever another test makes one. A way that is open
        // answers every time.
        let is_open = (0..3).all(|_| is_answered(tenant.as_str().unwrap(), &address));
        assert!(!is_open, "{address}");
    }
}

#[test]
fn a_container_that_has_lost_its_record_goes_before_its_successor_starts_and_a_copy_of_its_labels_is_left()
 {
    let Some(site) = docker_site() else { return };
    let app = site.app("api");
    site.configure(&app.service("env = { LOCK = \"1\", EXIT_DELAY = \"2\" }", ""));
    let up = site.up();
    let container = container_of(&site, "api");
    let labels: serde_json::Map<String, Value> =
        inspect(&container)["Config"]["Labels"].as_object().unwrap().clone();
    let labels = Vec::from_iter(
        labels.iter().map(|(name, value)| format!("{name}={}", value.as_str().unwrap())),
    );
    let copy =
        create(&site, &site.app("copy"), &Vec::from_iter(labels.iter().map(String::as_str)), &[]);
    docker(["start", &copy]);

    let controller = up.child("controller").unwrap();
    eventually("its record is written", || {
        site.read(&format!(".rouse/containers/{}.json", container.rsplit('-').next().unwrap()))
            .contains("ready")
    });
    fs::remove_dir_all(site.path(".rouse/containers")).unwrap();
    signal(controller, Signal::KILL);
    app.await_count("term", 1);
    eventually("the next controller answers", || site.status("api").is_object());
    site.rouse("wake api");
    assert_eq!((app.count("start"), app.count("locked_out")), (2, 0));
    assert_eq!(docker(["ps", "-aq", "--filter", &format!("name={container}")]), "");
    up.stop();
    assert_eq!((state(&copy), sandbox(&site).list("container").len()), ("running".into(), 1));
}

#[test]
fn through_published_ports_a_container_is_reached_only_on_loopback_and_still_reaches_its_dependency()
 {
    let Some(site) = docker_site() else { return };
    let (web, db) = (site.app("web"), site.app("db"));
    let services = web.service("depends_on = [\"db\"]", "") + &db.service("", "");
    site.configure(&format!("docker.connect_to = \"published\"\n{services}"));
    let _up = site.up();
    assert_eq!(site.get(&web, "/call?to=DB").pid(), db.pids()[0]);
    let published = docker(["port", &container_of(&site, "web"), "8080"]);
    assert!(
        published.starts_with("127.0.0.1:")
            && site.status("web")["instances"][0]["address"] == published
    );
}
