//! This is an HTTP/2 client that a test drives one step at a time.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::LazyLock;

use bytes::Bytes;
use h2::SendStream;
use h2::client::{ResponseFuture, SendRequest};
use http::{HeaderMap, HeaderName, HeaderValue};
use rouse_testkit::TIMEOUT;
use rouse_testkit::http::Response;
use tokio::runtime::{Builder, Runtime};

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap());

fn wait<T>(future: impl Future<Output = T>) -> T {
    RUNTIME.block_on(async { tokio::time::timeout(TIMEOUT, future).await }).unwrap()
}

pub struct H2Client(SendRequest<Bytes>);

pub struct H2Stream {
    body: SendStream<Bytes>,
    response: ResponseFuture,
}

fn to_map(fields: &[(&str, &str)]) -> HeaderMap {
    let parse = |(name, value): &(&str, &str)| {
        (
            name.parse::<HeaderName>().unwrap(),
            HeaderValue::from_bytes(value.trim().as_bytes()).unwrap(),
        )
    };
    fields.iter().map(parse).collect()
}

fn to_pairs(map: &HeaderMap) -> Vec<(String, String)> {
    let text = |value: &[u8]| String::from_utf8_lossy(value).into();
    map.iter().map(|(name, value)| (name.to_string(), text(value.as_bytes()))).collect()
}

impl H2Client {
    pub fn connect(address: SocketAddr) -> Self {
        Self(wait(async {
            let socket = tokio::net::TcpStream::connect(address).await.unwrap();
            socket.set_nodelay(true).unwrap();
            let (sender, connection) = h2::client::handshake(socket).await.unwrap();
            tokio::spawn(connection);
            sender
        }))
    }

    pub fn begin(&self, method: &str, url: &str, headers: &[(&str, &str)], ends: bool) -> H2Stream {
        let mut request = http::Request::builder().method(method).uri(url).body(()).unwrap();
        *request.headers_mut() = to_map(headers);
        let (response, body) =
            wait(self.0.clone().ready()).unwrap().send_request(request, ends).unwrap();
        H2Stream { body, response }
    }

    pub fn get(&self, url: &str) -> H2Stream {
        self.begin("GET", url, &[], true)
    }
}

impl H2Stream {
    /// Returns once the gateway's window has taken all of it.
    pub fn send(&mut self, mut data: &[u8]) -> &mut Self {
        while !data.is_empty() {
            self.body.reserve_capacity(data.len());
            let room = wait(poll_fn(|cx| self.body.poll_capacity(cx))).unwrap().unwrap();
            let part = data.split_off(..room.min(data.len())).unwrap();
            self.body.send_data(Bytes::copy_from_slice(part), false).unwrap();
        }
        self
    }

    /// Ends the request with these trailers, or with an empty frame if there are none.
    pub fn finish(&mut self, trailers: &[(&str, &str)]) -> &mut Self {
        // A gateway that has answered a body of a stated length may have closed the stream already.
        let _ = match trailers {
            [] => self.body.send_data(Bytes::new(), true),
            _ => self.body.send_trailers(to_map(trailers)),
        };
        self
    }

    #[track_caller]
    pub fn interim(&mut self) -> Response {
        let head = wait(poll_fn(|cx| self.response.poll_informational(cx))).unwrap().unwrap();
        Response {
            status: head.status().into(),
            headers: to_pairs(head.headers()),
            ..Response::default()
        }
    }

    #[track_caller]
    pub fn response(&mut self) -> Response {
        self.try_response().unwrap()
    }

    pub fn try_response(&mut self) -> Result<Response, h2::Error> {
        let (head, mut stream) = wait(&mut self.response)?.into_parts();
        let mut body = Vec::new();
        while let Some(data) = wait(stream.data()).transpose()? {
            stream.flow_control().release_capacity(data.len())?;
            body.extend_from_slice(&data);
        }
        Ok(Response {
            status: head.status.into(),
            reason: String::new(),
            headers: to_pairs(&head.headers),
            body,
            trailers: to_pairs(&wait(stream.trailers())?.unwrap_or_default()),
        })
    }
}
