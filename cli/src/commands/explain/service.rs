//! This says why a service has as many instances as it does.

use anyhow::Result;
use rouse_controller::api::{
    Advice, Explanation, InstanceStatus, NodeReport, RoomReport, StackWake, StackWakeStep,
};

use crate::args::Output;
use crate::client::Client;
use crate::commands::status;
use crate::terminal::{self, count, plain};

const TIMELINE_COLUMNS: f64 = 40.0;

pub async fn run(client: &Client, name: &str, output: Output) -> Result<()> {
    let explanation = client.explain(&client.find(name).await?).await?;
    if output == Output::Json {
        return terminal::say_json(&explanation);
    }
    let mut parts = vec![summary(&explanation), rules(&explanation)];
    parts.extend(explanation.stack_wake.iter().map(timeline));
    parts.extend(explanation.room.iter().map(room));
    parts.extend(explanation.prewarm.iter().map(|prewarm| format!("Prewarm: {prewarm}.")));
    parts.extend(status::failure(&explanation.service));
    parts.extend(status::warnings(&explanation.service));
    terminal::say(&parts.join("\n\n"));
    Ok(())
}

fn summary(Explanation { service, min_replicas, .. }: &Explanation) -> String {
    let in_state = |name| {
        let number =
            service.instances.iter().filter(|instance| instance.state_name() == name).count();
        (number > 0).then(|| format!("{number} {name}"))
    };
    let present: Vec<String> =
        InstanceStatus::STATE_NAMES.into_iter().filter_map(in_state).collect();
    let relations: String =
        status::relations(service).map(|(label, names)| format!("\n{label}: {names}.")).collect();
    format!(
        "{} is {:?}: {}.\nIt should have {}, within {min_replicas} to {}, and has {}.\nRequests: {} in flight, {} held.{relations}",
        service.name,
        service.state,
        plain(&service.reason),
        count(service.wanted as usize, "instance"),
        service.ceiling,
        if present.is_empty() { "none".into() } else { present.join(", ") },
        service.requests_in_flight,
        service.requests_held,
    )
}

fn rules(Explanation { service, advice, max_replicas, .. }: &Explanation) -> String {
    let row = |Advice { instances, reason, decides }: &Advice| {
        [format!("{} {instances}", if *decides { ">" } else { " " }), reason.clone()]
    };
    let table = terminal::table(&advice.iter().map(row).collect::<Vec<_>>());
    let capped = if advice.iter().any(|rule| rule.instances > service.ceiling) {
        let way_out = if *max_replicas == Some(service.ceiling) {
            "raise max_replicas for more"
        } else {
            "there is no room for more"
        };
        format!("\nThe ceiling of {} is lower, and limits it; {way_out}.", service.ceiling)
    } else {
        String::new()
    };
    format!("What each rule asks for; the highest is followed:\n{table}{capped}")
}

/// Dots stand for a wait, and a bar for a start.
fn timeline(StackWake { steps, .. }: &StackWake) -> String {
    let whole_ms =
        steps.iter().map(|step| step.ended_ms.unwrap_or(step.began_ms)).fold(1.0, f64::max);
    let column = |milliseconds: f64| (milliseconds / whole_ms * TIMELINE_COLUMNS).round() as usize;
    let row = |step: &StackWakeStep| {
        let waited = column(step.began_ms);
        let started = column(step.ended_ms.unwrap_or(whole_ms)).saturating_sub(waited).max(1);
        let end = match step.ended_ms {
            Some(at) if step.has_failed => format!("failed at {at:.0} ms"),
            Some(at) => format!("ready at {at:.0} ms"),
            None => "not ready".into(),
        };
        let bar = ".".repeat(waited) + &"#".repeat(started);
        [format!("  {}", step.service), bar, format!("started at {:.0} ms,", step.began_ms), end]
    };
    format!(
        "The latest wake of its stack:\n{}",
        terminal::table(&steps.iter().map(row).collect::<Vec<_>>())
    )
}

fn room(room: &RoomReport) -> String {
    let mut text = format!(
        "There is room for {} of {}, bound by {}.",
        count(room.fit as usize, "instance"),
        size(room.cpu_milli, room.memory_bytes),
        plain(&room.bound_by),
    );
    if room.fit_alone > room.fit {
        text +=
            &format!(" Without what Rouse's other services have, {} would fit.", room.fit_alone);
    }
    if !room.not_modelled.is_empty() {
        text += &format!("\nFewer may fit. Not modelled: {}.", room.not_modelled.join(", "));
    }
    format!("{text}\n{}", by_node(&room.nodes))
}

pub fn size(cpu_milli: u64, memory_bytes: u64) -> String {
    format!("{cpu_milli}m, {}Mi", memory_bytes.div_ceil(1 << 20))
}

pub fn by_node(nodes: &[NodeReport]) -> String {
    let row =
        |node: &NodeReport| [plain(&node.node), node.replicas.to_string(), plain(&node.bound_by)];
    let head = ["NODE", "FIT", "BOUND BY"].map(String::from);
    terminal::table(&[head].into_iter().chain(nodes.iter().map(row)).collect::<Vec<_>>())
}
