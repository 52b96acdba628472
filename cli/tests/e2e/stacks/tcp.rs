//! These tests cover services with `protocol = "tcp"`, and the gateway's ports for them.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};

use rouse_testkit::docker::own_user;
use rouse_testkit::process::{Running, Signal, free_address, free_listener, program};
use rouse_testkit::{App, Site, TIMEOUT, eventually, http};

use super::port_of;
use crate::{Platform, site, under_load};

on_every_platform!(
    a_connection_is_held_through_a_wake_and_carries_bytes_both_ways_and_a_half_close,
    redis_keeps_its_data_through_a_sleep_that_an_open_pool_does_not_prevent,
);

const RAW: &str = "protocol = \"tcp\"\nenv.RAW = \"1\"\n";

struct Client(BufReader<TcpStream>);

impl Client {
    fn open(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        Self(BufReader::new(stream))
    }

    fn greeted(address: SocketAddr) -> Self {
        let mut client = Self::open(address);
        assert!(client.line().starts_with("hello"));
        client
    }

    /// Returns nothing once the connection has been closed or reset.
    fn line(&mut self) -> String {
        let mut line = String::new();
        if let Err(error) = self.0.read_line(&mut line) {
            assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
        }
        line.trim_end().into()
    }

    fn ask(&mut self, line: &str) -> String {
        self.0.get_mut().write_all(format!("{line}\r\n").as_bytes()).unwrap();
        self.line()
    }
}

fn asleep(platform: &Platform, keys: &str, serverless: &str) -> (Site, App, Running, SocketAddr) {
    let site = platform.site();
    let app = site.app("raw");
    site.configure(&app.service(&format!("{RAW}{keys}"), serverless));
    let up = site.up();
    site.put_to_sleep("raw");
    let address = port_of(&site, "raw");
    (site, app, up, address)
}

fn a_connection_is_held_through_a_wake_and_carries_bytes_both_ways_and_a_half_close(
    platform: &Platform,
) {
    let (site, app, _up, address) = asleep(platform, "", "");
    app.set("hold");
    let mut listener = Client::open(address);
    let mut speaker = Client::open(address);
    speaker.0.get_mut().write_all(b"early\n").unwrap();
    speaker.0.get_ref().shutdown(Shutdown::Write).unwrap();
    site.await_held(2);
    app.clear("hold");
    let greeting = listener.line();
    assert_eq!([(); 4].map(|()| speaker.line()), [&greeting, "early", "got 6", ""]);

    let mut noise = vec![0; 24 << 20];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let mut sender = listener.0.get_ref().try_clone().unwrap();
    let mut echo = Vec::new();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            sender.write_all(&noise).unwrap();
            sender.shutdown(Shutdown::Write).unwrap();
        });
        listener.0.read_to_end(&mut echo).unwrap();
    });
    assert!(echo == [&noise[..], format!("got {}\n", noise.len()).as_bytes()].concat());
    eventually("both are counted", || {
        site.metric("rouse_requests_total", &["test/raw", "200"]) == 2.0
    });
    assert_eq!(site.metric("rouse_wake_duration_seconds_count", &["test/raw"]), 2.0);
}

fn redis_keeps_its_data_through_a_sleep_that_an_open_pool_does_not_prevent(platform: &Platform) {
    let Some(redis) = program("redis-server") else { return };
    let site = platform.site();
    let image = site.platform_keys(&own_user());
    site.configure(&format!(
        "[services.redis]\ncommand = [{redis:?}, \"--bind\", \"$(HOST)\", \"--port\", \"$(PORT)\", \"--dir\", {:?}, \"--save\", \"3600\", \"1\", \
         \"--key-load-delay\", \"20000\", \"--loading-process-events-interval-bytes\", \"1024\", \"--rdbcompression\", \"no\", \
         \"--protected-mode\", \"no\"]\n\
         healthcheck = {{ send = \"PING\\r\\n\", expect = \"+PONG\" }}\n\
         protocol = \"tcp\"\n{image}\nserverless.idle_seconds = 2",
        site.path("")
    ));
    let _up = site.up();
    site.put_to_sleep("redis");
    let address = port_of(&site, "redis");
    let mut pooled = Client::open(address);
    for key in 0..30 {
        assert_eq!(pooled.ask(&format!("SET {key} {}", "x".repeat(2000))), "+OK");
    }
    assert_eq!(pooled.ask("INCRBY stock 41"), ":41");
    site.await_state("redis", "Sleeping");
    assert_eq!(pooled.line(), "");

    // With those settings Redis takes a while over these keys, and meanwhile answers LOADING.
    assert_eq!(Client::open(address).ask("INCR stock"), ":42");
}

#[test]
fn bytes_keep_a_service_awake_and_so_does_silence_if_that_is_unlimited() {
    let (site, app, _up, address) = asleep(&Platform::Local, "", "idle_seconds = 2");
    let witness = site.app("witness");
    let with = |serverless: &str| {
        site.configure(&(app.service(RAW, serverless) + &witness.service("", "idle_seconds = 4")))
    };
    with("idle_seconds = 2");
    let mut client = Client::greeted(address);
    eventually("a service with a longer idle period has slept", || {
        client.ask("ping") == "ping" && witness.count("term") == 1
    });

    with("idle_seconds = 2\nstream_idle_seconds = \"unlimited\"");
    eventually("it is reloaded", || {
        client.ask("ping") == "ping" && site.status("raw")["reason"] == "it has open connections"
    });
    site.get(&witness, "/");
    witness.await_count("term", 2);
    assert_eq!(client.ask("still there"), "still there");
    drop(client);
    site.await_state("raw", "Sleeping");
}

#[test]
fn connections_have_the_limits_and_the_queue_of_requests() {
    let (site, _app, _up, address) =
        asleep(&Platform::Local, "", "max_concurrency = 1\nqueue_depth = 1");
    let first = Client::greeted(address);
    let mut queued = Client::open(address);
    site.await_held(1);
    assert_eq!(Client::open(address).line(), "");
    assert_eq!(site.metric("rouse_refusals_total", &["test/raw", "service_busy"]), 1.0);
    drop(first);
    assert!(queued.line().starts_with("hello"));

    site.rouse("stop raw");
    assert_eq!((queued.line(), Client::open(address).line()), (String::new(), String::new()));
    assert_eq!(site.metric("rouse_refusals_total", &["test/raw", "stopped"]), 1.0);
}

#[test]
fn a_client_outside_the_allowed_networks_wakes_nothing() {
    let far = "listen = \"auto\"\nallowed_networks = [\"192.0.2.0/24\"]";
    let (site, app, _up, address) = asleep(&Platform::Local, far, "");
    assert_eq!(Client::open(address).line(), "");
    assert_eq!(
        (site.metric("rouse_refusals_total", &["network_not_allowed"]), app.count("start")),
        (1.0, 1)
    );

    let web = site.app("web");
    site.configure(
        &(app.service(&format!("{RAW}{}", far.replace("192.0.2.0/24", "127.0.0.0/8")), "")
            + &web.service(far, "")),
    );
    site.await_state("web", "Running");
    Client::greeted(address);
    http::get(port_of(&site, "web"), "/").unwrap().assert_refusal(403, "network_not_allowed");
    assert_eq!(site.get(&web, "/").status, 200);
}

#[test]
fn a_taken_port_is_named_with_its_service_and_is_opened_once_it_is_free() {
    let site = site();
    let app = site.app("raw");
    let squatter = free_listener();
    let address = squatter.local_addr().unwrap();
    let settings = app.service(&format!("{RAW}listen = \"{address}\""), "");
    site.configure(&settings);
    let refused = site.run("up");
    assert!(
        refused.code == 2
            && refused
                .stderr
                .contains(&format!("{address} (`listen` of test/raw): the port is already in use")),
        "{refused:?}"
    );

    site.configure("");
    let _up = site.up();
    site.configure(&settings);
    site.await_state("raw", "Failed");
    assert!(site.rouse("status").contains(&format!("cannot listen on {address}")));
    drop(squatter);
    site.await_state("raw", "Running");
    Client::greeted(address);
}

#[test]
fn hundreds_of_ports_come_and_go_on_reload_and_stay_open_through_an_upgrade() {
    let (site, app, _up, address) = asleep(&Platform::Local, "", "max_concurrency = 100");
    let own = app.service(RAW, "max_concurrency = 100");
    let others = |count: usize| {
        let service = |number| {
            format!(
                "[services.s{number}]\ncommand = [\"true\"]\nprotocol = \"tcp\"\nsuspended = true\nserverless = {{}}\n"
            )
        };
        (0..count).map(service).collect::<String>()
    };
    site.configure(&(own.clone() + &others(400)));
    port_of(&site, "s399");
    let ports: Vec<SocketAddr> =
        (0..400).map(|number| port_of(&site, &format!("s{number}"))).collect();
    let count_open = || ports.iter().filter(|port| TcpStream::connect(port).is_ok()).count();
    eventually("all are open", || count_open() == 400);

    let mut old = Client::greeted(address);
    let visit = || {
        (
            Client::greeted(address).ask("ping"),
            TcpStream::connect(ports[fastrand::usize(..400)]).is_ok(),
        )
    };
    let visits = under_load(2, visit, || {
        site.rouse("upgrade");
        site.rouse("upgrade");
    });
    assert!(visits.iter().all(|visit| *visit == ("ping".into(), true)));
    assert_eq!((old.ask("before"), count_open()), ("before".into(), 400));

    site.configure(&(own + &others(100)));
    eventually("the others are closed", || count_open() == 100);
}

#[test]
fn a_port_moves_from_one_service_to_another_in_one_reload() {
    let site = site();
    let [first, second] = ["a", "b"].map(|name| site.app(name));
    let addresses = [free_address(), free_address()];
    let listening =
        |app: &App, address: SocketAddr| app.service(&format!("{RAW}listen = \"{address}\""), "");
    site.configure(&(listening(&first, addresses[0]) + &listening(&second, addresses[1])));
    let _up = site.up();
    let greetings = addresses.map(|address| Client::open(address).line());
    site.configure(&(listening(&first, addresses[1]) + &listening(&second, addresses[0])));
    let greeting = |address| {
        TcpStream::connect(address).ok().map(|stream| Client(BufReader::new(stream)).line())
    };
    eventually("they have swapped", || {
        greeting(addresses[0]).as_ref() == Some(&greetings[1])
            && greeting(addresses[1]).as_ref() == Some(&greetings[0])
    });
}

#[test]
fn a_shutdown_closes_a_connection_that_is_at_rest_without_waiting_for_the_drain_limit() {
    let (site, _app, mut up, address) = asleep(&Platform::Local, "", "");
    let mut client = Client::greeted(address);
    up.signal(Signal::TERM);
    assert!(client.line().is_empty() && up.exit_status().success());
    assert!(!site.read("log").contains("drain_seconds has passed"));
}
