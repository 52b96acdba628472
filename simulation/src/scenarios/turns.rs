//! These tests cover services that compete for a turn to start.

use std::time::Duration;

use rouse_controller::api::State;
use tokio::time::sleep;

use super::services::service;
use super::{Site, for_each_seed};
use crate::gateway::PendingResponse;

/// A simulated program starts within half a second, and the link and the platform add their own delays.
const PROMPT_SECONDS: f64 = 2.0;

/// Returns `healthy`, and `count` others that are named `other0` and so on.
fn services(count: usize, serverless: &str) -> String {
    let others = (0..count).map(|number| service(&format!("other{number}"), "", serverless));
    others.chain([service("healthy", "", "")]).collect()
}

/// Makes two in three of the others hang while starting, and the rest exit.
fn break_others(site: &Site, count: usize) {
    for number in 0..count {
        let fault = if number % 3 == 2 { "fail" } else { "hold" };
        site.set(&format!("{fault}-other{number}"));
    }
}

/// Wakes `healthy` at moments that are spread over several rounds of the others' attempts.
async fn assert_wakes_are_prompt(site: &Site) {
    for _ in 0..6 {
        let sent = site.now();
        assert!(site.get("healthy").await.was_held());
        let took = site.now() - sent;
        assert!(took < PROMPT_SECONDS, "the wake took {took} s");
        site.put_to_sleep("healthy").await;
        sleep(Duration::from_millis(fastrand::u64(..50_000))).await;
    }
}

#[test]
fn proofs_and_minimums_that_hang_or_fail_never_delay_a_wake_however_many_they_are() {
    for (count, serverless) in
        [(2, ""), (3, "min_replicas = 1"), (40, ""), (40, "min_replicas = 1")]
    {
        for_each_seed(&services(0, ""), async |site| {
            site.put_to_sleep("healthy").await;
            break_others(&site, count);
            site.0.reload(&services(count, serverless));
            site.await_count("other0", "start", 1).await;
            assert_wakes_are_prompt(&site).await;
        });
    }
}

#[test]
fn wakes_that_hang_or_fail_delay_no_other_once_their_callers_have_left() {
    for count in [2, 12] {
        for_each_seed(&services(count, ""), async |site| {
            let others: Vec<String> = (0..count).map(|number| format!("other{number}")).collect();
            for name in others.iter().map(String::as_str).chain(["healthy"]) {
                site.put_to_sleep(name).await;
            }
            break_others(&site, count);
            let callers: Vec<PendingResponse> =
                others.iter().map(|name| site.begin(name, "/")).collect();
            sleep(Duration::from_secs(3)).await;
            drop(callers);
            site.await_held(0).await;
            assert_wakes_are_prompt(&site).await;
        });
    }
}

#[test]
fn wakes_that_callers_wait_for_keep_to_max_starts() {
    for_each_seed(&services(2, ""), async |site| {
        for name in ["other0", "other1", "healthy"] {
            site.put_to_sleep(name).await;
        }
        break_others(&site, 2);
        let first = site.begin("other0", "/");
        let _second = site.begin("other1", "/");
        for name in ["other0", "other1"] {
            site.await_count(name, "start", 2).await;
        }
        let third = site.begin("healthy", "/");
        sleep(Duration::from_secs(20)).await;
        assert_eq!(site.count("healthy", "start"), 1);

        site.clear("hold-other0");
        assert!(first.response().await.was_held() && third.response().await.was_held());
    });
}

#[test]
fn services_that_cannot_start_read_failed_at_every_moment_until_they_are_mended() {
    for_each_seed(&services(0, ""), async |site| {
        break_others(&site, 3);
        site.0.reload(&services(3, ""));
        sleep(Duration::from_secs(75)).await;
        for _ in 0..400 {
            for name in ["other0", "other1", "other2"] {
                let status = site.status(name).await;
                assert_eq!(status.state, State::Failed, "{name}: {}", status.reason);
            }
            sleep(Duration::from_millis(700)).await;
        }
        site.clear("fail-other2");
        site.await_state("other2", State::Sleeping).await;
    });
}
