//! These tests cover what kubelets, registries and nodes really do to a wake.

use rouse_testkit::{Site, eventually};
use serde_json::{Value, json};

use super::{Workload, await_status, site};
use crate::under_load;

/// Returns a sleeping workload that has opted in, with its name as its host.
fn sleeper<'a>(site: &'a Site, name: &str) -> Workload<'a> {
    Workload::new(site, "Deployment", name, 0)
        .opting_in(json!({ "rouse/hosts": format!("{name}.test") }))
}

fn own_image(site: &Site, name: &str) -> String {
    format!("example/{}-{name}:latest", site.installation().namespace)
}

#[test]
fn a_pod_in_the_kubelets_back_off_is_replaced_and_kubectl_shows_why_it_failed() {
    let Some(site) = site() else { return };
    let api = sleeper(&site, "api");
    api.app.set("fail");
    api.apply();
    let _up = site.up();
    site.await_state(&api.id(), "Sleeping");
    assert_eq!(site.get_host("api.test").status, 503);
    api.await_event("WakeFailed", "exited with status 3");
    api.await_status("exited with status 3");

    api.app.clear("fail");
    site.run(&format!("wake {}", api.id()));
    eventually("it answers", || site.get_host("api.test").status == 200);
    // A kubelet restarts a container once at once. Any later start in the same pod would have waited for it.
    let pods = api.pods();
    assert!(
        pods.iter()
            .all(|pod| pod["status"]["containerStatuses"][0]["restartCount"].as_u64() < Some(2))
    );
}

#[test]
fn a_pull_that_fails_once_only_delays_a_request() {
    let Some(site) = site() else { return };
    let mut api = sleeper(&site, "api");
    let image = own_image(&site, "api");
    api.container()["image"] = image.as_str().into();
    api.cluster().change_image(&image, |image| image.failing_pulls = 1);
    api.apply();
    let _up = site.up();
    site.await_state(&api.id(), "Sleeping");
    assert_eq!(site.get_host("api.test").status, 200);
    api.await_event("WakeDelayed", "i/o timeout");
}

#[test]
fn a_service_wakes_with_the_digest_that_was_proven_though_its_tag_has_moved_and_the_registry_is_down()
 {
    let Some(site) = site() else { return };
    let mut app = site.app("api");
    let image = own_image(&site, "api");
    app.platform_keys = format!("image = {image:?}\n");
    site.configure(&app.service("", ""));
    let up = site.up();
    let digest = || site.get(&app, "/").json()["env"]["IMAGE_DIGEST"].take();
    let proven = digest();
    site.put_to_sleep("api");
    let installation = site.installation();
    eventually("the digest is pinned", || {
        json!(installation.list("deployments")).to_string().contains(proven.as_str().unwrap())
    });

    installation
        .cluster
        .change_image(&image, |image| (image.revision, image.failing_pulls) = (1, u32::MAX));
    up.stop();
    let _up = site.up();
    assert_eq!(digest(), proven);

    installation.cluster.change_image(&image, |image| image.failing_pulls = 0);
    site.configure(&app.service("restart_nonce = \"2\"", ""));
    eventually("a new release takes the tag anew", || digest() != proven);
}

#[test]
fn each_cause_of_a_failed_wake_is_named_in_the_status_and_in_an_event() {
    let Some(site) = site() else { return };
    let [mut command, mut slow, mut port] =
        ["command", "slow", "port"].map(|name| sleeper(&site, name));
    command.container()["command"] = json!(["/no/such/program"]);
    let image = own_image(&site, "slow");
    slow.container()["image"] = image.as_str().into();
    slow.manifest["metadata"]["annotations"]["rouse/startup-timeout-seconds"] = "5".into();
    slow.cluster().change_image(&image, |image| image.is_slow = true);
    port.manifest["metadata"]["annotations"]["rouse/port"] = "http".into();
    for workload in [&command, &slow, &port] {
        workload.apply();
    }
    let _up = site.up();
    port.await_event("SettingsRefused", "its pods declare no port named http");
    for (workload, cause) in
        [(&command, "cannot run its command (StartError)"), (&slow, "is still pulling its image")]
    {
        site.await_state(&workload.id(), "Sleeping");
        assert!(site.get_host(&format!("{}.test", workload.name())).status >= 503);
        await_status(&site, cause);
        workload.await_status(cause);
        workload.await_event("WakeFailed", cause);
    }
    assert!(!site.rouse("status").contains("$HOST"));
    slow.cluster().change_image(&image, |image| image.is_slow = false);
}

#[test]
fn a_readiness_path_that_redirects_is_judged_by_where_it_leads_as_the_kubelet_does() {
    let Some(site) = site() else { return };
    let mut api = sleeper(&site, "api");
    api.container()["readinessProbe"]["httpGet"]["path"] = "/redirect?to=/healthz".into();
    api.app.set("sick");
    api.apply();
    let _up = site.up();
    site.await_state(&api.id(), "Sleeping");
    let mut client = site.connect();
    client.send(rouse_testkit::http::head("GET", "api.test", "/", ""));
    await_status(&site, "500");
    site.await_held(1);
    assert!(api.object()["status"]["readyReplicas"].is_null());
    api.app.clear("sick");
    assert_eq!(client.response().status, 200);
    api.await_ready(1);
}

#[test]
fn a_ready_pod_that_answers_no_packet_leaves_routing_is_named_and_comes_back() {
    let Some(site) = site() else { return };
    let installation = site.installation();
    let Some(()) = installation.cluster.connect_namespace(&installation.shop, false) else {
        return;
    };
    let mut api = sleeper(&site, "api");
    api.manifest["spec"]["replicas"] = 2.into();
    api.manifest["metadata"]["annotations"]["rouse/startup-timeout-seconds"] = "10".into();
    api.container()["readinessProbe"].take();
    api.set_variable("HTTP_10", "1");
    api.apply();
    api.await_ready(2);
    let _up = site.up();
    site.await_ready(&api.id(), 2);

    let pods = api.pods();
    installation.cluster.set_cut_off(&pods[0], true);
    let statuses =
        under_load(2, || site.get_host("api.test").status, || site.await_ready(&api.id(), 1));
    assert!(statuses.iter().all(|status| *status == 200), "{statuses:?}");

    installation.cluster.set_cut_off(&pods[1], true);
    assert_eq!(site.get_host("api.test").status, 504);
    await_status(&site, "a network policy may keep the gateway out");
    api.await_event("WakeFailed", "a network policy may keep the gateway out");
    for pod in &pods {
        installation.cluster.set_cut_off(pod, false);
    }
    site.await_ready(&api.id(), 2);
    let uids =
        |pods: &[Value]| pods.iter().map(|pod| pod["metadata"]["uid"].clone()).collect::<Vec<_>>();
    assert_eq!(uids(&api.pods()), uids(&pods));
}
