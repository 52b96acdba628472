//! These tests cover connections that switch to another protocol.

use std::net::Shutdown;

use rouse_testkit::http::{Connection, head};

use crate::rig::{HOST, Rig};

on_both_engines!(
    any_protocol_is_tunnelled_with_the_bytes_that_either_side_sent_early,
    either_side_may_close_its_half_and_still_receive,
    a_half_closed_tunnel_that_stays_quiet_gives_its_slot_back,
    http2_is_never_tunnelled,
    an_upgrade_with_a_body_delivers_that_first,
);

const UPGRADE: &str = "Connection: Upgrade\r\nUpgrade: relay\r\n";

fn switching(protocol: &str) -> String {
    format!(
        "HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: {protocol}\r\n\r\n"
    )
}

/// Returns the client's end and the instance's.
pub fn open_tunnel(rig: &Rig) -> (Connection, Connection) {
    let mut client = rig.site.connect();
    client.send(head("GET", HOST, "/", UPGRADE));
    let mut instance = rig.accept();
    instance.request();
    instance.send(switching("relay"));
    assert_eq!(client.response().status, 101);
    (client, instance)
}

fn any_protocol_is_tunnelled_with_the_bytes_that_either_side_sent_early() {
    let rig = Rig::new("", "");
    let mut client = rig.site.connect();
    client.send(head("GET", HOST, "/", UPGRADE) + "early");
    let mut instance = rig.accept();
    let request = instance.request();
    assert_eq!(
        [request.header("connection"), request.header("upgrade")],
        [Some("Upgrade"), Some("relay")]
    );
    instance.send(format!("HTTP/1.1 102 Processing\r\n\r\n{}hello\r\n\r\n", switching("relay")));
    assert_eq!(client.response().status, 102);
    let response = client.response();
    assert_eq!((response.status, response.header("upgrade")), (101, Some("relay")));
    assert_eq!((client.bytes(9), instance.bytes(5)), (b"hello\r\n\r\n".into(), b"early".into()));
}

fn either_side_may_close_its_half_and_still_receive() {
    let rig = Rig::new("", "");
    for client_closes_first in [true, false] {
        let (client, instance) = open_tunnel(&rig);
        let (mut first, mut second) =
            if client_closes_first { (client, instance) } else { (instance, client) };
        first.send("question").socket().shutdown(Shutdown::Write).unwrap();
        assert!(second.bytes(8) == b"question" && second.ends());
        second.send("answer");
        drop(second);
        assert!(first.bytes(6) == b"answer" && first.ends());
        rig.site.await_no_requests();
    }
}

fn a_half_closed_tunnel_that_stays_quiet_gives_its_slot_back() {
    let rig = Rig::new("", "[limits]\nstall_timeout_seconds = 1");
    let (_client_that_stays, _) = open_tunnel(&rig);
    let (_, _instance_that_stays) = open_tunnel(&rig);
    rig.site.await_no_requests();
    assert_eq!(rig.site.metric("rouse_requests_total", &["101"]), 2.0);
}

fn http2_is_never_tunnelled() {
    let rig = Rig::new("", "");
    for (asked, passed) in [("h2c", None), ("H2C-14", None), ("h2c, websocket", Some("websocket"))]
    {
        let mut client = rig.site.connect();
        let headers = format!(
            "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: {asked}\r\nHTTP2-Settings: AA\r\n"
        );
        client.send(head("GET", HOST, "/", &headers));
        let mut instance = rig.accept();
        let request = instance.request();
        assert_eq!([request.header("upgrade"), request.header("http2-settings")], [passed, None]);
        instance.send(switching("h2c"));
        client.response().assert_refusal(502, "upstream_failed");
    }
}

/// This is how Docker's client attaches to a command.
fn an_upgrade_with_a_body_delivers_that_first() {
    let rig = Rig::new("", "");
    let mut client = rig.site.connect();
    client.send(head("POST", HOST, "/", &format!("{UPGRADE}Content-Length: 2\r\n")) + "{}input");
    let mut instance = rig.accept();
    assert_eq!(instance.request().body, b"{}");
    instance.send(switching("relay") + "output");
    assert_eq!(client.response().status, 101);
    assert_eq!((client.bytes(6), instance.bytes(5)), (b"output".into(), b"input".into()));
}
