//! These are the kinds of value that a setting can have. Each is read alike from the file and from
//! a flag.

use std::fmt::Display;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use clap::ValueEnum;
use clap::builder::{BoolishValueParser, PossibleValuesParser, TypedValueParser, ValueParser};
use serde_json::{Value, json};

use super::{Setting, Shape, Syntax};
use crate::config::reader::Entry;
use crate::config::{Profile, units};

pub type Optional<T> = Setting<Option<T>>;

/// A default is shown like this in the schema and the manual.
pub trait Shown {
    fn shown(&self) -> Value;
}

macro_rules! shown_as_json {
    ($($type:ty),+) => {
        $(impl Shown for $type {
            fn shown(&self) -> Value {
                json!(self)
            }
        })+
    };
}
shown_as_json!(bool, u8, u16, u32, u64, String, PathBuf, SocketAddr);

impl Shown for f64 {
    fn shown(&self) -> Value {
        if self.fract() == 0.0 { json!(*self as u64) } else { json!(self) }
    }
}

impl Shown for Duration {
    fn shown(&self) -> Value {
        self.as_secs_f64().shown()
    }
}

impl<T: Shown> Shown for Vec<T> {
    fn shown(&self) -> Value {
        self.iter().map(T::shown).collect()
    }
}

/// Shows the values of these enums by their names.
macro_rules! shown_by_name {
    ($($type:ty),+) => {
        $(impl $crate::config::setting::kinds::Shown for $type {
            fn shown(&self) -> serde_json::Value {
                clap::ValueEnum::to_possible_value(self).map(|value| value.get_name().to_owned()).into()
            }
        })+
    };
}
pub(in crate::config) use shown_by_name;

/// A limit may be lifted with a word.
#[derive(Clone, Copy, PartialEq)]
pub enum Limit<T> {
    At(T),
    Lifted,
}

impl<T> Limit<T> {
    pub fn into_option(self) -> Option<T> {
        match self {
            Self::At(limit) => Some(limit),
            Self::Lifted => None,
        }
    }
}

impl<T: Shown> Shown for Limit<T> {
    fn shown(&self) -> Value {
        match self {
            Self::At(limit) => limit.shown(),
            Self::Lifted => "unlimited".into(),
        }
    }
}

/// A setting whose default depends on the profile yields this.
#[derive(Clone, Debug, PartialEq)]
pub struct ByProfile<T> {
    pub(super) function: T,
    pub(super) app: T,
}

impl<T> ByProfile<T> {
    pub fn under(self, profile: Profile) -> T {
        match profile {
            Profile::Function => self.function,
            Profile::App => self.app,
        }
    }
}

pub fn shape(schema: Value) -> Shape {
    Shape::Value { schema, words: String::new() }
}

pub fn texts_shape() -> Shape {
    Shape::List(Box::new(shape(json!({ "type": "string" }))))
}

/// Makes a kind that only the file can give.
pub fn custom<T: 'static>(
    shape: Shape,
    read: impl Fn(&Entry<'_>) -> Option<T> + Send + Sync + 'static,
) -> Optional<T> {
    Setting {
        reader: Box::new(move |entry, _| read(&entry?)),
        shape,
        default: None,
        app_default: None,
        syntax: Syntax { placeholder: "VALUE", parser: ValueParser::string(), is_list: false },
        flag: None,
    }
}

impl<T: 'static> Optional<T> {
    /// Lets a flag give the value too. The error of `parse` says what would be valid.
    pub fn parsed_by<E: Display>(
        self,
        placeholder: &'static str,
        parse: impl Fn(&str) -> Result<T, E> + Send + Sync + 'static,
    ) -> Self {
        let parse = Arc::new(parse);
        let check = {
            let parse = parse.clone();
            move |text: &str| parse(text).map(|_| text.to_owned()).map_err(|fix| fix.to_string())
        };
        let Self { reader, .. } = self;
        Self {
            reader: Box::new(move |entry, flag| {
                let in_file = reader(entry, None);
                flag.and_then(|values| parse(values.last()?).ok()).or(in_file)
            }),
            syntax: Syntax { placeholder, parser: check.into(), is_list: false },
            ..self
        }
    }

    pub fn map<U: 'static>(self, convert: fn(T) -> U) -> Optional<U> {
        let Self { reader, shape, default, app_default, syntax, flag } = self;
        Setting {
            reader: Box::new(move |entry, flag| reader(entry, flag).map(convert)),
            shape,
            default,
            app_default,
            syntax,
            flag,
        }
    }

    /// Lets the file give `word` instead, which lifts the limit. `fix` is for any other text.
    fn or_word(
        self,
        word: &'static str,
        is_word: fn(&str, &str) -> bool,
        fix: &'static str,
    ) -> Optional<Limit<T>> {
        let Self { reader, shape, .. } = self;
        // Text that begins with a digit may be an amount with its unit.
        let is_amount = |text: &str| text.starts_with(|first: char| first.is_ascii_digit());
        custom(shape.or_text(Some(word)), move |entry| match entry.raw().as_str() {
            Some(text) if is_word(text, word) => Some(Limit::Lifted),
            Some(text) if !is_amount(text) => {
                entry.error("not a valid value", fix).or(Some(Limit::Lifted))
            }
            _ => reader(Some(entry.clone()), None).map(Limit::At),
        })
    }

    pub fn or_unlimited(self) -> Optional<Limit<T>> {
        self.or_word(
            "unlimited",
            str::eq,
            "use a number, an amount with its unit, or \"unlimited\"",
        )
    }

    pub fn or_auto(self) -> Optional<Limit<T>> {
        let fix = "use a whole number without quotes, or \"auto\" for as many as fit";
        self.or_word("auto", str::eq_ignore_ascii_case, fix)
    }

    /// Lets the schema take any text as well, which the caller reads itself.
    pub fn or_any_text(self) -> Self {
        Self { shape: self.shape.or_text(None), ..self }
    }

    /// Has editors check the text against a regular expression.
    pub fn matching(mut self, pattern: &str) -> Self {
        if let Shape::Value { schema, .. } = &mut self.shape {
            schema["pattern"] = pattern.into();
        }
        self
    }
}

impl Shape {
    fn or_text(self, word: Option<&str>) -> Self {
        let Self::Value { mut schema, mut words } = self else { return self };
        if !schema["type"].is_array() {
            schema["type"] = json!([schema["type"], "string"]);
        }
        if let Some(word) = word {
            let others = schema["pattern"].as_str().map(|pattern| format!("|{pattern}"));
            schema["pattern"] = format!("^{word}${}", others.unwrap_or_default()).into();
            words = format!("{words}, or `\"{word}\"`");
        }
        Self::Value { schema, words }
    }

    /// Lets a number also be written as text with a unit.
    fn or_with_unit(self) -> Self {
        let mut shape = self.or_text(None);
        if let Self::Value { schema, .. } = &mut shape {
            schema["pattern"] = "^[0-9].*[A-Za-z]$".into();
        }
        shape
    }
}

/// The error of `parse` says what would be valid.
pub fn text<T: 'static, E: Display + 'static>(
    placeholder: &'static str,
    parse: fn(&str) -> Result<T, E>,
) -> Optional<T> {
    let read = move |entry: &Entry<'_>| entry.checked(parse);
    custom(shape(json!({ "type": "string" })), read).parsed_by(placeholder, parse)
}

pub fn any_text(placeholder: &'static str) -> Optional<String> {
    text(placeholder, String::from_str)
}

/// This is the name of a header or a cookie.
pub fn token() -> Optional<String> {
    custom(shape(json!({ "type": "string" })), |entry| entry.token().map(String::from))
}

/// A path starts at its file's directory, or for a flag at the working directory.
pub fn path(placeholder: &'static str) -> Optional<PathBuf> {
    custom(shape(json!({ "type": "string" })), |entry| entry.path())
        .parsed_by(placeholder, |text| std::path::absolute(text))
}

pub fn switch() -> Optional<bool> {
    let mut setting = custom(shape(json!({ "type": "boolean" })), |entry| entry.boolean())
        .parsed_by("BOOL", bool::from_str);
    setting.syntax.parser = BoolishValueParser::new().map(|is_on| is_on.to_string()).into();
    setting
}

pub fn whole<T>(range: RangeInclusive<T>) -> Optional<T>
where
    T: TryFrom<i64> + FromStr + PartialOrd + Display + Shown + Clone + Send + Sync + 'static,
{
    let in_file = range.clone();
    custom(bounded("integer", &range), move |entry| entry.number(in_file.clone())).parsed_by(
        "N",
        move |text| {
            let number = text.parse().ok().filter(|number| range.contains(number));
            number.ok_or_else(|| {
                format!("use a whole number from {} to {}", range.start(), range.end())
            })
        },
    )
}

/// This is from 1 to `most`. A 0 asks for the default, as it does in Hakopod's format.
pub fn positive(most: u32) -> Optional<u32> {
    custom(bounded("integer", &(0..=most)), move |entry| entry.positive(most))
}

/// These are whole seconds, or a time with its unit.
pub fn whole_seconds(range: RangeInclusive<u32>) -> Optional<u32> {
    let in_file = range.clone();
    let shape = bounded("integer", &range).or_with_unit();
    custom(shape, move |entry| entry.whole_seconds(in_file.clone())).parsed_by(
        "TIME",
        move |text| {
            let with_unit = || {
                let time = units::time(text).filter(|time| time.subsec_nanos() == 0)?;
                time.as_secs().try_into().ok()
            };
            let seconds = text.parse().ok().or_else(with_unit);
            seconds.filter(|seconds| range.contains(seconds)).ok_or_else(|| {
                let (least, most) = (range.start(), range.end());
                format!("use a whole number from {least} to {most}, or a time such as 10m")
            })
        },
    )
}

/// These are whole seconds, of which 0 asks for the default, as with [`positive`].
pub fn positive_seconds(most: u32) -> Optional<u32> {
    custom(bounded("integer", &(0..=most)).or_with_unit(), move |entry| {
        if entry.is_zero() { None } else { entry.whole_seconds(1..=most) }
    })
}

pub fn seconds(most: u32) -> Optional<Duration> {
    positive_seconds(most).map(|seconds| Duration::from_secs(seconds.into()))
}

pub fn bytes() -> Optional<u64> {
    let shape = Shape::Value {
        schema: json!({ "type": "integer", "minimum": 1 }),
        words: "1 or more".into(),
    };
    let read = |entry: &Entry<'_>| entry.size(1, 1..=i64::MAX.unsigned_abs());
    custom(shape.or_with_unit(), read).parsed_by("SIZE", |text| {
        let bytes = text.parse().ok().or_else(|| units::size(text));
        bytes.filter(|bytes| *bytes > 0).ok_or("use a whole number above 0, or a size such as 1GiB")
    })
}

/// These are whole mebibytes, of which 0 asks for the default.
pub fn mebibytes(most: u32) -> Optional<u32> {
    custom(bounded("integer", &(0..=most)).or_with_unit(), move |entry| {
        if entry.is_zero() { None } else { entry.size(1 << 20, 1..=most.into())?.try_into().ok() }
    })
}

/// This is a number that may have a fraction.
pub fn real(range: RangeInclusive<f64>) -> Optional<f64> {
    let in_file = range.clone();
    custom(bounded("number", &range), move |entry| entry.real(in_file.clone())).parsed_by(
        "NUMBER",
        move |text| {
            let number = text.parse().ok().filter(|number| range.contains(number));
            number.ok_or_else(|| format!("use a number from {} to {}", range.start(), range.end()))
        },
    )
}

pub fn real_seconds(most: f64) -> Optional<Duration> {
    let shape = bounded("number", &(0.0..=most)).or_with_unit();
    custom(shape, move |entry| entry.real_seconds(0.0..=most))
}

pub fn choice<T: ValueEnum + 'static>() -> Optional<T> {
    let values: Vec<_> = T::value_variants().iter().filter_map(T::to_possible_value).collect();
    let spellings: Vec<&str> =
        values.iter().flat_map(|value| value.get_name_and_aliases()).collect();
    let names: Vec<String> = values.iter().map(|value| format!("{:?}", value.get_name())).collect();
    let words = names.iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ");
    let fix = format!("use one of {}", names.join(", "));
    let shape = Shape::Value { schema: json!({ "enum": spellings }), words };
    let mut setting =
        custom(shape, move |entry| entry.parsed(|text| T::from_str(text, true).ok(), &fix))
            .parsed_by("NAME", |text| T::from_str(text, true));
    setting.syntax.parser = PossibleValuesParser::new(values).into();
    setting
}

/// A flag gives the items with commas between them.
pub fn list<T: 'static>(item: Optional<T>) -> Optional<Vec<T>> {
    let Setting { reader, shape, syntax, .. } = item;
    Setting {
        reader: Box::new(move |entry, flag| {
            let items = entry.and_then(|entry| entry.items());
            let in_file = items.map(|items| {
                items.into_iter().filter_map(|item| reader(Some(item), None)).collect()
            });
            let given = flag.map(|values| {
                values.chunks(1).filter_map(|value| reader(None, Some(value))).collect()
            });
            given.or(in_file)
        }),
        shape: Shape::List(Box::new(shape)),
        default: None,
        app_default: None,
        syntax: Syntax { is_list: true, ..syntax },
        flag: None,
    }
}

fn bounded<T: Shown>(json_type: &str, range: &RangeInclusive<T>) -> Shape {
    let minimum = range.start().shown();
    let maximum = range.end().shown();
    Shape::Value {
        words: format!("{minimum} to {maximum}"),
        schema: json!({ "type": json_type, "minimum": minimum, "maximum": maximum }),
    }
}
