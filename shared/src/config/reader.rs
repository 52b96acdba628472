//! This is typed access to a TOML file that reports each mistake at its place and reads on.
//!
//! Serde's derived readers stop at the first mistake and quote the offending value, so the file is
//! walked by hand instead. A getter returns `None` only for an absent key or after reporting why.

use std::cell::RefCell;
use std::fmt::{self, Display};
use std::ops::{Deref, RangeInclusive};
use std::path::{Path, PathBuf};
use std::time::Duration;

use toml::de::{DeTable, DeValue};

use super::document::Document;
use super::problem::{Findings, Problem, Severity};
use super::{syntax, units};

/// An empty `serverless` table makes a service Rouse's, and an empty nonce is part of a release's id.
const MEANT_WHEN_EMPTY: [&str; 2] = ["serverless", "restart_nonce"];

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
            Err(cause) => syntax::problem(document, &cause),
        };
        findings.add(Severity::Error, &document.path, || problem);
        None
    }

    /// Parses as much of a file as can be made out.
    pub fn salvage(document: &'a Document, findings: &'a Findings) -> Self {
        let root = DeTable::parse_recoverable(&document.text).0.into_inner();
        Self { document, findings, root }
    }

    pub fn root(&self) -> Table<'_> {
        let Self { document, findings, root } = self;
        let position = Position {
            document,
            findings,
            key: String::new(),
            offset: 0,
            directory: document.directory(),
            is_inherited: false,
        };
        Table::new(position, root)
    }
}

pub(super) fn is_bare(key: &str) -> bool {
    !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}

/// This is where a key stands in its file, and so where its problems can be reported.
#[derive(Clone)]
pub(super) struct Position<'a> {
    document: &'a Document,
    findings: &'a Findings,
    key: String,
    offset: usize,
    /// Relative paths start here.
    directory: &'a Path,
    /// The key comes from `[defaults]`. Its position is that of the table which lacks it, because the
    /// problems that are left to find are that service's.
    is_inherited: bool,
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
        self.directory.into()
    }

    pub fn file_name(&self) -> String {
        self.document.path.file_name().unwrap_or_default().display().to_string()
    }

    /// Notes that the configuration depends on this file too, whether or not it exists.
    pub fn note_dependency(&self, path: &Path) {
        self.findings.dependencies.borrow_mut().insert(path.into());
    }

    /// Returns how many errors have been found so far, in any file.
    pub fn error_count(&self) -> usize {
        self.findings.error_count()
    }

    fn report(&self, severity: Severity, message: impl Display, fix: impl Display) {
        // A default need not suit every service.
        if self.is_inherited && severity != Severity::Error {
            return;
        }
        let origin = if self.is_inherited { " (it comes from [defaults])" } else { "" };
        self.findings.add(severity, &self.document.path, || Problem {
            key: Some(self.key.clone()).filter(|key| !key.is_empty()),
            ..Problem::of_file(&self.document.path, format!("{message}{origin}"), &fix.to_string())
                .after(self.document.text.get(..self.offset).unwrap_or_default())
        });
    }

    fn child(&self, name: &str, offset: usize) -> Self {
        let dot = if self.key.is_empty() { "" } else { "." };
        let name = if is_bare(name) { name.into() } else { format!("{name:?}") };
        Self { key: format!("{}{dot}{name}", self.key), offset, ..*self }
    }
}

/// Shows the key and its line, for a problem elsewhere that concerns it too.
impl Display for Position<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let before = self.document.text.get(..self.offset).unwrap_or_default();
        let line = before.matches('\n').count() + 1;
        write!(f, "{} at {}:{line}", self.key, self.document.path.display())
    }
}

#[derive(Clone)]
pub(super) struct Table<'a> {
    position: Position<'a>,
    entries: &'a DeTable<'a>,
    /// A key that the table lacks is looked for in these, in order.
    fallbacks: Vec<Table<'a>>,
    is_empty_absent: bool,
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
        Self {
            position,
            entries,
            fallbacks: Vec::new(),
            is_empty_absent: false,
            asked_for: RefCell::default(),
        }
    }

    pub fn falling_back_on(self, fallbacks: &[Self]) -> Self {
        Self { fallbacks: fallbacks.to_vec(), ..self }
    }

    /// Has an empty text, list or table count as no key at all. Hakopod writes such values for what a
    /// service does not have.
    pub fn ignoring_empty_values(self) -> Self {
        Self { is_empty_absent: true, ..self }
    }

    /// Asking for a key is what makes it a known one.
    pub fn get(&self, name: &'static str) -> Option<Entry<'a>> {
        self.asked_for.borrow_mut().push(name);
        let is_empty_absent = self.is_empty_absent && !MEANT_WHEN_EMPTY.contains(&name);
        self.find(name).filter(|entry| !(is_empty_absent && entry.is_empty()))
    }

    fn find(&self, name: &str) -> Option<Entry<'a>> {
        if let Some((key, value)) = self.entries.get_key_value(name) {
            let position = self.position.child(name, key.span().start);
            return Some(Entry { position, value: value.get_ref() });
        }
        self.fallbacks.iter().find_map(|fallback| {
            let value = fallback.entries.get(name)?.get_ref();
            let position = Position {
                directory: fallback.directory,
                is_inherited: true,
                ..self.position.child(name, self.offset)
            };
            Some(Entry { position, value })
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
        super::tests::schema::note(&self.key, &known);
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

    pub fn is_empty(&self) -> bool {
        match self.value {
            DeValue::String(text) => text.is_empty(),
            DeValue::Array(items) => items.is_empty(),
            DeValue::Table(entries) => entries.is_empty(),
            _ => false,
        }
    }

    pub fn is_zero(&self) -> bool {
        self.value.as_integer().is_some_and(|digits| digits.as_str() == "0")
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
        self.checked(|text| parse(text).ok_or(fix))
    }

    /// Reads text that `parse` accepts. Its error says what would be accepted.
    pub fn checked<T, Fix: Display>(
        &self,
        parse: impl FnOnce(&'a str) -> Result<T, Fix>,
    ) -> Option<T> {
        parse(self.text()?).map_or_else(|fix| self.error("not a valid value", fix), Some)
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

    pub fn boolean(&self) -> Option<bool> {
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
        if self.is_zero() { None } else { self.number(1..=most) }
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

    /// Reads seconds that may have a fraction, or a time with its unit.
    pub fn real_seconds(&self, range: RangeInclusive<f64>) -> Option<Duration> {
        let Some(text) = self.value.as_str() else {
            return Duration::try_from_secs_f64(self.real(range)?).ok();
        };
        let Some(time) = units::time(text) else {
            let fix = "use a number of seconds without quotes, or a time such as \"90s\", \"10m\" or \"1h30m\"";
            return self.error("not a valid value", fix);
        };
        if !range.contains(&time.as_secs_f64()) {
            let fix = format!("use a time from {} to {} seconds", range.start(), range.end());
            return self.error("out of range", fix);
        }
        Some(time)
    }

    /// Reads whole seconds, or a time with its unit that comes to whole seconds.
    pub fn whole_seconds(&self, range: RangeInclusive<u32>) -> Option<u32> {
        if !self.value.is_str() {
            return self.number(range);
        }
        let time = self.real_seconds((*range.start()).into()..=(*range.end()).into())?;
        if time.subsec_nanos() > 0 {
            return self.error("has a fraction of a second", "use whole seconds");
        }
        time.as_secs().try_into().ok()
    }

    /// Reads a number of `unit` bytes, or a size with a unit of its own, which is rounded up to those.
    pub fn size(&self, unit: u64, range: RangeInclusive<u64>) -> Option<u64> {
        if !self.value.is_str() {
            return self.number(range);
        }
        let fix = "use a number without quotes, or a size such as \"512KiB\" or \"1GiB\"";
        let count = self.parsed(units::size, fix)?.div_ceil(unit);
        if !range.contains(&count) {
            let most = bytesize::ByteSize(range.end().saturating_mul(unit));
            return self.error("out of range", format!("use a size above 0, up to {most}"));
        }
        Some(count)
    }

    fn wrong_type<T>(&self, wanted: &str, fix: impl Display) -> Option<T> {
        self.error(format!("expected {wanted}, found {}", self.value.type_str()), fix)
    }
}
