//! These tests hold the crate's modules to the order in which its documentation lists them.

use std::fs;
use std::path::{Path, PathBuf};

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.with_extension("rs")],
    }
}

fn text_of(module: &str) -> String {
    let files = sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(module));
    files.iter().map(|file| fs::read_to_string(file).unwrap()).collect()
}

#[test]
fn no_module_uses_one_that_is_listed_before_it() {
    let lib = text_of("lib");
    let rows = lib.lines().filter_map(|line| line.strip_prefix("//! | `")?.split('|').next());
    let listed: Vec<&str> =
        rows.flat_map(|row| row.split(['`', ',', ' '])).filter(|name| !name.is_empty()).collect();
    let declared = lib.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';'));
    assert_eq!(Vec::from_iter(declared.filter(|module| !listed.contains(module))), ["layers"]);

    for (index, module) in listed.iter().enumerate() {
        for path in text_of(module).split("crate::").skip(1) {
            let names = match path.strip_prefix('{') {
                Some(group) => group.split('}').next(),
                None => path.split(|c: char| !c.is_alphanumeric()).next(),
            };
            for used in names.unwrap().split(',').map(str::trim) {
                assert!(listed[index..].contains(&used), "{module} uses {used}");
            }
        }
    }
}

#[test]
fn policy_knows_neither_sockets_nor_pingora_and_the_codec_does_no_io() {
    for (module, foreign) in [
        ("policy", &["pingora::", "tokio::net", "Socket::", "Wire"][..]),
        ("http1", &["pingora::", "tokio", "std::io", "std::net"]),
    ] {
        for name in foreign {
            assert!(!text_of(module).contains(name), "{module} mentions {name}");
        }
    }
}
