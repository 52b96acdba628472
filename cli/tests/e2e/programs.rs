//! These tests cover the local platform: what a program is given, and how it is ended.

use std::net::TcpListener;

use rouse_testkit::eventually;
use rouse_testkit::process::{self, Signal, is_alive};
use serde_json::json;

use crate::{cold, site, under_load, warm};

#[test]
fn a_program_gets_its_arguments_variables_secrets_and_directory_and_nothing_else() {
    let site = site();
    let app = site.app("api");
    site.write("work dir/.keep", "");
    site.write("secrets/by-name", "from the directory\n");
    site.write("token.txt", "\u{feff}from a file\r\n");
    site.configure(&app.service(
        r#"args = ["$(HOST):$(PORT)", "$(MODE); touch $HOME/`x` *"]
        working_dir = "work dir"
        env = { MODE = "fast", URL = "http://$(HOST)/" }
        secrets.A = { ref = "by-name" }
        secrets.B = { ref = "db-url" }
        secrets.C = { env = "GIVEN" }
        secrets.D = { file = "token.txt" }"#,
        "",
    ));
    let mut up = site.command("up");
    let _up = site.up_with(
        up.env("ROUSE_SECRET_DB_URL", "from a variable")
            .env("GIVEN", "passed on")
            .env("PRIVATE", "x"),
    );

    let seen = site.get(&app, "/").json();
    let env = &seen["env"];
    assert_eq!(
        seen["argv"],
        json!([format!("127.0.0.1:{}", env["PORT"].as_str().unwrap()), "fast; touch $HOME/`x` *"])
    );
    assert_eq!(seen["cwd"], site.path("work dir").canonicalize().unwrap().to_str().unwrap());
    let values = ["URL", "A", "B", "C", "D"].map(|name| env[name].clone());
    assert_eq!(
        values,
        ["http://127.0.0.1/", "from the directory", "from a variable", "passed on", "from a file"]
    );
    for name in ["ROUSE_SECRET_DB_URL", "GIVEN", "PRIVATE", "ROUSE_LISTEN", "ROUSE_BRIEFING"] {
        assert!(env.get(name).is_none(), "{name}");
    }
    let stored_state = || site.read(".rouse/services/test.api/memory.json");
    eventually("the release is stored", || stored_state().contains("token.txt"));
    site.await_log("release proven");
    let stored = stored_state() + &site.read("log");
    assert!(!stored.contains("from a") && !stored.contains("passed on"));
}

#[test]
fn a_service_that_cannot_be_started_fails_by_name_and_the_others_run() {
    let site = site();
    let good = site.app("good");
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let cases = [
        ("missing", "command = [\"no-such-program\"]".into(), "\"no-such-program\" was not found"),
        (
            "image",
            "image = \"example/api:1\"".into(),
            "`source` file, or set platform = \"kubernetes\"",
        ),
        ("source", "source = \"absent.py\"".into(), "absent.py"),
        (
            "secret",
            "command = [\"true\"]\nsecrets.A = { ref = \"db\" }".into(),
            "set ROUSE_SECRET_DB",
        ),
        (
            "place",
            "command = [\"true\"]\nworking_dir = \"nowhere\"".into(),
            "nowhere is not a directory",
        ),
        ("port", format!("command = [\"true\"]\nlocal_port = {port}"), "is not free"),
    ];
    let broken: String = cases
        .iter()
        .map(|(name, keys, _)| format!("[services.{name}]\n{keys}\nserverless = {{}}\n"))
        .collect();
    site.configure(&(broken + &good.service("", "")));
    assert!(site.run("check").stderr.contains("test/missing will not start"));
    let _up = site.up();

    assert_eq!(site.get(&good, "/").status, 200);
    for (name, _, cause) in cases {
        site.await_state(name, "Failed");
        let shown = site.rouse(&format!("status {name}"));
        assert!(shown.contains(cause), "{shown}");
        assert_eq!(site.get_host(&format!("{name}.test.localhost")).status, 503);
    }
}

#[test]
fn a_program_that_exits_while_starting_fails_its_waiters_and_status_shows_how_it_ended() {
    let keys = "secrets.TOKEN = { env = \"HOME\" }";
    let (site, app, _up) = cold(keys, "startup_timeout_seconds = 3600");
    app.set("fail");
    site.get(&app, "/").assert_refusal(503, "start_failed");

    let shown = site.rouse("status");
    assert!(shown.contains("exited with status 3 while starting"), "{shown}");
    assert!(shown.contains("| cannot reach the database [secret]"), "{shown}");
    let status: serde_json::Value =
        serde_json::from_str(&site.rouse("status --output json")).unwrap();
    assert_eq!(status["services"][0]["last_failure"]["exit_status"], 3);
    assert!(!site.read("log").contains("database"));

    app.clear("fail");
    eventually("it is woken again after its back-off", || site.get(&app, "/").status == 200);
}

#[test]
fn an_instance_with_a_healthcheck_gets_no_request_until_that_passes() {
    let (site, app, _up) = cold("healthcheck = \"/healthz\"", "");
    app.set("sick");
    let mut client = site.begin(&app, "/");
    eventually("its port is open", || {
        let address = site.status("api")["instances"][0]["address"]
            .as_str()
            .map(|text| text.parse().unwrap());
        address.and_then(|address| rouse_testkit::http::get(address, "/healthz")).is_some()
    });
    assert_eq!((site.status("api")["state"].as_str(), app.count("request")), (Some("Waking"), 0));
    app.clear("sick");
    assert!(client.response().was_held());
}

#[test]
fn an_instance_that_dies_is_replaced_and_its_request_is_not_repeated() {
    let (site, app, _up) = warm("", "");
    site.get(&app, "/exit").assert_refusal(502, "upstream_failed");
    eventually("its death is known", || site.status("api")["last_failure"]["exit_status"] == 7);
    assert_eq!(site.get(&app, "/next").pid(), app.pids()[1]);
    assert_eq!(app.paths(), ["/exit", "/next"]);
}

#[test]
fn a_request_to_an_instance_that_refuses_connections_waits_for_its_replacement() {
    let (site, app, _up) = warm("", "upstream_idle_seconds = 0");
    assert_eq!(site.get(&app, "/deafen").status, 200);
    assert_eq!(site.get(&app, "/next").pid(), app.pids()[1]);
    assert_eq!(app.paths(), ["/deafen", "/next"]);
    eventually("the deaf one is gone", || !is_alive(app.pids()[0]));
}

#[test]
fn the_whole_process_group_gets_sigterm_and_then_sigkill() {
    let site = site();
    let script = format!(
        "(trap 'echo asked > asked' TERM; sh -c 'echo $PPID' > stubborn; while :; do sleep 0.1; done) &\n\
         exec {} -m http.server --bind $HOST $PORT",
        *process::PYTHON
    );
    site.write("run.sh", script);
    site.configure("[services.api]\ncommand = [\"sh\", \"run.sh\"]\ntermination_grace_seconds = 2\nserverless = {}");
    let _up = site.up();
    site.await_state("api", "Running");
    eventually("the child has begun", || site.read("stubborn").ends_with('\n'));
    let stubborn = site.read("stubborn").trim().parse().unwrap();
    let leader = site.status("api")["instances"][0]["pid"].as_i64().unwrap() as i32;

    site.rouse("sleep api");
    assert_eq!(site.read("asked"), "asked\n");
    assert!(!is_alive(stubborn) && !is_alive(leader));
}

#[test]
fn the_children_of_a_leader_that_dies_go_with_it() {
    let site = site();
    site.write("run.sh", format!("{} -m http.server --bind $HOST $PORT &\nwait", *process::PYTHON));
    site.configure("[services.api]\ncommand = [\"sh\", \"run.sh\"]\nserverless = {}");
    let _up = site.up();
    site.await_state("api", "Running");
    let leader = site.status("api")["instances"][0]["pid"].as_i64().unwrap() as i32;
    let server = process::children(leader)[0];
    process::signal(leader, Signal::KILL);
    eventually("the orphan is gone", || !is_alive(server));
}

#[test]
fn a_fixed_port_passes_from_one_instance_to_the_next_without_losing_a_request() {
    // Below the range that the kernel hands out, so that nothing takes it between instances.
    let port = (0..)
        .map(|_| fastrand::u16(10_000..30_000))
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap();
    let keys = |version| {
        format!("local_port = {port}\nenv = {{ EXIT_DELAY = \"0.5\", V = \"{version}\" }}")
    };
    let (site, app, _up) = warm(&keys(1), "");
    assert_eq!(site.get(&app, "/").json()["env"]["PORT"], port.to_string());

    site.rouse("sleep api --no-wait");
    app.await_count("term", 1);
    assert_eq!(site.get(&app, "/").pid(), app.pids()[1]);

    site.configure(&app.service(&keys(2), ""));
    eventually("the new release serves", || site.get(&app, "/").json()["env"]["V"] == "2");
    assert_eq!(app.count("start"), 3);
}

#[test]
fn a_hakopod_function_runs_from_its_mounted_file() {
    let site = site();
    let source = include_str!("../../../conf/hello.py");
    site.configure(&format!(
        "[services.api]\nimage = \"python:3\"\nport = 8080\npublic = true\nreplicas = 1\nsize = \"small\"\n\
         command = [\"python3\", \"/app/function.py\"]\nworking_dir = \"/app\"\n\
         files.code = {{ mount_path = \"/app/function.py\", mode = 292, content = '''{source}''' }}\n\
         serverless = {{}}"
    ));
    let _up = site.up();
    assert_eq!(site.get_host("api.test.localhost").json()["hello"], "from Python");
    site.rouse("sleep api");
    assert_eq!(std::fs::read_dir(site.path(".rouse/instances")).unwrap().count(), 0);
}

#[test]
fn output_is_captured_up_to_a_size_and_can_be_followed() {
    let (site, app, _up) = warm("", "");
    let size = |name: &str| site.read(&format!(".rouse/services/test.api/{name}")).len();
    let flood = || {
        site.get(&app, &format!("/print?times=20000&text={}", "x".repeat(1000))).json();
    };
    let sizes = under_load(1, || size("output.log").max(size("output.log.1")), flood);
    assert!(sizes.iter().all(|size| *size <= 1 << 20) && size("output.log.1") > 0);

    site.put_to_sleep("api");
    site.get(&app, "/print?text=latest").json();
    assert_eq!(site.rouse("logs api --tail 1"), "latest\n");
    let _follower = site.spawn(&mut site.command("logs api --follow --tail 1"));
    eventually("the follower has begun", || site.read("stdout").contains("latest"));
    site.get(&app, "/print?text=followed").json();
    eventually("the new line is printed", || site.read("stdout").ends_with("latest\nfollowed\n"));
}

#[test]
fn a_program_that_is_handed_its_socket_is_asked_once_to_prove_itself_and_then_never_probed() {
    let site = site();
    let app = site.app("api");
    app.set("hold");
    site.configure(
        &app.service("socket_activation = true\nenv = { NOTE_CONNECTIONS = \"1\" }", ""),
    );
    let _up = site.up();
    let mut client = site.begin(&app, "/");
    app.await_count("start", 1);
    site.await_held(1);
    assert!(site.status("api")["release"].is_null());
    app.clear("hold");
    assert_eq!((client.response().status, app.count("connection")), (200, 2));

    site.put_to_sleep("api");
    app.set("hold");
    let mut client = site.begin(&app, "/");
    site.await_ready("api", 1);
    site.await_held(0);
    app.clear("hold");
    assert_eq!((client.response().status, app.count("connection")), (200, 3));

    app.set("fail");
    site.configure(&app.service("socket_activation = true", ""));
    eventually("a release that exits is not proven", || {
        site.status("api")["last_failure"]["exit_status"] == 3
    });
    assert!(site.status("api")["pending_release"].is_string());
}

#[test]
fn no_line_is_lost_when_the_output_is_rotated() {
    let site = site();
    site.configure("[services.api]\ncommand = [\"sh\", \"-c\", \"seq 2000000; exec sleep 300\"]\nserverless = {}");
    let _up = site.up();
    let read = |name: &str| site.read(&format!(".rouse/services/test.api/{name}"));
    eventually("it has all been printed", || read("output.log").ends_with("\n2000000\n"));
    let kept: Vec<u32> = (read("output.log.1") + &read("output.log"))
        .lines()
        .map(|line| line.parse().unwrap())
        .collect();
    assert!(kept.len() > 130_000 && kept.windows(2).all(|pair| pair[0] + 1 == pair[1]));
}
