//! These are Skipper's flags and variables that have no effect in Rouse. They are accepted, so that a deployment
//! which has them starts, and each is named in a notice with what to use instead.

use std::path::Path;

use clap::Arg;

use super::Overrides;
use super::problem::{Problem, Severity};

const VARIABLE_PREFIX: &str = "SKIPPER_";

/// Each group of flags comes with its fix.
const WITHOUT_EFFECT: [(&[&str], &str); 9] = [
    (&["host", "port"], "functions answer at --pools-listen"),
    (
        &[
            "controller-headless-service-host",
            "controller-port",
            "controller-service-host",
            "hash-ring-wait-time",
            "heartbeat-interval",
            "pod-ip",
        ],
        "remove it; gateways find each other through the Lease",
    ),
    (
        &["kubeconfig-burst", "kubeconfig-qps"],
        "remove it; Rouse slows down when the API server asks",
    ),
    (&["log-file", "log-file-format", "log-file-level"], "collect standard error instead"),
    (
        &[
            "max-round-trip-attempts",
            "round-trip-retry-max-timeout",
            "round-trip-retry-min-timeout",
        ],
        "remove it; a request is offered to six instances, without pauses",
    ),
    (
        &["pprof", "pprof-host", "pprof-port", "pprof-shutdown-timeout"],
        "remove it; profile Rouse with perf",
    ),
    (&["shutdown-timeout"], "use --drain-seconds"),
    (
        &[
            "telemetry-metric",
            "telemetry-metric-otlp",
            "telemetry-prometheus-host",
            "telemetry-prometheus-port",
        ],
        "scrape --metrics-listen and --admin-listen",
    ),
    (
        &["telemetry", "telemetry-shutdown-timeout", "telemetry-trace"],
        "set OTEL_EXPORTER_OTLP_ENDPOINT to send spans",
    ),
];

fn flags() -> impl Iterator<Item = (&'static str, &'static str)> {
    WITHOUT_EFFECT.into_iter().flat_map(|(names, fix)| names.iter().map(move |name| (*name, fix)))
}

pub(super) fn arguments() -> impl Iterator<Item = Arg> {
    flags().map(|(name, _)| {
        Arg::new(name).long(name).hide(true).num_args(0..=1).default_missing_value("true")
    })
}

/// Names each of those flags that is given, and each `SKIPPER_` variable that Rouse does not read.
pub(super) fn notices(main_file: &Path, overrides: &Overrides) -> Vec<Problem> {
    let given = flags().filter(|(name, _)| overrides.get(name).is_some());
    let mut unused: Vec<(String, String)> =
        given.map(|(name, fix)| (format!("--{name}"), fix.into())).collect();
    for (variable, value) in std::env::vars_os() {
        let variable = variable.to_string_lossy();
        let Some(name) = variable.strip_prefix(VARIABLE_PREFIX).filter(|_| !value.is_empty())
        else {
            continue;
        };
        let flag = name.to_ascii_lowercase().replace('_', "-");
        let fix = match flags().find(|(name, _)| *name == flag) {
            Some((_, fix)) => fix.into(),
            None if Overrides::reads_variable(&variable) => continue,
            None if Overrides::reads_variable(&format!("ROUSE_{name}")) => {
                format!("use ROUSE_{name}")
            }
            None => "remove it, or correct its spelling".into(),
        };
        unused.push((variable.escape_debug().to_string(), fix));
    }
    unused.sort();
    let notice = |(name, fix): (String, String)| Problem {
        severity: Severity::Notice,
        ..Problem::of_file(main_file, format!("Skipper's {name} has no effect in Rouse"), &fix)
    };
    unused.into_iter().map(notice).collect()
}
