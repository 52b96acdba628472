//! These tests cover HTTP/2 on either side, and gRPC.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2::{SendRequest, handshake};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rouse_testkit::http::{Response, head};
use rouse_testkit::process::{Running, Signal, program};
use rouse_testkit::{App, Site, eventually};
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;

use crate::frames::{DATA, Frames, WINDOW_UPDATE};
use crate::front::EXAMPLES;
use crate::rig::Rig;
use crate::{cold, site, warm};

on_both_engines!(
    an_http2_client_wakes_an_http1_program_on_the_same_port,
    refusals_and_deadlines_end_one_stream_and_leave_the_connection,
    held_uploads_do_not_stall_other_streams_and_one_that_is_cancelled_is_not_forwarded,
    a_shutdown_lets_streams_finish_and_is_not_held_up_by_a_silent_connection,
    clients_of_every_version_reach_a_program_that_speaks_only_http2,
    a_two_way_grpc_stream_wakes_a_service_and_statuses_and_trailers_come_through,
    a_long_grpc_stream_is_cut_by_either_limit_unless_that_is_lifted,
    a_grpc_service_that_says_it_is_not_serving_is_replaced,
);

/// This is one connection, whose streams go on in the background.
struct Client {
    runtime: Runtime,
    sender: SendRequest<Full<Bytes>>,
}

type Stream = JoinHandle<hyper::Result<Response>>;

impl Client {
    fn connect(site: &Site) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let sender = runtime.block_on(async {
            let socket = tokio::net::TcpStream::connect(site.listen).await.unwrap();
            let (sender, connection) =
                handshake(TokioExecutor::new(), TokioIo::new(socket)).await.unwrap();
            tokio::spawn(connection);
            sender
        });
        Self { runtime, sender }
    }

    fn post(&self, host: &str, target: &str, headers: &[(&str, &str)], body: usize) -> Stream {
        let request = http::Request::post(format!("http://{host}{target}"));
        let request =
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let request = request.body(Full::from(vec![0; body])).unwrap();
        let mut sender = self.sender.clone();
        self.runtime.spawn(async move {
            let (head, body) = sender.send_request(request).await?.into_parts();
            let headers = head
                .headers
                .iter()
                .map(|(name, value)| (name.to_string(), value.to_str().unwrap().into()));
            Ok(Response {
                status: head.status.as_u16(),
                headers: headers.collect(),
                body: body.collect().await?.to_bytes().into(),
                ..Response::default()
            })
        })
    }

    fn finish(&self, stream: Stream) -> hyper::Result<Response> {
        eventually("the stream ends", || stream.is_finished());
        self.runtime.block_on(stream).unwrap()
    }

    fn ask(&self, host: &str, target: &str, body: usize) -> Response {
        self.finish(self.post(host, target, &[], body)).unwrap()
    }
}

fn an_http2_client_wakes_an_http1_program_on_the_same_port() {
    let (site, app, _up) = cold("", "");
    let client = Client::connect(&site);
    let headers = [("cookie", "a=1"), ("cookie", "b=2"), ("proxy-authorization", "x")];
    let response = client
        .finish(client.post(&format!("{}:8082", app.host()), "/a?b", &headers, 1 << 20))
        .unwrap();
    let seen = response.json();
    assert!(response.was_held() && seen["headers"].get("proxy-authorization").is_none());
    assert_eq!((&seen["path"], &seen["headers"]["cookie"]), (&"/a?b".into(), &"a=1; b=2".into()));
    assert_eq!(seen["headers"]["host"], format!("{}:8082", app.host()));
    assert_eq!(app.events("whole")[0]["length"], 1 << 20);
}

fn refusals_and_deadlines_end_one_stream_and_leave_the_connection() {
    let (site, app, _up) = warm("", "request_timeout_seconds = 1");
    let client = Client::connect(&site);
    app.set("busy");
    client.ask("nobody.test", "/", 0).assert_refusal(404, "unknown_host");
    client.ask(&app.host(), "/", 5 << 20).assert_refusal(413, "body_too_large");
    client.ask(&app.host(), "/raw", 0).assert_refusal(502, "upstream_failed");
    client.ask(&app.host(), "/?while=busy", 0).assert_refusal(504, "request_timeout");
    assert!(client.finish(client.post(&app.host(), "/trickle", &[], 0)).is_err());
    assert_eq!(client.ask(&app.host(), "/", 0).status, 200);
    site.await_no_requests();
}

fn held_uploads_do_not_stall_other_streams_and_one_that_is_cancelled_is_not_forwarded() {
    let site = site();
    let slow = site.app("slow");
    let quick = site.app("quick");
    slow.set("hold");
    site.configure(&(slow.service("", "") + &quick.service("", "")));
    let _up = site.up();
    let client = Client::connect(&site);
    let kept = [(); 4].map(|()| client.post(&slow.host(), "/kept", &[], 1 << 20));
    let cancelled = client.post(&slow.host(), "/cancelled", &[], 10);
    site.await_held(5);
    assert_eq!(client.ask(&quick.host(), "/", 1 << 20).status, 200);

    cancelled.abort();
    site.await_held(4);
    slow.clear("hold");
    assert!(kept.into_iter().all(|stream| client.finish(stream).unwrap().status == 200));
    assert_eq!(slow.paths(), ["/kept"; 4]);
}

fn a_shutdown_lets_streams_finish_and_is_not_held_up_by_a_silent_connection() {
    let (site, app, mut up) = warm("", "[server]\ndrain_seconds = 3600");
    let mut silent = site.connect();
    silent.send(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").bytes(9);
    let client = Client::connect(&site);
    app.set("busy");
    let stream = client.post(&app.host(), "/?while=busy", &[], 0);
    app.await_count("request", 1);
    up.signal(Signal::TERM);
    site.await_log("draining");
    app.clear("busy");
    assert_eq!(client.finish(stream).unwrap().status, 200);
    assert_eq!(up.exit_status().code(), Some(0));
}

#[test]
fn a_shutdown_waits_for_responses_that_have_ended_but_which_the_client_has_yet_to_take() {
    const STREAMS: u32 = 200;
    const BODY_BYTES: usize = 32_000;
    let mut rig = Rig::new("", "max_concurrency = 200\n[limits]\nmax_requests = 200");
    let mut silent = Frames::open(&rig.site);
    let mut client = Frames::open(&rig.site);
    client.send(WINDOW_UPDATE, 0, 0, &(1u32 << 30).to_be_bytes());
    (0..STREAMS).for_each(|index| client.get(2 * index + 1, "/"));
    let response = format!("HTTP/1.1 200 OK\r\nContent-Length: {BODY_BYTES}\r\n\r\n");
    let mut instances = Vec::from_iter((0..STREAMS).map(|_| rig.accept()));
    for instance in &mut instances {
        instance.send(response.clone() + &"x".repeat(BODY_BYTES));
    }
    rig.site.await_no_requests();
    rig.up.signal(Signal::TERM);
    // A connection that counted as having no streams would be closed together with this one.
    silent.await_close();
    let mut received = 0;
    while received < STREAMS as usize * BODY_BYTES {
        received += client.await_kind(DATA).payload.len();
    }
    assert_eq!(rig.up.exit_status().code(), Some(0));
}

fn clients_of_every_version_reach_a_program_that_speaks_only_http2() {
    let Some(node) = program("node") else { return };
    let site = site();
    site.configure(&format!(
        "[services.api]\ncommand = [{node:?}, {:?}]\nbackend_http2 = true\nhealthcheck = \"/\"\n\
         serverless.request_timeout_seconds = 2",
        App::script("http2.mjs")
    ));
    let _up = site.up();
    let host = "api.test.localhost";
    let client = Client::connect(&site);
    for response in [
        site.connect()
            .send(head("POST", host, "/", "Content-Length: 200000\r\n"))
            .send(vec![0; 200_000])
            .response(),
        site.connect()
            .send(format!("POST / HTTP/1.0\r\nHost: {host}\r\nContent-Length: 200000\r\n\r\n"))
            .send(vec![0; 200_000])
            .response(),
        client.finish(client.post(host, "/", &[("proxy-authorization", "x")], 200_000)).unwrap(),
    ] {
        let seen = response.json();
        assert_eq!(
            (&seen["length"], &seen["headers"][":authority"]),
            (&200_000.into(), &host.into())
        );
        assert!(
            seen["headers"]["x-forwarded-for"] == "127.0.0.1"
                && seen["headers"].get("proxy-authorization").is_none()
        );
    }
    let mut old = site.connect();
    assert_eq!(
        old.send(format!("GET / HTTP/1.0\r\nHost: {host}\r\n\r\n"))
            .head()
            .header("transfer-encoding"),
        None
    );
    let odd = site.connect().send(head("GET", host, "/<a>?b={\"c\":1}", "")).response();
    assert_eq!(odd.json()["headers"][":path"], "/%3Ca%3E?b={%22c%22:1}");
    let mut hanging = site.connect();
    hanging.send(head("GET", host, "/hang", ""));
    client.ask(host, "/hang", 0).assert_refusal(504, "request_timeout");
    hanging.response().assert_refusal(504, "request_timeout");
}

struct Grpc {
    _up: Running,
    site: Site,
    python: PathBuf,
    address: SocketAddr,
}

impl Grpc {
    /// Starts a gRPC service, and puts it to sleep.
    fn start(serverless: &str) -> Option<Self> {
        let python = program("test-python")?;
        let site = site();
        site.configure(&format!(
            "[services.api]\ncommand = [{python:?}, {:?}, \"serve\", \".\"]\nbackend_http2 = true\n\
             healthcheck = \"/grpc.health.v1.Health/Check\"\n[services.api.serverless]\n{serverless}",
            App::script("talk.py")
        ));
        let _up = site.up();
        site.put_to_sleep("api");
        Some(Self { _up, address: site.listen, site, python })
    }

    fn call(&self, name: &str) -> String {
        let arguments =
            [&App::script("talk.py"), name, &self.address.to_string(), "api.test.localhost"];
        let output = Command::new(&self.python).args(arguments).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }
}

fn a_two_way_grpc_stream_wakes_a_service_and_statuses_and_trailers_come_through() {
    let Some(grpc) = Grpc::start("") else { return };
    assert_eq!(grpc.call("chat"), "ONE 3\nTWO 3\nTHREE 5\n[] OK bye\n");
    assert_eq!(grpc.call("fail"), "FAILED_PRECONDITION not today\n");
    assert_eq!(grpc.site.metric("rouse_wake_duration_seconds_count", &[]), 1.0);
    grpc.site.rouse("stop api");
    assert!(grpc.call("fail").starts_with("UNAVAILABLE"));
}

#[test]
fn grpc_wakes_a_service_through_each_example_of_a_proxy_in_front() {
    let Some(mut grpc) = Grpc::start("") else { return };
    for example in EXAMPLES {
        let Some(front) = example.start(&grpc.site) else { continue };
        grpc.site.put_to_sleep("api");
        grpc.address = front.plain;
        assert_eq!(grpc.call("chat"), "ONE 3\nTWO 3\nTHREE 5\n[] OK bye\n", "{example:?}");
        assert_eq!(grpc.call("fail"), "FAILED_PRECONDITION not today\n", "{example:?}");
    }
}

fn a_long_grpc_stream_is_cut_by_either_limit_unless_that_is_lifted() {
    let whole = "XXXXX 2000000\n".repeat(3) + "[] OK bye\n";
    for (body, time, reason) in
        [("4194304", "60", "body_too_large"), ("\"unlimited\"", "2", "request_timeout")]
    {
        let Some(grpc) =
            Grpc::start(&format!("max_body_bytes = {body}\nrequest_timeout_seconds = {time}"))
        else {
            return;
        };
        assert_ne!(grpc.call("long"), whole);
        eventually(reason, || grpc.site.metric("rouse_refusals_total", &[reason]) == 1.0);
    }
    let lifted =
        "max_body_bytes = \"unlimited\"\nrequest_timeout_seconds = \"unlimited\"\nidle_seconds = 1";
    assert_eq!(Grpc::start(lifted).unwrap().call("long"), whole);
}

/// The instance reads on only as fast as its answers are taken.
#[test]
fn messages_of_megabytes_flow_both_ways_at_once_through_an_http2_instance() {
    let Some(grpc) = Grpc::start("max_body_bytes = \"unlimited\"") else { return };
    assert_eq!(grpc.call("flood"), "20 40000000\n");
}

fn a_grpc_service_that_says_it_is_not_serving_is_replaced() {
    let Some(grpc) = Grpc::start("") else { return };
    grpc.site.rouse("wake api");
    grpc.site.write("sick", "");
    eventually("it is noticed", || {
        grpc.site.status("api")["last_failure"]["message"].to_string().contains("SERVING")
    });
    std::fs::remove_file(grpc.site.path("sick")).unwrap();
    assert_eq!(grpc.call("fail"), "FAILED_PRECONDITION not today\n");
}
