//! These tests cover what an application file becomes.

use rouse_testkit::{Site, eventually};
use serde_json::{Value, json};

use super::OWNED;
use super::{await_status, site};

fn rendered(site: &Site) -> Vec<Value> {
    serde_json::from_str::<Value>(&site.rouse("render --output json")).unwrap()["items"]
        .as_array()
        .unwrap()
        .clone()
}

#[test]
fn every_key_reaches_a_pod_that_the_restricted_standard_admits_and_render_prints_the_same() {
    let Some(site) = site() else { return };
    let mut app = site.app("api");
    // Only a tag is pinned, which `rouse render` cannot know of.
    app.platform_keys = format!("image = \"unused@sha256:{}\"\n", "0".repeat(64));
    let installation = site.installation();
    installation
        .kubectl("create secret generic db --from-literal value=hush --from-literal tls.key=pem");
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let keys = format!(
        r#"port = 9000
        args = ["/etc/app/a.json", "/etc/app/key", "$(PORT) $(MODE) $$(PORT) $$ $(date)"]
        env = {{ MODE = "no: yes\n$$", URL = "db://$(TOKEN)@$(MODE)", ON = "on" }}
        secrets = {{ TOKEN = {{ ref = "db" }} }}
        files.a = {{ mount_path = "/etc/app/a.json", content = "{{}} \n\n", mode = 288 }}
        files.b = {{ mount_path = "/etc/app/key", secret = "db/tls.key" }}
        size = "medium"
        resources = {{ memory_limit = "1Gi" }}
        node_name = "two"
        architecture = "{architecture}"
        healthcheck = "/healthz"
        working_dir = "/srv"
        run_as_user = 1000
        run_as_group = 2000
        read_only_root_filesystem = true
        termination_grace_seconds = 7
        registry_credential = "pull""#
    );
    site.configure(&app.service(&keys, "[kubernetes]\ngateway_addresses = [\"10.1.2.3\"]"));
    let _up = site.up();
    let seen = site.get(&app, "/").json();
    let file =
        |index: usize| std::fs::read_to_string(seen["argv"][index].as_str().unwrap()).unwrap();
    assert_eq!([file(0), file(1)], ["{} \n\n", "pem"]);
    assert_eq!(seen["argv"][2], "9000 no: yes\n$$ $(PORT) $$ $(date)");
    assert_eq!(seen["env"]["URL"], "db://hush@$(MODE)");

    let pod = installation.list("pods").remove(0)["spec"].take();
    let container = &pod["containers"][0];
    let resources = json!({ "requests": { "cpu": "300m", "memory": "308Mi" }, "limits": { "cpu": "1200m", "memory": "1Gi" } });
    assert_eq!((&container["resources"], &container["workingDir"]), (&resources, &"/srv".into()));
    assert_eq!(container["readinessProbe"]["httpGet"]["path"], "/healthz");
    assert_eq!(container["securityContext"]["readOnlyRootFilesystem"], true);
    assert_eq!(
        ["runAsUser", "runAsGroup", "fsGroup"].map(|key| &pod["securityContext"][key]),
        [1000, 2000, 2000]
    );
    assert_eq!(
        (&pod["nodeName"], &pod["nodeSelector"]["kubernetes.io/arch"]),
        (&"two".into(), &architecture.into())
    );
    assert_eq!(
        (&pod["imagePullSecrets"][0]["name"], &pod["terminationGracePeriodSeconds"]),
        (&"pull".into(), &7.into())
    );
    assert_eq!(pod["volumes"][0]["configMap"]["items"][0]["mode"], 288);

    let policy =
        installation.list("networkpolicies --selector rouse/service=api").remove(0)["spec"].take();
    let gateway = installation.list("deployments --selector rouse/gateway").remove(0);
    let peers = json!([
        { "namespaceSelector": { "matchLabels": { "kubernetes.io/metadata.name": installation.namespace } }, "podSelector": gateway["spec"]["selector"] },
        { "ipBlock": { "cidr": "10.1.2.3/32" } },
    ]);
    assert_eq!(
        policy["ingress"],
        json!([{ "from": peers, "ports": [{ "port": 9000, "protocol": "TCP" }] }])
    );
    let live = installation.list(&format!("{OWNED},rouse/release --show-managed-fields"));
    assert!(
        live.iter().all(|object| object["metadata"]["managedFields"][0]["operation"] == "Apply")
    );
    assert!(
        live.iter().any(|object| object["immutable"] == true)
            && !json!(installation.list(OWNED)).to_string().contains("hush")
    );

    // With the count at zero again, the YAML is exactly what is in the cluster.
    site.rouse("sleep api");
    let yaml = site.rouse("render");
    assert_eq!((yaml.matches("\nkind: ").count(), live.len()), (3, 3));
    assert_eq!(
        installation.cluster.kubectl(
            "diff --server-side --field-manager rouse --force-conflicts --filename -",
            &yaml
        ),
        ""
    );
}

#[test]
fn a_wake_is_one_write_and_an_event_and_a_restart_writes_nothing() {
    let Some(platform) = crate::Platform::kubernetes() else { return };
    let (site, app, up) = platform.cold("", "");
    let installation = site.installation();
    let await_events = |reason: &str, count: usize| {
        eventually(reason, || {
            installation.list(&format!("events --field-selector reason={reason}")).len() == count
        });
    };
    await_events("HTTPIdleSleep", 1);
    super::await_pinned_image(&site);
    let before = installation.writes_but_history().len();
    assert!(site.get(&app, "/").was_held());
    await_events("HTTPIdleWake", 2);
    up.stop();
    let _up = site.up();
    assert!(!site.get(&app, "/").was_held());
    site.rouse("sleep api");
    await_events("HTTPIdleSleep", 2);
    assert_eq!(
        installation.writes_but_history()[before..],
        ["patch deployments/scale", "create events"].repeat(2)
    );
}

#[test]
fn old_releases_and_removed_services_are_cleaned_up_even_if_rouse_was_down_and_a_lost_policy_returns()
 {
    let Some(site) = site() else { return };
    let installation = site.installation();
    let [api, web] = ["api", "web"].map(|name| site.app(name));
    let with_file = |text: &str| format!("files.a = {{ mount_path = \"/a\", content = {text:?} }}");
    let await_objects = || {
        let names = |objects: Vec<Value>| {
            let mut names: Vec<String> = objects
                .iter()
                .map(|object| format!("{} {}", object["kind"], object["metadata"]["name"]))
                .collect();
            names.sort();
            names
        };
        let expected = names(rendered(&site));
        eventually("only what is rendered exists", || {
            names(installation.list(&format!("{OWNED},rouse/release"))) == expected
        });
    };
    site.configure(&(api.service(&with_file("1"), "") + &web.service("", "")));
    let up = site.up();
    assert_eq!([&api, &web].map(|app| site.get(app, "/").status), [200; 2]);
    site.configure(&(api.service(&with_file("2"), "probation_seconds = 1") + &web.service("", "")));
    await_objects();
    installation.kubectl("delete networkpolicies --selector rouse/service=api --wait=false");
    await_objects();

    assert_eq!((up.stop().code(), web.count("term")), (Some(0), 0));
    site.configure(&api.service(&with_file("2"), ""));
    let _up = site.up();
    await_objects();
    assert_eq!((web.count("term"), api.count("start")), (1, 2));
    site.configure("schema_version = 1");
    eventually("nothing is left", || installation.list(&format!("pods,{OWNED}")).is_empty());
    assert_eq!(
        installation.list("deployments,configmaps,networkpolicies --selector rouse/gateway").len(),
        3
    );
}

#[test]
fn an_object_that_has_the_name_but_is_not_rouses_is_neither_changed_nor_deleted() {
    let Some(site) = site() else { return };
    let app = site.app("api");
    let installation = site.installation();
    site.configure(&app.service("", ""));
    let mut stranger = rendered(&site).pop().unwrap();
    stranger["metadata"]["labels"] = json!({ "team": "other" });
    stranger["spec"]["replicas"] = 1.into();
    installation.cluster.apply(&stranger);
    let _up = site.up();
    await_status(&site, "exists and is not Rouse's");
    site.get(&app, "/").assert_refusal(503, "unavailable");

    site.configure("schema_version = 1");
    eventually("what Rouse made is gone", || installation.list(OWNED).is_empty());
    assert_eq!(
        installation.list("deployments --selector team=other")[0]["metadata"]["generation"],
        1
    );
    assert!(!installation.writes().iter().any(|write| write.contains("deployments")));
}

#[test]
fn damaged_state_is_done_without_and_that_of_a_later_release_is_refused() {
    let Some(platform) = crate::Platform::kubernetes() else { return };
    let (site, app, up) = platform.warm("", "");
    up.stop();
    let installation = site.installation();
    let store = |text: &str| {
        let mut state = installation.list("configmaps --selector rouse/state").remove(0);
        state["data"]["state.json"] = text.into();
        installation.cluster.kubectl("replace --filename -", &state.to_string());
    };
    store(r#"{"version": 2}"#);
    let outcome = site.run("up");
    assert!(
        outcome.code == 1 && outcome.stderr.contains("a later release of Rouse wrote"),
        "{outcome:?}"
    );
    store(r#"{"version": 1, "mem"#);
    let _up = site.up();
    assert_eq!(site.get(&app, "/").pid(), app.pids()[0]);
    eventually("it is written again", || {
        json!(installation.list("configmaps --selector rouse/state")).to_string().contains("good")
    });
}

#[test]
fn logs_follows_each_pod_that_a_service_comes_to_have() {
    let Some(platform) = crate::Platform::kubernetes() else { return };
    let (site, app, _up) = platform.warm("", "");
    site.get(&app, "/print?text=one");
    site.get(&app, "/print?text=two");
    assert_eq!(site.rouse("logs api"), "one\ntwo\n");
    assert_eq!(site.rouse("logs api --tail 1 --output json"), "{\"line\":\"two\"}\n");
    site.rouse("sleep api");
    assert!(site.run("logs api").stderr.contains("has no pods"));

    let _following = site.spawn(&mut site.command("logs api --follow"));
    for text in ["three", "four"] {
        site.get(&app, &format!("/print?text={text}"));
        eventually(text, || site.read("stdout").ends_with(&format!("{text}\n")));
        site.rouse("sleep api");
    }
    assert!(site.read("stdout").ends_with("\nthree\nfour\n"));
}
