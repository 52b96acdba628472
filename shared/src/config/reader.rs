//! This is typed access to a TOML file that reports each mistake at its place and reads on.
//!
//! Serde's derived readers stop at the first mistake and quote the offending value, so the file is
//! walked by hand instead. A getter returns `None` only for an absent key or after reporting why.

use std::cell::RefCell;
use std::fmt::Display;
use std::ops::{Deref, RangeInclusive};
use std::path::PathBuf;
use std::time::Duration;

use toml::de::{DeTable, DeValue};

use super::document::Document;
use super::problem::{Findings, Problem, Severity};

pub(super) struct File<'a> {
    document: &'a Document,
    findings: &'a Findings,
    root: DeTable<'a>,
}

impl<'a> File<'a> {
    pub fn parse(document: &'a Document, findings: &'a Findings) -> Option<Self> {
        let problem = match DeTable::parse(&document.text) {
            Ok(root) if root.get_ref().is_empty() => {
                let fix = "add a name and a service; `rouse init` writes an example";
                Problem::of_file(&document.path, "the file is empty", fix)
            }
            Ok(root) => return Some(Self { document, findings, root: root.into_inner() }),
            Err(cause) => syntax_problem(document, &cause),
        };
        findings.add(Severity::Error, || problem);
        None
    }

    /// Parses as much of a file as can be made out.
    pub fn salvage(document: &'a Document, findings: &'a Findings) -> Self {
        let root = DeTable::parse_recoverable(&document.text).0.into_inner();
        Self { document, findings, root }
    }

    pub fn root(&self) -> Table<'_> {
        let Self { document, findings, root } = self;
        Table::new(Position { document, findings, key: String::new(), offset: 0 }, root)
    }
}

fn syntax_problem(document: &Document, cause: &toml::de::Error) -> Problem {
    let offset = cause.span().map_or(0, |span| span.start);
    let before = document.text.get(..offset).unwrap_or_default();
    let line = &document.text[before.rfind('\n').map_or(0, |end| end + 1)..];
    let key = line.lines().next().and_then(|line| line.trim_start().split_once(" ="));
    let key = key.map(|(key, _)| key.trim_end()).filter(|key| is_bare(key));
    let message = format!("invalid TOML: {}", cause.message());
    let fix = "correct the syntax here; use straight quotes and plain spaces, and each key once";
    Problem {
        key: key.map(String::from),
        ..Problem::of_file(&document.path, message, fix).after(before)
    }
}

fn is_bare(key: &str) -> bool {
    !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}

/// This is where a key stands in its file, and so where its problems can be reported.
#[derive(Clone)]
pub(super) struct Position<'a> {
    document: &'a Document,
    findings: &'a Findings,
    key: String,
    offset: usize,
}

impl Position<'_> {
    /// Reports an error and always returns `None`, so that a getter can end with it.
    pub fn error<T>(&self, message: impl Display, fix: impl Display) -> Option<T> {
        self.report(Severity::Error, message, fix);
        None
    }

    pub fn refuse(&self, message: impl Display, fix: impl Display) {
        self.report(Severity::Error, message, fix);
    }

    pub fn warn(&self, message: impl Display, fix: impl Display) {
        self.report(Severity::Warning, message, fix);
    }

    pub fn notice(&self, message: impl Display, fix: impl Display) {
        self.report(Severity::Notice, message, fix);
    }

    pub fn directory(&self) -> PathBuf {
        self.document.directory().into()
    }

    fn report(&self, severity: Severity, message: impl Display, fix: impl Display) {
        self.findings.add(severity, || Problem {
            key: Some(self.key.clone()).filter(|key| !key.is_empty()),
            ..Problem::of_file(&self.document.path, message.to_string(), &fix.to_string())
                .after(self.document.text.get(..self.offset).unwrap_or_default())
        });
    }

    fn child(&self, name: &str, offset: usize) -> Self {
        let dot = if self.key.is_empty() { "" } else { "." };
        let name = if is_bare(name) { name.into() } else { format!("{name:?}") };
        Self { key: format!("{}{dot}{name}", self.key), offset, ..*self }
    }
}

pub(super) struct Table<'a> {
    position: Position<'a>,
    entries: &'a DeTable<'a>,
    asked_for: RefCell<Vec<&'static str>>,
}

impl<'a> Deref for Table<'a> {
    type Target = Position<'a>;

    fn deref(&self) -> &Position<'a> {
        &self.position
    }
}

impl<'a> Table<'a> {
    fn new(position: Position<'a>, entries: &'a DeTable<'a>) -> Self {
        Self { position, entries, asked_for: RefCell::default() }
    }

    /// Asking for a key is what makes it a known one.
    pub fn get(&self, name: &'static str) -> Option<Entry<'a>> {
        self.asked_for.borrow_mut().push(name);
        let (key, value) = self.entries.get_key_value(name)?;
        Some(Entry {
            position: self.position.child(name, key.span().start),
            value: value.get_ref(),
        })
    }

    /// Reports that the table lacks a key, and so always returns `None`.
    pub fn missing<T>(&self, name: &str, fix: impl Display) -> Option<T> {
        self.position.child(name, self.offset).error("missing", fix)
    }

    /// Returns the entries of a table whose keys are the user's own.
    pub fn entries(&self) -> impl Iterator<Item = (&'a str, Entry<'a>)> {
        self.entries.iter().map(|(key, value)| {
            let name: &str = key.get_ref();
            let position = self.position.child(name, key.span().start);
            (name, Entry { position, value: value.get_ref() })
        })
    }

    /// Reads the table under `entry`, which may be absent, and then reports its unknown keys.
    pub fn with<T>(entry: Option<Entry<'a>>, read: impl FnOnce(Option<&Self>) -> T) -> T {
        let table = entry.and_then(|entry| entry.table());
        let value = read(table.as_ref());
        if let Some(table) = table {
            table.finish();
        }
        value
    }

    /// Reports each key that nobody asked for.
    pub fn finish(&self) {
        let known = self.asked_for.borrow();
        #[cfg(test)]
        super::schema_tests::note(&self.key, &known);
        for (name, entry) in self.entries().filter(|(name, _)| !known.contains(name)) {
            entry.refuse("unknown key", super::suggest::fix(name, &known));
        }
    }
}

#[derive(Clone)]
pub(super) struct Entry<'a> {
    position: Position<'a>,
    value: &'a DeValue<'a>,
}

impl<'a> Deref for Entry<'a> {
    type Target = Position<'a>;

    fn deref(&self) -> &Position<'a> {
        &self.position
    }
}

impl<'a> Entry<'a> {
    /// Returns the value itself, for the few keys that take more than one type.
    pub fn raw(&self) -> &'a DeValue<'a> {
        self.value
    }

    pub fn table(&self) -> Option<Table<'a>> {
        match self.value {
            DeValue::Table(entries) => Some(Table::new(self.position.clone(), entries)),
            _ => self.wrong_type("a table", format!("write it under the heading [{}]", self.key)),
        }
    }

    pub fn items(&self) -> Option<Vec<Entry<'a>>> {
        let DeValue::Array(items) = self.value else {
            return self.wrong_type("a list", "write it as [\"first\", \"second\"]");
        };
        let entry = |(index, item): (usize, &'a toml::Spanned<DeValue<'a>>)| {
            let key = format!("{}[{index}]", self.key);
            Entry {
                position: Position { key, offset: item.span().start, ..self.position },
                value: item.get_ref(),
            }
        };
        Some(items.iter().enumerate().map(entry).collect())
    }

    pub fn text(&self) -> Option<&'a str> {
        match self.value.as_str() {
            Some(text) if text.contains('\0') => {
                self.error("contains a NUL character", "remove it")
            }
            Some(text) => Some(text),
            None => self.wrong_type("text", "put it in double quotes"),
        }
    }

    pub fn texts(&self) -> Option<Vec<String>> {
        Some(self.items()?.iter().filter_map(Entry::text).map(String::from).collect())
    }

    /// Reads text that `parse` accepts. `fix` says what would be accepted.
    pub fn parsed<T>(&self, parse: impl FnOnce(&'a str) -> Option<T>, fix: &str) -> Option<T> {
        parse(self.text()?).or_else(|| self.error("not a valid value", fix))
    }

    /// Reads the name of a header or a cookie.
    pub fn token(&self) -> Option<&'a str> {
        let is_allowed =
            |byte: u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte);
        let token = |text: &'a str| {
            ((1..=256).contains(&text.len()) && text.bytes().all(is_allowed)).then_some(text)
        };
        self.parsed(token, "give the name alone, without spaces, a colon or a value")
    }

    /// Reads a path, made absolute from the file's directory.
    pub fn path(&self) -> Option<PathBuf> {
        let path = self.parsed(|text| Some(text).filter(|t| !t.is_empty()), "give a path")?;
        Some(self.directory().join(path).components().collect())
    }

    pub fn flag(&self) -> Option<bool> {
        let fix = "write true or false, without quotes";
        self.value.as_bool().or_else(|| self.wrong_type("true or false", fix))
    }

    pub fn number<T>(&self, range: RangeInclusive<T>) -> Option<T>
    where
        T: TryFrom<i64> + PartialOrd + Display,
    {
        let fix = format!("use a whole number from {} to {}", range.start(), range.end());
        let Some(digits) = self.value.as_integer() else {
            return self.wrong_type("a whole number", format!("{fix}, without quotes"));
        };
        i64::from_str_radix(digits.as_str(), digits.radix())
            .ok()
            .and_then(|number| T::try_from(number).ok())
            .filter(|number| range.contains(number))
            .or_else(|| self.error("out of range", fix))
    }

    /// Reads a number from 1 to `most`. It returns `None` for 0, which in Hakopod's format asks for
    /// the default.
    pub fn positive(&self, most: u32) -> Option<u32> {
        match self.value.as_integer() {
            Some(digits) if digits.as_str() == "0" => None,
            _ => self.number(1..=most),
        }
    }

    /// Reads a number that may have a fraction.
    pub fn real(&self, range: RangeInclusive<f64>) -> Option<f64> {
        let fix = format!("use a number from {} to {}", range.start(), range.end());
        let number = match self.value {
            DeValue::Float(digits) => digits.as_str().parse().ok(),
            DeValue::Integer(digits) => {
                u32::from_str_radix(digits.as_str(), digits.radix()).ok().map(f64::from)
            }
            _ => return self.wrong_type("a number", format!("{fix}, without quotes")),
        };
        number.filter(|number| range.contains(number)).or_else(|| self.error("out of range", fix))
    }

    /// Reads seconds that may have a fraction.
    pub fn real_seconds(&self, range: RangeInclusive<f64>) -> Option<Duration> {
        Duration::try_from_secs_f64(self.real(range)?).ok()
    }

    fn wrong_type<T>(&self, wanted: &str, fix: impl Display) -> Option<T> {
        self.error(format!("expected {wanted}, found {}", self.value.type_str()), fix)
    }
}
