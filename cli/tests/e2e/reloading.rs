//! These tests cover changing the configuration of a gateway that is running.

use std::fs;
use std::io::Write;

use rouse_testkit::process::{Signal, is_alive};
use rouse_testkit::{Site, eventually};

use crate::{Platform, site, warm};

on_every_platform!(
    a_saved_file_adds_and_removes_services_and_leaves_the_others_running,
    editing_a_source_file_releases_it_and_a_broken_edit_displaces_nothing_even_after_sleep,
    a_held_request_goes_to_the_release_that_replaced_the_one_it_was_waiting_for,
);

fn await_complaint(site: &Site, about: &str) {
    eventually(about, || site.api("status")["config_errors"].to_string().contains(about));
}

fn a_saved_file_adds_and_removes_services_and_leaves_the_others_running(platform: &Platform) {
    let (site, api, _up) = platform.warm("", "");
    let web = site.app("web");
    site.configure(
        &(web.service("hosts = [\"moving.test\"]", "") + &api.service("", "idle_seconds = 200")),
    );
    eventually("the new service answers", || site.get_host("moving.test").status == 200);

    web.set("busy");
    let mut in_flight = site.begin(&web, "/?while=busy");
    web.await_count("request", 2);
    site.configure(&api.service("hosts = [\"moving.test\"]", ""));
    eventually("the host has moved", || site.get_host("moving.test").pid() == api.pids()[0]);
    eventually("the old service is unknown", || site.get(&web, "/").status == 404);
    assert_eq!(web.count("term"), 0);

    web.clear("busy");
    assert_eq!(in_flight.response().status, 200);
    eventually("nothing is left of it", || {
        site.status("web").is_null() && site.metric("rouse_requests_total", &["test/web"]) == 0.0
    });
    assert!(!is_alive(web.pids()[0]));
    assert_eq!(api.count("start"), 1);
}

#[test]
fn a_bad_empty_missing_or_half_saved_file_is_reported_and_removes_nothing() {
    let (site, app, _up) = warm("", "");
    let good = site.read("rouse.toml");
    let before_serverless = &good[..good.find("[services.api.serverless]").unwrap()];
    let spoilers: [(&str, &dyn Fn()); 5] = [
        ("did you mean `idle_seconds`", &|| {
            site.write("rouse.toml", format!("{good}idle_secs = 1"))
        }),
        ("invalid TOML", &|| site.write("rouse.toml", &good[..60])),
        ("the file is empty", &|| site.write("rouse.toml", "")),
        ("cannot read the file", &|| fs::remove_file(site.path("rouse.toml")).unwrap()),
        ("looks half-saved", &|| site.write("rouse.toml", before_serverless)),
    ];
    for (complaint, spoil) in spoilers {
        spoil();
        await_complaint(&site, complaint);
        assert_eq!(site.get(&app, "/").pid(), app.pids()[0]);
        site.await_log(complaint);
        assert_eq!(site.metric("rouse_config_ok", &[]), 0.0);
    }
    site.write("rouse.toml", &good);
    eventually("the complaint is withdrawn", || site.metric("rouse_config_ok", &[]) == 1.0);
}

#[test]
fn a_file_that_is_still_open_for_writing_is_read_only_on_sighup() {
    let (site, app, mut up) = warm("", "");
    let mut file = fs::File::create(site.path("rouse.toml")).unwrap();
    writeln!(file, "name = \"test\"").unwrap();
    // Several times the pause after which a closed file is read.
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert_eq!(site.get(&app, "/").status, 200);

    write!(file, "{}", app.service("hosts = [\"new.test\"]", "")).unwrap();
    up.signal(Signal::HUP);
    eventually("the new host answers", || site.get_host("new.test").status == 200);
    assert!(!site.read("log").contains("restarting"));
}

#[test]
fn sighup_applies_a_file_that_looked_half_saved() {
    let (site, app, mut up) = warm("", "");
    site.write(
        "rouse.toml",
        site.read("rouse.toml").split("[services.api.serverless]").next().unwrap(),
    );
    await_complaint(&site, "SIGHUP");
    up.signal(Signal::HUP);
    eventually("the service is gone", || site.get(&app, "/").status == 404);
}

#[test]
fn application_files_are_noticed_in_a_new_directory_and_when_renamed_into_place() {
    let site = site();
    let app = site.app("api");
    site.write("rouse.toml", "apps = [\"apps/*.toml\"]");
    let _up = site.up();
    site.write("apps/test.toml", format!("name = \"test\"\n{}", app.service("", "")));
    eventually("the service answers", || site.get(&app, "/").status == 200);

    site.write("next", format!("name = \"test\"\n{}", app.service("suspended = true", "")));
    fs::rename(site.path("next"), site.path("apps/test.toml")).unwrap();
    site.await_state("api", "Stopped");
    assert!(site.run("resume api").stderr.contains("suspended = true"));

    fs::remove_file(site.path("apps/test.toml")).unwrap();
    eventually("the service is gone", || site.get(&app, "/").status == 404);
}

#[test]
fn a_file_behind_a_symbolic_link_is_followed() {
    let site = site();
    let app = site.app("api");
    site.write("real/gateway.toml", "name = \"test\"\n");
    std::os::unix::fs::symlink("real/gateway.toml", site.path("rouse.toml")).unwrap();
    let _up = site.up();
    site.write("real/gateway.toml", format!("name = \"test\"\n{}", app.service("", "")));
    eventually("the service answers", || site.get(&app, "/").status == 200);
}

fn editing_a_source_file_releases_it_and_a_broken_edit_displaces_nothing_even_after_sleep(
    platform: &Platform,
) {
    let site = platform.site();
    site.rouse("init python --name test");
    let heading = "[services.python]\n";
    let with_mounts = format!("{heading}{}update_strategy = \"rolling\"\n", site.mount_keys());
    site.write("rouse.toml", site.read("rouse.toml").replace(heading, &with_mounts));
    let _up = site.up();
    let greeting = || site.get_host("python.test.localhost").json()["hello"].take();
    assert_eq!(greeting(), "from Python");
    site.write("hello.py", site.read("hello.py").replace("from Python", "again"));
    eventually("the edit is live", || greeting() == "again");

    site.write("hello.py", "def broken(");
    eventually("the failure shows", || site.rouse("status").contains("SyntaxError"));
    assert_eq!(greeting(), "again");
    site.rouse("sleep python");
    assert_eq!(greeting(), "again");
    assert!(site.rouse("status").contains("the previous one stays in service"));
}

fn a_held_request_goes_to_the_release_that_replaced_the_one_it_was_waiting_for(
    platform: &Platform,
) {
    let (site, app, _up) = platform.cold("env = { V = \"1\" }", "");
    app.set("hold");
    let mut held = site.begin(&app, "/");
    app.await_count("start", 2);
    site.configure(&app.service("env = { V = \"2\" }", ""));
    app.await_count("start", 3);
    app.await_count("term", 2);
    app.clear("hold");
    assert_eq!(held.response().json()["env"]["V"], "2");
}

#[test]
fn one_bad_file_costs_only_its_own_changes_even_after_a_restart() {
    let site = site();
    let [first, second] = ["first", "second"].map(|name| site.app(name));
    let write = |name: &str, text: String| {
        site.write(&format!("apps/{name}.toml"), format!("name = {name:?}\n{text}"))
    };
    site.write("rouse.toml", "apps = [\"apps/*.toml\"]");
    write("a", first.service("hosts = [\"a.test\"]", ""));
    write("b", second.service("hosts = [\"b.test\"]", ""));
    let up = site.up();

    write("a", first.service("hosts = [\"lost.test\"]", "").replace("command", "comand"));
    await_complaint(&site, "did you mean `command`");
    write("b", second.service("hosts = [\"new.test\"]", ""));
    eventually("the other file's change applies", || site.get_host("new.test").status == 200);
    assert_eq!(site.run("check").code, 2);

    up.stop();
    let _up = site.up();
    let statuses = ["a.test", "new.test", "lost.test"].map(|host| site.get_host(host).status);
    assert_eq!(statuses, [200, 200, 404]);
    await_complaint(&site, "a.toml");
}
