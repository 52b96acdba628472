//! Any file is either accepted, or refused with problems that each say what to do.
#![no_main]

use rouse_shared::config::{Config, Document, Documents, Invalid, Overrides};
use rouse_shared::text::decode;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(text) = decode(bytes) else { return };
    let documents = Documents {
        main: Document { path: "/nonexistent/rouse.toml".into(), text },
        apps: Vec::new(),
    };
    if let Err(Invalid(problems)) = Config::check(&documents, &Overrides::default()) {
        assert!(
            !problems.is_empty()
                && problems
                    .iter()
                    .all(|problem| !problem.headline().is_empty() && !problem.fix.is_empty())
        );
    }
});
