//! This implements `rouse explain`.

use std::path::Path;

use anyhow::Result;
use rouse_controller::api::{Advice, Explanation, InstanceStatus, NodeReport, RoomReport};

use super::status;
use crate::args::{GatewayArgs, Output};
use crate::client::Client;
use crate::terminal::{self, count, plain};

pub async fn run(config: &Path, gateway: &GatewayArgs, name: &str, output: Output) -> Result<()> {
    let client = Client::locate(config, gateway)?;
    let explanation = client.explain(&client.find(name).await?).await?;
    if output == Output::Json {
        return terminal::say_json(&explanation);
    }
    let mut parts = vec![summary(&explanation), rules(&explanation)];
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
    format!(
        "{} is {:?}: {}.\nIt should have {}, within {min_replicas} to {}, and has {}.\nRequests: {} in flight, {} held.",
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
