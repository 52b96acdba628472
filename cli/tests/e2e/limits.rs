//! These tests cover the limits on connections and their pace, and running out of descriptors or
//! disk.

use std::process::Command;

use rouse_testkit::eventually;
use rouse_testkit::http::{chunk, head};
use rouse_testkit::process::{self, program};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

use crate::frames::{self, Frames, GO_AWAY, HEADERS, RESET};
use crate::h2_client::H2Client;
use crate::{cold, now, site, warm};

on_both_engines!(
    a_body_that_stalls_is_refused_but_a_stream_without_a_deadline_may_be_quiet,
    a_client_that_takes_nothing_is_cut_off_even_without_a_deadline,
    an_http2_connection_that_keeps_resetting_streams_is_sent_away,
    an_http2_stream_past_the_limit_is_refused_and_one_that_is_not_read_is_cut,
);

const STALL: &str = "[limits]\nstall_timeout_seconds = 1";
pub const NO_DEADLINE: &str = "request_timeout_seconds = \"unlimited\"";

#[test]
fn a_connection_past_the_limit_is_refused_at_once_and_the_others_go_on() {
    let (site, app, _up) = warm("[limits]\nmax_connections = 3", "");
    let await_open =
        |count| eventually("they are counted", || site.metric("rouse_connections", &[]) == count);
    await_open(0.0);
    let mut open = [(); 3].map(|()| site.connect());
    await_open(3.0);
    site.get(&app, "/").assert_refusal(503, "gateway_busy");
    assert_eq!(open[0].send(head("GET", &app.host(), "/", "")).response().status, 200);
    drop(open);
    await_open(0.0);
    assert_eq!(site.get(&app, "/").status, 200);
}

#[test]
fn with_defer_accept_a_silent_connection_is_counted_only_after_a_second_and_is_then_served() {
    let (site, app, _up) = warm("[server]\ndefer_accept = true", "");
    let await_open =
        |count| eventually("they are counted", || site.metric("rouse_connections", &[]) == count);
    assert_eq!(site.get(&app, "/").status, 200);
    await_open(0.0);
    let began = now();
    let mut silent = site.connect();
    await_open(1.0);
    assert!(now() > began + 0.9);
    assert_eq!(silent.send(head("GET", &app.host(), "/", "")).response().status, 200);
}

fn a_body_that_stalls_is_refused_but_a_stream_without_a_deadline_may_be_quiet() {
    let (site, app, _up) = warm(STALL, NO_DEADLINE);
    let begin = |framing, start: &[u8]| {
        let mut client = site.connect();
        client.send(head("POST", &app.host(), "/", framing)).send(start);
        client
    };
    let mut stream = begin("Transfer-Encoding: chunked\r\n", &chunk(b"a"));
    for _ in 0..2 {
        begin("Content-Length: 9\r\n", b"a").response().assert_refusal(408, "body_timeout");
    }
    let http2 = H2Client::connect(site.listen);
    let mut stalled =
        http2.begin("POST", &format!("http://{}/", app.host()), &[("content-length", "9")], false);
    stalled.send(b"a").response().assert_refusal(408, "body_timeout");
    assert_eq!(stream.send(chunk(b"")).response().status, 200);
    app.await_count("broken_off", 3);
    assert_eq!(app.count("whole"), 1);
}

fn a_client_that_takes_nothing_is_cut_off_even_without_a_deadline() {
    let (site, app, _up) = warm(STALL, NO_DEADLINE);
    let mut client = site.begin(&app, "/flood?mib=200");
    app.await_count("broken_off", 1);
    site.await_no_requests();
    assert!(client.try_response().is_err());
}

fn an_http2_connection_that_keeps_resetting_streams_is_sent_away() {
    let (site, app, _up) = cold("[limits]\nmax_requests = 1000", "queue_depth = 900");
    app.set("hold");
    let mut frames = Frames::open(&site);
    let mut streams = (1..).step_by(2);
    // In batches that the gateway has accepted, which is what the protocol's library cannot see.
    let is_sent_away = (0..100).any(|_| {
        let batch: Vec<u32> = streams.by_ref().take(200).collect();
        for stream in &batch {
            frames.get(*stream, "/");
        }
        frames.0.send(frames::get(streams.next().unwrap(), "nobody.test", "/"));
        let answer = std::iter::repeat_with(|| frames.next().kind)
            .find(|kind| [HEADERS, GO_AWAY].contains(kind));
        answer == Some(GO_AWAY) || {
            for stream in &batch {
                frames.send(RESET, 0, *stream, &[0, 0, 0, 8]);
            }
            false
        }
    });
    assert!(is_sent_away);
    drop(frames);
    site.await_no_requests();
    app.clear("hold");
    assert_eq!((site.get(&app, "/").status, app.count("request")), (200, 1));
}

fn an_http2_stream_past_the_limit_is_refused_and_one_that_is_not_read_is_cut() {
    let (site, app, _up) = cold(
        &format!("{STALL}\nmax_requests = 1000"),
        &format!("{NO_DEADLINE}\nqueue_depth = 900"),
    );
    app.set("hold");
    let mut frames = Frames::open(&site);
    for index in 0..=256 {
        frames.get(2 * index + 1, "/");
    }
    let refused_stream = vec![0, 0, 0, 7];
    let reset = frames.await_kind(RESET);
    assert_eq!((reset.stream, reset.payload), (513, refused_stream));
    drop(frames);
    site.await_no_requests();

    app.clear("hold");
    let mut frames = Frames::open(&site);
    frames.get(1, "/flood?mib=200");
    assert_eq!(frames.await_kind(RESET).stream, 1);
    site.await_no_requests();
}

#[test]
fn a_process_that_runs_out_of_descriptors_lives_and_the_request_is_served_once_it_has_some() {
    let (site, app, up) = cold("", "");
    for part in ["proxy", "controller"] {
        let pid = up.child(part).unwrap();
        let usual = getrlimit(Resource::Nofile);
        let before =
            prlimit(Pid::from_raw(pid), Resource::Nofile, Rlimit { current: Some(3), ..usual })
                .unwrap();
        let mut starved = site.begin(&app, "/");
        let began = now();
        eventually("it has been starved for a while", || now() > began + 1.5);
        assert_eq!(app.pids().into_iter().filter(|pid| process::is_alive(*pid)).count(), 0);

        prlimit(Pid::from_raw(pid), Resource::Nofile, before).unwrap();
        // A start that fails is reported to its waiters, whatever the cause.
        let response = starved.response();
        assert!(
            response.status == 200
                || (part, response.header("x-rouse-reason"))
                    == ("controller", Some("start_failed")),
            "{response:?}"
        );
        eventually("it answers", || site.get(&app, "/").status == 200);
        assert_eq!(up.child(part), Some(pid));
        site.put_to_sleep("api");
    }
}

#[test]
fn on_a_full_disk_warm_traffic_flows_and_a_stop_is_stored_once_there_is_room() {
    let Some(unshare) = program("unshare") else { return };
    let site = site();
    let [warm, cold, stopped] = ["warm", "cold", "stopped"].map(|name| site.app(name));
    site.configure(&format!(
        "[server]\naccess_log = \".rouse/access.log\"\n{}",
        [&warm, &cold, &stopped].map(|app| app.service("", "")).concat()
    ));
    let mut command = Command::new(unshare);
    let plain = site.command("up");
    command
        .args([
            "-Urm",
            "sh",
            "-c",
            "mkdir .rouse && mount -t tmpfs -o size=1m none .rouse && exec \"$0\" up",
        ])
        .arg(plain.get_program());
    let up = site.up_with(
        command
            .current_dir(site.path(""))
            .envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?)))),
    );
    let disk = format!("/proc/{}/cwd/.rouse", up.pid());
    let rouse = |command: &str| site.rouse(&format!("{command} --state-dir {disk}"));
    for name in &["cold", "stopped"] {
        eventually("it is proven", || site.status(name)["release"].is_string());
        rouse(&format!("sleep {name}"));
    }
    let pid = site.get(&warm, "/").pid();

    assert!(std::fs::write(format!("{disk}/filler"), vec![0; 2 << 20]).is_err());
    assert!((0..100).all(|_| site.get(&warm, "/").pid() == pid));
    eventually("lines are counted as lost", || {
        site.metric("rouse_access_log_lost_total", &[]) > 0.0
    });
    site.get(&cold, "/").assert_refusal(503, "start_failed");
    assert!(rouse("status cold").contains("No space left"));
    assert!(
        site.run(&format!("stop stopped --state-dir {disk}"))
            .stderr
            .contains("will not survive a restart")
    );

    std::fs::remove_file(format!("{disk}/filler")).unwrap();
    eventually("it wakes", || site.get(&cold, "/").status == 200);
    eventually("the stop is stored", || {
        let files = std::fs::read_dir(format!("{disk}/services/test.stopped")).unwrap();
        files.flatten().any(|file| {
            std::fs::read_to_string(file.path())
                .is_ok_and(|text| text.replace(' ', "").contains("\"stopped\":true"))
        })
    });
}
