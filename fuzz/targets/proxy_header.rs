//! Any bytes are read without a panic. A header is found at its last byte and not before, and what
//! follows it plays no part.
#![no_main]

use rouse_proxy::parsers::ProxyHeader;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(Some(header)) = ProxyHeader::find(bytes) else { return };
    for length in 0..header.length {
        assert_eq!(ProxyHeader::find(&bytes[..length]), Ok(None));
    }
    assert_eq!(ProxyHeader::find(&bytes[..header.length]), Ok(Some(header)));
});
