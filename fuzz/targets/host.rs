//! A host's routing key is its own, whatever the case and the port, and is safe in any text.
#![no_main]

use rouse_shared::host::of_authority;

libfuzzer_sys::fuzz_target!(|authority: &[u8]| {
    let key = of_authority(authority);
    assert_eq!(of_authority(&authority.to_ascii_uppercase()), key);
    if let Some(host) = &key {
        assert_eq!(of_authority(host.as_bytes()), key);
        assert_eq!(of_authority(format!("{host}:80").as_bytes()), key);
        assert!(host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:[]".contains(&byte)));
    }
});
