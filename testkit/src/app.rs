//! This steers the test application, apps/app.py, and reads its journal.

use std::fs;
use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use serde_json::{Value, json};

use crate::eventually;
use crate::process::PYTHON;

/// An app stands for the instances of one service.
pub struct App {
    pub name: String,
    directory: PathBuf,
    /// A service needs these keys to run the application on its platform.
    pub platform_keys: String,
}

/// Returns the time in seconds since 1970, as the journal has it.
pub fn now() -> f64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

impl App {
    pub(crate) fn new(name: &str, directory: PathBuf, platform_keys: String) -> Self {
        fs::create_dir_all(&directory).unwrap();
        Self { name: name.into(), directory, platform_keys }
    }

    /// Returns the path of a file in apps/.
    pub fn script(name: &str) -> String {
        format!("{}/apps/{name}", env!("CARGO_MANIFEST_DIR"))
    }

    pub fn host(&self) -> String {
        format!("{}.test.localhost", self.name)
    }

    /// Returns the service's tables, with more keys for its own and for `serverless`.
    pub fn service(&self, keys: &str, serverless: &str) -> String {
        let name = &self.name;
        let command = self.command();
        let platform_keys = &self.platform_keys;
        // On Docker the journal is in a mounted directory, for whose sake releases would be kept apart.
        let must_ask_to_roll =
            platform_keys.contains("volumes") && !keys.contains("update_strategy");
        let strategy = if must_ask_to_roll { "update_strategy = \"rolling\"\n" } else { "" };
        format!(
            "[services.{name}]\ncommand = {command:?}\n{platform_keys}{strategy}{keys}\n[services.{name}.serverless]\n{serverless}\n"
        )
    }

    pub fn command(&self) -> [String; 4] {
        [PYTHON.clone(), "-S".into(), Self::script("app.py"), self.directory.display().to_string()]
    }

    /// Returns the Deployment of a pool, whose pods have `version` in the variable V.
    pub fn pool(&self, namespace: &str, size: u32, max_size: u32, version: &str) -> Value {
        let labels = json!({ "skipper/deployment": self.name });
        let bounds = (max_size > size).then(|| json!({ "rouse/min-size": size.to_string(), "rouse/max-size": max_size.to_string() }));
        let container = json!({
            "name": self.name,
            "image": "unused",
            "command": self.command(),
            "env": [{ "name": "PORT", "value": "3000" }, { "name": "V", "value": version }, { "name": "PYTHONUNBUFFERED", "value": "1" }],
            "ports": [{ "name": "other", "containerPort": 9 }, { "name": "http", "containerPort": 3000 }],
            "readinessProbe": { "tcpSocket": { "port": "http" }, "periodSeconds": 1 },
        });
        json!({
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": { "name": self.name, "namespace": namespace, "labels": labels, "annotations": bounds },
            "spec": {
                "replicas": size,
                "selector": { "matchLabels": labels, "matchExpressions": [{ "key": "skipper/tenant", "operator": "DoesNotExist" }] },
                "template": { "metadata": { "labels": labels, "annotations": { "skipper/port": "http" } }, "spec": { "containers": [container] } },
            },
        })
    }

    /// Creates one of the files that the application looks for.
    pub fn set(&self, flag: &str) {
        fs::write(self.directory.join(flag), "").unwrap();
    }

    pub fn clear(&self, flag: &str) {
        fs::remove_file(self.directory.join(flag)).unwrap();
    }

    pub fn journal(&self) -> Vec<Value> {
        let text = fs::read_to_string(self.directory.join("journal.jsonl")).unwrap_or_default();
        let whole_lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        whole_lines.map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn events(&self, kind: &str) -> Vec<Value> {
        self.journal().into_iter().filter(|line| line["event"] == kind).collect()
    }

    pub fn count(&self, kind: &str) -> usize {
        self.events(kind).len()
    }

    #[track_caller]
    pub fn await_count(&self, kind: &str, count: usize) {
        eventually(&format!("{} notes {count} of {kind}", self.name), || self.count(kind) >= count);
    }

    /// Returns the id of every instance so far, oldest first.
    pub fn pids(&self) -> Vec<i32> {
        self.events("start").iter().map(|line| line["pid"].as_i64().unwrap() as i32).collect()
    }

    /// Says whether that process is one of its instances, and not a later one with the same id.
    pub fn runs_as(&self, pid: i32) -> bool {
        let words = procfs::process::Process::new(pid).and_then(|process| process.cmdline());
        words
            .is_ok_and(|words| words.iter().any(|word| self.directory.as_os_str() == word.as_str()))
    }

    /// Returns the target of every request that has reached an instance.
    pub fn paths(&self) -> Vec<String> {
        self.events("request").iter().map(|line| line["path"].as_str().unwrap().into()).collect()
    }

    /// Returns the requests that reached an instance after it had been signalled.
    pub fn requests_after_sigterm(&self) -> Vec<Value> {
        let mut signalled = Vec::new();
        let mut journal = self.journal();
        journal.retain(|line| {
            if line["event"] == "term" {
                signalled.push(line["pid"].clone());
            }
            line["event"] == "request" && signalled.contains(&line["pid"])
        });
        journal
    }

    /// Returns when each event of this kind happened, in seconds since 1970.
    pub fn times(&self, kind: &str) -> Vec<f64> {
        self.events(kind).iter().map(|line| line["time"].as_f64().unwrap()).collect()
    }
}
