//! These tests cover what a mistake costs, and what is said about it.

use std::fs;

use tempfile::TempDir;

use super::{app, check, only_error};
use crate::config::*;

/// This is a main file with the application files `a` and `b`, each of which has two services.
struct Files(TempDir);

impl Files {
    fn new() -> Self {
        let files = Self(tempfile::tempdir().unwrap());
        files.write("rouse.toml", "apps = [\"*.app.toml\"]");
        for name in ["a", "b"] {
            files.write_app(name, "command = [\"v1\"]");
        }
        files
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    fn write_app(&self, name: &str, keys_of_api: &str) {
        let text = format!(
            "name = {name:?}\n[services.api]\nserverless = {{}}\n{keys_of_api}\n\
             [services.web]\nserverless = {{}}\ncommand = [\"v1\"]"
        );
        self.write(&format!("{name}.app.toml"), &text);
    }

    fn start(&self, last_good: Option<&Loaded>) -> Loaded {
        let documents = last_good.map(|loaded| loaded.documents.clone());
        Loaded::start(&self.0.path().join("rouse.toml"), &Overrides::default(), |_| documents)
            .unwrap()
    }
}

/// Returns each service's program, in the order of their ids.
fn programs(loaded: &Loaded) -> String {
    let program = |service: &Service| match &service.release.program {
        Program::Command(words) => words.concat(),
        other => format!("{other:?}"),
    };
    loaded.config.services.iter().map(program).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_bad_file_keeps_its_last_good_text_while_the_others_change_even_across_a_restart() {
    for mistake in
        ["comand = [\"v2\"]", "command = [\"v2", "command = [\"v2\"]\nenv_file = \"absent\""]
    {
        let files = Files::new();
        let first = files.start(None);
        files.write_app("a", mistake);
        files.write_app("b", "command = [\"v2\"]");
        for loaded in [first.read_again(&[]), files.start(Some(&first))] {
            assert_eq!(programs(&loaded), "v1 v1 v2 v1", "{mistake}");
            assert!(!loaded.errors.is_empty());
            assert!(loaded.errors.iter().all(|error| error.file.ends_with("a.app.toml")));
        }
        assert_eq!(programs(&files.start(None)), "v2 v1");
    }
}

#[test]
fn a_file_that_takes_anothers_host_is_the_one_refused_whatever_its_name() {
    for (owner, taker) in [("a", "b"), ("b", "a")] {
        let files = Files::new();
        files.write_app(owner, "command = [\"v1\"]\nhosts = [\"shop.test\"]");
        let first = files.start(None);
        files.write_app(taker, "command = [\"v2\"]\nhosts = [\"shop.test\"]");
        let loaded = first.read_again(&[]);
        assert_eq!(loaded.config.services, first.config.services);
        assert!(loaded.errors[0].file.ends_with(format!("{taker}.app.toml")));
    }
}

#[test]
fn a_bad_env_file_costs_only_the_service_that_names_it() {
    let files = Files::new();
    files.write(".env", "A=1");
    files.write_app("a", "command = [\"v1\"]\nenv_file = \".env\"");
    let first = files.start(None);
    files.write(".env", "A");
    assert_eq!(first.read_again(&[]).config.services, first.config.services);
    let restarted = files.start(Some(&first));
    assert_eq!((programs(&restarted), restarted.errors.len()), ("v1 v1 v1".into(), 1));
}

#[test]
fn a_bad_main_file_keeps_no_application_file_from_changing() {
    let files = Files::new();
    let first = files.start(None);
    files.write("rouse.toml", "apps = [");
    files.write_app("b", "command = [\"v2\"]");
    let loaded = first.read_again(&[]);
    assert_eq!((programs(&loaded), loaded.errors.len()), ("v1 v1 v2 v1".into(), 1));
}

#[test]
fn an_error_names_the_likely_cause() {
    let cases = [
        (app("basic_auth = \"a:b\"", ""), "Rouse has no logins"),
        (app("stop_signal = \"SIGTREM\"", ""), "SIGINT"),
        (app("healthcheck = { host = \"a.test\" }", ""), "add the path"),
        (app("", "idle_seconds = 10m"), "a value with a unit"),
        (app("", "profile = \"application\""), "app"),
        ("services:\n  web:\n    image: \"nginx\"\n".into(), "a Compose file"),
        ("services:\n  web: {}\n".into(), "rouse.enabled=true"),
        ("# A pod\napiVersion: v1\nkind: Pod\n".into(), "a Kubernetes manifest"),
        ("name: \"demo\"\nprofile = \"app\"\n".into(), "= instead of a colon"),
    ];
    for (text, cause) in cases {
        let error = only_error(&text).to_string();
        assert!(error.contains(cause) && !error.contains("did you mean"), "{error}");
    }
}

#[test]
fn a_setting_that_would_not_do_what_it_seems_to_is_warned_about() {
    let cases = [
        (app("resources.memory_limit = \"2Gi\"", ""), "set memory_request"),
        ("[pools]".into(), "one tenant may hold all"),
    ];
    for (text, advice) in cases {
        let remarks = check(&text).unwrap().remarks;
        assert!(remarks.iter().any(|remark| remark.to_string().contains(advice)), "{remarks:?}");
    }
    assert_eq!(check("profile = \"app\"\n[pools]").unwrap().remarks, []);
}
