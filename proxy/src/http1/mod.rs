//! This is the HTTP/1 codec. It does no I/O: bytes go in and messages come out, or the reverse.
//!
//! It is strict with requests, because a proxy in front may have read an ambiguous one differently.
//! It bears with responses as far as common clients do.

mod body;
mod chunked;
mod head;
mod request;
mod response;

pub use body::{BodyDecoder, BodyEncoder};
pub use head::HeadScanner;
pub use request::{RequestDecoder, connection_fields, encode_request, request_line};
pub use response::{DecodedResponse, ResponseDecoder, encode_response};
