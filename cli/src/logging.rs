//! This is the log, on standard error. A thread of its own writes it, so that a stalled disk or a pipe that
//! nobody reads holds up nothing else.

use std::io::{self, IsTerminal, Write, stderr};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use rouse_shared::config::{LogFormat, LogLevel};
use rouse_shared::log;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;

/// A log that takes nothing may fall this many lines behind. Later ones are then dropped.
const MOST_WAITING_LINES: usize = 4096;
const LAST_LINES_TIMEOUT: Duration = Duration::from_secs(1);

/// Dropping this waits a moment for the last lines.
#[must_use]
pub struct LogGuard(Queue);

#[derive(Clone)]
struct Queue(SyncSender<Message>);

enum Message {
    Line(Vec<u8>),
    Flush(mpsc::Sender<()>),
}

pub fn start(level: LogLevel, format: LogFormat) -> io::Result<LogGuard> {
    let (sender, messages) = mpsc::sync_channel(MOST_WAITING_LINES);
    std::thread::Builder::new().name("log".into()).spawn(move || write_all(&messages))?;
    let queue = Queue(sender);
    let guard = LogGuard(queue.clone());
    start_with(level, format, move || queue.clone());
    Ok(guard)
}

fn write_all(messages: &Receiver<Message>) {
    let mut told_of = 0;
    for message in messages {
        match message {
            // This fails for good once a pipe is closed, so saying so would only fail again.
            Message::Line(line) if stderr().write_all(&line).is_err() => {
                log::count_lost_line();
                told_of = log::lost_lines();
            }
            Message::Line(_) if log::lost_lines() > told_of => {
                let count = log::lost_lines() - told_of;
                told_of += count;
                tracing::warn!(count, "lines of this log were dropped because nothing read them");
            }
            Message::Line(_) => {}
            Message::Flush(done) => drop(done),
        }
    }
}

/// Each write is one whole line.
impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.0.try_send(Message::Line(line.into())).is_err() {
            log::count_lost_line();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        let (done, written) = mpsc::channel();
        if self.0.try_send(Message::Flush(done)).is_ok() {
            let _ = written.recv_timeout(LAST_LINES_TIMEOUT);
        }
        Ok(())
    }
}

impl Drop for LogGuard {
    fn drop(&mut self) {
        let _ = self.0.flush();
    }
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
