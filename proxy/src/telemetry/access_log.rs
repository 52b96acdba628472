//! This is one line of JSON per request, written by a thread of its own so that no request waits
//! for a disk.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use prometheus::IntCounter;
use serde::Serialize;

/// This many lines may wait for the writer. More are dropped and counted.
const BACKLOG: usize = 8192;
/// This much is kept of a field that the client chose, which bounds the backlog's size.
const MAX_FIELD_BYTES: usize = 1024;

/// This says what a request asked for. The query, the other headers and the body are never copied.
#[derive(Default, Serialize)]
pub struct RequestSummary {
    pub client: Option<IpAddr>,
    pub method: String,
    pub host: String,
    pub path: String,
}

#[derive(Serialize)]
pub struct LogLine<'a> {
    pub time: String,
    pub service: Option<&'a str>,
    /// This names a function's pool, or else the service.
    #[serde(skip)]
    pub label: Option<&'a str>,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub request_id: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trace_id: Option<String>,
    #[serde(flatten)]
    pub summary: RequestSummary,
    pub status: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<&'static str>,
    pub bytes: u64,
    pub duration_ms: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_ms: Option<f64>,
}

pub struct AccessLog {
    messages: SyncSender<Message>,
    lost: IntCounter,
}

enum Message {
    Line(Vec<u8>),
    Reopen,
    Flush(mpsc::Sender<()>),
}

impl RequestSummary {
    pub fn new(client: Option<IpAddr>, method: &str, host: &[u8], path: &[u8]) -> Self {
        let text = |bytes: &[u8]| {
            String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_FIELD_BYTES)]).into()
        };

        Self { client, method: text(method.as_bytes()), host: text(host), path: text(path) }
    }
}

impl AccessLog {
    /// Appends to `path`, or without one writes to standard output.
    pub fn open(path: Option<PathBuf>, lost: IntCounter) -> io::Result<Self> {
        let (messages, inbox) = mpsc::sync_channel(BACKLOG);
        let writer = Writer { output: output(path.as_ref())?, path, lost: lost.clone() };
        std::thread::Builder::new().name("access-log".into()).spawn(move || writer.run(&inbox))?;
        Ok(Self { messages, lost })
    }

    pub fn write(&self, line: &LogLine<'_>) {
        let mut json = serde_json::to_vec(line).unwrap_or_default();
        json.push(b'\n');
        if self.messages.try_send(Message::Line(json)).is_err() {
            self.lost.inc();
        }
    }

    /// Opens the file again, for log rotation. It blocks while the backlog is full.
    pub fn reopen(&self) {
        let _ = self.messages.send(Message::Reopen);
    }

    /// Waits, but not for ever, until everything so far is written.
    pub fn flush(&self) {
        let (done, written) = mpsc::channel();
        if self.messages.try_send(Message::Flush(done)).is_ok() {
            let _ = written.recv_timeout(Duration::from_secs(2));
        }
    }
}

struct Writer {
    path: Option<PathBuf>,
    output: Box<dyn Write + Send>,
    lost: IntCounter,
}

impl Writer {
    fn run(mut self, inbox: &Receiver<Message>) {
        while let Ok(first) = inbox.recv() {
            let mut lines = Vec::new();
            for message in std::iter::once(first).chain(inbox.try_iter().take(256)) {
                match message {
                    Message::Line(line) => lines.push(line),
                    Message::Reopen => match output(self.path.as_ref()) {
                        Ok(output) => self.output = output,
                        Err(error) => tracing::warn!(%error, "cannot reopen the access log"),
                    },
                    Message::Flush(done) => {
                        self.write(&std::mem::take(&mut lines));
                        let _ = done.send(());
                    }
                }
            }
            self.write(&lines);
        }
    }

    fn write(&mut self, lines: &[Vec<u8>]) {
        if self.output.write_all(&lines.concat()).is_err() {
            self.lost.inc_by(lines.len() as u64);
        }
    }
}

fn output(path: Option<&PathBuf>) -> io::Result<Box<dyn Write + Send>> {
    Ok(match path {
        Some(path) => Box::new(OpenOptions::new().create(true).append(true).open(path)?),
        None => Box::new(io::stdout()),
    })
}
