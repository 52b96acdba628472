//! These tests cover what is made of containers' labels.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;
use proptest::prelude::*;
use rouse_shared::config::{
    Config, Document, Documents, GivenSetting, Overrides, Protocol, Service,
};
use rouse_shared::name::ServiceId;

use super::{Borrowed, Catalog, Condition, LabelContext};
use crate::platforms::docker::container::{Container, Definition};

const ENABLED: &str = "rouse.enabled=true";

/// Returns a container whose id is its name.
fn lone(name: &str, ports: &[u16], labels: &[&str]) -> Container {
    let pair = |label: &&str| {
        label.split_once('=').map(|(name, value)| (name.into(), value.into())).unwrap()
    };
    let definition = Definition {
        name: name.into(),
        labels: labels.iter().map(pair).collect(),
        exposed_ports: ports.into(),
        ..Definition::default()
    };
    Container { id: name.into(), definition, ..Container::default() }
}

/// Returns a container of the Compose project `shop`.
fn composed(service: &str, ports: &[u16], depends_on: &str, labels: &[&str]) -> Container {
    let composes = [
        "com.docker.compose.project=shop",
        "com.docker.compose.oneoff=False",
        &format!("com.docker.compose.service={service}"),
        &format!("com.docker.compose.depends_on={depends_on}"),
    ];
    lone(service, ports, &[&composes, labels].concat())
}

fn read_beside(file: &str, incumbents: &[&str], containers: &[Container]) -> Catalog {
    let incumbents = incumbents.iter().map(|name| (name.parse().unwrap(), Vec::new()));
    read_after(file, &incumbents.collect(), containers)
}

/// The containers were made in their order.
fn read_after(
    file: &str,
    incumbents: &HashMap<ServiceId, Vec<GivenSetting>>,
    containers: &[Container],
) -> Catalog {
    let text = format!("name = \"file\"\nserver.platform = \"docker\"\n{file}");
    let documents = Documents { main: Document { path: "/rouse.toml".into(), text }, apps: vec![] };
    let config = Config::check(&documents, &Overrides::default()).unwrap();
    let mut containers = containers.to_vec();
    for (second, container) in (0..).zip(&mut containers) {
        container.definition.created_at = Timestamp::from_second(second).unwrap();
    }
    let context = LabelContext {
        config: &config,
        installation: "rouse",
        own_container: Some("gateway"),
        incumbents,
    };
    Catalog::read(&Vec::from_iter(&containers), &context)
}

fn read(containers: &[Container]) -> Catalog {
    read_beside("", &[], containers)
}

impl Catalog {
    fn named(&self, name: &str) -> (&Service, &Borrowed) {
        let id = name.parse().unwrap();
        let service = self.service(&id).unwrap_or_else(|| panic!("{name}: {:?}", self.warnings));
        (service, &self.borrowed[&id])
    }

    fn names(&self) -> String {
        spelled(self.services.iter().map(|service| &service.id))
    }

    fn routes(&self, name: &str) -> String {
        spelled(&self.named(name).0.routes)
    }

    fn all_warnings(&self) -> String {
        spelled(self.warnings.values())
    }
}

fn spelled<Item: ToString>(items: impl IntoIterator<Item = Item>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(" ")
}

#[test]
fn one_label_is_enough_and_gives_the_app_profile() {
    let catalog =
        read(&[lone("My_Blog.1", &[22, 443, 2368], &[ENABLED]), lone("other", &[80], &[])]);
    let (service, borrowed) = catalog.named("docker/my-blog-1");
    assert_eq!(
        (catalog.routes("docker/my-blog-1"), borrowed.port),
        ("my-blog-1.docker.localhost".into(), Some(2368))
    );
    assert_eq!((service.policy.max_concurrency, catalog.limits.max_requests), (100, 8192));
    assert_eq!((catalog.services.len(), catalog.all_warnings()), (1, String::new()));
}

#[test]
fn a_label_beats_the_files_defaults_and_an_empty_one_is_not_set() {
    let containers = [
        lone(
            "a",
            &[80],
            &["rouse.enabled= True ", "rouse.idle-seconds=2m", "rouse.hosts=a.test, b.test"],
        ),
        lone("b", &[80], &[ENABLED, "rouse.idle-seconds=", "rouse.port="]),
    ];
    let catalog = read_beside("defaults.idle_seconds = 7", &[], &containers);
    assert_eq!(
        ["docker/a", "docker/b"].map(|name| catalog.named(name).0.scaling.idle.as_secs()),
        [120, 7]
    );
    assert_eq!(catalog.routes("docker/a"), "a.docker.localhost a.test b.test");
}

#[test]
fn a_route_in_a_label_reaches_each_side_and_a_later_mistake_in_it_leaves_the_last_good_one() {
    let project = |routes: &str| {
        [
            composed("old", &[80], "", &[ENABLED, "rouse.hosts=old.test"]),
            composed("web_next", &[80], "", &[ENABLED, "rouse.fallback=web"]),
            composed("worker", &[], "", &[ENABLED]),
            composed("web", &[80], "", &[ENABLED, &format!("rouse.routes={routes}")]),
        ]
    };
    let to = |services: &str| format!("{{ hosts = ['a.test'], services = {{ {services} }} }}");
    let good =
        read(&project(&format!("[{}, {{ hosts = ['b.test'] }}]", to("web = 9, web_next = 1"))));
    assert_eq!(good.routes("shop/web"), "web.shop.localhost a.test b.test");
    assert_eq!(
        (good.routes("shop/web-next"), good.all_warnings()),
        ("web-next.shop.localhost a.test".into(), "".into())
    );

    let incumbents =
        good.borrowed.iter().map(|(id, own)| (id.clone(), own.routing.clone())).collect();
    let mistakes = [
        (to("web = 0"), "rouse.routes[0].services: the weights of shop/web sum to zero"),
        (to("web = 1, nxt = 1"), "rouse.routes[0].services.nxt: there is no service shop/nxt"),
        (
            to("web = 1, 'file/admin' = 1"),
            "rouse.routes: a label cannot name a service of another application",
        ),
        (to("web = 1, worker = 1"), "lead to shop/worker, which takes no requests"),
        (to("old = 1"), "rouse.routes[0]: shop/web is not among its `services`"),
        (
            "{ hosts = ['old.test'] }".into(),
            "rouse.routes[0].hosts[0]: old.test already belongs to shop/old",
        ),
        ("web=90".into(), "rouse.routes: not a list of routes"),
    ];
    for (routes, expected) in mistakes {
        let catalog = read_after("", &incumbents, &project(&routes));
        let warnings = catalog.all_warnings();
        assert!(
            warnings.contains(expected) && warnings.ends_with("last good routes stay in force"),
            "{warnings}"
        );
        assert_eq!(catalog.services, good.services);
    }
}

#[test]
fn each_mistake_is_named_under_its_label_and_costs_no_other_container() {
    let cases: [(&[&str], &str); 11] = [
        (&["rouse.enabled=yes"], "rouse.enabled: not a valid value"),
        (&["rouse.hosts=a.test"], "rouse.hosts: has no effect by itself"),
        (&[ENABLED, "rouse.idle-seconds=soon"], "rouse.idle-seconds: "),
        (&[ENABLED, "rouse.port=70000"], "rouse.port: "),
        (&[ENABLED, "rouse.name=Not a name"], "rouse.name: not a valid value"),
        (&[ENABLED, "rouse.name=good"], "another service is named docker/good"),
        (&[ENABLED, "rouse.hosts=good.test"], "rouse.hosts: "),
        (&[ENABLED, "rouse.command=sh"], "rouse.command: unknown key"),
        (&[ENABLED, "rouse.waiting-page=/etc/passwd"], "a label cannot name a file"),
        (&[ENABLED, "rouse.depends-on=nobody"], "rouse.depends-on: "),
        (&[ENABLED, "rouse.port=none"], "nothing could wake it"),
    ];
    for (labels, expected) in cases {
        let catalog = read(&[
            lone("good", &[80], &[ENABLED, "rouse.hosts=good.test"]),
            lone("bad", &[80], labels),
        ]);
        let warnings = catalog.all_warnings();
        assert!(
            warnings.starts_with("the container bad is left alone: ")
                && warnings.contains(expected),
            "{warnings}"
        );
        assert_eq!(
            (catalog.names(), &catalog.named("docker/good").1.containers[0][..]),
            ("docker/good".into(), "good")
        );
    }
}

#[test]
fn a_service_keeps_its_host_when_its_container_is_replaced_by_one_that_is_newer_than_a_rival() {
    let containers =
        ["rival", "owner"].map(|name| lone(name, &[80], &[ENABLED, "rouse.hosts=a.test"]));
    assert_eq!(read(&containers).names(), "docker/rival");
    assert_eq!(read_beside("", &["docker/owner"], &containers).names(), "docker/owner");
}

#[test]
fn a_container_that_a_stop_would_remove_or_that_is_rouse_or_another_gateways_is_left_alone() {
    let mut fleeting = lone("fleeting", &[80], &[ENABLED]);
    fleeting.definition.is_auto_removed = true;
    let others = lone("others", &[80], &[ENABLED, "rouse.installation=staging"]);
    let catalog = read(&[fleeting, lone("gateway", &[8082], &[ENABLED]), others]);
    let warnings = catalog.all_warnings();
    assert!(
        warnings.contains("make it without --rm") && warnings.contains("Rouse runs in it"),
        "{warnings}"
    );
    assert_eq!((catalog.names(), catalog.warnings.len()), (String::new(), 2));
}

#[test]
fn a_project_is_an_application_and_a_group_whose_conditions_are_kept_through_what_is_no_service() {
    let catalog = read(&[
        composed(
            "web",
            &[80],
            "migrate:service_completed_successfully:false,cache:service_started:true",
            &[ENABLED, "rouse.idle-seconds=20"],
        ),
        composed(
            "migrate",
            &[80],
            "db:service_healthy:false,absent:service_started:false",
            &[ENABLED],
        ),
        composed("db", &[5432], "", &[ENABLED]),
        composed("cache", &[6379], "", &[]),
        composed("admin", &[80], "", &[ENABLED, "rouse.group=none"]),
    ]);
    assert_eq!(catalog.names(), "shop/admin shop/db shop/web");
    let ((web, of_web), (db, of_db)) = (catalog.named("shop/web"), catalog.named("shop/db"));
    assert_eq!(spelled(&web.depends_on), "shop/db");
    let prerequisites = Vec::from_iter(
        of_web.prerequisites.iter().map(|each| (each.name.as_str(), each.condition)),
    );
    assert_eq!(prerequisites, [("cache", Condition::Started), ("migrate", Condition::Completed)]);
    assert_eq!(
        (db.release.protocol, of_db.must_be_healthy, db.scaling.idle.as_secs()),
        (Protocol::Postgres, true, 20)
    );
    assert!(
        web.group.is_some()
            && web.group == db.group
            && catalog.named("shop/admin").0.group.is_none()
    );
}

#[test]
fn a_database_is_in_use_while_a_dependent_runs_that_is_not_rouses_but_a_web_service_is_not() {
    let catalog = read(&[
        composed("web", &[80], "db", &[ENABLED]),
        composed("db", &[5432], "", &[ENABLED]),
        composed("backup", &[], "db", &[]),
        composed("proxy", &[443], "web", &[]),
    ]);
    assert_eq!(catalog.direct_users, [("backup".into(), "shop/db".parse().unwrap())]);
}

#[test]
fn while_compose_replaces_a_container_the_newer_one_counts_and_a_one_off_never_does() {
    let copy = |id: &str, labels| Container { id: id.into(), ..composed("web", &[80], "", labels) };
    let one_off = lone(
        "web-run",
        &[80],
        &[
            ENABLED,
            "com.docker.compose.project=shop",
            "com.docker.compose.service=web",
            "com.docker.compose.oneoff=True",
        ],
    );
    let catalog = read(&[
        copy("old", &[ENABLED]),
        copy("new", &[ENABLED]),
        copy("second", &[ENABLED, "com.docker.compose.container-number=2"]),
        one_off,
    ]);
    let (web, borrowed) = catalog.named("shop/web");
    assert_eq!(
        (catalog.names(), spelled(&borrowed.containers)),
        ("shop/web".into(), "new second".into())
    );
    assert_eq!((web.scaling.awake_replicas, web.scaling.max_replicas), (2, 2));
}

#[test]
fn sabliers_labels_and_options_become_settings_and_a_member_without_a_router_stays_out_of_reach() {
    let web = [
        "sablier.enable=true",
        "sablier.group=blog",
        "sablier.ready-after=1500ms",
        "sablier.running-hours=09:00-17:00",
        "sablier.running-days=Mon,Tue",
        "sablier.idle.cpu=0.1",
        "traefik.http.routers.web.rule=(Host(`a.test`) || Host(`b.test`)) && PathPrefix(`/blog/`)",
        "traefik.http.routers.web.middlewares=Wake@docker",
        "Traefik.HTTP.Services.web.LoadBalancer.Server.Port=2368",
    ];
    let middleware = [
        "traefik.http.middlewares.wake.plugin.sablier.sessionDuration=1h30m",
        "traefik.http.middlewares.wake.plugin.sablier.dynamic.theme=ghost",
    ];
    let catalog = read(&[
        lone("web", &[80], &web),
        lone("db", &[3306], &["sablier.enable=true", "sablier.group=blog"]),
        lone("traefik", &[80], &middleware),
    ]);
    let ((web, borrowed), (db, _)) = (catalog.named("docker/web"), catalog.named("docker/db"));
    assert_eq!(catalog.routes("docker/web"), "web.docker.localhost a.test/blog b.test/blog");
    assert_eq!((borrowed.port, borrowed.ready_after), (Some(2368), Duration::from_millis(1500)));
    assert!(
        web.scaling.idle.as_secs() == 5400
            && web.scaling.awake_hours.is_some()
            && web.policy.waiting_page.is_some()
    );
    assert!(db.routes.is_empty() && db.ports.is_empty() && web.depends_on == [db.id.clone()]);
    assert_eq!(catalog.all_warnings(), "these labels have no effect in Rouse: sablier.idle.cpu");
}

#[test]
fn a_router_with_another_middleware_is_served_only_when_the_user_says_so() {
    let guarded = |more: &[&str]| {
        let labels = [
            "sablier.enable=true",
            "traefik.http.routers.open.rule=Host(`a.test`)",
            "traefik.http.routers.admin.rule=Host(`a.test`) && PathPrefix(`/admin`)",
            "traefik.http.middlewares.wake.plugin.sablier.group=default",
        ];
        read(&[lone("web", &[80], &[&labels, more].concat())])
    };
    let login = "traefik.http.routers.admin.middlewares=wake,auth";
    let refused: [&[&str]; 6] = [
        &[login],
        &[login, ENABLED],
        &[login, "rouse.skip-middlewares=gzip"],
        &["traefik.http.routers.admin.middlewares[0]=auth"],
        &["traefik.http.routers.admin.middlewares=wake@file"],
        &[
            "traefik.http.routers.admin.middlewares=wake",
            "traefik.http.middlewares.wake.basicauth.users=x",
        ],
    ];
    for labels in refused {
        let catalog = guarded(labels);
        assert!(
            catalog.services.is_empty() && catalog.all_warnings().contains("may be a login"),
            "{labels:?}"
        );
    }
    for consent in
        ["rouse.skip-middlewares=auth", "rouse.skip-middlewares=true", "rouse.hosts=a.test"]
    {
        assert_eq!(
            guarded(&[login, consent]).routes("docker/web"),
            "web.docker.localhost a.test",
            "{consent}"
        );
    }
}

#[test]
fn containers_that_depend_on_each_other_do_not_take_the_rest_with_them() {
    let catalog = read(&[
        lone("a", &[80], &[ENABLED, "rouse.depends-on=b"]),
        lone("b", &[80], &[ENABLED, "rouse.depends-on=a"]),
        lone("c", &[80], &[ENABLED]),
    ]);
    assert_eq!(catalog.names(), "docker/a docker/c");
    assert!(catalog.all_warnings().contains("it and docker/a depend on each other"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn whatever_a_newer_containers_labels_say_an_older_service_stays_as_it_is(
        labels in prop::collection::vec(
            r#"(rouse\.(hosts|port|name|listen|group|depends-on|protocol|idle-seconds|healthcheck|monitors|[a-z.\]]{0,4})|sablier\.(group|running-hours|ready-after)|traefik\.http\.routers\.r\.(rule|middlewares))=(good|good\.test|docker/good|80|tcp|auto|true|Host\(`good\.test`\)|[\[\]{}"'=\n#.a1 é]{0,8})"#,
            0..5,
        )
    ) {
        let good = lone("good", &[80], &[ENABLED, "rouse.hosts=good.test"]);
        let labels = Vec::from_iter(labels.iter().map(String::as_str).chain([ENABLED]));
        let catalog = read(&[good, lone("new", &[80], &labels)]);
        prop_assert_eq!(catalog.routes("docker/good"), "good.docker.localhost good.test");
        prop_assert_eq!(spelled(&catalog.named("docker/good").1.containers), "good");
        prop_assert!(catalog.services.len() == 2 || catalog.all_warnings().contains("the container new is left alone"));
    }
}
