//! These tests cover services with `protocol = "postgres"`, with the real server and the real psql.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rouse_testkit::docker::own_user;
use rouse_testkit::process::{Running, Signal, free_address, program, signal};
use rouse_testkit::{Site, eventually};

use super::database::Database;
use super::{port_of, put_all_to_sleep};
use crate::django;
use crate::guides::example;
use crate::{Platform, site, under_load};

on_every_platform!(
    psql_to_a_sleeping_database_answers_and_the_database_then_stops_cleanly,
    a_database_whose_port_is_open_is_not_ready_until_it_takes_logins,
    django_and_its_database_go_from_nothing_to_a_page_and_back_to_nothing,
    every_acknowledged_row_is_there_after_100_sleeps_under_a_writer_with_controller_kills,
);

fn asleep(platform: &Platform, serverless: &str) -> Option<(Site, Database, Running, SocketAddr)> {
    let site = platform.site();
    let database = Database::new(&site, "db")?;
    site.configure(&database.service("", serverless));
    let up = site.up();
    site.put_to_sleep("db");
    let address = port_of(&site, "db");
    Some((site, database, up, address))
}

fn psql_to_a_sleeping_database_answers_and_the_database_then_stops_cleanly(platform: &Platform) {
    let Some((site, database, _up, address)) = asleep(platform, "idle_seconds = 2") else { return };
    let mut pooled = database.session(address, "");
    assert_eq!(pooled.ask("create table notes as select 'kept'; table notes"), "kept");
    site.await_state("db", "Sleeping");
    assert!(database.was_shut_down_cleanly());
    assert!(pooled.ask("select 1").contains("the gateway has closed this idle connection"));
    assert_eq!(database.query(address, "", "table notes").unwrap(), "kept");
}

fn a_database_whose_port_is_open_is_not_ready_until_it_takes_logins(platform: &Platform) {
    let Some((site, database, _up, address)) = asleep(platform, "") else { return };
    // A standby that takes no queries refuses every login, until it is promoted.
    database.add_settings("hot_standby = off");
    std::fs::write(database.data.join("standby.signal"), "").unwrap();
    std::fs::set_permissions(
        database.data.join("standby.signal"),
        std::os::unix::fs::PermissionsExt::from_mode(0o666),
    )
    .unwrap();
    let mut session = database.session(address, "");
    session.send("select pg_is_in_recovery()");
    eventually("it is found to take no logins", || {
        site.status("db")["reason"] == "it does not take logins yet"
    });
    site.await_held(1);
    std::fs::write(database.data.join("promote"), "").unwrap();
    signal(database.postmaster(), Signal::USR1);
    assert_eq!(session.line(), "f");
}

#[test]
fn a_cancel_request_reaches_a_running_query_and_neither_it_nor_a_scanner_wakes_anything() {
    let Some((site, database, _up, address)) = asleep(&Platform::Local, "") else { return };
    let cancel = b"\0\0\0\x10\x04\xd2\x16\x2e\0\0\0\x01\0\0\0\x02";
    let tls_request = b"\0\0\0\x08\x04\xd2\x16\x2f";
    for (sent, answer) in
        [(&cancel[..], ""), (tls_request, "N"), (b"", ""), (b"GET / HTTP/1.1\r\n\r\n", "")]
    {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.write_all(sent).unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        let mut received = String::new();
        stream.read_to_string(&mut received).unwrap();
        assert_eq!(received, answer);
    }
    assert_eq!((site.status("db")["state"].as_str(), site.wakes("db")), (Some("Sleeping"), 1.0));

    let mut session = database.session(address, "");
    session.send("select pg_sleep(600)");
    let sleepers = "select count(*) from pg_stat_activity where wait_event = 'PgSleep'";
    eventually("the query runs", || database.query(address, "", sleepers).unwrap() == "1");
    session.interrupt();
    assert_eq!(
        [session.line(), session.line()],
        ["Cancel request sent", "ERROR:  canceling statement due to user request"]
    );
}

#[test]
fn a_silent_transaction_outlasts_the_idle_period_and_a_stop_waits_for_its_commit() {
    let Some((site, database, _up, address)) = asleep(&Platform::Local, "idle_seconds = 1") else {
        return;
    };
    let witness = site.app("witness");
    let mut session = database.session(address, "");
    assert_eq!(session.ask("begin; create table notes as select 'kept'; table notes"), "kept");
    site.configure(
        &(database.service("", "idle_seconds = 1") + &witness.service("", "idle_seconds = 3")),
    );
    witness.await_count("term", 1);
    assert_eq!(site.instances("db", "ready"), 1);

    site.rouse("stop db --no-wait");
    site.get(&witness, "/");
    witness.await_count("term", 2);
    assert!(database.query(address, "", "select 1").unwrap_err().contains("FATAL:  stopped: "));
    assert_eq!(site.instances("db", "draining"), 1);
    assert_eq!(session.ask("commit; select 'committed'"), "committed");
    site.rouse("stop db");
    assert!(database.was_shut_down_cleanly() && !site.read("log").contains("drain limit"));
    site.rouse("resume db");
    assert_eq!(database.query(address, "", "table notes").unwrap(), "kept");
}

#[test]
fn a_transaction_that_never_ends_is_cut_at_the_drain_limit() {
    let site = site();
    let Some(database) = Database::new(&site, "db") else { return };
    site.configure(&format!("server.drain_seconds = 2\n{}", database.service("", "")));
    let _up = site.up();
    let mut session = database.session(port_of(&site, "db"), "");
    assert_eq!(session.ask("begin; select 1"), "1");
    site.rouse("stop db");
    site.await_log("the drain limit has passed");
    assert!(database.was_shut_down_cleanly());
}

#[test]
fn databases_share_a_port_by_server_name_or_by_database_name_and_only_the_one_that_is_asked_for_wakes()
 {
    let site = site();
    let make = |name| program("openssl").and(Database::new(&site, name));
    let (Some(shop), Some(blog)) = (make("shop"), make("blog")) else { return };
    shop.offer_tls();
    let address = free_address();
    let listen = format!("listen = \"{address}\"\n");
    site.configure(
        &(shop.service(&format!("{listen}hosts = [\"db.example.com\"]"), "")
            + &blog.service(&listen, "")),
    );
    let _up = site.up();
    put_all_to_sleep(&site, &["shop", "blog"]);

    let whom = "select current_setting('data_directory') || ' ' || ssl from pg_stat_ssl where pid = pg_backend_pid()";
    let answer = |database: &Database, is_encrypted: bool| {
        Ok(format!("{} {is_encrypted}", database.data.display()))
    };
    for host in ["DB.example.com", "shop.test.localhost"] {
        assert_eq!(
            shop.query(address, &format!("host={host} sslmode=require dbname=postgres"), whom),
            answer(&shop, true)
        );
    }
    assert_eq!((site.wakes("shop"), site.wakes("blog")), (2.0, 1.0));
    for mode in ["disable", "prefer"] {
        assert_eq!(blog.query(address, &format!("sslmode={mode}"), whom), answer(&blog, false));
        assert_eq!(shop.query(address, &format!("sslmode={mode}"), whom), answer(&shop, false));
    }
    assert!(
        blog.query(address, "dbname=other", whom)
            .unwrap_err()
            .contains("No service on this port has this database")
    );
}

fn django_and_its_database_go_from_nothing_to_a_page_and_back_to_nothing(platform: &Platform) {
    let site = platform.site();
    let Some(gunicorn) = program("gunicorn") else { return };
    let (Some(django_admin), Some(database)) =
        (program("django-admin"), Database::new(&site, "db"))
    else {
        return;
    };
    let settings = example("database/settings.py")
        + "ALLOWED_HOSTS = ['*']\nDATABASES['default'].update(NAME='db', USER='postgres')\n";
    django::start_project(&site, &django_admin, &settings, django::COUNTING_PAGE);
    // The example's own tables are used as far as they can be: its paths and its user are the reader's.
    let web = example("database/local/rouse.toml")
        .split_once("[services.web]")
        .unwrap()
        .1
        .replace("\"gunicorn\"", &format!("{gunicorn:?}, \"--chdir\", {:?}", site.path("")));
    let image = site.platform_keys(&own_user());
    site.configure(&format!(
        "profile = \"app\"\ndefaults.idle_seconds = 3\n{}[services.web]\n{image}{web}",
        database.service("", "")
    ));
    let _up = site.up();
    let address = port_of(&site, "db");
    let mut migrate = std::process::Command::new(program("test-python").unwrap());
    migrate.args(["manage.py", "migrate"]).current_dir(site.path(""));
    migrate
        .env("DB_SERVICE_HOST", address.ip().to_string())
        .env("DB_SERVICE_PORT", address.port().to_string());
    let migrated = migrate.output().unwrap();
    assert!(migrated.status.success(), "{migrated:?}");

    for visit in ["1", "2"] {
        eventually("nothing runs", || {
            ["web", "db"].iter().all(|name| site.status(name)["state"] == "Sleeping")
        });
        assert!(database.was_shut_down_cleanly());
        let response = site.get_host("shop.example.com");
        assert_eq!((response.text(), response.was_held()), (visit.into(), true));
    }
}

fn every_acknowledged_row_is_there_after_100_sleeps_under_a_writer_with_controller_kills(
    platform: &Platform,
) {
    let Some((site, database, up, address)) = asleep(platform, "") else { return };
    database.query(address, "", "create table rows (id int primary key)").unwrap();
    let last_id = AtomicU32::new(0);
    let lives = Mutex::new(BTreeSet::new());
    let write = || {
        let id = last_id.fetch_add(1, Relaxed);
        let sql = format!(
            "begin; insert into rows values ({id}); select pg_postmaster_start_time(); commit"
        );
        let life = database.query(address, "", &sql)?;
        lives.lock().unwrap().insert(life);
        Ok::<_, String>(id)
    };
    let outcomes = under_load(1, write, || {
        for round in 1..=100 {
            // The kills fall in turn on a database that is stopping, that is starting, and that serves.
            let mut kill_in =
                (round % 10 == 0).then(|| ["stopping", "starting", "ready"][round / 10 % 3]);
            eventually("it has slept and woken", || {
                site.run("sleep db --no-wait");
                if kill_in.take_if(|state| site.instances("db", state) > 0).is_some() {
                    signal(up.child("controller").unwrap(), Signal::KILL);
                }
                lives.lock().unwrap().len() > round
            });
            if kill_in.is_some() {
                signal(up.child("controller").unwrap(), Signal::KILL);
            }
        }
    });

    let stored = database.query(address, "", "select id from rows order by id").unwrap();
    let acknowledged: Vec<String> = outcomes.iter().flatten().map(u32::to_string).collect();
    assert_eq!(Vec::from_iter(stored.lines()), acknowledged);
    // A psql that is kept off the processor for a second after its login looks like a pool's idle connection.
    for failure in outcomes.iter().filter_map(|outcome| outcome.as_ref().err()) {
        assert!(failure.contains("the gateway has closed this idle connection"), "{failure}");
    }
}
