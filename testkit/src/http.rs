//! This is an HTTP/1 client, or server, that sends exactly the bytes it is given, and is strict
//! about what comes back.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};

use serde_json::Value;

use crate::wait::TIMEOUT;

pub struct Connection(BufReader<TcpStream>);

/// These are headers or trailers, with names in lower case.
pub type Fields = Vec<(String, String)>;

#[derive(Debug, Default)]
pub struct Request {
    pub line: String,
    pub headers: Fields,
    pub body: Vec<u8>,
    pub trailers: Fields,
}

#[derive(Debug, Default)]
pub struct Response {
    pub status: u16,
    pub reason: String,
    pub headers: Fields,
    pub body: Vec<u8>,
    pub trailers: Fields,
}

/// Returns a request's head. `headers` is whole lines, each with its CRLF.
pub fn head(method: &str, host: &str, target: &str, headers: &str) -> String {
    format!("{method} {target} HTTP/1.1\r\nHost: {host}\r\n{headers}\r\n")
}

pub fn chunk(data: &[u8]) -> Vec<u8> {
    [format!("{:x}\r\n", data.len()).as_bytes(), data, b"\r\n"].concat()
}

/// Returns `None` if nothing listens there.
pub fn get(address: SocketAddr, target: &str) -> Option<Response> {
    get_from(address, &address.to_string(), target)
}

pub fn get_from(address: SocketAddr, host: &str, target: &str) -> Option<Response> {
    let mut connection = Connection::try_open(address).ok()?;
    connection.socket().write_all(head("GET", host, target, "").as_bytes()).ok()?;
    connection.try_response().ok()
}

impl Connection {
    pub fn open(address: SocketAddr) -> Self {
        Self::try_open(address).unwrap()
    }

    pub fn try_open(address: SocketAddr) -> io::Result<Self> {
        Self::new(TcpStream::connect(address)?)
    }

    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_write_timeout(Some(TIMEOUT))?;
        Ok(Self(BufReader::new(stream)))
    }

    pub fn socket(&self) -> &TcpStream {
        self.0.get_ref()
    }

    #[track_caller]
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.socket().write_all(bytes.as_ref()).unwrap();
        self
    }

    #[track_caller]
    pub fn response(&mut self) -> Response {
        self.try_response().unwrap()
    }

    /// Fails if the response is cut short.
    pub fn try_response(&mut self) -> io::Result<Response> {
        let mut response = self.try_head()?;
        if matches!(response.status, 100..200 | 204 | 304) {
        } else if response.header("transfer-encoding").is_some() {
            (response.body, response.trailers) = self.try_chunks()?;
        } else if let Some(length) = response.header("content-length") {
            response.body = self.try_bytes(length.parse().unwrap())?;
        } else {
            self.0.read_to_end(&mut response.body)?;
        }
        Ok(response)
    }

    #[track_caller]
    pub fn request(&mut self) -> Request {
        self.try_request().unwrap()
    }

    pub fn try_request(&mut self) -> io::Result<Request> {
        let head = self.try_request_head()?;
        self.try_request_body(head)
    }

    #[track_caller]
    pub fn request_head(&mut self) -> Request {
        self.try_request_head().unwrap()
    }

    /// Completes a request of which the head has been read.
    #[track_caller]
    pub fn request_body(&mut self, head: Request) -> Request {
        self.try_request_body(head).unwrap()
    }

    /// Reads a response without its body.
    #[track_caller]
    pub fn head(&mut self) -> Response {
        self.try_head().unwrap()
    }

    #[track_caller]
    pub fn chunk(&mut self) -> Vec<u8> {
        let data = self.try_chunk().unwrap();
        assert!(!data.is_empty() || self.try_fields().unwrap().is_empty());
        data
    }

    #[track_caller]
    pub fn bytes(&mut self, length: usize) -> Vec<u8> {
        self.try_bytes(length).unwrap()
    }

    /// Says whether the other side closes without sending anything more.
    pub fn ends(&mut self) -> bool {
        self.0
            .fill_buf()
            .map_or_else(|error| error.kind() == ErrorKind::ConnectionReset, <[u8]>::is_empty)
    }

    fn try_head(&mut self) -> io::Result<Response> {
        let line = self.line()? + "\r\n";
        let mut parsed = httparse::Response::new(&mut []);
        parsed.parse(line.as_bytes()).unwrap_or_else(|error| panic!("{error} in {line:?}"));
        Ok(Response {
            status: parsed.code.unwrap(),
            reason: parsed.reason.unwrap_or_default().into(),
            headers: self.try_fields()?,
            ..Response::default()
        })
    }

    fn try_request_head(&mut self) -> io::Result<Request> {
        let line = self.line()?.strip_suffix("\r\n").unwrap().into();
        Ok(Request { line, headers: self.try_fields()?, ..Request::default() })
    }

    fn try_request_body(&mut self, mut request: Request) -> io::Result<Request> {
        match (request.header("transfer-encoding"), request.header("content-length")) {
            (Some("chunked"), None) => (request.body, request.trailers) = self.try_chunks()?,
            (None, length) => {
                request.body = self.try_bytes(length.unwrap_or("0").parse().unwrap())?
            }
            framing => panic!("the framing {framing:?} is ambiguous"),
        }
        Ok(request)
    }

    /// Reads up to and including a blank line.
    fn try_fields(&mut self) -> io::Result<Fields> {
        let mut text = String::new();
        while text != "\r\n" && !text.ends_with("\r\n\r\n") {
            text += &self.line()?;
        }
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let parsed = httparse::parse_headers(text.as_bytes(), &mut headers);
        let (_, headers) = parsed.unwrap_or_else(|error| panic!("{error} in {text:?}")).unwrap();
        let pair = |header: &httparse::Header<'_>| {
            (header.name.to_lowercase(), String::from_utf8_lossy(header.value).into())
        };
        Ok(headers.iter().map(pair).collect())
    }

    fn try_chunks(&mut self) -> io::Result<(Vec<u8>, Fields)> {
        let mut body = Vec::new();
        while let piece = self.try_chunk()?
            && !piece.is_empty()
        {
            body.extend(piece);
        }
        Ok((body, self.try_fields()?))
    }

    /// The last chunk is empty, and its trailers are left unread.
    fn try_chunk(&mut self) -> io::Result<Vec<u8>> {
        let size = usize::from_str_radix(self.line()?.trim_end(), 16).unwrap();
        let data = self.try_bytes(size)?;
        assert!(data.is_empty() || self.line()? == "\r\n");
        Ok(data)
    }

    fn try_bytes(&mut self, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes).map(|()| bytes)
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        if line.ends_with('\n') { Ok(line) } else { Err(ErrorKind::UnexpectedEof.into()) }
    }
}

fn find<'a>(fields: &'a Fields, name: &str) -> Option<&'a str> {
    fields.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        find(&self.headers, name)
    }
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        find(&self.headers, name)
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    /// Returns the body of a 200.
    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{:?} {}", self.header("x-rouse-reason"), self.text());
        serde_json::from_slice(&self.body).unwrap()
    }

    /// Returns the process of the test application that answered.
    #[track_caller]
    pub fn pid(&self) -> i32 {
        self.json()["pid"].as_i64().unwrap() as i32
    }

    pub fn was_held(&self) -> bool {
        self.header("server-timing").is_some_and(|timing| timing.starts_with("wake;dur="))
    }

    /// Checks all that the gateway promises about its own answers.
    #[track_caller]
    pub fn assert_refusal(&self, status: u16, reason: &str) {
        assert_eq!(
            (self.status, self.header("x-rouse-reason")),
            (status, Some(reason)),
            "{}",
            self.text()
        );
        assert_eq!(self.header("cache-control"), Some("no-store"));
        assert_eq!(self.header("retry-after"), matches!(status, 429 | 503).then_some("5"));
        assert_eq!(self.text().lines().count(), 1);
    }
}
