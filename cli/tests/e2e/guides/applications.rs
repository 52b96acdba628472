//! These tests follow the guide to Django, Gitea and a static site.

use std::fs;

use rouse_testkit::http::Response;
use rouse_testkit::process::{PYTHON, Running, program};
use rouse_testkit::{Site, eventually};
use serde_json::json;

use super::{assert_nothing_was_refused, example, example_with, run};
use crate::browser::Browser;
use crate::django;
use crate::{edge, site, under_load};

const SHOP: &str = "shop/web";

/// Starts a gateway with these settings, for a project that greets.
fn serve_django(settings: &str) -> Option<(Site, Running)> {
    let django_admin = program("gunicorn").and(program("django-admin"))?;
    let site = site();
    let in_production = "DEBUG = False\nALLOWED_HOSTS = ['shop.example.com']\n";
    django::start_project(&site, &django_admin, in_production, django::GREETING_PAGE);
    site.write("shop/broken.py", "def broken(");
    site.write(".env", "GREETING=first\n");
    site.write("rouse.toml", settings);
    let up = site.up();
    Some((site, up))
}

fn visit(site: &Site) -> Response {
    site.get_host("shop.example.com")
}

#[test]
fn django_serves_every_request_through_a_broken_release_and_a_good_one() {
    let good = example("django/rouse.toml");
    let Some((site, _up)) = serve_django(&good) else { return };
    site.put_to_sleep(SHOP);
    assert_eq!(site.get_host("web.shop.localhost").status, 400);

    let responses = under_load(
        2,
        || visit(&site),
        || {
            site.write("rouse.toml", good.replace("shop.wsgi", "shop.broken"));
            eventually("status shows why", || {
                site.rouse("status shop/web").contains("Worker failed to boot")
            });
            assert_eq!(visit(&site).text(), "first");

            site.write(".env", "GREETING=second\n");
            site.write("rouse.toml", &good);
            eventually("the good release serves", || visit(&site).text() == "second");
        },
    );
    assert!(responses.iter().all(|response| response.status == 200));
    site.put_to_sleep(SHOP);
    assert_eq!(visit(&site).text(), "second");
}

#[test]
fn without_a_health_check_django_comes_back_by_itself_from_a_release_that_listens_and_dies() {
    let good = example_with("django/rouse.toml", &[("healthcheck", "# healthcheck")]);
    let Some((site, _up)) = serve_django(&good) else { return };
    assert_eq!(visit(&site).text(), "first");
    let release = site.status(SHOP)["release"].take();

    site.write("rouse.toml", good.replace("shop.wsgi", "shop.broken"));
    eventually("it has failed", || site.status(SHOP)["last_failure"]["exit_status"] == 3);
    assert_eq!(
        (visit(&site).text(), site.status(SHOP)["release"].take()),
        ("first".into(), release)
    );
    site.put_to_sleep(SHOP);
    assert_eq!(visit(&site).text(), "first");
}

#[test]
fn chromium_loads_a_page_of_200_modules_over_http2_from_a_sleeping_server() {
    let Some(chromium) = program("openssl").and(program("chromium")) else { return };
    let site = site();
    edge::issue(&site, "site");
    let mut page = String::from("<!doctype html><link rel=icon href=data:,><script type=module>\n");
    for number in 0..200 {
        site.write(&format!("public/{number}.js"), "window.count = (window.count ?? 0) + 1;");
        page += &format!("import './{number}.js';\n");
    }
    site.write(
        "public/index.html",
        page + "document.title = `${window.count} loaded`;</script><title></title>",
    );
    site.write("rouse.toml", example_with("static-site/rouse.toml", &[("python3", &PYTHON)]));
    let _up = site.up();
    site.put_to_sleep("site/www");

    let url = format!("https://www.site.localhost:{}/", site.listen.port());
    let mut browser = Browser::open(&chromium, &site, &url);
    browser.await_text("title", "200 loaded");
    let protocols =
        "[...new Set(performance.getEntriesByType('resource').map(file => file.nextHopProtocol))]";
    assert_eq!(browser.evaluate(protocols), json!(["h2"]));
    assert_nothing_was_refused(&site);
}

/// With these settings Gitea is installed already, and reaches for nothing outside its directory.
const GITEA_SETTINGS: &str = "\
    [server]\nHTTP_ADDR = 127.0.0.1\nROOT_URL = http://git.example.com/\nOFFLINE_MODE = true\nDISABLE_SSH = true\n\
    SSH_CREATE_AUTHORIZED_KEYS_FILE = false\n[database]\nDB_TYPE = sqlite3\n[security]\nINSTALL_LOCK = true\n\
    [repository]\nENABLE_PUSH_CREATE_USER = true\n[cron.update_checker]\nENABLED = false\n";

#[test]
fn a_git_push_of_50_mib_wakes_gitea_and_is_still_there_after_a_new_release() {
    let (Some(git), Some(gitea)) = (program("git"), program("gitea")) else { return };
    let site = site();
    site.write(
        "custom/conf/app.ini",
        format!("I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true\n{GITEA_SETTINGS}"),
    );
    let home = site.path("").display().to_string();
    let variables = format!("GITEA_WORK_DIR={home}\nHOME={home}\n");
    site.write("gitea.env", &variables);
    run(&site, &gitea, &format!("--work-path {home} migrate"));
    let account = "--username tester --password long-enough --email tester@example.com --must-change-password=false";
    run(&site, &gitea, &format!("--work-path {home} admin user create {account}"));

    let git = |arguments: &str| {
        run(
            &site,
            &git,
            &format!("-c core.compression=0 -c http.extraHeader=Host:git.example.com {arguments}"),
        )
    };
    let mut noise = vec![0; 50 << 20];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    site.write("work/noise", &noise);
    git("init work");
    git("-C work add noise");
    git("-C work -c user.name=tester -c user.email=tester@example.com commit --message noise");
    site.write("rouse.toml", example("gitea/rouse.toml"));
    let _up = site.up();
    site.put_to_sleep("code/gitea");

    let url = format!("http://tester:long-enough@{}/tester/noise.git", site.listen);
    git(&format!("-C work push {url} HEAD:refs/heads/main"));
    let first = site.status("code/gitea")["release"].take();
    let statuses = under_load(
        1,
        || site.get_host("git.example.com").status,
        || {
            site.write("gitea.env", variables + "TZ=UTC\n");
            eventually("the new release serves", || site.status("code/gitea")["release"] != first);
        },
    );
    assert!(statuses.iter().all(|status| *status == 200));
    git(&format!("clone --branch main {url} copy"));
    assert!(fs::read(site.path("copy/noise")).unwrap() == noise);
    assert_nothing_was_refused(&site);
}
