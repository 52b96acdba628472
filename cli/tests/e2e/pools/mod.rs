//! These tests cover warm pools, and the functions that are assigned their instances.

mod callers;
mod ceilings;
mod keys;
mod kubernetes;
mod lifecycle;

use rouse_testkit::cluster::Installation;
use rouse_testkit::http::{Connection, Response};
use rouse_testkit::process::Running;
use rouse_testkit::{App, Site, eventually};
use serde_json::{Value, json};

use crate::Platform;

/// This is a gateway with the pool `echo`, of the test application.
struct Pool {
    site: Site,
    app: App,
    namespace: String,
    has_local_pool: bool,
    settings: String,
}

impl Pool {
    /// `settings` are keys of `[pools]`. Nothing runs yet but, on Kubernetes, the pool's pods.
    fn new(platform: &Platform, size: u32, settings: &str) -> Self {
        let (site, namespace) = match platform {
            Platform::Local | Platform::Docker(_) => (platform.site(), "default".into()),
            Platform::Kubernetes(cluster) => {
                let installation = Installation::new(
                    cluster.clone(),
                    json!({ "pools": { "enabled": true, "keySecret": "key" } }),
                );
                (crate::site().on(installation.clone()), installation.shop.clone())
            }
        };
        site.rouse("keygen");
        let settings = format!(
            "[limits]\nmax_requests = 1000\n[pools]\npaseto_private_key_file = \"key.pem\"\n{settings}\n"
        );
        let pool = Self {
            app: site.app("echo"),
            site,
            namespace,
            has_local_pool: !matches!(platform, Platform::Kubernetes(_)),
            settings,
        };
        pool.release(size, size, "1");
        pool
    }

    /// Bind the two in this order, so that they are dropped in the opposite one.
    fn up(platform: &Platform, size: u32, settings: &str) -> (Self, Running) {
        let pool = Self::new(platform, size, settings);
        let up = pool.site.up();
        pool.await_unassigned(size);
        (pool, up)
    }

    /// Gives the pool a release whose instances have `version` in the variable V.
    fn release(&self, size: u32, max_size: u32, version: &str) {
        let (command, platform_keys) = (self.app.command(), &self.app.platform_keys);
        if self.has_local_pool {
            let keys = format!(
                "command = {command:?}\n{platform_keys}size = {size}\nmax_size = {max_size}\nenv = {{ V = {version:?} }}"
            );
            return self
                .site
                .write("rouse.toml", format!("{}[pools.local.echo]\n{keys}", self.settings));
        }
        self.site.write("rouse.toml", &self.settings);
        self.site.installation().cluster.apply(&self.app.pool(
            &self.namespace,
            size,
            max_size,
            version,
        ));
    }

    /// Returns the header's JSON, with these keys changed or added.
    fn function(&self, tenant: &str, changes: Value) -> Value {
        let mut function = json!({ "namespace": self.namespace, "deployment": "echo", "tenant": tenant, "scale": { "max_instances": 1 } });
        function.as_object_mut().unwrap().extend(changes.as_object().cloned().unwrap_or_default());
        function
    }

    fn begin(&self, tenant: &str, target: &str) -> Connection {
        self.site.call(&self.function(tenant, Value::Null), "GET", target)
    }

    /// Returns the answer of an instance, which must have been assigned once, and to this
    /// function's tenant.
    #[track_caller]
    fn ask(&self, function: &Value, target: &str) -> Value {
        checked(
            function["tenant"].as_str().unwrap(),
            &self.site.call(function, "GET", target).response(),
        )
    }

    #[track_caller]
    fn pid_of(&self, tenant: &str) -> i32 {
        self.ask(&self.function(tenant, Value::Null), "/")["pid"].as_i64().unwrap() as i32
    }

    #[track_caller]
    fn await_unassigned(&self, count: u32) {
        eventually(&format!("{count} are unassigned"), || {
            self.site.metric("rouse_pool_unassigned", &[]) == f64::from(count)
        });
    }

    #[track_caller]
    fn await_assigned(&self, count: u32) {
        eventually(&format!("{count} are assigned"), || {
            self.site.metric("rouse_instances", &[]) == f64::from(count)
                && self.site.metric("rouse_instances", &["ready"]) == f64::from(count)
        });
    }

    #[track_caller]
    fn await_no_functions(&self) {
        eventually("no function is left", || self.site.api("status")["functions"] == json!([]));
    }

    /// Returns the tenant of each assignment so far, in order.
    fn assignments(&self) -> Vec<String> {
        self.app
            .events("assign")
            .iter()
            .map(|event| event["function"]["tenant"].as_str().unwrap().into())
            .collect()
    }
}

#[track_caller]
fn checked(tenant: &str, response: &Response) -> Value {
    let answer = response.json();
    assert_eq!(
        answer["assigned"]
            .as_array()
            .unwrap()
            .iter()
            .map(|function| &function["tenant"])
            .collect::<Vec<_>>(),
        [tenant]
    );
    answer
}
