//! This is the `rouse` command: arguments, supervision and terminal output. It holds no policy.

mod args;
mod client;
mod commands;
mod logging;
mod terminal;

use std::process::ExitCode;

use clap::Parser;
use rouse_shared::config::Invalid;

use args::{Args, Command};
use commands::{
    capacity, check, control, explain, init, keygen, logs, reference, render, restore, serve,
    status, up, upgrade,
};
use rouse_controller::api::Command as ServiceCommand;

/// The user must change what they asked for. The exit status is 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Misuse(String);

impl Misuse {
    fn of(error: impl std::fmt::Display) -> Self {
        Self(format!("{error:#}"))
    }
}

/// Only work that waits for a disk needs these, and each costs memory.
const MOST_BLOCKING_THREADS: usize = 32;

fn main() -> ExitCode {
    if let Some(exit) = rouse_controller::platforms::run_if_shim() {
        return exit;
    }
    let Args { config, command } = Args::parse();
    let outcome = match command {
        Command::Up(overrides) => block_on(up::run(&config, overrides)),
        Command::Upgrade(gateway) => block_on(upgrade::run(&config, &gateway)),
        Command::Proxy(options) => serve::proxy(&config, &options),
        Command::Controller(options) => block_on(serve::controller(&config, &options)),
        Command::Check { format, overrides } => check::run(&config, &overrides, format.output),
        Command::Render { format, overrides } => {
            block_on(render::run(&config, overrides, format.output))
        }
        Command::Status(options) => block_on(status::run(&config, &options)),
        Command::Dashboard(gateway) => block_on(reference::dashboard(&config, &gateway)),
        Command::Schema => reference::schema(),
        Command::Completions { shell } => reference::completions(shell),
        Command::ManPages { directory } => reference::man_pages(&directory),
        Command::Explain(options) => block_on(explain::run(&config, &options)),
        Command::Stop(target) => block_on(control::run(&config, &target, ServiceCommand::Stop)),
        Command::Resume(target) => block_on(control::run(&config, &target, ServiceCommand::Resume)),
        Command::Wake(target) => block_on(control::run(&config, &target, ServiceCommand::Wake)),
        Command::Sleep(target) => block_on(control::run(&config, &target, ServiceCommand::Sleep)),
        Command::Restore(overrides) => block_on(restore::run(&config, &overrides)),
        Command::Logs(options) => block_on(logs::run(&config, &options)),
        Command::Keygen(options) => keygen::run(&options),
        Command::Capacity(options) => block_on(capacity::run(&options)),
        Command::Init(options) => init::run(&config, &options),
    };
    outcome.map_or_else(|error| fail(&error), |()| ExitCode::SUCCESS)
}

fn block_on(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .max_blocking_threads(MOST_BLOCKING_THREADS)
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(command);
    runtime.shutdown_background();
    outcome
}

fn fail(error: &anyhow::Error) -> ExitCode {
    if let Some(Invalid(problems)) = error.downcast_ref() {
        terminal::report(problems);
        return ExitCode::from(2);
    }
    terminal::report_error(&format!("{error:#}"));
    ExitCode::from(if error.is::<Misuse>() { 2 } else { 1 })
}
