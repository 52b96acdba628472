//! These tests cover profiles, `[defaults]`, units and `env_file`.

use std::fs;
use std::time::Duration;

use super::{app, check, load, only_error};
use crate::config::*;

fn with_files(files: &[(&str, &[u8])]) -> Result<Config, Invalid> {
    let directory = tempfile::tempdir().unwrap();
    for (name, content) in files {
        fs::write(directory.path().join(name), content).unwrap();
    }
    load(&directory.path().join("rouse.toml"))
}

#[test]
fn the_app_profile_queues_and_sets_no_size_or_length_but_bounds_silence() {
    let config = check(&format!("profile = \"app\"\n{}", app("", ""))).unwrap();
    let policy = &config.services[0].policy;
    assert_eq!((policy.most_requests(1), policy.max_streams), (2148, 2048));
    assert_eq!((policy.request_timeout, policy.max_body_bytes), (None, Some(u64::MAX)));
    assert_eq!(policy.silence_timeout, Some(Duration::from_secs(600)));
    let Limits { max_services, max_requests, max_starts, fair_share, .. } = config.limits;
    assert_eq!((max_services, max_requests, max_starts, fair_share), (4096, 8192, 16, true));
    assert_eq!(config.remarks, []);
}

#[test]
fn the_app_profile_believes_only_loopback_and_private_networks() {
    let trusts = |text: &str, address: &str| {
        check(text).unwrap().server.front.trusts(Some(address.parse().unwrap()))
    };
    for near in ["127.0.0.1", "::1", "10.1.2.3", "172.31.0.1", "192.168.1.1", "fd00::1"] {
        assert!(trusts("profile = \"app\"", near), "{near}");
    }
    for far in ["203.0.113.7", "172.32.0.1", "2001:db8::1"] {
        assert!(!trusts("profile = \"app\"", far) && trusts("name = \"demo\"", far), "{far}");
    }
    assert!(trusts(
        "profile = \"app\"\nserver.trusted_proxies = [\"203.0.113.0/24\"]",
        "203.0.113.7"
    ));
}

#[test]
fn one_services_profile_leaves_its_neighbours_own_limits_as_they_were() {
    let plain = check(&app("", "")).unwrap();
    let neighbour = "[services.web]\ncommand = [\"web\"]\nserverless.profile = \"app\"";
    let mixed = check(&format!("{}{neighbour}", app("", ""))).unwrap();
    assert_eq!(mixed.services[0], plain.services[0]);
    assert_eq!(mixed.limits.max_body_bytes, plain.limits.max_body_bytes);
    assert!(mixed.limits.max_requests > mixed.services[1].policy.most_requests(1));
}

#[test]
fn a_limit_that_is_written_down_beats_the_profile() {
    let limits = "[limits]\nmax_body_bytes = \"1MiB\"\nmax_requests = 50";
    let config =
        check(&format!("profile = \"app\"\n{}{limits}", app("", "queue_depth = 0"))).unwrap();
    let policy = &config.services[0].policy;
    assert_eq!(policy.max_body_bytes.unwrap_or(config.limits.max_body_bytes), 1 << 20);
    assert_eq!((config.limits.max_requests, policy.queue_depth), (50, 0));
}

#[test]
fn a_services_own_key_beats_its_files_default_which_beats_the_main_files() {
    let main = "apps = [\"demo.toml\"]\n[defaults]\nidle_seconds = 1\nmax_replicas = 2\nweight = 3";
    let own = format!(
        "{}[defaults]\nidle_seconds = 10\nmax_replicas = 20",
        app("", "idle_seconds = 100")
    );
    let config =
        with_files(&[("rouse.toml", main.as_bytes()), ("demo.toml", own.as_bytes())]).unwrap();
    let scaling = &config.services[0].scaling;
    assert_eq!((scaling.idle.as_secs(), scaling.max_replicas, scaling.weight), (100, 20, 3));
}

#[test]
fn a_mistake_in_the_defaults_is_reported_once_and_where_it_is() {
    let services = app("", "") + "[services.web]\ncommand = [\"web\"]\nserverless = {}\n";
    for (line, key) in
        [("idle_secnds = 5", "idle_secnds"), ("idle_seconds = \"soon\"", "idle_seconds")]
    {
        let error = only_error(&format!("{services}[defaults]\n{line}"));
        assert_eq!(error.key, Some(format!("defaults.{key}")));
    }
}

#[test]
fn a_time_or_a_size_with_a_unit_means_the_same_as_its_number() {
    let of = |values: [&str; 7]| {
        let [grace, interval, idle, freeze, body, memory, drain] = values;
        let service = format!(
            "termination_grace_seconds = {grace}\nhealthcheck = {{ path = \"/\", interval_seconds = {interval} }}"
        );
        let serverless = format!(
            "idle_seconds = {idle}\nfreeze_seconds = {freeze}\nmax_body_bytes = {body}\n\
             target_memory_usage_mib = {memory}\n[server]\ndrain_seconds = {drain}"
        );
        let config = check(&app(&service, &serverless)).unwrap();
        (config.services, config.server)
    };
    assert_eq!(
        of(["'1m'", "'30s'", "'1h30m'", "'500ms'", "'1GiB'", "'2GiB'", "'2m'"]),
        of(["60", "30", "5400", "0.5", "1073741824", "2048", "120"])
    );
}

#[test]
fn a_unit_of_the_wrong_kind_or_beyond_the_range_is_refused() {
    for line in [
        "idle_seconds = '1GiB'",
        "idle_seconds = '8d'",
        "idle_seconds = '1500ms'",
        "max_body_bytes = '10s'",
    ] {
        let key = line.split(' ').next().unwrap();
        assert_eq!(only_error(&app("", line)).key, Some(format!("services.api.serverless.{key}")));
    }
}

#[test]
fn an_env_file_is_read_as_people_write_it_and_gives_way_to_later_files_and_to_env() {
    let main = app("env_file = [\"a.env\", \"b.env\"]\nenv = { OWN = \"table\" }", "");
    let first = "\u{feff}# comment\r\n\r\nexport PLAIN = a b # comment\r\nURL=http://x/#top\r\nEMPTY=\r\n\
                 SINGLE='$HOME \\n'\r\nDOUBLE=\"one\r\ntwo\\t\\\"\" # comment\r\nOWN=file\r\nLATER=a\r\nPORT=3000";
    let files: [(&str, &[u8]); 3] = [
        ("rouse.toml", main.as_bytes()),
        ("a.env", first.as_bytes()),
        ("b.env", b"# old line ends\rLATER=b\r"),
    ];
    let config = with_files(&files).unwrap();
    let env = config.services[0].release.env.iter();
    let env: Vec<String> = env.map(|(name, value)| format!("{name}={value}")).collect();
    assert_eq!(
        env,
        [
            "DOUBLE=one\ntwo\t\"",
            "EMPTY=",
            "LATER=b",
            "OWN=table",
            "PLAIN=a b",
            "SINGLE=$HOME \\n",
            "URL=http://x/#top"
        ]
    );
}

#[test]
fn a_mistake_in_an_env_file_is_named_by_its_line_and_never_quoted() {
    let main = app("env_file = \".env\"", "");
    for line in ["hunter2", "A B=hunter2", "A=\"hunter2", "A='x'hunter2", "A=“hunter2”"] {
        let text = format!("GOOD=1\n\n{line}\n");
        let error =
            with_files(&[("rouse.toml", main.as_bytes()), (".env", text.as_bytes())]).unwrap_err();
        let error = error.to_string();
        assert!(error.contains("line 3 of") && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn the_empty_values_that_hakopods_catalogue_writes_count_as_absent() {
    let empty = "mounts = []\nports = []\nargs = []\nworking_dir = ''\naws_identity = ''\nreplicas = 0\n\
                 env_file = ''\nhealthcheck = ''\nbindings = {}\nsize = ''\nnode_name = ''\nhosts = []";
    let service = |more: &str| {
        let text = format!(
            "name = \"demo\"\nserver.platform = \"kubernetes\"\n[services.api]\nimage = \"api:1\"\nserverless = {{}}\n{more}"
        );
        check(&text).unwrap().services
    };
    assert_eq!(service(&format!("command = []\n{empty}")), service(""));
}

#[test]
fn a_health_check_with_only_a_path_is_the_same_release_in_either_form() {
    let id = |check_keys: &str| check(&app(check_keys, "")).unwrap().services[0].release.id();
    assert_eq!(id("healthcheck = '/up'"), id("healthcheck = { path = '/up' }"));
    assert_ne!(id("healthcheck = '/up'"), id("healthcheck = { path = '/up', host = 'a.test' }"));
    assert_eq!(id(""), id("stop_signal = 'SIGTERM'\nupdate_strategy = 'recreate'"));
}
