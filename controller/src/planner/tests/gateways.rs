//! These tests cover how several gateways share one service.

use std::time::Duration;

use fastrand::Rng;
use rouse_shared::link::ABSENCE;
use rouse_shared::name::ProxyId;

use super::cluster::{Cluster, Gateway, MOMENT};
use super::world::id;
use crate::planner::{Command, Event};

#[test]
fn a_gateway_borrows_what_the_others_do_not_need_and_gives_it_back_as_its_requests_end() {
    let mut cluster = Cluster::new(2, 8, "");
    cluster.arrive(0, 20);
    cluster.wait(MOMENT);
    assert_eq!(cluster.in_flight(), [8, 0]);
    cluster.arrive(1, 20);
    for _ in 0..10 {
        cluster.wait(MOMENT);
        cluster.finish(0);
    }
    assert_eq!(cluster.in_flight(), [4, 4]);
}

#[test]
fn three_gateways_take_turns_at_one_slot() {
    let mut cluster = Cluster::new(3, 1, "");
    for index in 0..3 {
        cluster.arrive(index, 100);
    }
    for _ in 0..60 {
        cluster.wait(MOMENT);
        assert_eq!(cluster.in_flight().iter().sum::<usize>(), 1);
        for index in 0..3 {
            cluster.finish(index);
        }
    }
    assert!(cluster.gateways.iter().all(|gateway| (19..=21).contains(&gateway.served)));
}

#[test]
fn an_endless_request_keeps_only_its_own_slot_from_the_other_gateway() {
    let mut cluster = Cluster::new(2, 1, "min_replicas = 2\nmax_replicas = 2");
    cluster.arrive(0, 50);
    cluster.wait(MOMENT);
    cluster.arrive(1, 1);
    cluster.wait(MOMENT);
    cluster.finish(0);
    cluster.wait(MOMENT);
    assert_eq!(cluster.in_flight(), [1, 1]);
}

#[test]
fn a_silent_gateway_keeps_its_slots_for_ten_seconds_and_holds_up_a_stop_for_thirty() {
    let mut cluster = Cluster::new(2, 2, "idle_seconds = 5");
    cluster.cut(1);
    cluster.arrive(0, 2);
    cluster.wait(Duration::from_secs(10) - MOMENT);
    assert_eq!(cluster.in_flight(), [1, 0]);
    cluster.wait(MOMENT);
    assert_eq!(cluster.in_flight(), [2, 0]);

    for _ in 0..2 {
        cluster.finish(0);
    }
    cluster.planner.command(&id("api"), Command::Sleep, cluster.now).unwrap();
    cluster.wait(ABSENCE - Duration::from_secs(10) - MOMENT);
    assert_eq!(cluster.pods.len(), 1);
    cluster.wait(MOMENT);
    assert_eq!(cluster.pods.len(), 0);
}

#[test]
fn a_new_owner_leaves_each_gateway_what_it_had_and_waits_for_one_that_only_the_others_name() {
    let mut cluster = Cluster::new(2, 4, "");
    cluster.change_owner();
    cluster.connect(0);
    cluster.arrive(0, 4);
    cluster.wait(Duration::from_secs(9));
    cluster.arrive(1, 4);
    assert_eq!(cluster.in_flight(), [2, 2]);
}

#[test]
fn a_new_owner_gives_out_no_slot_of_an_instance_that_only_a_silent_gateway_has_heard_of() {
    let mut cluster = Cluster::new(2, 1, "idle_seconds = 1");
    cluster.wait(ABSENCE * 2);
    assert_eq!(cluster.pods.len(), 0);
    cluster.arrive(1, 1);
    while cluster.in_flight() != [0, 1] {
        cluster.deliver_up(1);
        cluster.act();
        assert!(cluster.deliver_down(1));
    }
    cluster.change_owner();
    cluster.connect(0);
    cluster.arrive(0, 1);
    cluster.wait(Duration::from_secs(10) - MOMENT);
    assert_eq!(cluster.in_flight(), [0, 1]);
}

#[test]
fn a_new_owner_that_only_new_gateways_reach_stops_nothing_that_it_found_for_thirty_seconds() {
    let mut cluster = Cluster::new(2, 2, "");
    cluster.arrive(1, 1);
    cluster.wait(MOMENT);
    cluster.gateways[0] = Gateway::default();
    cluster.change_owner();
    cluster.connect(0);
    cluster.planner.command(&id("api"), Command::Sleep, cluster.now).unwrap();

    cluster.wait(ABSENCE - MOMENT);
    assert_eq!((cluster.pods.len(), cluster.in_flight()), (1, vec![0, 1]));
    cluster.finish(1);
    cluster.wait(MOMENT);
    assert_eq!(cluster.pods.len(), 0);
}

/// Restarts both parts of the first gateway, which then has a request, and hears from no other.
fn restart_cut_off(cluster: &mut Cluster) {
    cluster.gateways[0] = Gateway::default();
    cluster.change_owner();
    cluster.connect(0);
    cluster.arrive(0, 1);
}

#[test]
fn a_restarted_gateway_that_had_peers_leaves_them_their_slots_for_ten_seconds_each_time() {
    let mut cluster = Cluster::new(2, 1, "");
    for _ in 0..2 {
        restart_cut_off(&mut cluster);
        cluster.wait(Duration::from_secs(10) - MOMENT);
        assert_eq!(cluster.in_flight(), [0, 0]);
    }
    cluster.wait(MOMENT);
    assert_eq!(cluster.in_flight(), [1, 0]);
}

#[test]
fn a_gateway_whose_proxy_dies_before_its_controller_still_knows_that_it_had_peers() {
    let mut cluster = Cluster::new(2, 1, "");
    cluster.send(Event::ProxyLeft(ProxyId(0)));
    restart_cut_off(&mut cluster);
    cluster.wait(Duration::from_secs(10) - MOMENT);
    assert_eq!(cluster.in_flight(), [0, 0]);
}

#[test]
fn a_restarted_gateway_whose_peers_had_left_waits_only_two_seconds_for_its_slots() {
    let mut cluster = Cluster::new(2, 1, "");
    cluster.gateways.pop();
    cluster.send(Event::ProxyLeft(ProxyId(1)));
    for _ in 0..2 {
        restart_cut_off(&mut cluster);
        cluster.wait(Duration::from_secs(2));
        assert_eq!(cluster.in_flight(), [1]);
    }
}

#[test]
fn no_order_of_events_overloads_an_instance_or_stops_it_under_a_request_or_starves_a_gateway() {
    for seed in 0..1500 {
        let mut random = Rng::with_seed(seed);
        let count = random.usize(2..5);
        let most = random.usize(1..4);
        let mut cluster = Cluster::new(
            count,
            random.usize(1..6),
            &format!("max_replicas = {most}\nidle_seconds = 1\nstable_window_seconds = 1"),
        );
        for _ in 0..300 {
            let index = random.usize(..count);
            match random.u8(..100) {
                0..15 => cluster.arrive(index, random.u32(1..4)),
                15..40 => cluster.finish(index),
                40..60 => {
                    cluster.deliver_down(index);
                }
                60..80 => {
                    cluster.deliver_up(index);
                }
                80..88 => cluster.connect(index),
                88..90 => cluster.cut(index),
                90 => cluster.change_owner(),
                91 => {
                    let _ = cluster.planner.command(&id("api"), Command::Sleep, cluster.now);
                }
                92..98 => cluster.wait(MOMENT),
                _ => {
                    cluster.connect_all();
                    cluster.wait(Duration::from_millis(random.u64(..4000)));
                }
            }
        }
        // The first gateway never runs out of requests, and the others must still get through theirs.
        cluster.connect_all();
        cluster.arrive(0, 1_000_000);
        for _ in 0..500 {
            if cluster.gateways[1..].iter().any(|gateway| gateway.held > 0) {
                cluster.wait(MOMENT);
                for index in 0..count {
                    cluster.finish(index);
                }
            }
        }
        assert!(cluster.gateways[1..].iter().all(|gateway| gateway.held == 0), "seed {seed}");
    }
}
