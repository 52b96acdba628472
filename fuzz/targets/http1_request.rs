//! Any bytes from a client are read without a panic, and mean the same however they are split. A
//! request that is accepted reaches an instance as that one request, with nothing left over.
#![no_main]

use bytes::BytesMut;
use rouse_fuzz::{Input, write_body};
use rouse_proxy::parsers::{
    BodyDecoder, BodyEncoder, Malformed, Piece, RequestDecoder, RequestHead, encode_request, is_any,
};

fn read(input: &mut Input<'_>) -> Option<Result<(RequestHead, Piece), Malformed>> {
    let mut decoder = RequestDecoder::default();
    let head = match input.decode(|unread| decoder.decode(unread))? {
        Ok(head) => head,
        Err(mistake) => return Some(Err(mistake)),
    };
    Some(input.body(BodyDecoder::of_request(head.body)).map(|body| (head, body)))
}

/// The header rules drop these, since the encoder writes its own.
fn drop_framing(head: &mut RequestHead) {
    head.fields.remove_if(|name| is_any(name, &["content-length", "transfer-encoding"]));
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let whole = read(&mut Input::new(bytes, usize::MAX));
    for step in [1, 7] {
        assert_eq!(read(&mut Input::new(bytes, step)), whole);
    }
    let Some(Ok((mut head, body))) = whole else { return };
    drop_framing(&mut head);
    let mut wire = BytesMut::new();
    encode_request(&head, true, &mut wire);
    write_body(BodyEncoder::of_request(head.body), &body, &mut wire);

    let mut relayed = Input::new(&wire, usize::MAX);
    let Some(Ok((mut again, its_body))) = read(&mut relayed) else {
        unreachable!("the encoder wrote what the decoder refuses")
    };
    drop_framing(&mut again);
    assert_eq!((again.method, again.target, again.body), (head.method, head.target, head.body));
    assert_eq!((again.fields, its_body), (head.fields, body));
    assert!(relayed.is_used_up());
});
