//! These tests cover callers that could starve the services which they call.

use rouse_testkit::eventually;
use rouse_testkit::http::head;
use rouse_testkit::process::free_address;

use super::put_all_to_sleep;
use crate::site;

#[test]
fn requests_that_fill_the_gateway_can_still_make_their_own_calls() {
    let site = site();
    let [web, api] = ["web", "api"].map(|name| site.app(name));
    let services = web.service("depends_on = [\"api\"]", "") + &api.service("", "");
    site.configure(&format!("limits.max_requests = 4\n{services}"));
    let _up = site.up();
    put_all_to_sleep(&site, &["web", "api"]);

    web.set("hold");
    let mut clients = [(); 4].map(|()| site.begin(&web, "/call?to=API"));
    site.await_held(4);
    site.get(&api, "/").assert_refusal(503, "gateway_busy");
    web.clear("hold");
    assert_eq!(clients.each_mut().map(|client| client.response().status), [200; 4]);
}

#[test]
fn a_service_that_a_running_request_waits_for_starts_before_those_that_would_begin_more() {
    let site = site();
    site.write("rouse.toml", "apps = [\"*.app\"]\nlimits.max_starts = 1");
    let [first, second, third] = ["first", "second", "third"].map(|name| site.app(name));
    let (api, address) = (site.app("api"), free_address());
    let calling = format!(
        "env = {{ API_SERVICE_HOST = \"{}\", API_SERVICE_PORT = \"{}\" }}",
        address.ip(),
        address.port()
    );
    let called = api.service(&format!("listen = \"{address}\""), "");
    site.write("a.app", format!("name = \"a\"\n{}{called}", first.service(&calling, "")));
    site.write("b.app", format!("name = \"b\"\n{}", second.service("", "")));
    site.write("c.app", format!("name = \"c\"\n{}", third.service("", "")));
    let _up = site.up();
    put_all_to_sleep(&site, &["a/first", "a/api", "b/second", "c/third"]);

    let begin = |host: &str, target: &str| {
        let mut client = site.connect();
        client.send(head("GET", host, target, ""));
        client
    };
    for app in [&first, &second, &third] {
        app.set("hold");
    }
    let mut caller = begin("first.a.localhost", "/call?to=API");
    first.await_count("start", 2);
    let _second = begin("second.b.localhost", "/");
    site.await_state("b/second", "Waking");
    let _third = begin("third.c.localhost", "/");
    site.await_state("c/third", "Waking");
    first.clear("hold");
    site.await_state("a/api", "Waking");
    second.clear("hold");
    assert_eq!(caller.response().status, 200);
    third.clear("hold");
    eventually("the third has its turn", || third.count("start") == 2);
    assert!(api.times("start")[1] < third.times("start")[1]);
}
