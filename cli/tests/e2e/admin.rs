//! These tests cover the admin API over TCP: who may use it, and that it is as described.

use std::os::unix::fs::PermissionsExt;

use rouse_testkit::http::{self, Connection, Response, head};
use rouse_testkit::process::program;
use rouse_testkit::{Site, eventually};
use serde_json::Value;

use crate::manual::{assert_generated, assert_valid, in_project};
use crate::{site, warm};

fn ask(site: &Site, method: &str, host: &str, path: &str, headers: &str) -> Response {
    Connection::open(site.admin_listen)
        .send(head(method, host, &format!("/api/v1/{path}"), headers))
        .response()
}

fn bearer(site: &Site) -> String {
    format!(
        "Authorization: Bearer {}\r\n",
        site.rouse("dashboard").trim().split_once("#token=").unwrap().1
    )
}

#[test]
fn a_change_needs_the_token_and_no_other_sites_page_is_answered_even_with_it() {
    let (site, _app, up) = warm("", "");
    let token = bearer(&site);
    let stop = "services/test/api/stop";
    for (method, host, path, headers, status) in [
        ("GET", "localhost:9083", "status", String::new(), 200),
        ("GET", "localhost", "services/test/nobody", String::new(), 404),
        ("GET", "localhost", "dashboard-link", token.clone(), 404),
        ("GET", "rebound.example", "status", String::new(), 401),
        ("GET", "localhost", "status", "X-Forwarded-For: 192.0.2.1\r\n".into(), 401),
        ("GET", "localhost", "status", "Sec-Fetch-Site: cross-site\r\n".into(), 403),
        ("GET", "admin.example", "status", token.clone(), 200),
        ("POST", "localhost", stop, String::new(), 401),
        ("POST", "localhost", stop, "Authorization: Bearer wrong\r\n".into(), 401),
        ("POST", "localhost:9083", stop, format!("{token}Origin: http://localhost:8082\r\n"), 403),
        ("POST", "localhost", stop, format!("{token}Origin: null\r\n"), 403),
    ] {
        assert_eq!(
            ask(&site, method, host, path, &headers).status,
            status,
            "{method} {host} {path} {headers}"
        );
    }
    assert_eq!(site.status("api")["state"], "Running");
    assert_eq!(
        site.path(".rouse/admin-token").metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );

    up.stop();
    let _up = site.up();
    assert_eq!(
        ask(&site, "POST", "a.example", stop, &format!("{token}Origin: https://a.example\r\n"))
            .json()["state"],
        "Stopped"
    );
    assert!(
        !(site.read("log") + &site.read("stdout")).contains(site.read(".rouse/admin-token").trim())
    );
}

#[test]
fn a_token_of_ones_own_is_read_however_it_was_saved_and_a_short_one_is_refused() {
    let site = site();
    site.configure("[server]\nadmin_token_file = \"token\"");
    site.write("token", "short");
    for command in ["check", "up"] {
        let outcome = site.run(command);
        assert!(outcome.code == 2 && outcome.stderr.contains("admin_token_file"), "{outcome:?}");
    }
    site.write("token", "\u{feff}0123456789abcdef\r\n");
    let _up = site.up();
    assert_eq!(
        ask(&site, "GET", "admin.example", "status", "Authorization: Bearer 0123456789abcdef\r\n")
            .status,
        200
    );
}

const API_PAGE_OPENING: &str = r#"# Admin API

<!-- This page is generated from the routes in controller/src/admin. -->

The dashboard and the `rouse` commands use this API, and so can your scripts. It is under `/api/v1` on port 9083, and on the
socket `admin.sock` in the state directory. [Dashboard](dashboard.md#who-may-use-it) says who needs the token.

```sh
curl http://127.0.0.1:9083/api/v1/services/shop/api
curl -X POST -H "Authorization: Bearer $(cat .rouse/admin-token)" http://127.0.0.1:9083/api/v1/services/shop/api/stop
curl --unix-socket .rouse/admin.sock -X POST http://localhost/api/v1/services/shop/api/resume
```

For a tenant's function, `{app}/{service}` is `NAMESPACE/POOL%2FTENANT`. [openapi.json](openapi.json) describes every field,
and is also served at `/api/v1/openapi.json`.

| Route | Query | What it does |
|---|---|---|
"#;

fn api_page(description: &Value) -> String {
    let mut page = String::from(API_PAGE_OPENING);
    for (path, methods) in description["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            let parameters = operation["parameters"].as_array().into_iter().flatten();
            let in_query = parameters.filter(|parameter| parameter["in"] == "query");
            let query = Vec::from_iter(
                in_query.map(|parameter| format!("`{}`", parameter["name"].as_str().unwrap())),
            );
            let summary = operation["summary"].as_str().unwrap().replace('\n', " ");
            page += &format!(
                "| `{} {path}` | {} | {summary} |\n",
                method.to_uppercase(),
                query.join(", ")
            );
        }
    }
    page
}

#[test]
fn every_route_answers_as_the_openapi_file_says() {
    let Some(python) = program("test-python") else { return };
    let (site, app, _up) = warm("size = \"small\"\n[pools]", "");
    site.get(&app, "/");
    eventually("it has a request to show", || {
        site.api("services/test/api/activity")["requests"][0].is_object()
    });
    let description = http::get(site.admin_listen, "/api/v1/openapi.json").unwrap().json();
    let file = in_project("docs/reference/openapi.json");
    assert_generated("docs/reference/openapi.json", &format!("{description:#}\n"));
    assert_generated("docs/reference/api.md", &api_page(&description));

    let paths = description["paths"].as_object().unwrap();
    assert!(paths.len() > 8);
    let mut answers = Vec::new();
    for (path, methods) in paths {
        let (method, operation) = methods.as_object().unwrap().iter().next().unwrap();
        let path = path[1..].replace("{app}/{service}", "test/api").replace("{command}", "wake");
        let answer = ask(&site, &method.to_uppercase(), "localhost", &path, &bearer(&site));
        let (kind, content) =
            operation["responses"]["200"]["content"].as_object().unwrap().iter().next().unwrap();
        assert!(
            answer.status == 200 && answer.header("content-type").unwrap().starts_with(kind),
            "{path}: {answer:?}"
        );
        if let Some(schema) = content["schema"]["$ref"].as_str() {
            let name = format!("{}.json", path.replace('/', "-"));
            site.write(&name, &answer.body);
            answers.push((schema, site.path(&name)));
        }
    }
    assert!(answers.len() > 8);
    assert_valid(&python, &file, &answers);
}

#[test]
fn the_overview_counts_every_kind_of_failure_as_failed() {
    let site = site();
    let [crashes, hangs, worked, edited, well] =
        ["crashes", "hangs", "worked", "edited", "well"].map(|name| site.app(name));
    crashes.set("fail");
    hangs.set("hold");
    let others = [&crashes, &hangs, &worked, &well]
        .map(|app| app.service("", "startup_timeout_seconds = 5"))
        .concat();
    site.configure(&format!("profile = \"app\"\n{others}{}", edited.service("", "")));
    let _up = site.up();
    for name in ["worked", "edited", "well"] {
        site.put_to_sleep(name);
    }
    worked.set("fail");
    site.get(&worked, "/").assert_refusal(503, "start_failed");
    site.configure(&format!(
        "profile = \"app\"\n{others}{}",
        edited.service("env.FAIL = \"1\"", "")
    ));

    let failed = || {
        let mut page = site.api("overview?state=Failed");
        let services = page["services"].take();
        services
            .as_array()
            .unwrap()
            .iter()
            .map(|service| service["name"].as_str().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    let expected = ["test/crashes", "test/edited", "test/hangs", "test/worked"];
    eventually("all four have failed", || failed() == expected);
    let attempts = crashes.count("start");
    eventually("another attempt has been made", || {
        assert_eq!(failed(), expected);
        crashes.count("start") > attempts
    });
}
