//! These tests cover a pool in too little room.

use rouse_testkit::eventually;
use rouse_testkit::process::is_alive;
use serde_json::json;

use super::{Pool, checked};
use crate::Platform;

on_every_platform!(a_tenant_that_fills_its_pools_room_makes_way_for_another_and_a_third_is_refused);

fn a_tenant_that_fills_its_pools_room_makes_way_for_another_and_a_third_is_refused(
    platform: &Platform,
) {
    let pool =
        Pool::new(platform, 0, "max_concurrency = 1\nqueue_depth = 9\n[capacity]\ncpu = \"240m\"");
    let site = &pool.site;
    let app = &pool.app;
    if !pool.has_local_pool {
        site.installation().create_quota(&pool.namespace, "room", "pods=2");
    }
    pool.release(1, 1, "1");
    let _up = site.up();
    eventually("the pool has its ceiling", || site.metric("rouse_instance_ceiling", &[]) == 2.0);
    app.set("first");
    app.set("later");
    let greedy = pool.function("greedy", json!({ "scale": { "max_instances": 9 } }));
    let mut first = [(); 2].map(|()| site.call(&greedy, "GET", "/?while=first"));
    app.await_count("request", 2);
    let mut later =
        [site.call(&greedy, "GET", "/?while=later"), pool.begin("modest", "/?while=later")];
    eventually("an instance is draining", || site.metric("rouse_instances", &["draining"]) == 1.0);
    app.clear("first");
    for client in &mut first {
        checked("greedy", &client.response());
    }
    eventually("the drained instance has gone", || {
        app.pids().into_iter().any(|pid| !is_alive(pid))
    });
    app.await_count("request", 4);

    pool.begin("third", "/").response().assert_refusal(503, "no_capacity");
    app.clear("later");
    for (client, tenant) in later.iter_mut().zip(["greedy", "modest"]) {
        checked(tenant, &client.response());
    }
    assert_eq!(pool.assignments(), ["greedy", "greedy", "modest"]);
}
