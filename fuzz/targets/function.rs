//! A function that is accepted has an id that can be stored, and reaches its instance unchanged.
#![no_main]

use rouse_shared::function::{Function, MAX_HEADER_BYTES};

libfuzzer_sys::fuzz_target!(|header: &[u8]| {
    if let Ok(function) = Function::parse(header) {
        let json = function.to_json();
        assert_eq!(function.id().as_str().parse().ok(), Some(function.id()));
        assert!(json.bytes().all(|byte| matches!(byte, b' '..=b'~')));
        assert!(json.len() > MAX_HEADER_BYTES || Function::parse(json.as_bytes()) == Ok(function));
    }
});
