//! This says what can be wrong with a message.

/// This says why a request cannot be understood.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Malformed {
    RequestLine,
    TlsOnPlainPort,
    PlainOnTlsPort,
    ProxyHeader,
    Connect,
    Target,
    Path,
    Version,
    Header,
    HeadTooLarge,
    Host,
    HostMismatch,
    ConnectionHeader,
    Length,
    TransferEncoding,
    Chunk,
    Trailer,
    Truncated,
}

impl Malformed {
    /// Says what is wrong, to the client that sent it.
    #[rustfmt::skip]
    pub fn text(self) -> &'static str {
        match self {
            Self::RequestLine => "The request must begin with a line such as GET / HTTP/1.1.\n",
            Self::TlsOnPlainPort => "This port does not speak TLS; use http://, or set tls.certificate_file.\n",
            Self::PlainOnTlsPort => "This port speaks only TLS; use https://.\n",
            Self::ProxyHeader => "proxy_protocol is on, so a connection must begin with a PROXY header.\n",
            Self::Connect => "CONNECT is not supported, since this is not a forward proxy.\n",
            Self::Target => "The target must be a path or a URL, with spaces and control characters percent-encoded.\n",
            Self::Path => "The path has an escaped slash, a backslash or a semicolon by which it could mean another route's; spell it plainly.\n",
            Self::Version => "The request line must end with HTTP/1.1 or HTTP/1.0.\n",
            Self::Header => "A header is malformed; each must be one line of a name, a colon and a value without control characters.\n",
            Self::HeadTooLarge => "The request's head is over 64 KiB or 256 headers.\n",
            Self::Host => "The request needs exactly one valid Host header.\n",
            Self::HostMismatch => "The Host header and the target name different hosts.\n",
            Self::ConnectionHeader => "Connection must not name Host, a forwarding header, or more than 64 headers.\n",
            Self::Length => "It is unclear where the body ends; send one Content-Length of digits alone, or else Transfer-Encoding.\n",
            Self::TransferEncoding => "The only Transfer-Encoding that is supported is chunked, once, in HTTP/1.1.\n",
            Self::Chunk => "A chunk of the body is malformed, or its size line is over 8 KiB.\n",
            Self::Trailer => "A trailer is malformed, or the trailers are over 8 KiB.\n",
            Self::Truncated => "The connection was closed before the request was whole.\n",
        }
    }
}

/// This says why a response cannot be passed on. The text is fixed, so it is safe to log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BadResponse(pub &'static str);
