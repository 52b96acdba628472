//! The instance and the client see the same messages, whichever engine forwards a request.
//!
//! Seeded exchanges go through both, from clients of every version. Connections are used again on
//! both sides, messages are split at random, and either peer may be slow.

use std::collections::HashSet;
use std::io::Write;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use http::Version;
use rouse_testkit::TIMEOUT;
use rouse_testkit::http::{Connection, Request, Response, chunk};

use crate::h2_client::H2Client;
use crate::platform::through_pingora;
use crate::rig::{HOST, Rig};

const CASES: u64 = 1500;

const METHODS: [&str; 8] = ["GET", "GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS", "PURGE"];
/// The last three are more than an HTTP/2 client's library can send.
const TARGETS: [&str; 11] = [
    "/",
    "/a/../b//c",
    "/?q=%20&r=[1]|{2}^",
    "/[1]|{2}^~'*",
    "/%zz;p=1",
    "//x",
    "/a?b=http://c/",
    "/caf\u{e9}",
    "/?q=\"",
    "/<`>?<>",
    "/a#b",
];
const STATUSES: [&str; 6] =
    ["200 OK", "200 Fine", "204 No Content", "304 Not Modified", "404 Not Found", "599 Odd"];
const NOT_IN_HTTP2: [&str; 4] = ["Connection", "Keep-Alive", "Proxy-Connection", "Upgrade"];
const TRAILER: (&str, &str) = ("x-sum", "1");
const REQUEST_HEADERS: [&str; 23] = [
    "Accept: */*",
    "accept: text/html",
    "Cookie: a=1; b=2",
    "COOKIE: c=3",
    "X-Empty:",
    "X-Padded:  \t spaced out \t",
    "X-Text: gr\u{fc}\u{df}e",
    "X-Forwarded-For: 10.0.0.1",
    "x-forwarded-for: 10.0.0.2,2001:db8::1",
    "X-Forwarded-For: nonsense",
    "X-Forwarded-Proto: https",
    "X-Forwarded-Proto: gopher",
    "Upgrade: relay",
    "X-Forwarded-Host: elsewhere",
    "Keep-Alive: timeout=5",
    "Proxy-Authorization: Basic eA==",
    "Proxy-Connection: keep-alive",
    "TE: trailers",
    "Trailer: X-Sum",
    "HTTP2-Settings: AA",
    "Connection: keep-alive",
    "Connection: close",
    "Connection: X-Text",
];
const RESPONSE_HEADERS: [&str; 18] = [
    "X-Request-Id: its-own",
    "Content-Type: text/plain",
    "Set-Cookie: a=1",
    "set-cookie: b=2",
    "X-Empty:",
    "X-Folded: one\r\n  two",
    "X-Spaced : yes",
    "X-Text: gr\u{fc}\u{df}e",
    "Date: yesterday",
    "Keep-Alive: timeout=5",
    "Upgrade: h2c",
    "TE: gzip",
    "Proxy-Authenticate: Basic",
    "Trailer: X-Sum",
    "Server-Timing: db;dur=1",
    "Connection: keep-alive",
    "Connection: close",
    "Connection: X-Text, Content-Length",
];

/// This is what a client sends.
struct TestRequest {
    seed: u64,
    version: Version,
    method: &'static str,
    target: &'static str,
    headers: Vec<String>,
    body: Vec<u8>,
    /// The body has no stated length.
    is_streamed: bool,
    has_trailer: bool,
    expects_continue: bool,
}

/// This is what the instance answers.
struct TestResponse {
    wire: Vec<u8>,
    body: Vec<u8>,
    has_interim: bool,
    has_trailer: bool,
    ends_with_close: bool,
}

fn case(seed: u64) -> (TestRequest, TestResponse) {
    let random = &mut Rng::with_seed(seed);
    let question = TestRequest::new(seed, random);
    let answer = TestResponse::new(question.method, random);
    (question, answer)
}

impl TestRequest {
    fn new(seed: u64, random: &mut Rng) -> Self {
        let version =
            pick(random, &[Version::HTTP_10, Version::HTTP_11, Version::HTTP_11, Version::HTTP_2]);
        let is_http2 = version == Version::HTTP_2;
        let mut headers = some(random, &REQUEST_HEADERS);
        headers
            .retain(|line| !(is_http2 && NOT_IN_HTTP2.iter().any(|name| line.starts_with(name))));
        headers.push(format!("X-Request-Id: {seed}"));
        let body = content(random, &[0, 0, 0, 0, 1, 1024, 9000, 200_000]);
        let may_stream = !body.is_empty() && version != Version::HTTP_10;
        let is_streamed = may_stream && random.bool();
        let expects_continue = may_stream && random.u8(..4) == 0;
        if !is_streamed && (!body.is_empty() || random.bool()) {
            headers.push(format!("Content-Length: {}", body.len()));
        }
        if expects_continue {
            headers.push("Expect: 100-continue".into());
        }
        Self {
            seed,
            version,
            method: pick(random, &METHODS),
            target: pick(random, &TARGETS[..TARGETS.len() - if is_http2 { 3 } else { 0 }]),
            headers,
            body,
            is_streamed,
            has_trailer: is_streamed && random.bool(),
            expects_continue,
        }
    }

    /// Returns every response that the client gets. `connection` is kept if it may be used again.
    fn ask_http1(&self, connection: &mut Connection, has_interim: bool) -> Vec<Response> {
        let random = &mut Rng::with_seed(self.seed);
        let host = pick(random, &["Host: api.test.localhost", "host: API.test.localhost.:8082"]);
        let framing = if self.is_streamed { "Transfer-Encoding: chunked\r\n" } else { "" };
        let Self { method, target, version, .. } = self;
        let lines = self.headers.join("\r\n");
        let mut wire =
            format!("{method} {target} {version:?}\r\n{lines}\r\n{host}\r\n{framing}\r\n")
                .into_bytes();
        let mut responses = Vec::new();
        if self.expects_continue {
            write_in_parts(connection, &std::mem::take(&mut wire), random);
            responses.push(connection.response());
        }
        match self.is_streamed {
            true => wire.extend(chunked(&self.body, self.has_trailer, random)),
            false => wire.extend(&self.body),
        }
        write_in_parts(connection, &wire, random);
        pause_sometimes(random);
        if has_interim && self.version != Version::HTTP_10 {
            responses.push(connection.response());
        }
        responses.push(if self.method == "HEAD" {
            connection.head()
        } else {
            connection.response()
        });
        responses
    }

    fn ask_http2(&self, client: &H2Client, has_interim: bool) -> Vec<Response> {
        let random = &mut Rng::with_seed(self.seed);
        let headers = Vec::from_iter(self.headers.iter().filter_map(|line| line.split_once(':')));
        let url = format!("http://{HOST}{}", self.target);
        let mut stream = client.begin(self.method, &url, &headers, self.body.is_empty());
        let mut responses = Vec::from_iter(self.expects_continue.then(|| stream.interim()));
        if !self.body.is_empty() {
            let (start, rest) = self.body.split_at(random.usize(..=self.body.len()));
            stream.send(start);
            pause_sometimes(random);
            stream.send(rest).finish(&[TRAILER][..usize::from(self.has_trailer)]);
        }
        pause_sometimes(random);
        if has_interim {
            responses.push(stream.interim());
        }
        responses.push(stream.response());
        responses
    }
}

impl TestResponse {
    fn new(method: &str, random: &mut Rng) -> Self {
        let status = pick(random, &STATUSES);
        let has_body = method != "HEAD" && !status.starts_with("204") && !status.starts_with("304");
        let body = content(random, &[0, 1, 100, 100, 5000, 300_000]);
        let length = body.len();
        let (version, framing) = match random.u8(..10) {
            0 => ("1.0", String::new()),
            1 => ("1.1", String::new()),
            2 | 3 => ("1.1", "Transfer-Encoding: chunked\r\n".into()),
            4 => ("1.1", "Content-Length: 3\r\ntransfer-encoding: Chunked\r\n".into()),
            5 => ("1.0", format!("content-length: {length}\r\n")),
            6 => (
                "1.1",
                format!("Content-Length: {length}\r\nContent-Length: {length}, {length}\r\n"),
            ),
            _ => ("1.1", format!("Content-Length: {length}\r\n")),
        };
        let is_chunked = framing.contains("hunked");
        let has_interim = random.u8(..8) == 0;
        let has_trailer = has_body && is_chunked && random.bool();
        let hints =
            if has_interim { "HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\n\r\n" } else { "" };
        let lines: String =
            some(random, &RESPONSE_HEADERS).into_iter().map(|line| line + "\r\n").collect();
        let mut wire =
            format!("{hints}HTTP/{version} {status}\r\n{lines}{framing}\r\n").into_bytes();
        let body = if has_body { body } else { Vec::new() };
        match has_body && is_chunked {
            true => wire.extend(chunked(&body, has_trailer, random)),
            false => wire.extend(&body),
        }
        Self {
            wire,
            body,
            has_interim,
            has_trailer,
            ends_with_close: has_body && framing.is_empty(),
        }
    }
}

fn pick<T: Copy>(random: &mut Rng, from: &[T]) -> T {
    from[random.usize(..from.len())]
}

/// Chooses header lines, with at most one `Connection`.
fn some(random: &mut Rng, from: &[&'static str]) -> Vec<String> {
    let mut chosen = Vec::from_iter((0..random.usize(..7)).map(|_| pick(random, from).to_owned()));
    let mut connections = 0..1;
    chosen.retain(|line| !line.starts_with("Connection") || connections.next().is_some());
    chosen
}

fn content(random: &mut Rng, lengths: &[usize]) -> Vec<u8> {
    let mut content = vec![0; pick(random, lengths)];
    random.fill(&mut content);
    content
}

fn chunked(body: &[u8], has_trailer: bool, random: &mut Rng) -> Vec<u8> {
    let end: &[u8] = if has_trailer { b"0;x=y\r\nX-Sum: 1\r\n\r\n" } else { b"0\r\n\r\n" };
    body.chunks(random.usize(50..4000)).flat_map(chunk).chain(end.iter().copied()).collect()
}

/// Splits a message somewhere near its start, somewhere at all, and near its end.
fn write_in_parts(connection: &Connection, wire: &[u8], random: &mut Rng) {
    let length = wire.len();
    let mut cuts = [
        0,
        random.usize(..=length.min(300)),
        random.usize(..=length),
        length.saturating_sub(random.usize(..8)),
        length,
    ];
    cuts.sort_unstable();
    for part in cuts.windows(2) {
        connection.socket().write_all(&wire[part[0]..part[1]]).unwrap();
        pause_sometimes(random);
    }
}

/// Makes a peer slow, now and then.
fn pause_sometimes(random: &mut Rng) {
    if random.u8(..12) == 0 {
        sleep(Duration::from_millis(random.u64(1..4)));
    }
}

/// The order of headers matters only among those of one name.
fn comparable(mut headers: Vec<(String, String)>) -> Vec<(String, String)> {
    headers.sort_by(|one, other| one.0.cmp(&other.0));
    // The time, and whether it happened to wait, may differ.
    headers.retain(|(_, value)| !value.starts_with("wake;"));
    for (_, value) in
        headers.iter_mut().filter(|(name, value)| name == "date" && value.ends_with("GMT"))
    {
        value.clear();
    }
    headers
}

/// Answers the requests of one connection, and reports each with that connection's number.
fn play_instance(mut connection: Connection, number: usize, seen: &Sender<(usize, Request)>) {
    while let Ok(request) = connection.try_request() {
        let seed = request.header("x-request-id").unwrap().parse().unwrap();
        seen.send((number, request)).unwrap();
        let (_, answer) = case(seed);
        write_in_parts(&connection, &answer.wire, &mut Rng::with_seed(!seed));
        if answer.ends_with_close {
            return;
        }
    }
}

/// This is what both ends saw of one exchange, without the bodies and the trailers.
type Heads = Vec<(String, Vec<(String, String)>)>;

/// Runs every case, and checks what the case itself says must arrive.
fn run_cases(rig: &Rig, seen: &Receiver<(usize, Request)>, carries_trailers: bool) -> Vec<Heads> {
    let mut http1 = rig.site.connect();
    let http2 = H2Client::connect(rig.site.listen);
    let mut client_connections = 1;
    let mut instance_connections = HashSet::new();
    let trailers = |is_sent: bool| {
        Vec::from_iter((is_sent && carries_trailers).then(|| (TRAILER.0.into(), TRAILER.1.into())))
    };
    let all = Vec::from_iter((0..CASES).map(|seed| {
        let (question, answer) = case(seed);
        let responses = match question.version {
            Version::HTTP_2 => question.ask_http2(&http2, answer.has_interim),
            _ => question.ask_http1(&mut http1, answer.has_interim),
        };
        let last = responses.last().unwrap();
        assert_eq!(last.header("x-rouse-reason"), None, "seed {seed}: {}", last.text());
        if last.header("connection") == Some("close") {
            assert!(http1.ends(), "seed {seed}");
            http1 = rig.site.connect();
            client_connections += 1;
        }
        let (number, request) = seen.recv_timeout(TIMEOUT).unwrap();
        instance_connections.insert(number);
        let target = question.target.trim_end_matches("#b");
        assert_eq!(request.line, format!("{} {target} HTTP/1.1", question.method), "seed {seed}");
        assert!(request.body == question.body && last.body == answer.body, "seed {seed}");
        assert_eq!(request.trailers, trailers(question.has_trailer), "seed {seed}");
        let gets_trailer = answer.has_trailer && question.version != Version::HTTP_10;
        assert_eq!(last.trailers, trailers(gets_trailer), "seed {seed}");
        let heads = responses
            .into_iter()
            .map(|response| (format!("{} {}", response.status, response.reason), response.headers));
        let heads = heads.chain([(request.line, request.headers)]);
        heads.map(|(line, headers)| (line, comparable(headers))).collect()
    }));
    let connections = [client_connections, instance_connections.len()];
    assert!(connections.iter().all(|count| *count < CASES as usize / 2), "{connections:?}");
    all
}

fn run_engine(rig: &Rig, carries_trailers: bool) -> Vec<Heads> {
    let (sender, seen) = mpsc::channel();
    let listener = rig.instance.try_clone().unwrap();
    // These threads end with the gateway's connections, and when accepting times out.
    std::thread::spawn(move || {
        for (number, stream) in listener.incoming().map_while(Result::ok).enumerate() {
            let sender = sender.clone();
            std::thread::spawn(move || {
                play_instance(Connection::new(stream).unwrap(), number, &sender)
            });
        }
    });
    run_cases(rig, &seen, carries_trailers)
}

#[test]
fn the_instance_and_the_client_see_the_same_messages_through_the_relay_and_through_pingora() {
    let rigs = [Rig::new("", ""), through_pingora(|| Rig::new("", ""))];
    let (relayed, proxied) = std::thread::scope(|scope| {
        let relayed = scope.spawn(|| run_engine(&rigs[0], true));
        // The manual says that Pingora carries no trailers to or from an HTTP/1 instance.
        let proxied = run_engine(&rigs[1], false);
        (relayed.join().unwrap(), proxied)
    });
    for (seed, (relayed, proxied)) in relayed.iter().zip(&proxied).enumerate() {
        assert_eq!(relayed, proxied, "seed {seed}");
    }
    let by_pingora =
        rigs.each_ref().map(|rig| rig.site.metric("rouse_requests_off_lane_total", &[]));
    assert_eq!(by_pingora, [0.0, CASES as f64]);
    for rig in &rigs {
        rig.site.await_no_requests();
    }
    for code in ["200", "204", "304", "404", "599"] {
        let [relay, pingora] =
            rigs.each_ref().map(|rig| rig.site.metric("rouse_requests_total", &[code]));
        assert!(relay == pingora && relay > 0.0, "{code}: {relay} and {pingora}");
    }
}
