//! These tests cover the key, the tokens that it signs, and Skipper's way of giving settings.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rouse_testkit::process::program;
use rouse_testkit::{App, http};
use serde_json::{Value, json};

use super::Pool;
use crate::{Platform, now, site};

#[test]
fn another_library_accepts_both_kinds_of_token_from_openssls_key_which_reaches_no_child_or_log() {
    let (Some(python), Some(openssl)) = (program("test-python"), program("openssl")) else {
        return;
    };
    for (setting, prefix) in [("", "v2.public."), ("paseto_version = \"v4\"", "v4.public.")] {
        let pool = Pool::new(&Platform::Local, 1, setting);
        let site = &pool.site;
        for line in
            ["genpkey -algorithm ed25519 -out own.pem", "pkey -in own.pem -pubout -out own.pub"]
        {
            assert!(
                Command::new(&openssl)
                    .args(line.split(' '))
                    .current_dir(site.path(""))
                    .status()
                    .unwrap()
                    .success()
            );
        }
        let key = site.read("own.pem");
        let began = now();
        let up = site
            .up_with(site.command("up --log-level debug").env("SKIPPER_PASETO_PRIVATE_KEY", &key));
        let instance = pool.pid_of("t-42");
        assert_eq!(
            http::get(site.admin_listen, "/api/v1/public-key").unwrap().text(),
            site.read("own.pub")
        );

        let token = pool.app.events("assign")[0]["token"].as_str().unwrap().to_owned();
        let verify = |key| {
            Command::new(&python)
                .arg(App::script("verify.py"))
                .arg(&token)
                .arg(site.path(key))
                .output()
                .unwrap()
        };
        let claims: Value = serde_json::from_slice(&verify("own.pub").stdout).unwrap();
        assert!(token.starts_with(prefix) && !verify("key.pub.pem").status.success());
        assert_eq!(
            ["sub", "namespace", "deployment"].map(|key| &claims[key]),
            ["t-42", "default", "echo"]
        );
        let [issued, from, until] = ["iat", "nbf", "exp"].map(|key| {
            claims[key].as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_second()
        });
        assert!(
            (began.floor()..=now()).contains(&(issued as f64))
                && from == issued
                && until == issued + 7 * 86_400
        );

        let secret = key.lines().nth(1).unwrap();
        let children = [up.child("proxy").unwrap(), up.child("controller").unwrap(), instance];
        let of_children = children
            .iter()
            .flat_map(|pid| ["environ", "cmdline"].map(|file| format!("/proc/{pid}/{file}")));
        let files =
            of_children.chain(["log", "stdout", ".rouse/last-good-config.json"].map(String::from));
        let help = site
            .command("up --help")
            .env("SKIPPER_PASETO_PRIVATE_KEY", &key)
            .output()
            .unwrap()
            .stdout;
        let said = [site.rouse("status --output json"), String::from_utf8(help).unwrap()];
        assert!(
            files
                .map(|path| site.read(&path))
                .chain(said)
                .all(|text| !text.is_empty() && !text.contains(secret))
        );
    }
}

#[test]
fn a_bad_key_is_refused_at_the_start_with_the_format_and_keygen_overwrites_nothing() {
    let pool = Pool::new(&Platform::Local, 1, "");
    let site = &pool.site;
    let key = pool.site.read("key.pem");
    assert_eq!(site.path("key.pem").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!((site.run("keygen").code, site.read("key.pem")), (2, key.clone()));
    site.write("key.pem", format!("\u{feff}{}", key.replace('\n', "\r\n")));
    site.rouse("check");
    for bad in [site.read("key.pub.pem"), key.replace("MC4", "MC5"), String::new()] {
        site.write("key.pem", bad);
        for command in ["up", "controller", "check"] {
            let outcome = site.run(command);
            assert!(
                outcome.code == 2 && outcome.stderr.contains("Ed25519 key in PKCS#8 PEM"),
                "{outcome:?}"
            );
            assert!(!outcome.stderr.contains(&key.lines().nth(1).unwrap()[20..]));
        }
    }
}

#[test]
fn skippers_flags_beat_its_variables_which_beat_the_file() {
    let pool = Pool::new(
        &Platform::Local,
        1,
        "heartbeat_timeout = \"1h\"\nfunction_assign_path = \"/file\"",
    );
    let site = &pool.site;
    site.write(
        "rouse.toml",
        site.read("rouse.toml").replace("V = ", "ASSIGN_PATH = \"/flag\", V = "),
    );
    let mut command = site.command("up --function-assign-path /flag --hpa-tolerance=0.2 --skip-forbidden-namespaces --scale-interval 1m30s");
    command.args(["--paseto-private-key", &site.read("key.pem")]);
    let _up = site.up_with(
        command
            .env("SKIPPER_FUNCTION_ASSIGN_PATH", "/variable")
            .env("SKIPPER_HEARTBEAT_TIMEOUT", "1000ms"),
    );
    pool.pid_of("a");
    pool.begin("a", "/flag").response().assert_refusal(403, "reserved_path");
    pool.await_no_functions();
    assert!(site.run("check --heartbeat-timeout soon").stderr.contains("such as \"90s\""));
}

#[test]
fn the_example_runs_with_a_key_of_its_own_that_lasts_and_its_program_refuses_a_forged_token() {
    let Some(_) = program("node") else { return };
    let site = site();
    site.write("rouse.toml", include_str!("../../../../conf/pools/rouse.toml"));
    site.write("tenant.mjs", include_str!("../../../../conf/pools/tenant.mjs"));
    let public_key = || http::get(site.admin_listen, "/api/v1/public-key").unwrap().text();
    let first = (site.up(), public_key()).1;
    let _up = site.up();
    assert_eq!(public_key(), first);

    site.await_ready("default/echo", 2);
    let address =
        site.status("default/echo")["instances"][0]["address"].as_str().unwrap().parse().unwrap();
    let forged = http::head(
        "POST",
        "a",
        "/__skipper/assign",
        &format!("X-Skipper-Token: v2.public.{}\r\n", "A".repeat(120)),
    );
    assert_eq!(http::Connection::open(address).send(forged).response().status, 401);
    let function = json!({ "namespace": "default", "deployment": "echo", "tenant": "alice", "scale": { "max_instances": 1 } });
    assert_eq!(site.call(&function, "GET", "/").response().json()["hello"], "alice");
}

#[test]
fn skippers_flags_and_variables_without_effect_are_each_named_with_what_to_use() {
    let site = crate::site();
    site.configure("");
    let mut command = site.command("check --shutdown-timeout 5s --pprof");
    let output =
        command.env("SKIPPER_KUBECONFIG_QPS", "50").env("SKIPPER_NO_SUCH", "1").output().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && said.contains("--drain-seconds"), "{said}");
    for name in ["--shutdown-timeout", "--pprof", "SKIPPER_KUBECONFIG_QPS", "SKIPPER_NO_SUCH"] {
        assert!(said.contains(&format!("Skipper's {name} has no effect")), "{said}");
    }
}
