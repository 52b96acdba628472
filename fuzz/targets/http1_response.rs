//! Any bytes from an instance are read without a panic, and mean the same however they are split. A
//! response that is accepted reaches a client as that one response, with nothing left over.
#![no_main]

use bytes::BytesMut;
use http::Method;
use rouse_fuzz::{Input, write_body};
use rouse_proxy::parsers::{BodyEncoder, Piece, ResponseDecoder, ResponseHead, encode_response};

fn read(input: &mut Input<'_>, method: &Method) -> Option<(ResponseHead, Piece)> {
    let mut decoder = ResponseDecoder::default();
    let response = input.decode(|unread| decoder.decode(unread, method))?.ok()?;
    Some((response.head, input.body(response.body).ok()?))
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for method in [Method::GET, Method::HEAD] {
        let whole = read(&mut Input::new(bytes, usize::MAX), &method);
        assert_eq!(read(&mut Input::new(bytes, 1), &method), whole);
        let Some((head, body)) = whole else { continue };
        let encoder = match head.length {
            _ if !head.has_body(&method) => BodyEncoder::Discard,
            Some(_) => BodyEncoder::Length,
            None => BodyEncoder::Chunked,
        };
        let mut wire = BytesMut::new();
        encode_response(&head, encoder, &[], &mut wire);
        write_body(encoder, &body, &mut wire);

        let mut relayed = Input::new(&wire, usize::MAX);
        assert_eq!(read(&mut relayed, &method), Some((head, body)));
        assert!(relayed.is_used_up());
    }
});
