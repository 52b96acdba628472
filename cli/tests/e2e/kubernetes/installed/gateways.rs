//! These tests cover two gateways behind one Service.

use rouse_testkit::eventually;
use rouse_testkit::http::{Connection, head};
use serde_json::json;

use super::{Release, await_gateways, call, http_port};
use crate::under_load;

#[test]
fn killing_either_gateway_loses_only_the_connections_that_it_had() {
    let Some(release) = Release::new(json!({ "replicaCount": 2 })) else { return };
    let [mut warm, cold] = ["warm", "cold"].map(|name| release.deployment(name, 1));
    warm.manifest["metadata"]["annotations"] = json!({});
    let [warm_service, cold_service] = [&warm, &cold].map(|workload| {
        workload.create_with_service(http_port());
        workload.address("http")
    });
    cold.app.await_count("start", 1);
    for (round, kills_owner) in [false, true].into_iter().enumerate() {
        cold.await_sleep();
        for service in [&warm_service, &cold_service] {
            await_gateways(service, 2);
        }
        let owner = release.installation().list("leases").remove(0).to_string();
        let address_of =
            |pod: &serde_json::Value| pod["status"]["podIP"].as_str().unwrap().to_owned();
        let is_owner = |pod: &_| owner.contains(&format!("{}:9084", address_of(pod)));
        let victim =
            release.gateways().into_iter().find(|pod| is_owner(pod) == kills_owner).unwrap();
        let mut endpoints = warm_service.endpoints();
        endpoints.sort_by_key(|endpoint| endpoint.ip().to_string() != address_of(&victim));

        warm.app.set("busy");
        let before = warm.app.count("request");
        let [mut lost, mut kept] = [0, 1].map(|index| Connection::open(endpoints[index]));
        for connection in [&mut lost, &mut kept] {
            connection.send(head("GET", "warm", "/?while=busy", ""));
        }
        warm.app.await_count("request", before + 2);
        let ask_survivor = || {
            Connection::open(endpoints[1])
                .send(head("GET", "warm", "/?sleep=0.05", ""))
                .response()
                .status
        };
        let statuses = under_load(1, ask_survivor, || {
            let name = victim["metadata"]["name"].as_str().unwrap();
            release.cluster().kill(&victim);
            release.installation().kubectl(&format!("delete pod {name} --force --grace-period 0"));
            eventually("the Services no longer lead to it", || {
                let all = [warm_service.endpoints(), cold_service.endpoints()].concat();
                all.iter().all(|endpoint| endpoint.ip() != endpoints[0].ip())
            });
            assert!(call(&cold_service, "/").was_held());
        });
        assert!(statuses.iter().all(|status| *status == 200), "{statuses:?}");
        warm.app.clear("busy");
        assert!(lost.try_response().is_err());
        assert_eq!(kept.response().status, 200);
        assert_eq!((warm.app.count("start"), cold.app.count("start")), (1, round + 2));
    }
}

#[test]
fn a_rollout_of_the_gateways_loses_no_request_to_a_service() {
    let Some(release) = Release::new(json!({})) else { return };
    let mut web = release.deployment("web", 1);
    web.manifest["metadata"]["annotations"] = json!({});
    web.create_with_service(http_port());
    let service = web.address("http");
    await_gateways(&service, 1);
    let old = release.gateways().remove(0)["metadata"]["uid"].take();
    let statuses = under_load(
        2,
        || call(&service, "/?sleep=0.05").status,
        || {
            release.installation().kubectl("rollout restart deployment/rouse");
            eventually("the old gateway has gone", || {
                release.gateways().iter().all(|pod| pod["metadata"]["uid"] != old)
            });
        },
    );
    assert!(statuses.iter().all(|status| *status == 200), "{statuses:?}");
    assert_eq!(web.app.count("start"), 1);
}
