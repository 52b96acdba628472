//! This says what is wrong with a configuration, where, and what to do about it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// More problems of one severity than this are not looked at, or located, but for each file's first error.
const MOST_PER_SEVERITY: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// The configuration cannot be used.
    Error,
    /// The configuration can be used, but part of it will not work well.
    Warning,
    /// A setting has no effect here.
    Notice,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    pub severity: Severity,
    #[schema(value_type = String)]
    pub file: PathBuf,
    /// Lines count from 1. There is none when the file as a whole is at fault.
    pub line: Option<usize>,
    pub column: Option<usize>,
    /// This is the dotted path, such as `services.api.port`.
    pub key: Option<String>,
    pub message: String,
    pub fix: String,
}

impl Problem {
    /// Returns an error that concerns a whole file.
    pub fn of_file(file: impl Into<PathBuf>, message: impl Into<String>, fix: &str) -> Self {
        Self {
            severity: Severity::Error,
            file: file.into(),
            line: None,
            column: None,
            key: None,
            message: message.into(),
            fix: fix.into(),
        }
    }

    /// Places the problem at the end of `before`, the part of the file that precedes it.
    pub(super) fn after(self, before: &str) -> Self {
        let line = before.matches('\n').count() + 1;
        let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
        Self { line: Some(line), column: Some(column), ..self }
    }

    /// Returns the key and the message.
    pub fn headline(&self) -> String {
        match &self.key {
            Some(key) => format!("{key}: {}", self.message),
            None => self.message.clone(),
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.file.display())?;
        if let (Some(line), Some(column)) = (self.line, self.column) {
            write!(f, ":{line}:{column}")?;
        }
        write!(f, ": {}; {}", self.headline(), self.fix)
    }
}

/// These errors make a configuration unusable.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{}", .0.iter().map(Problem::to_string).collect::<Vec<_>>().join("\n"))]
pub struct Invalid(pub Vec<Problem>);

impl From<Problem> for Invalid {
    fn from(problem: Problem) -> Self {
        Self(vec![problem])
    }
}

/// This collects problems, so that one run reports them all.
#[derive(Default)]
pub(super) struct Findings {
    by_severity: RefCell<[Vec<Problem>; 3]>,
    /// This also counts the errors that were not kept.
    error_count: Cell<usize>,
    /// These other files were read, or looked for.
    pub dependencies: RefCell<BTreeSet<PathBuf>>,
}

impl Findings {
    pub fn add(&self, severity: Severity, file: &Path, problem: impl FnOnce() -> Problem) {
        let found = &mut self.by_severity.borrow_mut()[severity as usize];
        let is_error = severity == Severity::Error;
        self.error_count.set(self.error_count() + usize::from(is_error));
        let is_in_new_file = || found.last().is_none_or(|last| last.file != file);
        if found.len() < MOST_PER_SEVERITY || (is_error && is_in_new_file()) {
            found.push(Problem { severity, ..problem() });
        }
    }

    pub fn error_count(&self) -> usize {
        self.error_count.get()
    }

    /// Returns the errors, and then the warnings and notices.
    pub fn finish(&self) -> (Vec<Problem>, Vec<Problem>) {
        let [mut errors, mut warnings, mut notices] = self.by_severity.take();
        errors.sort_by(|a, b| (&a.file, a.line).cmp(&(&b.file, b.line)));
        // The order in which files are checked varies, and must not make the remarks differ.
        warnings.sort_by(|a, b| a.file.cmp(&b.file));
        notices.sort_by(|a, b| a.file.cmp(&b.file));
        (errors, [warnings, notices].concat())
    }
}
