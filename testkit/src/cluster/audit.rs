//! This is the API server's audit log, which has the calls of service accounts.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::path::Path;

use serde_json::Value;

/// The log grows for a whole test run, so each line is read only once.
#[derive(Default)]
pub struct AuditLog {
    bytes_read: u64,
    lines_by_user: HashMap<String, Vec<String>>,
}

impl AuditLog {
    pub fn calls_by(&mut self, path: &Path, user: &str) -> Vec<Value> {
        if let Ok(file) = File::open(path) {
            self.read_new_lines(file);
        }
        let lines = self.lines_by_user.get(user).into_iter().flatten();
        lines.filter_map(|line| line.parse().ok()).collect()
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
            let user =
                line.split_once(r#""username":""#).and_then(|(_, rest)| rest.split_once('"'));
            if let Some((user, _)) = user {
                self.lines_by_user.entry(user.to_owned()).or_default().push(line);
            }
        }
    }
}
