//! These tests cover an API server that refuses, or has another owner.

use rouse_testkit::process::Signal;
use rouse_testkit::{eventually, http};

use super::{Workload, await_status, site};
use crate::{Platform, now};

#[test]
fn a_403_names_the_verb_and_the_resource_and_affects_only_what_needs_them() {
    let Some(site) = super::confined_site() else { return };
    let installation = site.installation();
    let workload = Workload::new(&site, "Deployment", "api", 0);
    let own = site.app("own");
    workload.apply();
    let role = installation.list(&format!("roles --namespace {}", installation.shop)).remove(0);
    let grant = |keep: fn(&str) -> bool| {
        let mut role = role.clone();
        role["metadata"]["resourceVersion"].take();
        role["rules"]
            .as_array_mut()
            .unwrap()
            .retain(|rule| keep(rule["resources"][0].as_str().unwrap()));
        installation.cluster.kubectl("replace --filename -", &role.to_string());
    };
    grant(|resource| resource != "pods" && resource != "deployments/scale");
    site.configure(&(workload.service("") + &own.service("", "")));
    let _up = site.up();
    await_status(&site, &format!("Rouse may not list pods in the namespace {}", installation.shop));
    site.get(&workload.app, "/").assert_refusal(503, "start_failed");
    assert_eq!(site.get(&own, "/").status, 200);

    grant(|resource| resource != "deployments/scale");
    await_status(
        &site,
        "the verb \"patch\" on the resource \"deployments/scale\" of the API group \"apps\"",
    );
    grant(|_| true);
    eventually("it answers", || site.get(&workload.app, "/").status == 200);
}

#[test]
fn a_wake_that_meets_a_conflict_or_a_429_is_tried_again_with_pauses() {
    let Some(platform) = Platform::kubernetes() else { return };
    let (site, app, _up) = platform.cold("", "");
    let installation = site.installation();
    let refusals = |code| {
        installation.calls().iter().filter(|call| call["responseStatus"]["code"] == code).count()
    };
    for (code, words, least_pause) in
        [(409, "not now", 0.03), (429, "asks Rouse to slow down", 1.0)]
    {
        installation.refuse("rouse", "deployments/scale", Some(code));
        let began = now();
        let mut held = site.begin(&app, "/");
        await_status(&site, words);
        eventually("it has tried again", || refusals(code) >= 3);
        installation.refuse("rouse", "deployments/scale", None);
        assert_eq!(held.response().status, 200);
        assert!(refusals(code) as f64 <= 1.0 + (now() - began) / least_pause);
        site.rouse("sleep api");
    }
}

#[test]
fn a_second_controller_waits_and_the_first_writes_nothing_once_its_lease_has_run_out() {
    let Some(first) = site() else { return };
    let installation = first.installation();
    let second = crate::site().on(installation.clone());
    let app = first.app("api");
    for site in &[&first, &second] {
        site.configure(&app.service("", "idle_seconds = 3600"));
    }
    let [mut owner, _proxy] =
        ["controller", "proxy"].map(|role| first.spawn(&mut first.command(role)));
    first.put_to_sleep("api");
    super::await_pinned_image(&first);
    let up = second.spawn(&mut second.command("up"));
    await_status(&second, "holds the Lease");
    assert_eq!(http::get(second.admin_listen, "/readyz").unwrap().status, 503);

    // The paused owner does not learn that it has been replaced until it has a wake to write.
    owner.signal(Signal::STOP);
    let _held = first.begin(&app, "/");
    second.await_state("api", "Sleeping");
    let writes = installation.writes();
    owner.signal(Signal::CONT);
    assert_eq!(owner.exit_status().code(), Some(1));
    first.await_log("has stopped writing");
    assert_eq!(installation.writes(), writes);
    assert!(second.get(&app, "/").was_held());

    assert_eq!(up.stop().code(), Some(0));
    assert_eq!(installation.list("leases")[0]["spec"]["holderIdentity"], "");
}

#[test]
fn without_credentials_the_controller_says_where_it_looks_for_them() {
    let site = crate::site();
    site.configure("[server]\nplatform = \"kubernetes\"");
    let mut command = site.command("controller");
    command.env("KUBECONFIG", site.path("absent")).env_remove("KUBERNETES_SERVICE_HOST");
    assert_eq!(site.spawn(&mut command).exit_status().code(), Some(1));
    assert!(site.read("log").contains("set KUBECONFIG"));
}
