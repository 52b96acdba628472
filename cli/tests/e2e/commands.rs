//! These tests cover the command line: what it says, and how it exits.

use std::net::TcpListener;

use rouse_testkit::CommandOutput;
use rouse_testkit::process::{is_alive, program};
use serde_json::Value;

use crate::{cold, site, warm};

#[track_caller]
fn assert_fails(outcome: &CommandOutput, code: i32, mentions: &[&str]) {
    assert_eq!(outcome.code, code, "{outcome:#?}");
    for mention in mentions {
        assert!(outcome.stderr.contains(mention), "no {mention:?} in {outcome:#?}");
    }
}

#[test]
fn init_writes_starters_that_run_and_never_overwrites() {
    let Some(_) = program("node") else { return };
    let site = site();
    site.rouse("init --name test");
    assert!(site.rouse("check").contains("2 services"));
    let _up = site.up();
    for (service, greeting) in [("python", "from Python"), ("node", "from Node")] {
        let host = format!("{service}.test.localhost");
        assert!(site.read("stdout").contains(&format!("http://{host}:{}/", site.listen.port())));
        site.put_to_sleep(service);
        assert_eq!(site.get_host(&host).json()["hello"], greeting);
    }
    site.write("hello.py", "mine");
    assert_fails(&site.run("init --config other.toml"), 2, &["hello.py already exists"]);
    assert!(site.read("hello.py") == "mine" && !site.path("other.toml").exists());
}

#[test]
fn the_shipped_configuration_is_valid() {
    let config = concat!(env!("CARGO_MANIFEST_DIR"), "/../conf/rouse.toml");
    let output = site().command("check --output json --config").arg(config).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["services"][1]["hosts"][0], "node.demo.localhost");
}

#[test]
fn a_wrong_setting_names_file_line_key_and_fix_and_nothing_starts() {
    let site = site();
    let app = site.app("api");
    site.configure(&app.service("secrets.TOKEN = \"hunter2\"", "idle_secnds = 5"));
    for command in ["check", "up", "proxy", "controller"] {
        let outcome = site.run(command);
        let mentions = [
            "rouse.toml:6:1",
            "services.api.serverless.idle_secnds",
            "`idle_seconds`",
            "rouse.toml:4:9",
        ];
        assert_fails(&outcome, 2, &mentions);
        assert!(!outcome.stderr.contains("hunter2"));
    }
    assert!(!site.path(".rouse").exists() && app.count("start") == 0);

    let report: Value = serde_json::from_str(&site.run("check --output json").stdout).unwrap();
    assert_eq!((&report["ok"], &report["problems"][1]["line"]), (&false.into(), &6.into()));
    assert_fails(&site.run("check --config absent.toml"), 2, &["absent.toml", "rouse init"]);
    assert_fails(&site.run("up --listen nonsense"), 2, &["--listen", "127.0.0.1:8082"]);
}

#[test]
fn a_taken_port_is_named_and_nothing_starts() {
    let site = site();
    let app = site.app("api");
    site.configure(&app.service("", ""));
    let cases = [
        ("listen", site.listen, "proxy"),
        ("metrics_listen", site.metrics_listen, "proxy"),
        ("admin_listen", site.admin_listen, "controller"),
    ];
    for (key, address, role) in cases {
        let _taken = TcpListener::bind(address).unwrap();
        for command in ["up", role] {
            assert_fails(
                &site.run(command),
                2,
                &[&address.to_string(), &format!("server.{key}"), "already in use"],
            );
        }
    }
    assert_fails(&site.run("up --access-log no/such/directory"), 2, &["server.access_log"]);
    assert_eq!(app.count("start"), 0);
}

#[test]
fn a_second_owner_is_refused_and_the_first_is_undisturbed() {
    let (site, app, up) = warm("", "");
    assert_fails(&site.run("up"), 2, &["another Rouse", &up.pid().to_string(), "state directory"]);
    assert_fails(
        &site.run("controller"),
        2,
        &["another Rouse", &up.child("controller").unwrap().to_string()],
    );
    assert_eq!(site.get(&app, "/").pid(), app.pids()[0]);
}

#[test]
fn flags_beat_variables_which_beat_the_file() {
    let site = site();
    site.configure(&site.app("api").service("", "[server]\ndomain = \"file.test\""));
    let host = |arguments: &str, variable: Option<&str>| {
        let mut command = site.command(arguments);
        let output =
            command.envs(variable.map(|domain| ("ROUSE_DOMAIN", domain))).output().unwrap();
        serde_json::from_slice::<Value>(&output.stdout).unwrap()["services"][0]["hosts"][0].take()
    };
    assert_eq!(host("check -o json", None), "api.test.file.test");
    assert_eq!(host("check -o json", Some("Variable.Test")), "api.test.variable.test");
    assert_eq!(
        host("check -o json --domain flag.test", Some("variable.test")),
        "api.test.flag.test"
    );
}

#[test]
fn hakopods_variable_chooses_the_address() {
    let site = site();
    let app = site.app("api");
    site.configure(&app.service("", ""));
    let mut up = site.command("up");
    let _up = site.up_with(
        up.env_remove("ROUSE_LISTEN").env("HAKOPOD_SERVERLESS_ADDRESS", site.listen.to_string()),
    );
    assert_eq!(site.get(&app, "/").status, 200);
}

#[test]
fn wake_and_sleep_return_when_they_have_happened_or_say_why_not() {
    let (site, app, _up) = cold("", r#"monitors = [{ path = "/ping" }]"#);
    assert!(site.rouse("wake test/api").contains("Running"));
    site.await_forwarding(&app, "/ping");
    assert!(!site.get(&app, "/").was_held());
    assert!(site.rouse("sleep api").contains("Sleeping"));
    assert!(!is_alive(app.pids()[1]));

    app.set("fail");
    assert_fails(&site.run("wake api"), 1, &["exited with status 3"]);
    site.rouse("stop api");
    assert_fails(&site.run("wake api"), 1, &["rouse resume"]);
}

#[test]
fn a_name_must_mean_exactly_one_service() {
    let site = site();
    let app = site.app("api");
    site.write("other.toml", format!("name = \"other\"\n{}", app.service("", "")));
    site.configure(&format!("apps = [\"other.toml\"]\n{}", app.service("", "")));
    assert_fails(&site.run("status"), 1, &["not running", "rouse up"]);
    let _up = site.up();
    assert_fails(&site.run("stop api"), 2, &["ambiguous", "other/api, test/api"]);
    assert_fails(&site.run("logs ../nobody"), 2, &["no service is named"]);
    site.rouse("stop other/api");
    site.await_state("api", "Running");
}

#[test]
fn a_state_directory_deeper_than_a_socket_address_works_and_is_private() {
    use std::os::unix::fs::PermissionsExt;
    let deep = "deep/".repeat(40);
    let (site, _app, up) = warm("", &format!("[server]\nstate_dir = \"{deep}\""));
    assert!(site.rouse("status").contains("Running"));
    for (name, mode) in [("", 0o700), ("link.sock", 0o600), ("admin.sock", 0o600)] {
        assert_eq!(
            site.path(&deep).join(name).metadata().unwrap().permissions().mode() & 0o777,
            mode
        );
    }
    up.stop();
    assert_eq!(site.rouse("logs api"), "");
}

#[test]
fn variables_mean_what_their_own_specifications_say() {
    let site = site();
    site.configure("");
    let check = |variables: &[(&str, &str)]| {
        let mut command = site.command("check --log-level INFO");
        command.envs(variables.iter().copied()).output().unwrap().status.code()
    };
    let endpoint = "OTEL_EXPORTER_OTLP_ENDPOINT";
    assert_eq!(check(&[(endpoint, ""), ("ROUSE_THREADS", "")]), Some(0));
    assert_eq!(check(&[(endpoint, "nonsense")]), Some(2));
}

#[test]
fn check_says_when_a_service_could_never_fit_the_budget() {
    let site = site();
    let service =
        site.app("api").service("resources.memory_request = \"4GiB\"", "profile = \"app\"");
    site.configure(&format!("capacity.memory = \"3GiB\"\n{service}"));
    assert_fails(&site.run("check"), 0, &["4096 MiB is above the whole budget of 3072 MiB"]);
}
