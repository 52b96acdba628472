//! This follows the guide to notebooks, with JupyterLab in a real browser.

use rouse_testkit::eventually;
use rouse_testkit::process::program;
use serde_json::json;

use super::example_with;
use crate::browser::Browser;
use crate::{now, site};

/// With these JupyterLab can be driven by a script, and asks nothing of any other site.
const FOR_TESTS: [&str; 4] = [
    "--allow-root",
    "--LabApp.expose_app_in_browser=True",
    "--LabApp.extension_manager=readonly",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
];

#[test]
fn jupyterlab_stays_awake_while_a_cell_computes_and_then_sleeps_under_its_open_tab() {
    let Some(chromium) = program("jupyter").and(program("chromium")) else { return };
    let site = site();
    let changes = [
        // This has to be longer than the ten seconds between a tab's polls, as the guide's is.
        ("\"30m\"", "12"),
        ("[services.jupyter]\n", "server.access_log = \"access.log\"\n[services.jupyter]\n"),
        // Other tests may leave the cell little of the machine.
        ("= 200", "= 50"),
        ("secrets.", &format!("env.HOME = {:?}\nargs = {FOR_TESTS:?}\nsecrets.", site.path(""))),
    ];
    site.write("rouse.toml", example_with("notebooks/rouse.toml", &changes));
    site.write("secrets/jupyter-token", "token");
    site.write("computing", "");
    let _up = site.up();
    let url = format!("http://jupyter.lab.localhost:{}/lab?token=token", site.listen.port());
    let mut browser = Browser::open(&chromium, &site, &url);
    eventually("JupyterLab has loaded", || browser.evaluate("!!window.jupyterapp") == true);
    let code =
        json!("import os\nopen('begun', 'w').close()\nwhile os.path.exists('computing'): pass");
    browser.evaluate(&format!(
        "jupyterapp.serviceManager.kernels.startNew().then((kernel) => void kernel.requestExecute({{ code: {code} }}))"
    ));
    eventually("the cell runs", || site.path("begun").exists());

    let wakes = || site.metric("rouse_wakes_total", &[]);
    let (began, wakes_before) = (now(), wakes());
    eventually("the idle period has long passed", || now() > began + 15.0);
    assert_eq!(site.status("lab/jupyter")["state"], "Running");
    std::fs::remove_file(site.path("computing")).unwrap();
    site.await_state("lab/jupyter", "Sleeping");
    eventually("the tab has polled the sleeping service", || {
        let log = site.read("access.log");
        ["/api/kernels", "/lab/api/workspaces"]
            .iter()
            .all(|path| log.contains(&format!(r#""path":"{path}","status":503"#)))
    });
    assert_eq!(
        (site.status("lab/jupyter")["state"].take(), wakes()),
        ("Sleeping".into(), wakes_before)
    );
}
