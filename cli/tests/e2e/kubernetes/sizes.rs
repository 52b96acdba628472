//! These tests cover who decides how many replicas a workload has while it is awake.

use rouse_testkit::eventually;
use serde_json::json;

use super::{Workload, site};
use crate::under_load;

#[test]
fn a_workload_keeps_its_size_while_awake_wakes_to_it_and_follows_its_owners_change() {
    let Some(site) = site() else { return };
    let annotations = json!({ "rouse/idle-seconds": "3", "rouse/hosts": "api.test" });
    let api = Workload::new(&site, "Deployment", "api", 3).opting_in(annotations);
    api.apply();
    api.await_ready(3);
    let _up = site.up();
    site.await_ready(&api.id(), 3);
    let request = || site.get_host("api.test").status;
    let statuses = under_load(1, request, || {
        api.await_status("Running");
        assert_eq!(
            (api.annotation("rouse/found-replicas").as_str(), api.app.count("term")),
            ("3", 0)
        );
    });
    assert!(statuses.iter().all(|status| *status == 200));

    api.await_sleep();
    under_load(1, request, || {
        api.await_ready(3);
        api.kubectl("scale", "--replicas 2");
        eventually("the new count is recorded", || api.annotation("rouse/found-replicas") == "2");
    });
    api.await_sleep();
    assert_eq!((request(), api.spec()["replicas"].take()), (200, 2.into()));
}

/// The real controller runs the HPA, which raises any count above zero to its minimum.
#[test]
fn beside_an_hpa_rouse_only_goes_between_zero_and_awake() {
    let Some(site) = site() else { return };
    let annotations =
        json!({ "rouse/idle-seconds": "3", "rouse/hosts": "api.test", "rouse/max-replicas": "1" });
    let mut api = Workload::new(&site, "Deployment", "api", 2).opting_in(annotations);
    api.container()["resources"] = json!({ "requests": { "cpu": "10" } });
    api.apply();
    api.kubectl("autoscale", "--min 2 --max 5 --cpu-percent 90");
    api.await_ready(2);
    let _up = site.up();
    api.await_sleep();

    let statuses = under_load(
        1,
        || site.get_host("api.test").status,
        || {
            api.await_ready(2);
            let autoscaler = api.namesake("horizontalpodautoscalers");
            api.cluster().patch(&autoscaler, &json!({ "spec": { "minReplicas": 4 } }));
            api.await_ready(4);
            site.await_ready(&api.id(), 4);
            assert_eq!((api.app.count("start"), api.app.count("term")), (6, 2));
        },
    );
    assert!(statuses.iter().all(|status| *status == 200));
    api.await_sleep();
    assert_eq!(site.installation().scalings(), 3);
}
