//! This is the log, on standard error.

use std::io::{IsTerminal, stderr};

use rouse_shared::config::{LogFormat, LogLevel};
use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;

/// A log that takes nothing may fall this many lines behind. Later ones are then dropped.
const MOST_WAITING_LINES: usize = 16_384;

pub fn start(level: LogLevel, format: LogFormat) {
    start_with(level, format, stderr);
}

/// Writes the log on a thread of its own, so that a stalled disk or pipe holds up nothing else. The
/// last lines are written when the result is dropped.
pub fn start_in_background(level: LogLevel, format: LogFormat) -> WorkerGuard {
    let (writer, guard) = NonBlockingBuilder::default()
        .buffered_lines_limit(MOST_WAITING_LINES)
        .thread_name("log")
        .finish(stderr());
    start_with(level, format, writer);
    guard
}

fn start_with(
    level: LogLevel,
    format: LogFormat,
    writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static,
) {
    let level = match level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    // Libraries stay silent at every level, because their messages quote requests. The exception
    // is the one that reports failures to accept a connection.
    let filter = Targets::new()
        .with_target("rouse", level)
        .with_target("pingora_core::services", Level::ERROR);
    let is_terminal = stderr().is_terminal();
    // A failure to write the log has nowhere to be reported.
    let layer = tracing_subscriber::fmt::layer().with_writer(writer).log_internal_errors(false);
    let layer = match (format, is_terminal) {
        (LogFormat::Json, _) | (LogFormat::Auto, false) => layer.json().flatten_event(true).boxed(),
        (LogFormat::Text, _) | (LogFormat::Auto, true) => {
            layer.with_target(false).with_ansi(crate::terminal::has_colour()).boxed()
        }
    };
    tracing_subscriber::registry().with(layer).with(filter).init();
}
