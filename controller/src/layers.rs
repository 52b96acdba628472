//! These tests hold the crate's modules to the order in which its documentation lists them.

use std::fs;
use std::path::{Path, PathBuf};

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.with_extension("rs")],
    }
}

/// Returns a module's source without its comments, which may link to anything.
fn code_of(module: &str) -> String {
    let files = sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(module));
    let text: String = files.iter().map(|file| fs::read_to_string(file).unwrap()).collect();
    text.split_inclusive('\n').filter(|line| !line.trim_start().starts_with("//")).collect()
}

/// Returns the modules of this crate that some code names.
fn used_by(code: &str) -> Vec<&str> {
    let paths = code.split("crate::").skip(1).flat_map(|path| match path.strip_prefix('{') {
        Some(group) => group.split('}').next().unwrap().split(',').collect(),
        None => vec![path],
    });
    paths.filter_map(|path| path.trim().split(|c: char| !c.is_alphanumeric()).next()).collect()
}

fn listed_modules() -> Vec<&'static str> {
    let rows = include_str!("lib.rs")
        .lines()
        .filter_map(|line| line.strip_prefix("//! | `")?.split('|').next());
    rows.flat_map(|row| row.split(['`', ',', ' '])).filter(|name| !name.is_empty()).collect()
}

#[test]
fn no_module_uses_one_that_is_listed_before_it() {
    let listed = listed_modules();
    let lib = code_of("lib");
    let declared = lib.lines().filter_map(|line| line.split_once("mod ")?.1.strip_suffix(';'));
    assert_eq!(Vec::from_iter(declared.filter(|module| !listed.contains(module))), ["layers"]);

    for (index, module) in listed.iter().enumerate() {
        for used in used_by(&code_of(module)) {
            assert!(listed[index..].contains(&used), "{module} uses {used}");
        }
    }
}

#[test]
fn only_the_platforms_folder_asks_which_platform_it_is() {
    for module in listed_modules().into_iter().filter(|module| *module != "platforms") {
        let code = code_of(module);
        for name in ["Platform::Local", "Platform::Kubernetes", "PlatformName::", "kube::"] {
            assert!(!code.contains(name), "{module} mentions {name}");
        }
    }
}

#[test]
fn the_planner_and_the_capacity_model_do_no_io_and_the_planner_names_no_platform() {
    for module in ["planner", "capacity"] {
        for name in ["tokio", "std::fs", "std::process", "axum", "utoipa"] {
            assert!(!code_of(module).contains(name), "{module} mentions {name}");
        }
    }
    assert!(!code_of("planner").contains("kubectl"));
}
