//! These are the four programs of a control plane, as ordinary processes.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use serde_json::{Value, json};

use crate::eventually;
use crate::process::{Running, Signal, free_address};

pub struct ControlPlane {
    pub address: SocketAddr,
    directory: PathBuf,
    api_server: String,
    /// These are in the order in which they are ended: the API server is last but one.
    programs: Mutex<Vec<Running>>,
}

impl ControlPlane {
    /// Starts the control plane. Its files and each program's log go into `directory`.
    pub fn start(directory: &Path) -> Self {
        let etcd = free_address();
        let etcd_peers = free_address();
        let address = free_address();
        let ip = address.ip();
        let port = address.port();
        // With its default reconciler, the API server refuses to advertise a loopback address.
        let api_server = format!(
            "kube-apiserver --etcd-servers=http://{etcd} --bind-address={ip} --advertise-address={ip} \
             --secure-port={port} --endpoint-reconciler-type=none --cert-dir=. --token-auth-file=tokens.csv \
             --authorization-mode=RBAC --service-cluster-ip-range=127.255.0.0/16,fd72:6f75:7365:ffff::/112 \
             --service-account-issuer=https://kubernetes.default.svc --service-account-key-file=accounts.key \
             --service-account-signing-key-file=accounts.key --audit-policy-file=audit.json --audit-log-path=audit.log \
             --audit-log-maxsize=10000"
        );
        let plane =
            Self { address, directory: directory.into(), api_server, programs: Mutex::default() };
        plane.write_files();
        plane.run(&format!(
            "etcd --data-dir=etcd --unsafe-no-fsync --listen-client-urls=http://{etcd} \
             --advertise-client-urls=http://{etcd} --listen-peer-urls=http://{etcd_peers} \
             --initial-advertise-peer-urls=http://{etcd_peers} --initial-cluster=default=http://{etcd_peers}"
        ));
        plane.run(&plane.api_server);
        plane.await_api_server();
        // Many tests share one, so its clients are not held to their usual twenty calls a second.
        let client = "--kubeconfig=admin --leader-elect=false --secure-port=0 --kube-api-qps=1000 --kube-api-burst=1000";
        // The loopback node sends no heartbeats.
        plane.run(&format!(
            "kube-controller-manager {client} --root-ca-file=apiserver.crt \
             --node-monitor-period=1s --node-monitor-grace-period=24h --node-startup-grace-period=24h"
        ));
        plane.run(&format!("kube-scheduler {client}"));
        plane
    }

    /// Returns the path of one of the control plane's files. `admin` is a kubeconfig.
    pub fn file(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    pub fn kubectl(&self, arguments: &str) -> Command {
        let mut command = Command::new("kubectl");
        command.args(arguments.split_whitespace()).env("KUBECONFIG", self.file("admin"));
        command.env("KUBECACHEDIR", self.file("cache"));
        command
    }

    /// Restarts the API server. The new one knows no history, so every older watch position has
    /// expired.
    pub fn restart_api_server(&self) {
        let mut programs = self.programs.lock().unwrap();
        let index = programs.len() - 2;
        programs[index].signal(Signal::KILL);
        programs[index].exit_status();
        programs[index] = spawn(&self.directory, &self.api_server);
        drop(programs);
        self.await_api_server();
    }

    fn write_files(&self) {
        let token = format!("{:032x}", fastrand::u128(..));
        fs::write(self.file("tokens.csv"), format!("{token},admin,admin,system:masters\n"))
            .unwrap();
        let cluster = json!({ "server": format!("https://{}", self.address), "certificate-authority": self.file("apiserver.crt") });
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{ "name": "test", "cluster": cluster }],
            "users": [{ "name": "test", "user": { "token": token } }],
            "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "test" } }],
            "current-context": "test",
        });
        fs::write(self.file("admin"), kubeconfig.to_string()).unwrap();
        let audit = json!({
            "apiVersion": "audit.k8s.io/v1",
            "kind": "Policy",
            "rules": [{ "level": "Metadata", "userGroups": ["system:serviceaccounts"] }],
        });
        fs::write(self.file("audit.json"), audit.to_string()).unwrap();
        assert!(
            spawn(&self.directory, "openssl genpkey -algorithm RSA -out accounts.key")
                .exit_status()
                .success()
        );
    }

    fn await_api_server(&self) {
        eventually("the API server is ready", || {
            let log = || fs::read_to_string(self.file("kube-apiserver.log")).unwrap();
            let has_failed = self.programs.lock().unwrap().iter_mut().any(Running::has_exited);
            assert!(!has_failed, "the control plane failed:\n{}", log());
            self.file("apiserver.crt").exists()
                && self.kubectl("get --raw /readyz").output().unwrap().status.success()
        });
    }

    fn run(&self, line: &str) {
        self.programs.lock().unwrap().insert(0, spawn(&self.directory, line));
    }
}

/// Returns a kubeconfig for the same cluster with someone else's token.
pub fn kubeconfig_like(model: &Path, token: &str) -> Value {
    let mut kubeconfig: Value = serde_json::from_slice(&fs::read(model).unwrap()).unwrap();
    kubeconfig["users"][0]["user"]["token"] = token.into();
    kubeconfig
}

/// Has a kubeconfig reach its server by way of a relay.
pub fn lead_through(kubeconfig: &mut Value, relay: SocketAddr) {
    let cluster = &mut kubeconfig["clusters"][0]["cluster"];
    let server: SocketAddr =
        cluster["server"].as_str().unwrap().trim_start_matches("https://").parse().unwrap();
    cluster["tls-server-name"] = server.ip().to_string().into();
    cluster["server"] = format!("https://{relay}").into();
}

/// Starts a program in a session of its own, so that Ctrl-C leaves the order of ending to the owner.
/// Linux also shares the CPU out by session. Every local instance has one, so a test that starts many
/// would starve an API server that had only a part of the tests' share.
fn spawn(directory: &Path, line: &str) -> Running {
    let words: Vec<&str> = line.split_whitespace().collect();
    let name = words[0];
    let log = File::create(directory.join(format!("{name}.log"))).unwrap();
    let mut command = Command::new("setsid");
    command.args(words).current_dir(directory);
    Running::spawn(command.stdout(log.try_clone().unwrap()).stderr(log))
}
