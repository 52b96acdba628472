//! These tests cover the commands as a person at a terminal sees them.

use std::process::Command;

use rouse_testkit::process::PYTHON;
use rouse_testkit::{Site, eventually};
use serde_json::Value;

use crate::{cold, site};

/// Returns what the command writes to a terminal.
fn on_terminal(site: &Site, arguments: &str, no_color: &str) -> String {
    let mut command = Command::new(&*PYTHON);
    command
        .args(["-c", "import pty, sys; pty.spawn(sys.argv[1:])", env!("CARGO_BIN_EXE_rouse")])
        .args(arguments.split(' '));
    String::from_utf8(
        command
            .current_dir(site.path(""))
            .env("TERM", "xterm")
            .env("NO_COLOR", no_color)
            .output()
            .unwrap()
            .stdout,
    )
    .unwrap()
}

#[test]
fn only_a_terminal_gets_colour_and_its_columns_stay_aligned() {
    let (site, _app, _up) = cold("", "");
    let piped = site.rouse("status");
    let coloured = on_terminal(&site, "status", "");
    assert!(!piped.contains('\x1b') && coloured.contains("\x1b[34mSleeping\x1b[0m"));
    for shown in
        [coloured.replace("\x1b[34m", "").replace("\x1b[0m", ""), on_terminal(&site, "status", "1")]
    {
        assert_eq!(shown.replace('\r', ""), piped);
    }
}

#[test]
fn wake_says_what_it_waits_for_and_watch_shows_each_change() {
    let (site, app, _up) = cold("", "");
    let _watch = site.spawn(&mut site.command("status api --watch --output json"));
    let states = || {
        let lines = site.read("stdout");
        let mut states = Vec::from_iter(
            lines
                .lines()
                .filter_map(|line| serde_json::from_str::<Value>(line).ok())
                .map(|mut status| status["services"][0]["state"].take()),
        );
        states.dedup();
        states
    };
    eventually("it has begun", || states() == ["Sleeping"]);
    app.set("hold");
    let mut wake = site.spawn(&mut site.command("wake api"));
    eventually("both have noticed", || {
        site.read("log").contains("test/api: waiting until 127.0.0.1:") && states().len() == 2
    });
    app.clear("hold");
    assert!(wake.exit_status().success());
    eventually("it has shown all three", || states() == ["Sleeping", "Waking", "Running"]);
}

#[test]
fn bash_completes_commands_flags_and_their_values() {
    let site = site();
    site.write("completions", site.rouse("completions bash"));
    for (typed, offered) in [
        ("status --wa", "--watch"),
        ("res", "resume restore"),
        ("up --platform d", "docker"),
        ("up --namespace-s", "--namespace-selector"),
        ("explain --me", "--method"),
    ] {
        let script = format!(
            "source completions; COMP_WORDS=(rouse {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
             _rouse rouse ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}; echo ${{COMPREPLY[@]}}"
        );
        let mut bash = Command::new("bash");
        let output = bash.args(["-c", &script]).current_dir(site.path("")).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout).trim(), offered);
    }
}
