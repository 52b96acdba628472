//! Any bytes are read without a panic. A first message is found at its last byte and not before, and how the rest is
//! cut into pieces makes no difference to whether a transaction is open.
#![no_main]

use rouse_proxy::parsers::Transactions;
use rouse_shared::postgres::Opening;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(Some((_, length))) = Opening::parse(bytes) {
        assert!((0..length).all(|end| Opening::parse(&bytes[..end]) == Ok(None)));
    }
    let (from_client, from_server) = bytes.split_at(bytes.len() / 2);
    let is_open = |piece: usize| {
        let mut session = Transactions::default();
        from_client.chunks(piece).for_each(|bytes| session.on_client_bytes(bytes));
        from_server.chunks(piece).for_each(|bytes| session.on_server_bytes(bytes));
        session.is_open()
    };
    assert_eq!(is_open(1), is_open(usize::MAX));
});
