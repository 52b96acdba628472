//! This implements `rouse status`.

use std::io::{Write, stdout};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use rouse_controller::api::{
    ErrorBody, Failure, InstanceState, PoolStatus, Refusals, ServiceStatus, State, Status,
};
use rouse_shared::name::ServiceId;
use rouse_shared::route::Route;

use crate::args::{self, Output};
use crate::client::{Client, resolve};
use crate::terminal::{self, plain};

const WATCH_PERIOD: Duration = Duration::from_millis(500);
/// At most this many functions' failures are shown, since there may be thousands.
const MOST_FAILURES: usize = 5;

pub async fn run(config: &Path, options: &args::Status) -> Result<()> {
    let client = Client::locate(config, &options.gateway)?;
    let name = options.name.as_deref();
    let is_json = options.format.output == Output::Json;
    let first = fetch(&client, name).await?;
    match (options.watch, is_json) {
        (false, true) => return terminal::say_json(&first),
        (false, false) => terminal::say(&text(&first, name)),
        (true, _) => watch(&client, name, is_json).await?,
    }
    Ok(())
}

/// Keeps showing the status, even across a restart of the gateway. As JSON, each change is one
/// line.
async fn watch(client: &Client, name: Option<&str>, is_json: bool) -> Result<()> {
    let mut shown = String::new();
    loop {
        let next = match (fetch(client, name).await, is_json) {
            (Ok(status), true) => serde_json::to_string(&status)?,
            (Ok(status), false) => text(&status, name),
            (Err(error), true) => {
                serde_json::to_string(&ErrorBody { error: format!("{error:#}") })?
            }
            (Err(error), false) => plain(&format!("{error:#}")),
        };
        if next != shown {
            let has_reader = if is_json {
                writeln!(stdout(), "{next}").is_ok()
            } else {
                terminal::redraw(&next)
            };
            if !has_reader {
                return Ok(());
            }
        }
        shown = next;
        tokio::time::sleep(WATCH_PERIOD).await;
    }
}

async fn fetch(client: &Client, name: Option<&str>) -> Result<Status> {
    let mut status = client.status().await?;
    if let Some(name) = name {
        let id = resolve(name, status.names())?;
        status.services.append(&mut status.functions);
        status.services.retain(|service| service.name == id);
        status.pools.clear();
        status.refusals.retain(|refusals| refusals.service.as_deref() == Some(id.label()));
    }
    Ok(status)
}

fn text(status: &Status, name: Option<&str>) -> String {
    let mut parts = match (name, &status.services[..]) {
        (Some(_), [service]) => vec![detail(service, status)],
        (_, []) if !status.pools.is_empty() => Vec::new(),
        _ => vec![overview(status)],
    };
    parts.extend(pools(status));
    parts.extend(
        status
            .functions
            .iter()
            .filter(|function| function.state == State::Failed)
            .take(MOST_FAILURES)
            .filter_map(failure),
    );
    let is_troubled = |service: &&ServiceStatus| {
        name.is_some() || service.last_failure.as_ref().is_some_and(|failure| !failure.is_over)
    };
    parts.extend(status.services.iter().filter(is_troubled).filter_map(failure));
    parts.extend(refusals(&status.refusals));
    parts.extend(status.services.iter().flat_map(warnings));
    parts.extend(status.warnings.iter().map(|warning| format!("Warning: {}.", plain(warning))));
    if status.proxies == 0 {
        parts.push("No proxy is connected, so no request is being served.".into());
    }
    if !status.config_errors.is_empty() {
        let errors = status
            .config_errors
            .iter()
            .map(|problem| format!("\n  {}", plain(&problem.to_string())));
        parts.push(format!(
            "The configuration was not reloaded; the last good one is in force for what these concern:{}",
            errors.collect::<String>()
        ));
    }
    parts.join("\n\n")
}

fn overview(status: &Status) -> String {
    let mut rows = vec![["SERVICE", "STATE", "READY", "REQUESTS", "URL", "WHY"].map(String::from)];
    rows.extend(status.services.iter().map(|service| {
        let ready = service
            .instances
            .iter()
            .filter(|instance| instance.state == InstanceState::Ready)
            .count();
        [
            service.name.to_string(),
            terminal::state(service.state),
            format!("{ready}/{}", service.wanted),
            requests(service),
            status.urls(service).into_iter().next().unwrap_or_default(),
            if service.state == State::Failed
                && service
                    .last_failure
                    .as_ref()
                    .is_some_and(|failure| failure.message == service.reason)
            {
                "see below".into()
            } else if let [keeper, ..] = &service.kept_awake_by[..]
                && !service.reason.starts_with("kept awake by")
            {
                format!("{}; also kept awake by {keeper}", plain(&service.reason))
            } else {
                plain(&service.reason)
            },
        ]
    }));
    terminal::table(&rows)
}

fn pools(status: &Status) -> Option<String> {
    let row = |pool: &PoolStatus| {
        let functions =
            || status.functions.iter().filter(|function| function.name.label() == pool.name);
        let assigned: usize = functions()
            .map(|function| {
                function.instances.iter().filter(|instance| instance.address.is_some()).count()
            })
            .sum();
        [
            pool.name.clone(),
            pool.unassigned.to_string(),
            assigned.to_string(),
            pool.ceiling.map_or("-".into(), |ceiling| ceiling.to_string()),
            pool.waiting.to_string(),
            functions().count().to_string(),
        ]
    };
    let head =
        ["POOL", "UNASSIGNED", "ASSIGNED", "CEILING", "WAITING", "FUNCTIONS"].map(String::from);
    (!status.pools.is_empty()).then(|| {
        terminal::table(&[head].into_iter().chain(status.pools.iter().map(row)).collect::<Vec<_>>())
    })
}

fn refusals(all: &[Refusals]) -> Option<String> {
    let row = |refusals: &Refusals| {
        [
            refusals.count.to_string(),
            refusals.service.as_deref().map_or("-".into(), plain),
            plain(&refusals.reason),
            terminal::ago(refusals.seconds_ago),
            plain(&refusals.keys.join(" or ")),
        ]
    };
    let head = ["REFUSED", "SERVICE", "REASON", "LAST", "RAISE"].map(String::from);
    let rows: Vec<_> = [head].into_iter().chain(all.iter().map(row)).collect();
    (!all.is_empty()).then(|| terminal::table(&rows))
}

fn detail(service: &ServiceStatus, status: &Status) -> String {
    let mut rows = Vec::new();
    let mut add = |label: &str, value: String| rows.push([label.into(), value]);
    add("Service", service.name.to_string());
    add("State", format!("{}: {}", terminal::state(service.state), plain(&service.reason)));
    for url in status.urls(service) {
        add("URL", url);
    }
    for route in service.routes.iter().filter(|route| !route.is_short()) {
        add("Route", plain(&describe_route(route)));
    }
    for (label, names) in relations(service) {
        add(label, names);
    }
    add("Requests", requests(service));
    if let Some(release) = &service.release {
        add(
            "Release",
            format!("{release}{}", if service.on_probation { ", on probation" } else { "" }),
        );
    }
    if let Some(release) = &service.pending_release {
        add("Release", format!("{release}, not yet proven"));
    }
    for instance in &service.instances {
        let pid = instance.pid.map(|pid| format!(", process {pid}")).unwrap_or_default();
        let address = instance.address.map(|address| format!(" on {address}")).unwrap_or_default();
        let pod = instance.placement.as_ref().map_or(String::new(), |placement| {
            let node =
                placement.node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
            format!(", pod {}/{}{node}", placement.namespace, placement.pod)
        });
        let container =
            instance.container.as_ref().map_or(String::new(), |name| format!(", container {name}"));
        add(
            "Instance",
            format!(
                "{}{address}{pid}{pod}{container}, release {}",
                instance.state_name(),
                instance.release
            ),
        );
    }
    terminal::table(&rows)
}

fn describe_route(route: &Route) -> String {
    let weights = route.services.iter().map(|(name, weight)| format!(", {name} = {weight}"));
    let stripped = if route.strip_prefix { ", prefix stripped" } else { "" };
    let origin = route.origin.as_ref().map(|origin| format!(" ({origin})"));
    format!("{route}{stripped}{}{}", weights.collect::<String>(), origin.unwrap_or_default())
}

/// Returns a label and some names for each way in which the service is related to others.
pub fn relations(service: &ServiceStatus) -> impl Iterator<Item = (&'static str, String)> {
    let list = |names: &[ServiceId]| Vec::from_iter(names.iter().map(ServiceId::as_str)).join(", ");
    let all = [
        ("Depends on", list(&service.depends_on)),
        ("Group", plain(service.group.as_deref().unwrap_or_default())),
        ("Falls back on", list(service.fallback.as_slice())),
        ("Kept awake by", list(&service.kept_awake_by)),
    ];
    all.into_iter().filter(|(_, names)| !names.is_empty())
}

fn requests(service: &ServiceStatus) -> String {
    let mut text = service.requests_in_flight.to_string();
    if service.requests_held > 0 {
        text += &format!(" + {} held", service.requests_held);
    }
    if service.streams > 0 {
        text += &format!(" + {}", terminal::count(service.streams as usize, "stream"));
    }
    text
}

pub fn warnings(service: &ServiceStatus) -> impl Iterator<Item = String> {
    service
        .warnings
        .iter()
        .map(|warning| format!("Warning about {}: {}.", service.name, plain(warning)))
}

/// Returns the last failure, with the end of the program's output.
pub fn failure(service: &ServiceStatus) -> Option<String> {
    let Failure { message, last_lines, seconds_ago, is_over, .. } =
        service.last_failure.as_ref()?;
    let lines: String = last_lines.iter().map(|line| format!("\n  | {}", plain(line))).collect();
    let mut text = format!("Last failure of {}: it {}{lines}", service.name, plain(message));
    if let Some(seconds) = seconds_ago {
        text += &format!("\nThat was {}.", terminal::ago(*seconds));
    }
    if *is_over {
        text += "\nIt has started well since.";
    }
    Some(text)
}
