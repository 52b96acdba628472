//! This is the head of a request.

use http::{Method, Version};
use rouse_shared::route;

use super::{Fields, Malformed};

/// This is what a head says of its request's body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BodyLength {
    /// There is no body, and the head states no length.
    None,
    Exact(u64),
    /// The body is chunked, or is an HTTP/2 stream of no stated length.
    Unknown,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RequestHead {
    pub method: Method,
    /// This is the path and the query as they came, or `*`.
    pub target: Vec<u8>,
    /// The client speaks this version.
    pub version: Version,
    /// The fields hold at most one `Host`, which in HTTP/2 is made from `:authority`.
    pub fields: Fields,
    pub body: BodyLength,
    /// The client waits for `100 Continue` before it sends the body.
    pub expects_continue: bool,
    /// The client has sent `TE: trailers`, without which a gRPC server refuses a call.
    pub accepts_trailers: bool,
    /// The instance may switch to these protocols. The header rules set them.
    pub upgrade: Option<Vec<u8>>,
}

impl BodyLength {
    pub fn is_empty(self) -> bool {
        matches!(self, Self::None | Self::Exact(0))
    }
}

impl RequestHead {
    pub fn new(
        method: Method,
        target: Vec<u8>,
        version: Version,
        fields: Fields,
        body: BodyLength,
    ) -> Result<Self, Malformed> {
        if method == Method::CONNECT {
            return Err(Malformed::Connect);
        }
        if !(target.starts_with(b"/") || target == b"*") {
            return Err(Malformed::Target);
        }
        let mut hosts = fields.values("host");
        if hosts.next().is_some_and(|host| host.contains(&b'@')) || hosts.next().is_some() {
            return Err(Malformed::Host);
        }
        drop(hosts);
        Ok(Self {
            expects_continue: !body.is_empty()
                && version != Version::HTTP_10
                && fields.list_has("expect", "100-continue"),
            accepts_trailers: fields.list_has("te", "trailers"),
            upgrade: None,
            method,
            target,
            version,
            fields,
            body,
        })
    }

    /// Returns the `Host` header, or nothing if there is none.
    pub fn authority(&self) -> &[u8] {
        self.fields.value("host").unwrap_or_default()
    }

    /// Returns the target without its query.
    pub fn path(&self) -> &[u8] {
        &self.target[..memchr::memchr(b'?', &self.target).unwrap_or(self.target.len())]
    }

    /// Keeps the query, and returns the path that the request had.
    pub fn replace_path(&mut self, mut path: Vec<u8>) -> Vec<u8> {
        let length = self.path().len();
        path.extend(self.target.drain(length..));
        std::mem::replace(&mut self.target, path)
    }
}

impl route::Request for RequestHead {
    fn method(&self) -> &str {
        self.method.as_str()
    }

    fn path(&self) -> &[u8] {
        self.path()
    }

    fn header_values<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a [u8]> {
        self.fields.values(name)
    }
}
