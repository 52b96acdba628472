//! These tests cover ports, dependencies, groups, hours, and services at an address.

use std::time::Duration;

use jiff::Timestamp;

use super::{app, check, only_error};
use crate::config::*;

/// Each service is a name, and keys of its own table.
fn file(name: &str, services: &[(&str, &str)]) -> String {
    let table = |(name, keys): &(&str, &str)| {
        format!("[services.{name}]\ncommand = [\"app\"]\nserverless = {{}}\n{keys}\n")
    };
    format!("name = \"{name}\"\n{}", services.iter().map(table).collect::<String>())
}

fn services(services: &[(&str, &str)]) -> Vec<Service> {
    check(&file("shop", services)).unwrap().services
}

fn with_other_file(main: &str, other: &str) -> Result<Config, Invalid> {
    let document = |path: &str, text: &str| Document { path: path.into(), text: text.into() };
    let documents = Documents {
        main: document("/rouse.toml", main),
        apps: vec![document("/other.toml", other)],
    };
    Config::check(&documents, &Overrides::default())
}

fn port_of(service: &Service) -> u16 {
    service.ports[0].address.port()
}

#[test]
fn a_service_gets_the_address_of_each_dependency_and_member_under_kubernetes_names() {
    let all = services(&[
        ("web", "depends_on = [\"main-db\"]\ngroup = \"front\""),
        ("api", "group = \"front\""),
        ("main-db", "protocol = \"postgres\"\nlisten = \"0.0.0.0:5432\""),
        ("alone", ""),
    ]);
    let links: Vec<String> =
        all[0].release.links.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let api_port = format!("API_SERVICE_PORT={}", port_of(&all[1]));
    assert_eq!(
        links,
        [
            "API_SERVICE_HOST=127.0.0.1",
            &api_port,
            "MAIN_DB_SERVICE_HOST=127.0.0.1",
            "MAIN_DB_SERVICE_PORT=5432"
        ]
    );
    assert_eq!(all[1].release.links["WEB_SERVICE_PORT"], port_of(&all[0]).to_string());
    assert!(all[2].routes.is_empty() && all[2].release.links.is_empty());
    assert!(all[3].ports.is_empty() && all[3].release == services(&[("alone", "")])[0].release);
}

#[test]
fn a_dependency_or_a_group_of_another_application_is_named_in_full() {
    let main = file(
        "shop",
        &[("web", "depends_on = [\"data/db\", \"db\"]\ngroup = \"data/all\""), ("db", "")],
    );
    let other = file("data", &[("db", "group = \"all\"")]);
    let all = with_other_file(&main, &other).unwrap().services;
    assert_eq!(all[0].group, all[2].group);
    assert_eq!(all[0].release.links["DB_SERVICE_PORT"], port_of(&all[1]).to_string());
    assert_eq!(all[0].release.links["DATA_DB_SERVICE_PORT"], port_of(&all[2]).to_string());

    let same_word =
        with_other_file(&file("shop", &[("web", "group = \"all\"")]), &other).unwrap().services;
    assert_ne!(same_word[0].group, same_word[1].group);
    let Invalid(errors) =
        with_other_file(&main.replace("data/all", "data/none"), &other).unwrap_err();
    assert_eq!(errors[0].message, "no service of data is in the group data/none");
}

#[test]
fn a_cycle_an_unknown_name_and_a_taken_port_are_errors_that_name_what_they_concern() {
    let tcp = "protocol = \"tcp\"\nlisten = \"127.0.0.1:6000\"";
    let postgres = "protocol = \"postgres\"\nlisten = \"127.0.0.1:6000\"\ndatabases = [\"shop\"]";
    let cases: [(&[(&str, &str)], &str); 10] = [
        (
            &[
                ("a", "depends_on = [\"b\"]"),
                ("b", "depends_on = [\"c\"]"),
                ("c", "depends_on = [\"a\"]"),
            ],
            "shop/c -> shop/a -> shop/b -> shop/c",
        ),
        (&[("a", "depends_on = [\"a\"]")], "shop/a -> shop/a"),
        (
            &[("a", "depends_on = [\"cahce\"]"), ("cache", "")],
            "there is no service shop/cahce; did you mean \"cache\"?",
        ),
        (&[("a", tcp), ("b", "listen = \"0.0.0.0:6000\"")], "port 6000 is taken by shop/a"),
        (&[("a", tcp), ("b", postgres)], "port 6000 is taken by shop/a"),
        (&[("a", postgres), ("b", postgres)], "the name \"shop\" already leads to shop/a"),
        (&[("a", "listen = \"127.0.0.1:8082\"")], "port 8082 is taken by server.listen"),
        (&[("a", tcp), ("b", "local_port = 6000")], "port 6000 is taken by the program of shop/b"),
        (&[("a", "allowed_networks = [\"10.0.0.0/8\"]")], "it has none"),
        (&[("a", "protocol = \"tcp\"\nhosts = [\"a.example.com\"]")], "names no host"),
    ];
    for (services, words) in cases {
        let error = only_error(&file("shop", services));
        assert!(error.line.is_some() && error.to_string().contains(words), "{error}");
    }
}

#[test]
fn a_dependency_that_rouse_does_not_run_is_only_a_notice() {
    let config = check(
        &(file("shop", &[("web", "depends_on = [\"db\"]")])
            + "[services.db]\nimage = \"postgres\""),
    )
    .unwrap();
    assert_eq!(config.services[0].release, services(&[("web", "")])[0].release);
    assert!(config.services[0].depends_on.is_empty());
    assert!(config.remarks.iter().any(|remark| remark.severity == Severity::Notice
        && remark.message.starts_with("has no effect in Rouse")));
}

#[test]
fn a_chain_of_thousands_is_read_and_its_chosen_ports_differ_and_stay_as_services_come() {
    let chain = |length: usize| {
        let names: Vec<String> = (0..length).map(|number| format!("s{number:04}")).collect();
        let keys = |number: usize| {
            format!(
                "listen = \"auto\"\ndepends_on = {:?}",
                &names[number.saturating_sub(1)..number]
            )
        };
        let keys: Vec<String> = (0..length).map(keys).collect();
        let all: Vec<(&str, &str)> =
            names.iter().zip(&keys).map(|(name, keys)| (&**name, &**keys)).collect();
        let config = check(&format!("profile = \"app\"\n{}", file("shop", &all))).unwrap();
        Vec::from_iter(config.services.iter().map(port_of))
    };
    let ports = chain(3000);
    assert_eq!(HashSet::<&u16>::from_iter(&ports).len(), 3000);
    assert_eq!(ports[..100], chain(100));
}

#[test]
fn a_database_runs_alone_stops_fast_and_has_time_to() {
    let [db] = &services(&[("db", "protocol = \"postgres\"")])[..] else { panic!() };
    assert_eq!(
        (db.update_strategy, db.release.stop_signal, db.release.grace_seconds()),
        (UpdateStrategy::Recreate, StopSignal::Int, 60)
    );
    assert_eq!(
        (db.policy.request_timeout, db.scaling.stream_idle),
        (None, Some(Duration::from_secs(300)))
    );
}

#[test]
fn a_health_check_must_suit_the_protocol() {
    for (protocol, check) in
        [("http", "{ expect = \"OK\" }"), ("tcp", "\"/up\""), ("postgres", "{ expect = \"OK\" }")]
    {
        let error =
            only_error(&app(&format!("protocol = \"{protocol}\"\nhealthcheck = {check}"), ""));
        assert_eq!(error.message, "does not suit the service's protocol");
    }
    let error = only_error(&app("protocol = \"tcp\"\nhealthcheck = { send = \"PING\" }", ""));
    assert_eq!(error.key.unwrap(), "services.api.healthcheck.expect");
}

#[test]
fn a_service_at_an_address_has_both_commands_or_neither() {
    let text = |keys: &str| format!("name = \"shop\"\n[services.nas]\nserverless = {{}}\n{keys}");
    let address = "address = \"nas.lan:445\"\n";
    let alone = check(&text(address)).unwrap();
    assert!(
        only_error(&text("address = \"localhost:8082\"")).message.contains("own server.listen")
    );
    assert!(
        alone.services[0].is_always_there()
            && alone.services[0].scaling.min_replicas == 1
            && alone.remarks.is_empty()
    );
    for (keys, key) in [
        (format!("{address}start_command = [\"up\"]"), "stop_command"),
        (format!("{address}stop_command = [\"down\"]"), "start_command"),
        ("start_command = [\"up\"]\nstop_command = [\"down\"]".into(), "address"),
        (format!("{address}command = [\"app\"]"), "command"),
        ("address = \"http://nas.lan\"".into(), "address"),
    ] {
        assert_eq!(only_error(&text(&keys)).key.unwrap(), format!("services.nas.{key}"));
    }
}

/// Returns each moment at which the hours begin or end, from one moment until another.
fn changes(hours: &str, from: &str, until: &str) -> Vec<String> {
    let config =
        check(&app("", &format!("awake_hours = [{hours}]\ntime_zone = \"Europe/Berlin\"")))
            .unwrap();
    let hours = config.services[0].scaling.awake_hours.clone().unwrap();
    let (mut was_within, mut next) = hours.at(from.parse().unwrap());
    let mut changes = Vec::new();
    while let Some(moment) = next.filter(|moment| *moment < until.parse::<Timestamp>().unwrap()) {
        let is_within;
        (is_within, next) = hours.at(moment);
        if is_within != std::mem::replace(&mut was_within, is_within) {
            changes.push(format!(
                "{} {}",
                if is_within { "from" } else { "to" },
                moment.strftime("%d %H:%M")
            ));
        }
    }
    changes
}

#[test]
fn awake_hours_follow_the_zones_clock_across_midnight_and_daylight_saving() {
    // In 2026 Berlin's clocks go forward on Sunday 29 March, and back on Sunday 25 October, both at 01:00 UTC.
    let spring = |hours| changes(hours, "2026-03-27T00:00Z", "2026-03-31T00:00Z");
    let autumn = |hours| changes(hours, "2026-10-24T00:00Z", "2026-10-26T00:00Z");
    assert_eq!(
        spring("\"Mon-Fri 08:00-18:00\""),
        ["from 27 07:00", "to 27 17:00", "from 30 06:00", "to 30 16:00"]
    );
    assert_eq!(spring("\"Sat 22:00-06:00\""), ["from 28 21:00", "to 29 04:00"]);
    assert_eq!(autumn("\"Sat 22:00-06:00\""), ["from 24 20:00", "to 25 05:00"]);
    assert_eq!(spring("\"Sun 02:15-02:45\""), ["from 29 01:15", "to 29 01:45"]);
    assert_eq!(autumn("\"Sun 02:15-02:45\""), ["from 25 00:15", "to 25 01:45"]);
    for weekend in
        ["\"Sat,Sun\"", "\"saturday - SUNDAY 0:00\u{2013}24:00\"", "\"Sat\", \"Sun 00:00-00:00\""]
    {
        assert_eq!(spring(weekend), ["from 27 23:00", "to 29 22:00"], "{weekend}");
    }
    assert_eq!(spring("\"Sun-Fri\""), ["to 27 23:00", "from 28 23:00"]);
}

#[test]
fn hours_or_a_zone_that_cannot_be_read_are_errors() {
    for hours in [
        "",
        "Mo",
        "Mon 8-18",
        "Mon 08:00",
        "25:00-26:00",
        "08:60-09:00",
        "24:00-01:00",
        "Mon-",
        "\u{663}:00-04:00",
    ] {
        assert!(
            only_error(&app("", &format!("awake_hours = [\"{hours}\"]")))
                .fix
                .contains("Mon-Fri 08:00-18:00")
        );
    }
    assert!(
        only_error(&app("", "awake_hours = [\"Mon\"]\ntime_zone = \"Berlin\""))
            .fix
            .contains("Europe/Berlin")
    );
}
