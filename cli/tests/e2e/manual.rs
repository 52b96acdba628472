//! These tests cover what the manual shows and what is shipped, held to the program.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rouse_testkit::App;
use rouse_testkit::docker::output_of;
use rouse_testkit::process::program;

use crate::guides::copy_example;
use crate::{edge, site};

pub fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// Checks each file against the part of the schema that its pointer names.
#[track_caller]
pub fn assert_valid(python: &Path, schema: &Path, files: &[(&str, PathBuf)]) {
    let mut command = Command::new(python);
    command.arg(App::script("validate.py")).arg(schema);
    for (pointer, file) in files {
        command.arg(pointer).arg(file);
    }
    let output = command.output().unwrap();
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
    let at_the_top = ["README.md", "ARCHITECTURE.md", "CONTRIBUTING.md"].map(in_project);
    let paths = files(&in_project("docs"), "md").into_iter().chain(at_the_top);
    paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

/// A block of code on a page is a copy of the file that the line before it links to, if that line is only a link.
struct Block<'a> {
    language: &'a str,
    text: &'a str,
    copy_of: Option<&'a str>,
}

fn blocks(page: &str) -> Vec<Block<'_>> {
    let pieces = Vec::from_iter(page.split("```"));
    let block = |[before, code]: [_; 2]| {
        let (language, text) = str::split_once(code, '\n').unwrap();
        let last_line = str::trim_end(before).lines().last().unwrap_or_default();
        let link = last_line.strip_prefix('[').and_then(|rest| rest.strip_suffix("):"));
        Block {
            language,
            text,
            copy_of: link.and_then(|link| Some(link.split_once("](../../")?.1)),
        }
    };
    pieces.as_chunks().0.iter().copied().map(block).collect()
}

/// Holds a generated file to its source, or with `REGENERATE` writes it.
#[track_caller]
pub fn assert_generated(path: &str, text: &str) {
    if std::env::var_os("REGENERATE").is_some() {
        fs::write(in_project(path), text).unwrap();
    }
    assert!(
        fs::read_to_string(in_project(path)).unwrap() == text,
        "run this test with REGENERATE=1"
    );
}

#[test]
fn every_example_is_printed_in_a_guide_exactly_as_it_is_in_its_file() {
    let mut printed = Vec::new();
    for (path, page) in pages() {
        for Block { text, copy_of, .. } in blocks(&page) {
            let Some(file) = copy_of.map(in_project) else { continue };
            assert_eq!(text, fs::read_to_string(&file).unwrap(), "{file:?} in {path:?}");
            printed.push(file);
        }
    }
    for extension in ["toml", "yaml", "yml", "py"] {
        for file in files(&in_project("examples"), extension) {
            assert!(printed.contains(&file), "{file:?}");
        }
    }
}

#[test]
fn every_configuration_that_is_shown_or_shipped_passes_check_and_the_schema() {
    let Some(python) = program("openssl").and(program("test-python")) else { return };
    let site = site();
    copy_example("", &site);
    // The manual names these files of the reader's own, and `check` reads them.
    site.write("django/.env", "SECRET_KEY=example\n");
    site.write("gitea/gitea.env", "GITEA_WORK_DIR=/srv/gitea\n");
    for name in ["site", "shop", "blog"] {
        edge::issue(&site, name);
    }
    for name in ["site.crt", "site.key"] {
        fs::rename(site.path(name), site.path("static-site").join(name)).unwrap();
    }
    let directories = [in_project("conf"), in_project("deploy"), site.path("")];
    let mut examples =
        Vec::from_iter(directories.iter().flat_map(|directory| files(directory, "toml")));
    for (_, page) in pages() {
        for block in
            blocks(&page).iter().filter(|block| block.language == "toml" && block.copy_of.is_none())
        {
            let name = format!("example{}.toml", examples.len());
            site.write(&name, block.text);
            examples.push(site.path(name));
        }
    }
    assert!(examples.len() > 10);
    for path in &examples {
        let text = fs::read_to_string(path).unwrap();
        let is_for_cluster =
            text.contains("workload =") || path.starts_with(site.path("from-hakopod"));
        let platform = if is_for_cluster { "--platform kubernetes" } else { "" };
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
    let examples: Vec<_> = examples.into_iter().map(|path| ("", path)).collect();
    assert_valid(&python, &site.path("schema.json"), &examples);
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
        let name = path.strip_prefix(in_project("")).unwrap().display();
        assert!(page == readme || readme.contains(&format!("({name})")), "{name}");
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
                    .any(|found| found == heading)
            };
            assert!(target.exists() && (heading.is_empty() || has_heading()), "{link} in {path:?}");
        }
    }
}

#[test]
fn troubleshooting_has_every_reason() {
    let read = |path| fs::read_to_string(in_project(path)).unwrap();
    let refusals = read("proxy/src/policy/refusal.rs");
    let reasons: Vec<&str> = refusals
        .lines()
        .filter(|line| line.contains(" => ("))
        .filter_map(|line| line.split('"').nth(1))
        .collect();
    assert!(reasons.len() > 20);
    for reason in &reasons {
        assert!(
            read("docs/reference/troubleshooting.md").contains(&format!("| `{reason}` |")),
            "{reason}"
        );
    }
}

#[test]
fn the_tarball_and_the_package_each_have_manual_pages_and_run_from_init_to_a_first_wake() {
    let [Some(dpkg), Some(man)] = ["dpkg-deb", "man"].map(program) else { return };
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
    for (binary, share) in [("rouse", "share"), ("root/usr/bin/rouse", "root/usr/share")] {
        for (page, words) in [("rouse", "rouse-restore(1)"), ("rouse-up", "ROUSE_PLATFORM")] {
            let text = output_of(
                Command::new(&man)
                    .arg("--manpath")
                    .arg(built.path(share).join("man"))
                    .arg(page)
                    .env("LC_ALL", "C"),
            );
            assert!(text.contains(words), "{text}");
        }
        assert!(built.path(share).join("bash-completion/completions/rouse").exists());
        let mut site = site();
        site.set_binary(built.path(binary));
        site.rouse("init python --name test");
        let _up = site.up();
        site.put_to_sleep("python");
        assert!(site.get_host("python.test.localhost").was_held());
    }
}
