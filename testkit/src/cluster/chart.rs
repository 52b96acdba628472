//! This is Rouse's chart, and Helm.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Output};

use parking_lot::Mutex;
use serde_json::Value;

pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/chart");

/// Runs `helm COMMAND rouse CHART` with these values.
pub fn helm(command: &str, namespace: &str, values: &str, kubeconfig: &Path) -> Output {
    helm_with(Path::new(CHART), command, namespace, values, kubeconfig)
}

/// Does the same with another copy of the chart. `uninstall` takes neither that nor values.
pub fn helm_with(
    chart: &Path,
    command: &str,
    namespace: &str,
    values: &str,
    kubeconfig: &Path,
) -> Output {
    let home = tempfile::tempdir().unwrap();
    std::fs::write(home.path().join("values.json"), values).unwrap();
    let mut helm = Command::new("helm");
    helm.args(command.split_whitespace());
    helm.args(["rouse", "--namespace", namespace]);
    if !command.starts_with("uninstall") {
        helm.arg(chart).args(["--values", "values.json"]);
    }
    helm.current_dir(&home).env("HOME", home.path()).env("KUBECONFIG", kubeconfig);
    helm.output().unwrap()
}

/// Returns the objects that Helm would install. It is run once for each set of values, since most tests
/// differ only in their namespace.
pub fn render(namespace: &str, values: &Value, kubeconfig: &Path) -> Vec<Value> {
    const PLACEHOLDER: &str = "placeholder-namespace";
    static RENDERED: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());

    let mut rendered = RENDERED.lock();
    let values = values.to_string().replace(namespace, PLACEHOLDER);
    let objects = rendered.entry(values).or_insert_with_key(|values| {
        let output = helm("template", PLACEHOLDER, values, kubeconfig);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let yaml = String::from_utf8(output.stdout).unwrap();
        Value::from(serde_saphyr::from_multiple::<Value>(&yaml).unwrap()).to_string()
    });
    serde_json::from_str(&objects.replace(PLACEHOLDER, namespace)).unwrap()
}
