//! These tests check whole files, as a user would write them.

mod cluster;
mod docker;
mod mistakes;
mod profiles;
mod routes;
pub(super) mod schema;
mod stacks;

use std::fs;
use std::path::Path;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{Config as Cases, RngSeed};

use super::*;

fn check_with(text: &str, overrides: &Overrides) -> Result<Config, Invalid> {
    let main = Document { path: "/etc/rouse/rouse.toml".into(), text: text.into() };
    Config::check(&Documents { main, apps: vec![] }, overrides)
}

fn check(text: &str) -> Result<Config, Invalid> {
    check_with(text, &Overrides::default())
}

fn load(path: &Path) -> Result<Config, Invalid> {
    Config::check(&Documents::read(path)?, &Overrides::default())
}

/// Returns one service, with more keys for its own table and for `serverless`.
fn app(service: &str, serverless: &str) -> String {
    format!(
        "name = \"demo\"\n[services.api]\ncommand = [\"app\"]\n{service}\n\
         [services.api.serverless]\n{serverless}\n"
    )
}

fn spelled(routes: &[crate::route::Route]) -> Vec<String> {
    routes.iter().map(ToString::to_string).collect()
}

fn only_error(text: &str) -> Problem {
    let Invalid(mut errors) = check(text).unwrap_err();
    assert_eq!(errors.len(), 1, "{errors:#?}");
    errors.remove(0)
}

#[test]
fn an_empty_serverless_table_and_explicit_zeros_give_hakopods_defaults() {
    let zeros = "min_replicas = 0\nidle_seconds = 0\nstartup_timeout_seconds = 0\n\
                 request_timeout_seconds = 0\nmax_concurrency = 0";
    for serverless in ["", zeros] {
        let config = check(&app("", serverless)).unwrap();
        let Service { policy, scaling, routes, .. } = &config.services[0];
        assert_eq!(spelled(routes), ["api.demo.localhost"]);
        assert_eq!((scaling.min_replicas, scaling.max_replicas), (0, 1));
        assert_eq!(scaling.idle, Duration::from_secs(300));
        assert_eq!(policy.startup_timeout, Duration::from_secs(60));
        assert_eq!(policy.most_requests(1), 16);
        let Limits { max_services, max_requests, max_starts, max_body_bytes, .. } = config.limits;
        assert_eq!(
            (max_services, max_requests, max_starts, max_body_bytes),
            (512, 128, 2, 4_194_304)
        );
        assert_eq!(config.server.listen.to_string(), "127.0.0.1:8082");
        assert_eq!(config.server.state_dir.path(), Path::new("/etc/rouse/.rouse"));
    }
}

#[test]
fn an_unknown_key_is_reported_with_its_line_and_the_nearest_known_one() {
    assert_eq!(
        only_error(&app("", "idle_secnds = 5")).to_string(),
        "/etc/rouse/rouse.toml:6:1: services.api.serverless.idle_secnds: unknown key; \
         did you mean `idle_seconds`?"
    );
}

#[test]
fn each_wrong_setting_is_refused_by_its_key() {
    let cases = [
        ("public = false", "", "public"),
        ("replicas = 2", "", "replicas"),
        ("size = \"huge\"", "", "size"),
        ("port = 70000", "", "port"),
        ("healthcheck = \"//x\"", "", "healthcheck"),
        ("healthcheck = \"/a b\"", "", "healthcheck"),
        ("hosts = [\"https://a.test\"]", "", "hosts[0]"),
        ("source = \"a.py\"", "", "source"),
        ("env = { A = 1 }", "", "env.A"),
        ("env = { \"A=B\" = \"x\" }", "", "env.\"A=B\""),
        ("env = { A = \"x\" }\nsecrets = { A = { ref = \"a\" } }", "", "secrets.A"),
        ("secrets = { A = { ref = \"../a\" } }", "", "secrets.A.ref"),
        ("secrets = { A = { provider = \"v\", path = \"p\" } }", "", "secrets.A.provider"),
        ("resources = { cpu_request = \"1\" }", "", "resources.cpu_request"),
        ("files.a = { mount_path = \"/a/../b\", content = \"\" }", "", "files.a.mount_path"),
        ("files.a = { mount_path = \"/a\", content = \"\", mode = 511 }", "", "files.a.mode"),
        ("files.a = { mount_path = \"/a\" }", "", "files.a"),
        ("volume = { size = 1 }", "", "volume"),
        ("bindings = { db = \"main\" }", "", "bindings"),
        ("local_port = 3000", "max_replicas = 2", "local_port"),
        ("hosts = [\"a.*.test\"]", "", "hosts[0]"),
        ("hosts = [\"a.test\"]\npath_prefix = \"api\"", "", "path_prefix"),
        ("hosts = [\"a.test\"]\npath_prefix = \"/a/../b\"", "", "path_prefix"),
        ("", "max_replicas = 2\ntarget_concurrency = 17", "serverless.target_concurrency"),
        ("", "freeze_seconds = 300", "serverless.freeze_seconds"),
        ("", "prewarm = true\nmin_replicas = 1", "serverless.prewarm"),
        ("", "max_body_bytes = \"none\"", "serverless.max_body_bytes"),
        ("", "affinity = { header = \"A\", cookie = \"b\" }", "serverless.affinity"),
        ("", "affinity = { header = \"A: b\" }", "serverless.affinity.header"),
        ("", "monitors = [{ status = 204 }]", "serverless.monitors[0]"),
        (
            "",
            "monitors = [{ path = \"/a\", content_type = \"a\\r\\nB: c\" }]",
            "serverless.monitors[0].content_type",
        ),
        ("", "waiting_page = \"absent.html\"", "serverless.waiting_page"),
        ("", "min_replicas = 2", "serverless.min_replicas"),
        ("", "idle_seconds = 604801", "serverless.idle_seconds"),
        ("", "idle_seconds = -1", "serverless.idle_seconds"),
        ("", "max_concurrency = \"4\"", "serverless.max_concurrency"),
        ("", "upstream_idle_seconds = nan", "serverless.upstream_idle_seconds"),
    ];
    for (service, serverless, key) in cases {
        let error = only_error(&app(service, serverless));
        assert_eq!(error.key.unwrap(), format!("services.api.{key}"));
        assert!(error.line.is_some() && !error.fix.is_empty());
    }
}

#[test]
fn no_error_quotes_a_value() {
    for service in [
        "secrets = { TOKEN = \"hunter2\" }",
        "secrets = { TOKEN = { value = \"hunter2\" } }",
        "env = { TOKEN = hunter2 }",
        "env = { TOKEN = \"hunter2 }",
        "env = \"hunter2\"",
        "size = \"hunter2\"",
        "pasword = \"hunter2\"",
    ] {
        let report = check(&app(service, "")).unwrap_err().to_string();
        assert!(report.contains("rouse.toml:") && !report.contains("hunter2"), "{report}");
    }
}

#[test]
fn one_run_reports_every_error() {
    let Invalid(errors) =
        check(&app("port = 0\nimgae = \"x\"", "idle_seconds = true")).unwrap_err();
    assert_eq!(errors.iter().map(|error| error.line.unwrap()).collect::<Vec<_>>(), [4, 5, 7]);
}

#[test]
fn a_service_without_the_serverless_table_is_named_once_and_not_judged() {
    let config = check("name = \"demo\"\n[services.db]\nvolume = 1\nwhatever = 2").unwrap();
    assert!(config.services.is_empty());
    assert_eq!(config.remarks.len(), 1);
    assert_eq!(config.remarks[0].key.as_deref(), Some("services.db"));
}

#[test]
fn hosts_are_compared_in_lower_case_and_belong_to_one_service() {
    let text =
        app("hosts = [\"API.Example.com.\"]", "") + "[domains]\n\"WWW.example.com\" = \"api\"\n";
    let hosts = spelled(&check(&text).unwrap().services[0].routes);
    assert_eq!(hosts, ["api.demo.localhost", "api.example.com", "www.example.com"]);

    let rival = "[services.web]\ncommand = [\"x\"]\nhosts = [\"api.example.com\"]\nserverless = {}";
    assert!(only_error(&(text + rival)).message.contains("already belongs to demo/api"));
}

#[test]
fn a_host_can_be_shared_by_prefix_but_a_prefix_cannot() {
    let api = app("hosts = [\"*.A.test\"]\npath_prefix = \"/v1/\"", "");
    let web = |prefix| {
        format!(
            "{api}[services.web]\ncommand = [\"x\"]\nhosts = [\"*.a.test\"]\npath_prefix = \"{prefix}\"\nserverless = {{}}"
        )
    };
    let services = check(&web("/")).unwrap().services;
    assert_eq!(spelled(&services[0].routes), ["api.demo.localhost", "*.a.test/v1"]);
    assert_eq!(spelled(&services[1].routes), ["web.demo.localhost", "*.a.test"]);
    assert!(only_error(&web("/v1")).message.contains("*.a.test/v1 already belongs to demo/api"));
}

/// A change here would start every service of every installation again after an upgrade.
#[test]
fn a_releases_stored_form_stays_the_same() {
    let release = check(&app("", "")).unwrap().services.remove(0).release;
    let stored = r#"{"program":{"command":["app"]},"args":[],"env":{},"secrets":{},"files":[],"home":"/etc/rouse","working_dir":null,"healthcheck":null,"local_port":null,"termination_grace_seconds":null,"restart_nonce":null}"#;
    assert_eq!(serde_json::to_string(&release).unwrap(), stored);
}

#[test]
fn the_applications_variables_are_inherited_on_request_and_the_services_own_win() {
    let top =
        "env = { A = \"app\", B = \"app\", C = \"app\" }\nsecrets = { D = { ref = \"d\" } }\n";
    let own = app("env = { A = \"own\", D = \"own\" }\nsecrets = { B = { ref = \"b\" } }", "");

    let release =
        check(&format!("inject_env = true\n{top}{own}")).unwrap().services.remove(0).release;
    let env: Vec<_> = release.env.iter().map(|(name, value)| format!("{name}={value}")).collect();
    assert_eq!(env, ["A=own", "C=app", "D=own"]);
    assert_eq!(release.secrets.keys().collect::<Vec<_>>(), ["B"]);

    let config = check(&format!("{top}{own}")).unwrap();
    assert!(!config.services[0].release.env.contains_key("C"));
    assert!(config.remarks[0].fix.contains("inject_env"));
}

#[test]
fn hakopods_address_is_the_default_bind_and_its_listen_overrides_that() {
    let server = |keys: &str, flags: &Overrides| {
        let server = check_with(&format!("[server]\n{keys}"), flags).unwrap().server;
        (server.listen.to_string(), server.advertised.to_string())
    };
    let address = "serverless_address = \"127.0.0.2:1\"";
    let both = format!("{address}\nserverless_listen = \":2\"");
    let none = Overrides::default();
    let mut flag = none.clone();
    flag.set("listen", "127.0.0.3:3");
    assert_eq!(server(address, &none), ("127.0.0.2:1".into(), "127.0.0.2:1".into()));
    assert_eq!(server(&both, &none), ("0.0.0.0:2".into(), "127.0.0.2:1".into()));
    assert_eq!(server(&both, &flag).0, "127.0.0.3:3");
}

#[test]
fn one_service_more_than_the_limit_is_refused() {
    let two = app("", "") + "[services.web]\ncommand = [\"x\"]\nserverless = {}\n[limits]\n";
    assert!(check(&format!("{two}max_services = 2")).is_ok());
    assert!(only_error(&format!("{two}max_services = 1")).fix.contains("max_services"));
}

#[test]
fn a_service_that_could_take_every_request_is_warned_about() {
    assert_eq!(check(&app("", "max_concurrency = 127")).unwrap().remarks, []);
    let remarks = check(&app("", "max_concurrency = 64\nmax_replicas = 2")).unwrap().remarks;
    assert_eq!(remarks[0].severity, Severity::Warning);
}

#[test]
fn only_what_an_instance_runs_makes_a_new_release() {
    let id =
        |service, serverless| check(&app(service, serverless)).unwrap().services[0].release.id();
    assert_eq!(id("", ""), id("hosts = [\"a.test\"]", "idle_seconds = 9"));
    assert_ne!(id("", ""), id("restart_nonce = \"2\"", ""));
    assert_ne!(id("", ""), id("env = { A = \"1\" }", ""));
}

#[test]
fn files_saved_on_windows_mean_the_same() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("rouse.toml");
    let clean = app("env = { A = \"\"\"one\ntwo é\"\"\" }", "");
    let marked = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let loaded = |bytes: Vec<u8>| {
        fs::write(&path, bytes).unwrap();
        load(&path).unwrap()
    };
    let expected = loaded(clean.into());
    assert_eq!(loaded(marked.encode_utf16().flat_map(u16::to_le_bytes).collect()), expected);
    assert_eq!(loaded(marked.into()), expected);
}

#[test]
fn application_files_are_found_by_pattern_and_keep_their_own_directory() {
    let directory = tempfile::Builder::new().prefix("odd[name]").tempdir().unwrap();
    let main = directory.path().join("rouse.toml");
    let apps = directory.path().join("apps");
    fs::create_dir(&apps).unwrap();
    fs::write(&main, "apps = [\"./apps/*.toml\", \"*.toml\"]").unwrap();
    fs::write(apps.join("demo.toml"), app("working_dir = \"www\"", "")).unwrap();
    fs::write(apps.join(".#demo.toml"), "an editor's lock").unwrap();
    assert_eq!(load(&main).unwrap().services[0].release.working_dir, Some(apps.join("www")));

    fs::write(apps.join("huge.toml"), "#".repeat(256 * 1024 + 1)).unwrap();
    assert!(
        load(&main).unwrap_err().to_string().contains("huge.toml: the file is larger than 256 KiB")
    );
}

fn on_kubernetes(service: &str) -> Result<Config, Invalid> {
    check(&format!(
        "name = \"demo\"\n[server]\nplatform = \"kubernetes\"\n[services.api]\nserverless = {{}}\n{service}"
    ))
}

#[test]
fn what_a_pod_or_a_workload_cannot_do_is_refused_by_its_key() {
    let cases = [
        ("command = [\"app\"]", ""),
        ("image = \"a b\"", ".image"),
        ("image = \"a\"\nworking_dir = \"www\"", ".working_dir"),
        ("image = \"a\"\nsecrets.A = { env = \"A\" }", ".secrets.A.env"),
        ("image = \"a\"\nsecrets.A = { ref = \"Upper_Case\" }", ".secrets.A.ref"),
        ("image = \"a\"\narchitecture = \"x86\"", ".architecture"),
        ("workload = \"shop/api\"", ".workload"),
        ("workload = \"shop/daemonset/api\"", ".workload"),
        ("workload = \"shop/deployment/../x\"", ".workload"),
        ("workload = \"shop/deployment/api\"\nenv = { A = \"b\" }", ".env"),
        ("workload = \"shop/deployment/api\"\nport = \"80\"", ".port"),
    ];
    for (service, key) in cases {
        let Invalid(errors) = on_kubernetes(service).unwrap_err();
        assert_eq!(
            errors.iter().map(|error| error.key.clone().unwrap()).collect::<Vec<_>>(),
            [format!("services.api{key}")]
        );
    }
    let twice =
        "workload = \"a/sts/b\"\n[services.web]\nserverless = {}\nworkload = \"a/StatefulSet/b\"";
    assert!(
        on_kubernetes(twice).unwrap_err().to_string().contains("demo/api has the same workload")
    );
    assert!(
        only_error("name = \"a\"\n[services.b]\nworkload = \"a/sts/b\"\nserverless = {}")
            .fix
            .contains("kubernetes")
    );
}

#[test]
fn a_pods_release_is_the_same_wherever_its_files_are_and_keeps_its_stored_form() {
    let id = || {
        let directory = tempfile::tempdir().unwrap();
        let text = "name = \"a\"\nserver.platform = \"kubernetes\"\nservices.b = { source = \"b.py\", serverless = {} }";
        fs::write(directory.path().join("rouse.toml"), text).unwrap();
        fs::write(directory.path().join("b.py"), "pass").unwrap();
        load(&directory.path().join("rouse.toml")).unwrap().services[0].release.id()
    };
    assert_eq!(id(), id());
    let pod = on_kubernetes("image = \"a\"").unwrap().services.remove(0).release.pod;
    let stored = r#"{"image":"a","port":8080,"cpu":{"request":"120m","limit":"600m"},"memory":{"request":"154Mi","limit":"308Mi"},"node_name":null,"architecture":null,"run_as_user":10001,"run_as_group":10001,"fs_group":10001,"read_only_root_filesystem":false,"registry_credential":null}"#;
    assert_eq!(serde_json::to_string(&pod).unwrap(), stored);
}

fn annotated(name: &str, annotations: &[(&str, &str)]) -> Result<Service, String> {
    let workload =
        Workload { namespace: "shop".into(), kind: WorkloadKind::Deployment, name: name.into() };
    let annotations =
        annotations.iter().map(|(key, text)| (format!("rouse/{key}"), text.to_string())).collect();
    let config = on_kubernetes("image = \"a\"").unwrap();
    Annotated::read(&workload, &annotations, &config.server, &config.defaults)
        .map(|read| read.service)
}

#[test]
fn annotations_carry_the_settings_of_a_file_and_nothing_else() {
    let annotations = [
        ("hosts", "A.test,\r\nb.test\n"),
        ("path-prefix", "/v1"),
        ("port", "web"),
        ("max_replicas", " 3\n"),
        ("request-timeout-seconds", "unlimited"),
        ("monitors", "[{ path = \"/up\" }]"),
    ];
    let file = "name = \"shop\"\nserver.platform = \"kubernetes\"\n[services.api]\nworkload = \"shop/deployment/api\"\n\
                hosts = [\"a.test\", \"b.test\"]\npath_prefix = \"/v1\"\nport = \"web\"\n\
                serverless = { max_replicas = 3, request_timeout_seconds = \"unlimited\", monitors = [{ path = \"/up\" }] }";
    assert_eq!(annotated("api", &annotations).unwrap(), check(file).unwrap().services[0]);

    let deep = "[".repeat(100_000);
    let wrong = [
        ("workload", "kube-system/deployment/coredns"),
        ("source", "/etc/a.py"),
        ("waiting_page", "\"/etc/passwd\""),
        ("idle-seconds", "5\n[services.other]"),
        ("monitors", &deep),
        ("a.b", "1"),
    ];
    for (key, text) in wrong {
        let error = annotated("api", &[(key, text)]).unwrap_err();
        assert!(error.contains(key), "{error}");
    }
}

#[test]
fn any_workloads_name_gives_a_service_name_of_its_own() {
    let long = "pr-1234-a-branch-with-a-very-long-name-indeed";
    let ids = ["2048", "a.b", "a-b", long, &format!("{long}-2")]
        .map(|name| annotated(name, &[]).unwrap().id);
    assert_eq!(std::collections::HashSet::from(ids).len(), 5);
}

proptest! {
    #![proptest_config(Cases { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Cases::default() })]

    #[test]
    fn a_damaged_file_is_accepted_or_explained(at in 0..200usize, lost in 0..20usize, junk in "[\\[\\]\"=.\n é0-9a-z{}]{0,6}") {
        let mut text = app("env = { A = \"b\" }\nhosts = [\"a.test\"]\nfiles.f = { mount_path = \"/f\", content = \"x\" }", "idle_seconds = 5");
        let at = at % text.len();
        text.replace_range(at..(at + lost).min(text.len()), &junk);
        if let Err(Invalid(errors)) = check(&text) {
            prop_assert!(!errors.is_empty() && errors.iter().all(|error| !error.fix.is_empty()));
        }
    }
}
