//! This follows the guide to canaries.

use rouse_testkit::eventually;
use rouse_testkit::http::{Response, head};
use rouse_testkit::process::PYTHON;

use super::{copy_example, example_with};
use crate::site;

#[test]
fn a_canary_gets_its_share_keeps_its_visitors_and_is_covered_for_when_it_is_broken() {
    let site = site();
    copy_example("canary", &site);
    let settings = example_with("canary/rouse.toml", &[("python3", &PYTHON)]);
    site.write("rouse.toml", &settings);
    let _up = site.up();
    let visit =
        |headers: &str| site.connect().send(head("GET", "shop.localhost", "/", headers)).response();
    let is_canary = |response: &Response| response.text() == "version 2\n";
    assert!(is_canary(&visit("X-Canary: 1\r\n")));

    let first_visits = Vec::from_iter((0..200).map(|_| visit("")));
    let canaries = Vec::from_iter(first_visits.iter().filter(|response| is_canary(response)));
    assert!((1..60).contains(&canaries.len()), "{}", canaries.len());
    let cookie = canaries[0].header("set-cookie").unwrap().split(';').next().unwrap();
    assert!((0..10).all(|_| is_canary(&visit(&format!("Cookie: {cookie}\r\n")))));

    site.rouse("sleep web-next");
    std::fs::rename(site.path("v2"), site.path("lost")).unwrap();
    assert_eq!(visit("X-Canary: 1\r\n").text(), "version 1\n");

    std::fs::rename(site.path("lost"), site.path("v2")).unwrap();
    site.write(
        "rouse.toml",
        settings.replace("web = 90, web-next = 10", "web = 0, web-next = 100"),
    );
    eventually("everyone gets the new version", || (0..20).all(|_| is_canary(&visit(""))));
}
