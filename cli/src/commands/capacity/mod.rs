//! This implements `rouse capacity`.

mod args;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use rouse_controller::capacity::{Ceiling, CeilingResult, View, calculate};
use rouse_controller::platforms::autofission::{CeilingWriter, Marker};
use rouse_shared::config::LogFormat;
use rouse_shared::signals::StopSignals;
use serde_json::json;
use tokio_util::sync::CancellationToken;

pub use args::Capacity;

use super::explain::{by_node, size};
use crate::args::Output;
use crate::terminal::{self, count, plain};
use crate::{Misuse, logging};
use args::{ProbeKind, Resolved};

pub async fn run(options: &Capacity) -> Result<()> {
    let Resolved { settings, pace, credentials, log_level, state_directory } = options.resolve()?;
    if let Some(probe) = options.probe {
        let marker =
            if matches!(probe, ProbeKind::Readiness) { Marker::Ready } else { Marker::Live };
        ensure!(
            marker.is_fresh(&state_directory, options.max_age_seconds),
            "no such cycle has ended lately"
        );
        return Ok(());
    }
    if let Some(path) = &options.from {
        let view = read(path).map_err(|cause| Misuse(format!("{}: {cause}", path.display())))?;
        let results = calculate(&view, &settings);
        // Freeing a large cluster pod by pod takes a tenth of the time, and the process is about to exit.
        std::mem::forget(view);
        return report(&results, options.format.output);
    }
    let _log = logging::start(log_level, LogFormat::Auto)?;
    let writer = CeilingWriter::open(credentials, settings, pace).await.map_err(Misuse)?;
    if options.once {
        return report(
            &writer.once().await.map_err(|cause| anyhow!(cause))?,
            options.format.output,
        );
    }
    let mut signals = StopSignals::new()?;
    let stop = CancellationToken::new();
    let stopper = stop.clone();
    tokio::spawn(async move {
        signals.recv().await;
        stopper.cancel();
    });
    let outcome = writer.keep(&state_directory, &stop).await;
    outcome
        .with_context(|| format!("cannot use {}; set --state-directory", state_directory.display()))
}

fn read(path: &Path) -> Result<View, String> {
    match path.to_str() {
        Some("-") => View::of_list(std::io::stdin().lock()),
        _ => View::of_list(File::open(path).map_err(|cause| format!("cannot be read: {cause}"))?),
    }
}

fn report(results: &BTreeMap<String, CeilingResult>, output: Output) -> Result<()> {
    let errors: Vec<&String> =
        results.values().filter_map(|result| result.as_ref().err()).collect();
    match output {
        Output::Json => {
            let entry = |result: &CeilingResult| {
                result
                    .as_ref()
                    .map_or_else(|error| json!({ "error": error }), |ceiling| json!(ceiling))
            };
            terminal::say_json(
                &results
                    .iter()
                    .map(|(name, result)| (name, entry(result)))
                    .collect::<BTreeMap<_, _>>(),
            )?;
        }
        Output::Text if results.is_empty() => {
            terminal::say("No Function has opted in by its label.")
        }
        Output::Text => terminal::say(&text(results)),
    }
    ensure!(errors.is_empty(), "{} of {} failed", errors.len(), count(results.len(), "Function"));
    Ok(())
}

fn text(results: &BTreeMap<String, CeilingResult>) -> String {
    let mut rows = vec![["FUNCTION", "WAS", "MAXSCALE", "REPLICA", "BOUND BY"].map(String::from)];
    let mut notes = Vec::new();
    for (name, result) in results {
        match result {
            Ok(ceiling) => {
                rows.push(row(name, ceiling));
                if !ceiling.not_modelled.is_empty() {
                    let left_out = ceiling.not_modelled.join(", ");
                    notes.push(format!(
                        "Fewer of {} may fit. Not modelled: {left_out}.",
                        plain(name)
                    ));
                }
                if let Some(nodes) = ceiling.nodes.clone() {
                    notes.push(by_node(&Vec::from_iter(nodes.into_iter().map(Into::into))));
                }
            }
            Err(error) => {
                rows.push([
                    plain(name),
                    String::new(),
                    "error".into(),
                    String::new(),
                    String::new(),
                ]);
                notes.push(plain(error));
            }
        }
    }
    notes.dedup();
    [terminal::table(&rows)].into_iter().chain(notes).collect::<Vec<_>>().join("\n\n")
}

fn row(name: &str, ceiling: &Ceiling) -> [String; 5] {
    let floor = if u64::from(ceiling.max_scale) > ceiling.fit {
        format!("; only {} fit", ceiling.fit)
    } else {
        String::new()
    };
    [
        plain(name),
        ceiling.current.to_string(),
        ceiling.max_scale.to_string(),
        size(ceiling.cpu_milli, ceiling.memory_bytes),
        plain(&ceiling.bound_by) + &floor,
    ]
}
