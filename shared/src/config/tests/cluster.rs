//! These tests cover settings that keep applications apart on a cluster, and those that follow other projects.

use crate::config::*;

const CLUSTER: &str = "[server]\nplatform = \"kubernetes\"\n";

fn check(main: &str, apps: &[String]) -> Result<Config, Invalid> {
    let main =
        Document { path: "/rouse.toml".into(), text: format!("apps = [\"*.toml\"]\n{main}") };
    let document = |(index, text): (usize, &String)| Document {
        path: format!("/{index}.toml").into(),
        text: text.clone(),
    };
    Config::check(
        &Documents { main, apps: apps.iter().enumerate().map(document).collect() },
        &Overrides::default(),
    )
}

fn app(name: &str, keys: &str) -> String {
    format!("name = {name:?}\n[services.api]\nimage = \"a\"\nserverless = {{}}\n{keys}")
}

fn references(config: &Config) -> Vec<&Secret> {
    config.services.iter().flat_map(|service| service.release.secrets.values()).collect()
}

#[test]
fn a_secret_that_two_applications_name_is_warned_of_unless_each_has_its_own() {
    let apps =
        ["shop", "blog"].map(|name| app(name, "secrets.DB = { ref = \"database-password\" }"));
    let shared = check(CLUSTER, &apps).unwrap();
    assert!(
        shared
            .remarks
            .iter()
            .any(|remark| remark.message.contains("shares the secret database-password"))
    );

    let scoped = check(&format!("{CLUSTER}scope_secrets = true"), &apps).unwrap();
    assert!(scoped.remarks.iter().all(|remark| !remark.message.contains("shares")));
    for name in ["shop.database-password", "blog.database-password"] {
        assert!(references(&scoped).contains(&&Secret::Ref(name.into())));
    }
}

#[test]
fn the_gateways_own_secrets_are_refused_as_variables_and_as_files() {
    let main = format!("{CLUSTER}[kubernetes]\nreserved_secrets = [\"paseto\"]");
    for reference in ["paseto/key.pem", "rouse-peers/secret", "sh.helm.release.v1.rouse.v1/release"]
    {
        for keys in [
            format!("secrets.A = {{ ref = {reference:?} }}"),
            format!("files.a = {{ mount_path = \"/a\", secret = {reference:?} }}"),
        ] {
            let refusal = check(&main, &[app("preview", &keys)]).unwrap_err().to_string();
            assert!(refusal.contains("which is the gateway's own"), "{refusal}");
        }
    }
    assert!(check(&main, &[app("preview", "secrets.A = { ref = \"paseto-of-mine\" }")]).is_ok());
}

#[test]
fn hakopods_defaults_change_a_release_and_so_apply_only_on_request() {
    let apps = [app("shop", "run_as_user = 70\n[secrets]\nDB = { ref = \"db\" }")];
    let described = |main: &str| {
        let config = check(main, &apps).unwrap();
        let release = &config.services[0].release;
        let pod = release.pod.as_ref().unwrap();
        (
            references(&config).len(),
            pod.run_as_group,
            pod.fs_group,
            release.grace_seconds(),
            pod.has_only_public_egress,
        )
    };
    assert_eq!(described(CLUSTER), (0, 10001, 10001, 10, false));
    assert_eq!(described(&format!("{CLUSTER}hakopod_defaults = true")), (1, 70, 70, 30, true));
}
