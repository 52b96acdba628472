//! These are Autofission's flags and variables. A flag beats a variable, and an empty variable is
//! none.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use rouse_controller::capacity::{Model, Quantity, Settings};
use rouse_controller::platforms::autofission::{Credentials, Pace};
use rouse_shared::config::LogLevel;
use rouse_shared::name::{is_label_value, is_object_name};

use crate::Misuse;
use crate::args::Format;

#[derive(Args)]
#[command(
    after_help = "The options from --interval-seconds to --headroom-percent are also variables, such as AUTOFISSION_INTERVAL_SECONDS."
)]
pub struct Capacity {
    /// Run one cycle, and exit
    #[arg(long)]
    pub once: bool,
    /// Calculate from a List in JSON, or - for standard input, and write to no cluster
    #[arg(long, value_name = "FILE", conflicts_with = "probe")]
    pub from: Option<PathBuf>,
    /// With --from or --once: show what fits on each node for this Function
    #[arg(long, value_name = "NAMESPACE/NAME")]
    explain: Option<String>,
    #[command(flatten)]
    pub format: Format,

    /// The longest time between two cycles [default: 15]
    #[arg(long, value_name = "N", value_parser = seconds)]
    interval_seconds: Option<Duration>,
    /// The limit of each call to the API [default: 10]
    #[arg(long, value_name = "N", value_parser = seconds)]
    request_timeout_seconds: Option<Duration>,
    /// How often a read is tried [default: 3]
    #[arg(long, value_name = "N", value_parser = attempts)]
    retry_attempts: Option<u32>,
    /// What Fission's fetcher adds to each replica [default: 10m]
    #[arg(long, value_name = "QUANTITY")]
    fetcher_cpu_request: Option<Quantity>,
    /// The same for memory [default: 16Mi]
    #[arg(long, value_name = "QUANTITY")]
    fetcher_memory_request: Option<Quantity>,
    /// The label by which a Function opts in [default: autoscaling.fission.io/cluster-capacity]
    #[arg(long, value_name = "KEY", value_parser = label_key)]
    managed_label: Option<String>,
    /// Its value [default: true]
    #[arg(long, value_name = "VALUE", value_parser = label_value)]
    managed_value: Option<String>,
    /// Count nodes that have a NoSchedule or NoExecute taint
    #[arg(long, overrides_with = "no_include_tainted_nodes")]
    include_tainted_nodes: bool,
    /// Do not, whatever the variable says
    #[arg(long)]
    no_include_tainted_nodes: bool,
    /// Keep room for ordinary pods that wait for a node
    #[arg(long, overrides_with = "no_reserve_pending")]
    reserve_pending: bool,
    /// Do not, whatever the variable says
    #[arg(long)]
    no_reserve_pending: bool,
    /// Refuse a Function that has a pod of any other PriorityClass
    #[arg(long, value_name = "NAME", value_parser = class_name)]
    runtime_priority_class: Option<String>,
    /// DEBUG, INFO, WARNING, ERROR or CRITICAL [default: INFO]
    #[arg(long, value_name = "LEVEL", value_parser = level)]
    log_level: Option<LogLevel>,
    /// Where the probes' files are [default: /tmp/autofission]
    #[arg(long, value_name = "DIR")]
    state_directory: Option<PathBuf>,
    /// How the room is judged [default: autofission]
    #[arg(long)]
    model: Option<ModelName>,
    /// Share the room among the Functions, so that their ceilings fit together
    #[arg(long, overrides_with = "no_fair_share")]
    fair_share: bool,
    /// Do not, whatever the variable says
    #[arg(long)]
    no_fair_share: bool,
    /// The share of each node's CPU and memory that is left alone [default: 0]
    #[arg(long, value_name = "N", value_parser = percent)]
    headroom_percent: Option<u8>,

    /// Credentials, instead of kubectl's or the pod's own
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// A context of the kubeconfig
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// Use the pod's service account
    #[arg(long, conflicts_with_all = ["kubeconfig", "context"])]
    in_cluster: bool,

    /// Exit 0 if a cycle has ended lately: for readiness, one without errors
    #[arg(long, conflicts_with = "once")]
    pub probe: Option<ProbeKind>,
    /// What lately means
    #[arg(long, value_name = "N", value_parser = seconds, default_value = "60")]
    pub max_age_seconds: Duration,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ProbeKind {
    Readiness,
    Liveness,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum ModelName {
    /// CPU, memory and pod slots
    Autofission,
    /// What the scheduler would bind
    Scheduler,
}

pub struct Resolved {
    pub settings: Settings,
    pub pace: Pace,
    pub credentials: Credentials,
    pub log_level: LogLevel,
    pub state_directory: PathBuf,
}

impl Capacity {
    pub fn resolve(&self) -> Result<Resolved, Misuse> {
        let tainted = (self.include_tainted_nodes || self.no_include_tainted_nodes)
            .then_some(self.include_tainted_nodes);
        let include_tainted_nodes = choose(tainted, "INCLUDE_TAINTED_NODES", "false", boolean)?;
        let reserve =
            (self.reserve_pending || self.no_reserve_pending).then_some(self.reserve_pending);
        let reserve_pending = choose(reserve, "RESERVE_PENDING", "false", boolean)?;
        let class =
            choose(self.runtime_priority_class.clone(), "RUNTIME_PRIORITY_CLASS", "", class_name)?;
        let model = choose(self.model, "MODEL", "autofission", |text| {
            ValueEnum::from_str(text, true).or(Err("use autofission or scheduler".into()))
        })?;
        let is_in_pod =
            std::env::var_os("KUBERNETES_SERVICE_HOST").is_some_and(|host| !host.is_empty());
        Ok(Resolved {
            settings: Settings {
                model: if model == ModelName::Scheduler {
                    Model::Scheduler
                } else {
                    Model::Autofission { include_tainted_nodes, reserve_pending }
                },
                fair_share: choose(
                    (self.fair_share || self.no_fair_share).then_some(self.fair_share),
                    "FAIR_SHARE",
                    "false",
                    boolean,
                )?,
                headroom_percent: choose(self.headroom_percent, "HEADROOM_PERCENT", "0", percent)?,
                fetcher_cpu: choose(
                    self.fetcher_cpu_request,
                    "FETCHER_CPU_REQUEST",
                    "10m",
                    str::parse,
                )?,
                fetcher_memory: choose(
                    self.fetcher_memory_request,
                    "FETCHER_MEMORY_REQUEST",
                    "16Mi",
                    str::parse,
                )?,
                managed_label: choose(
                    self.managed_label.clone(),
                    "MANAGED_LABEL",
                    "autoscaling.fission.io/cluster-capacity",
                    label_key,
                )?,
                managed_value: choose(
                    self.managed_value.clone(),
                    "MANAGED_VALUE",
                    "true",
                    label_value,
                )?,
                runtime_priority_class: Some(class).filter(|class| !class.is_empty()),
                explain: self.explain.clone(),
            },
            pace: Pace {
                interval: choose(self.interval_seconds, "INTERVAL_SECONDS", "15", seconds)?,
                request_timeout: choose(
                    self.request_timeout_seconds,
                    "REQUEST_TIMEOUT_SECONDS",
                    "10",
                    seconds,
                )?,
                attempts: choose(self.retry_attempts, "RETRY_ATTEMPTS", "3", attempts)?,
            },
            credentials: match (self.kubeconfig.clone(), self.context.clone()) {
                (None, None) if self.in_cluster || is_in_pod => Credentials::InCluster,
                (path, context) => Credentials::Kubeconfig { path, context },
            },
            log_level: choose(self.log_level, "LOG_LEVEL", "INFO", level)?,
            state_directory: choose(
                self.state_directory.clone(),
                "STATE_DIRECTORY",
                "/tmp/autofission",
                |text| Ok(text.into()),
            )?,
        })
    }
}

/// A variable that is wrong is refused even where a flag beats it.
fn choose<T>(
    flag: Option<T>,
    name: &str,
    default: &str,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<T, Misuse> {
    let variable = std::env::var(format!("AUTOFISSION_{name}")).unwrap_or_default();
    let text = Some(variable.trim()).filter(|text| !text.is_empty()).unwrap_or(default);
    let otherwise =
        parse(text).map_err(|fix| Misuse(format!("AUTOFISSION_{name} is not valid: {fix}")))?;
    Ok(flag.unwrap_or(otherwise))
}

fn seconds(text: &str) -> Result<Duration, String> {
    let number = text.parse().ok().filter(|number| *number > 0.0 && *number <= 1e8);
    number.map(Duration::from_secs_f64).ok_or_else(|| "use a number of seconds above 0".into())
}

/// Autofission takes 0 to mean that nothing is tried again.
fn attempts(text: &str) -> Result<u32, String> {
    let number = text.parse().ok().filter(|number| *number <= 1000);
    number
        .map(|number: u32| number.max(1))
        .ok_or_else(|| "use a whole number from 0 to 1000".into())
}

fn class_name(text: &str) -> Result<String, String> {
    (text.is_empty() || is_object_name(text))
        .then(|| text.into())
        .ok_or_else(|| "use the name of a PriorityClass".into())
}

fn percent(text: &str) -> Result<u8, String> {
    text.parse()
        .ok()
        .filter(|number| *number < 100)
        .ok_or_else(|| "use a whole number from 0 to 99".into())
}

fn boolean(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("use true or false".into()),
    }
}

fn level(text: &str) -> Result<LogLevel, String> {
    match text.to_ascii_uppercase().as_str() {
        "DEBUG" => Ok(LogLevel::Debug),
        "INFO" => Ok(LogLevel::Info),
        "WARNING" | "WARN" => Ok(LogLevel::Warn),
        "ERROR" | "CRITICAL" => Ok(LogLevel::Error),
        _ => Err("use DEBUG, INFO, WARNING, ERROR or CRITICAL".into()),
    }
}

fn label_key(text: &str) -> Result<String, String> {
    let (prefix, name) = text.split_once('/').unwrap_or(("none", text));
    (is_object_name(prefix) && is_label_value(name))
        .then(|| text.into())
        .ok_or_else(|| "use a label's key, such as example.com/managed".into())
}

fn label_value(text: &str) -> Result<String, String> {
    is_label_value(text)
        .then(|| text.into())
        .ok_or_else(|| "use up to 63 letters, digits, dots, hyphens and underscores".into())
}
