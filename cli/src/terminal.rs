//! This writes to the terminal. A reader that has gone away, as `head` does, is no error.

use std::io::{IsTerminal, Write, stderr, stdout};
use std::time::{Duration, Instant};

use annotate_snippets::{Group, Level, Origin, Renderer};
use anstyle::{AnsiColor, Style};
use rouse_controller::api::State;
use rouse_shared::config::{Problem, Severity};
use serde::Serialize;

pub fn say(text: &str) {
    let _ = writeln!(stdout(), "{text}");
}

/// Has `print` run, but waits only a moment for it, so that a pipe that nobody reads cannot hold up a gateway.
pub fn unless_stuck(print: impl FnOnce() + Send + 'static) {
    let (done, printed) = std::sync::mpsc::channel::<()>();
    let _ = std::thread::Builder::new().spawn(move || {
        print();
        drop(done);
    });
    let _ = printed.recv_timeout(std::time::Duration::from_secs(1));
}

pub fn say_json(value: &impl Serialize) -> anyhow::Result<()> {
    say(&serde_json::to_string_pretty(value)?);
    Ok(())
}

/// Prints problems on standard error, without the lines they are about, which may hold secrets.
pub fn report(problems: &[Problem]) {
    for problem in problems {
        let level = match problem.severity {
            Severity::Error => Level::ERROR,
            Severity::Warning => Level::WARNING,
            Severity::Notice => Level::NOTE.with_name("notice"),
        };
        let here = std::env::current_dir().unwrap_or_default();
        let mut origin = Origin::path(
            problem.file.strip_prefix(here).unwrap_or(&problem.file).to_string_lossy(),
        );
        if let (Some(line), Some(column)) = (problem.line, problem.column) {
            origin = origin.line(line).char_column(column);
        }
        let help = Level::HELP.message(plain(&problem.fix));
        render(level.primary_title(problem.headline()).element(origin).element(help));
    }
}

pub fn report_error(message: &str) {
    render(Group::with_title(Level::ERROR.primary_title(message)));
}

pub fn report_notice(message: &str) {
    render(Group::with_title(Level::NOTE.with_name("notice").primary_title(message)));
}

fn render(group: Group<'_>) {
    let renderer = if has_colour() { Renderer::styled() } else { Renderer::plain() };
    let _ = writeln!(stderr(), "{}", renderer.render(&[group]));
}

pub fn has_colour() -> bool {
    takes_colour(&stderr())
}

fn takes_colour(stream: &impl IsTerminal) -> bool {
    is_capable(stream) && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

fn is_capable(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("TERM").is_none_or(|value| value != "dumb")
}

/// Returns text from a program or a file, with nothing left in it that a terminal would obey.
pub fn plain(text: &str) -> String {
    let mut plain = String::new();
    for character in text.chars() {
        match character {
            _ if character.is_control() && character != '\t' => {
                plain.extend(character.escape_default())
            }
            _ => plain.push(character),
        }
    }
    plain
}

/// Returns a state's name, in its colour if standard output is a terminal.
pub fn state(state: State) -> String {
    let colour = match state {
        State::Sleeping => AnsiColor::Blue,
        State::Waking => AnsiColor::Yellow,
        State::Running => AnsiColor::Green,
        State::Stopped => AnsiColor::BrightBlack,
        State::Failed => AnsiColor::Red,
    };
    let style = if takes_colour(&stdout()) { colour.on_default() } else { Style::new() };
    format!("{style}{state:?}{style:#}")
}

/// Returns rows in aligned columns.
pub fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| width(&row[column])).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: Vec<String> = row
            .iter()
            .zip(widths)
            .map(|(cell, most)| format!("{cell}{}", " ".repeat(most - width(cell))))
            .collect();
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// Returns a text's width, without the escapes that set its colour.
fn width(text: &str) -> usize {
    let mut pieces = text.split('\x1b');
    let first = pieces.next();
    first
        .into_iter()
        .chain(pieces.filter_map(|piece| Some(piece.split_once('m')?.1)))
        .map(|piece| piece.chars().count())
        .sum()
}

/// Shows `text` in the place of what was shown before; or after it, if this is no terminal. It
/// returns false if nobody reads it any more.
pub fn redraw(text: &str) -> bool {
    let clear = if is_capable(&stdout()) { "\x1b[H\x1b[J" } else { "" };
    writeln!(stdout(), "{clear}{text}\n").is_ok()
}

/// This shows what a command is waiting for, on standard error. A terminal has one line that is
/// kept up to date, and anything else a line for each change.
pub struct Progress {
    began: Instant,
    shown: Option<String>,
}

impl Progress {
    /// A wait that is over sooner needs no word.
    const QUIET: Duration = Duration::from_millis(300);

    pub fn begin() -> Self {
        Self { began: Instant::now(), shown: None }
    }

    pub fn show(&mut self, text: &str) {
        let waited = self.began.elapsed();
        let is_live = is_capable(&stderr());
        let line =
            if is_live { format!("{:4.1} s  {text}", waited.as_secs_f64()) } else { text.into() };
        if waited >= Self::QUIET && self.shown.as_ref() != Some(&line) {
            // With wrapping off, so that it stays one line.
            let _ = if is_live {
                write!(stderr(), "\r\x1b[K\x1b[?7l{line}\x1b[?7h")
            } else {
                writeln!(stderr(), "{line}")
            };
            self.shown = Some(line);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.shown.is_some() && is_capable(&stderr()) {
            let _ = write!(stderr(), "\r\x1b[K");
        }
    }
}

/// Returns a count with its noun, as in `1 service` or `2 services`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Says how long ago something was, in the largest unit of which there are at least two.
pub fn ago(seconds: u64) -> String {
    match seconds {
        0..120 => format!("{seconds} s ago"),
        120..7200 => format!("{} min ago", seconds / 60),
        7200..172_800 => format!("{} h ago", seconds / 3600),
        _ => format!("{} days ago", seconds / 86_400),
    }
}
