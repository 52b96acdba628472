//! These tests cover clients that vanish, fall silent or never read, on every listener.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};

use rouse_testkit::http::{self, Connection, head};
use rouse_testkit::{Site, eventually};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit, setrlimit};
use socket2::{Domain, SockFilter, SockRef, Socket, Type};

use crate::frames::{
    self, END_HEADERS, Frames, GO_AWAY, HEADERS, PREFACE, SETTINGS, WINDOW_UPDATE,
};
use crate::limits::NO_DEADLINE;
use crate::rig::{HOST, Rig};
use crate::tunnels::open_tunnel;
use crate::{site, warm};

on_both_engines!(
    a_client_that_vanishes_from_a_quiet_tunnel_or_a_long_poll_gives_its_slot_back,
    a_client_that_leaves_is_noticed_behind_whatever_it_sent_last,
    under_a_1_gib_cap_bad_clients_leave_others_served_at_the_default_limits,
    under_a_1_gib_cap_bad_clients_leave_others_served_at_ten_times_the_limits,
);

/// Has the kernel drop every packet for this socket, as if its machine had been unplugged.
fn vanish(client: &Connection) {
    const RETURN: u16 = 0x06;
    SockRef::from(client.socket()).attach_filter(&[SockFilter::new(RETURN, 0, 0, 0)]).unwrap();
}

fn a_client_that_vanishes_from_a_quiet_tunnel_or_a_long_poll_gives_its_slot_back() {
    let rig = Rig::new("", &format!("{NO_DEADLINE}\n[limits]\nstall_timeout_seconds = 2"));
    let (mut stays, mut its_instance) = open_tunnel(&rig);
    let (tunnel, _instance) = open_tunnel(&rig);
    let mut http1 = rig.site.connect();
    http1.send(head("GET", HOST, "/", ""));
    let mut http2 = Frames::open(&rig.site);
    http2.get(1, "/");
    let _polled = [rig.accept(), rig.accept()];
    for client in [&tunnel, &http1, &http2.0] {
        vanish(client);
    }
    eventually("only the tunnel whose client is still there remains", || {
        rig.site.metric("rouse_requests_in_flight", &[]) == 1.0
    });
    its_instance.send("!");
    assert_eq!(stays.bytes(1), b"!");
}

fn a_client_that_leaves_is_noticed_behind_whatever_it_sent_last() {
    let rig = Rig::new("", NO_DEADLINE);
    let request = head("GET", HOST, "/", "");
    for last in ["\r\n".into(), "GET /ne".into(), request.repeat(600)] {
        let mut client = rig.site.connect();
        client.send(&request);
        let mut instance = rig.accept();
        instance.request();
        client.send(last);
        drop(client);
        assert!(instance.ends());
        rig.site.await_no_requests();
    }

    // The instance reads nothing, so the gateway has stopped reading too.
    let mut client = rig.site.connect();
    client.send(head("PUT", HOST, "/", "Transfer-Encoding: chunked\r\n") + "FFFFFFFF\r\n");
    let _instance = rig.accept();
    crate::streaming::send_until_stalled(client.socket(), 4 << 20);
    SockRef::from(client.socket()).set_linger(Some(std::time::Duration::ZERO)).unwrap();
    drop(client);
    rig.site.await_no_requests();
}

#[test]
fn an_http2_connection_is_closed_if_its_preface_its_first_request_or_any_head_is_late() {
    let (site, _app, _up) = warm("", "[limits]\nhead_timeout_seconds = 1");
    let mut used = Frames::open(&site);
    used.get(1, "/");
    used.await_kind(HEADERS);

    let whole = frames::get(3, HOST, "/");
    let unended = frames::frame(HEADERS, 0, 3, &whole[9..]);
    let mut late = Vec::new();
    for unfinished in [&whole[..4], &whole[..12], &unended] {
        let mut frames = Frames::open(&site);
        frames.get(1, "/");
        frames.await_kind(HEADERS);
        frames.0.send(unfinished);
        late.push(frames);
    }
    late.push(Frames::open(&site));
    let mut half_a_preface = Frames(site.connect());
    half_a_preface.0.send(&PREFACE[..18]);
    for mut frames in late {
        frames.await_kind(GO_AWAY);
        frames.await_close();
    }
    half_a_preface.await_close();
    assert_eq!(site.metric("rouse_refusals_total", &["head_timeout"]), 3.0);

    used.get(3, "/");
    assert_eq!(used.await_kind(HEADERS).stream, 3);
}

fn set_limit(pid: i32, resource: Resource, limit: u64) {
    let limit = Rlimit { current: Some(limit), ..getrlimit(resource) };
    prlimit(Pid::from_raw(pid), resource, limit).unwrap();
}

#[test]
fn silent_connections_to_the_metrics_and_admin_ports_keep_out_neither_requests_nor_health_checks() {
    allow_many_sockets();
    let (site, app, up) = crate::cold("", "");
    for part in ["proxy", "controller"] {
        set_limit(up.child(part).unwrap(), Resource::Nofile, 256);
    }
    let ports = [site.metrics_listen, site.admin_listen];
    let mut silent = Vec::from_iter(ports.repeat(300).into_iter().map(Connection::open));
    let mut unfinished = ports.map(Connection::open);
    for connection in &mut unfinished {
        connection.send("GET /healthz HTTP/1.1\r\nHost: ");
    }
    assert_eq!(site.get(&app, "/").status, 200);
    for port in ports {
        assert_eq!(http::get(port, "/healthz").unwrap().status, 200);
        let endless = format!("GET /healthz HTTP/1.1\r\nA: {}", "a".repeat(65_536 - 26));
        assert_eq!(Connection::open(port).send(endless).response().status, 431);
    }
    assert!(silent.iter_mut().chain(&mut unfinished).all(Connection::ends));
}

fn allow_many_sockets() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
}

/// Small segments keep the kernel's buffers small, so that the proxy is the one left with the bytes.
fn with_small_buffers(socket: SockRef<'_>) {
    socket.set_tcp_mss(1000).unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    socket.set_send_buffer_size(65_536).unwrap();
}

/// Connects and sends. The gateway may have turned the client away before it has sent everything.
fn bad_client(address: SocketAddr, bytes: &[u8]) -> TcpStream {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    with_small_buffers(SockRef::from(&socket));
    socket.connect(&address.into()).unwrap();
    let _ = (&socket).write_all(bytes);
    socket.into()
}

/// Answers `/small` with 60 kB, and anything else without end.
fn flood(mut connection: Connection) {
    while let Ok(request) = connection.try_request() {
        let length = if request.line.contains("/small") { 60_000 } else { 1 << 40 };
        let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n");
        let mut socket = connection.socket();
        let parts = std::iter::repeat_n(&[0; 60_000][..], length / 60_000);
        if std::iter::once(head.as_bytes()).chain(parts).any(|part| socket.write_all(part).is_err())
        {
            return;
        }
    }
}

fn under_a_1_gib_cap_bad_clients_leave_others_served_at_the_default_limits() {
    withstands_bad_clients(site(), 1);
}

fn under_a_1_gib_cap_bad_clients_leave_others_served_at_ten_times_the_limits() {
    withstands_bad_clients(site(), 10);
}

/// One service may take all but a sixteenth of the gateway's requests, and its bad clients do.
fn withstands_bad_clients(site: Site, times: usize) {
    allow_many_sockets();
    let other = site.app("other");
    let slots = 120 * times;
    let settings = format!(
        "max_concurrency = {slots}\n{NO_DEADLINE}\n{}[server]\nthreads = 2\n[limits]\nmax_requests = {}\n\
         max_connections = {}\nhead_timeout_seconds = 3600\nstall_timeout_seconds = 3600",
        other.service("", ""),
        128 * times,
        20_000 * times,
    );
    let rig = Rig::on(site, "", &settings);
    let site = &rig.site;
    let proxy = rig.up.child("proxy").unwrap();
    set_limit(proxy, Resource::As, 1 << 30);
    with_small_buffers(SockRef::from(&rig.instance));
    let instance = rig.instance.try_clone().unwrap();
    // These threads end with the gateway's connections, and when accepting times out.
    std::thread::spawn(move || {
        for stream in instance.incoming().map_while(Result::ok) {
            std::thread::spawn(|| flood(Connection::new(stream).unwrap()));
        }
    });
    let serves_others = || {
        assert_eq!(site.get(&other, "/").status, 200);
        let http2 = crate::h2_client::H2Client::connect(site.listen);
        assert_eq!(http2.get(&format!("http://{}/", other.host())).response().status, 200);
        assert_eq!(rig.up.child("proxy"), Some(proxy));
    };
    let await_in_flight = |count: usize| {
        eventually(&format!("{count} requests are counted"), || {
            site.metric("rouse_requests_in_flight", &["test/api"]) == count as f64
        });
    };
    let open =
        |count, bytes: &[u8]| Vec::from_iter((0..count).map(|_| bad_client(site.listen, bytes)));
    let http2 = |settings: &[u8], more: &[u8]| {
        [PREFACE.as_bytes(), &frames::frame(SETTINGS, 0, 0, settings), more].concat()
    };
    let requests =
        |path| Vec::from_iter((0..250).flat_map(|number| frames::get(2 * number + 1, HOST, path)));

    // These never finish a head, and stay for the rest of the test.
    let long_head = format!("GET / HTTP/1.1\r\nCookie: {}", "a".repeat(60_000));
    let _http1_heads = open(700, long_head.as_bytes());
    let many_headers = frames::frame(HEADERS, 0, 1, &[0x0f, 0x04, 0].repeat(1500));
    let _http2_heads = open(300, &http2(&[], &many_headers));
    let _half_frames =
        open(300, &http2(&[], &frames::frame(HEADERS, END_HEADERS, 1, &[0; 9000])[..8000]));
    eventually("some are turned away", || {
        site.metric("rouse_refusals_total", &["gateway_busy"]) > 300.0
    });
    serves_others();

    let shut_windows = http2(&[0, 4, 0, 0, 0, 0], &requests("/small"));
    let huge = (1u32 << 30).to_be_bytes();
    let unread_socket = http2(
        &[&[0, 4][..], &huge].concat(),
        &[frames::frame(WINDOW_UPDATE, 0, 0, &huge), requests("/")].concat(),
    );
    let unread_http1 = head("GET", HOST, "/", "").into_bytes();
    for (count, bytes) in [(20, shut_windows), (20, unread_socket), (slots + 20, unread_http1)] {
        let never_reading = open(count, &bytes);
        await_in_flight(slots);
        serves_others();
        // They vanish with a reset, since they have unread bytes.
        drop(never_reading);
        await_in_flight(0);
    }
    serves_others();
}
