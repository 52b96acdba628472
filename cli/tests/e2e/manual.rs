//! These tests cover what the manual shows and what is shipped, held to the program.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rouse_testkit::App;
use rouse_testkit::process::program;

use crate::{edge, site};

pub fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

#[track_caller]
pub fn assert_valid(python: &Path, schema: &Path, pointer: &str, files: &[PathBuf]) {
    let output = Command::new(python)
        .arg(App::script("validate.py"))
        .arg(schema)
        .arg(pointer)
        .args(files)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// Returns the files in a directory and those under it.
fn files(directory: &Path, extension: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    all.flat_map(|path| if path.is_dir() { files(&path, extension) } else { vec![path] })
        .filter(|path| path.extension().is_some_and(|found| found == extension))
        .collect()
}

fn pages() -> Vec<(PathBuf, String)> {
    let paths = files(&in_project("docs"), "md").into_iter().chain([in_project("README.md")]);
    paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

#[test]
fn every_configuration_that_is_shown_or_shipped_passes_check_and_the_schema() {
    let Some(python) = program("openssl").and(program("test-python")) else { return };
    let site = site();
    // The recipes name these files of the reader's own, and `check` reads them.
    site.write(".env", "SECRET_KEY=example\n");
    site.write("gitea.env", "GITEA_WORK_DIR=/srv/gitea\n");
    for name in ["site", "shop", "blog"] {
        edge::issue(&site, name);
    }
    let mut examples =
        [files(&in_project("conf"), "toml"), files(&in_project("deploy"), "toml")].concat();
    for (_, page) in pages() {
        for block in page.split("```").filter_map(|block| block.strip_prefix("toml\n")) {
            let name = format!("example{}.toml", examples.len());
            site.write(&name, block);
            examples.push(site.path(name));
        }
    }
    assert!(examples.len() > 10);
    for path in &examples {
        let text = fs::read_to_string(path).unwrap();
        let platform = if text.contains("workload =") { "--platform kubernetes" } else { "" };
        let outcome = site.run(&format!("check --config {} {platform}", path.display()));
        assert!(
            outcome.code == 0
                && !outcome.stderr.contains("does not run it")
                && !outcome.stderr.contains("may hold"),
            "{text}\n{}",
            outcome.stderr
        );
    }
    site.write("schema.json", site.rouse("schema"));
    assert_valid(&python, &site.path("schema.json"), "", &examples);
}

#[test]
fn every_link_leads_to_a_file_and_a_heading_and_the_readme_lists_every_page() {
    let anchor = |line: &str| {
        line.strip_prefix('#').map(|title| {
            title.trim_start_matches('#').trim().to_lowercase().replace(' ', "-").replace(
                |character: char| !character.is_alphanumeric() && !"-_".contains(character),
                "",
            )
        })
    };
    let readme = fs::read_to_string(in_project("README.md")).unwrap();
    for (path, page) in pages() {
        assert!(
            page == readme
                || readme.contains(&format!("(docs/{})", path.file_name().unwrap().display())),
            "{path:?}"
        );
        for link in page
            .split("](")
            .skip(1)
            .filter_map(|rest| Some(rest.split_once(')')?.0))
            .filter(|link| !link.contains("://"))
        {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_heading = || {
                fs::read_to_string(&target)
                    .unwrap()
                    .lines()
                    .filter_map(anchor)
                    .any(|found| found == heading.trim_end_matches("-1"))
            };
            assert!(target.exists() && (heading.is_empty() || has_heading()), "{link} in {path:?}");
        }
    }
}

#[test]
fn troubleshooting_has_every_reason_and_operating_every_command() {
    let read = |path| fs::read_to_string(in_project(path)).unwrap();
    let refusals = read("proxy/src/policy/refusal.rs");
    let reasons: Vec<&str> = refusals
        .lines()
        .filter(|line| line.contains(" => ("))
        .filter_map(|line| line.split('"').nth(1))
        .collect();
    assert!(reasons.len() > 20);
    for reason in &reasons {
        assert!(read("docs/reference/troubleshooting.md").contains(&format!("| `{reason}` |")), "{reason}");
    }

    let help = site().rouse("--help");
    let commands = help
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .map_while(|line| line.split_whitespace().next());
    assert!(
        commands
            .filter(|command| *command != "help")
            .inspect(|command| assert!(
                read("docs/reference/operating.md").contains(&format!("`rouse {command}")),
                "{command}"
            ))
            .count()
            > 15
    );
}

#[test]
fn the_tarball_and_the_package_each_run_from_init_to_a_first_wake() {
    let Some(dpkg) = program("dpkg-deb") else { return };
    let built = site();
    let run = |command: &mut Command| {
        let output = command.current_dir(built.path("")).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    };
    run(Command::new(in_project("scripts/dist"))
        .args([env!("CARGO_BIN_EXE_rouse"), "."])
        .env("DIST_COMPRESSION", "1"));
    run(Command::new("tar")
        .arg("xf")
        .args(files(&built.path(""), "gz"))
        .arg("--strip-components=1"));
    run(Command::new(dpkg).arg("--extract").args(files(&built.path(""), "deb")).arg("root"));
    assert_eq!(
        built.read("root/lib/systemd/system/rouse.service"),
        built.read("deploy/rouse.service")
    );
    for binary in ["rouse", "root/usr/bin/rouse"] {
        let mut site = site();
        site.set_binary(built.path(binary));
        site.rouse("init python --name test");
        let _up = site.up();
        site.put_to_sleep("python");
        assert!(site.get_host("python.test.localhost").was_held());
    }
}
