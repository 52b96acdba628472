//! This is the API server's audit log, which has the calls of service accounts.
//!
//! A call is logged when it arrives, and again when it is answered. Its effect can be seen in between, so a reader waits
//! for the answers to the calls that have arrived.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::path::PathBuf;

use parking_lot::{Mutex, MutexGuard};
use serde_json::Value;

use crate::eventually;

pub struct AuditLog {
    path: PathBuf,
    contents: Mutex<Contents>,
}

/// The log grows for a whole test run, so each line is read only once.
#[derive(Default)]
struct Contents {
    bytes_read: u64,
    calls_by_user: HashMap<String, Calls>,
}

#[derive(Default)]
struct Calls {
    unanswered_ids: HashSet<String>,
    answered_lines: Vec<String>,
}

impl AuditLog {
    pub fn new(path: PathBuf) -> Self {
        Self { path, contents: Mutex::default() }
    }

    /// Returns the user's calls. Every call that has had an effect by now is among them.
    pub fn calls_by(&self, user: &str) -> Vec<Value> {
        let awaited = self.read().calls_of(user).unanswered_ids.clone();
        eventually("the API server has answered the calls that it had received", || {
            self.read().calls_of(user).unanswered_ids.is_disjoint(&awaited)
        });
        let mut contents = self.read();
        contents.calls_of(user).answered_lines.iter().filter_map(|line| line.parse().ok()).collect()
    }

    /// An API server that has been killed answers no more calls.
    pub fn forget_unanswered(&self) {
        for calls in self.read().calls_by_user.values_mut() {
            calls.unanswered_ids.clear();
        }
    }

    fn read(&self) -> MutexGuard<'_, Contents> {
        let mut contents = self.contents.lock();
        if let Ok(file) = File::open(&self.path) {
            contents.read_new_lines(file);
        }
        contents
    }
}

impl Contents {
    fn calls_of(&mut self, user: &str) -> &mut Calls {
        self.calls_by_user.entry(user.to_owned()).or_default()
    }

    fn read_new_lines(&mut self, mut file: File) {
        file.seek(SeekFrom::Start(self.bytes_read)).unwrap();
        let mut reader = BufReader::new(file);
        loop {
            let mut line = String::new();
            reader.read_line(&mut line).unwrap();
            if !line.ends_with('\n') {
                return;
            }
            self.bytes_read += line.len() as u64;
            let calls = self.calls_of(field(&line, "username"));
            let id = field(&line, "auditID");
            if field(&line, "stage") == "RequestReceived" {
                calls.unanswered_ids.insert(id.to_owned());
            } else {
                calls.unanswered_ids.remove(id);
                calls.answered_lines.push(line);
            }
        }
    }
}

/// Finds a string in a line without parsing it, since most lines are never asked for.
fn field<'a>(line: &'a str, name: &str) -> &'a str {
    let rest = line.split_once(&format!(r#""{name}":""#)).map_or("", |(_, rest)| rest);
    rest.split_once('"').map_or("", |(value, _)| value)
}
