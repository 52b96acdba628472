//! This declares a setting, once.
//!
//! A [`settings!`] block gives each setting its key, its description, its kind of value, its default and
//! its flag. The struct that holds it, its reader, the flag, the JSON Schema and the manual's page of
//! settings are all made from that.

mod flags;
pub(super) mod kinds;
mod reference;
mod schema;

use clap::builder::ValueParser;
use serde_json::Value;

pub use flags::Overrides;
pub use reference::reference;
pub use schema::schema;

use super::reader::{Entry, Table};
use kinds::{ByProfile, Shown};

/// Declares some of a table's keys.
///
/// Each key in the first block becomes a field, which `read` fills from the file, a flag or its default.
/// A key in the `by_hand` block has a shape that the caller reads itself. Every key also becomes a
/// function that finds its entry, to read it or to report a problem there.
macro_rules! settings {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident {
            $($(#[doc = $doc:literal])+ $field:ident: $type:ty = $setting:expr,)*
        }
        $(by_hand {
            $($(#[doc = $hand_doc:literal])+ $hand_key:ident: $shape:expr,)*
        })?
    ) => {
        $(#[$attribute])*
        $visibility struct $name {
            $($(#[doc = $doc])+ pub $field: $type,)*
        }

        #[allow(dead_code, reason = "few keys need their entry, and a block may have no fields")]
        impl $name {
            #[allow(unused_variables)]
            pub(super) fn read(table: Option<&$crate::config::reader::Table<'_>>, flags: &$crate::config::Overrides) -> Self {
                Self {
                    $($field: {
                        static SETTING: std::sync::LazyLock<$crate::config::setting::Setting<$type>> =
                            std::sync::LazyLock::new(|| $setting);
                        SETTING.read(stringify!($field), table, flags)
                    },)*
                }
            }

            $(pub(super) fn $field<'a>(table: &$crate::config::reader::Table<'a>) -> Option<$crate::config::reader::Entry<'a>> {
                table.get(stringify!($field))
            })*
        }

        impl $name {
            pub(super) fn keys() -> Vec<$crate::config::setting::Key> {
                vec![
                    $($crate::config::setting::Setting::<$type>::into_key($setting, stringify!($field), concat!($($doc),+)),)*
                    $($($crate::config::setting::Key::new(stringify!($hand_key).trim_start_matches("r#"), concat!($($hand_doc),+), $shape),)*)?
                ]
            }

            $($(pub(super) fn $hand_key<'a>(table: &$crate::config::reader::Table<'a>) -> Option<$crate::config::reader::Entry<'a>> {
                table.get(stringify!($hand_key).trim_start_matches("r#"))
            })*)?
        }
    };
}
pub(super) use settings;

/// This is all that is declared of a key.
pub struct Key {
    pub name: &'static str,
    description: &'static str,
    shape: Shape,
    default: Option<Value>,
    /// This is the default under `profile = "app"`, if that differs.
    app_default: Option<Value>,
    flag: Option<Flag>,
}

/// A key's value must have this shape.
pub enum Shape {
    /// The JSON Schema checks a single value. The words say the same to people, where more needs saying.
    Value {
        schema: Value,
        words: String,
    },
    Table(Vec<Key>),
    /// The keys of this table are the user's own.
    Map(Box<Shape>),
    List(Box<Shape>),
    /// Several keys have this shape, which is described once under this name.
    Shared(&'static str, Box<Shape>),
    /// The value is this table, or text that stands for it.
    TextOr(Box<Shape>),
    /// The table is not valid without this key.
    Required(Box<Shape>),
    /// The key is Hakopod's, and may have any value.
    Ignored,
    /// The key is known, only to be turned down with a reason.
    Refused,
}

/// A flag beats its variable, which beats the file.
struct Flag {
    /// Without this it is named after its key, with hyphens.
    long: Option<&'static str>,
    /// Without this it is the flag's name in capitals, after `variable_prefix`.
    variable: Option<&'static str>,
    variable_prefix: &'static str,
    syntax: Syntax,
    is_hidden: bool,
    is_secret: bool,
    /// The flag may be given without a value, which means "true".
    may_be_bare: bool,
}

/// A flag's value is written like this.
#[derive(Clone)]
struct Syntax {
    placeholder: &'static str,
    /// It checks the text, and yields it as a `String`.
    parser: ValueParser,
    is_list: bool,
}

type Reader<T> = Box<dyn Fn(Option<Entry<'_>>, Option<&[String]>) -> T + Send + Sync>;

/// A setting yields a `T` from its entry in the file and the values of its flag.
pub struct Setting<T> {
    reader: Reader<T>,
    shape: Shape,
    default: Option<Value>,
    app_default: Option<Value>,
    syntax: Syntax,
    flag: Option<Flag>,
}

impl Key {
    pub fn new(name: &'static str, description: &'static str, shape: Shape) -> Self {
        let description = description.trim();
        Self { name, description, shape, default: None, app_default: None, flag: None }
    }
}

impl Flag {
    fn long(&self, key: &str) -> String {
        self.long.map_or_else(|| key.replace('_', "-"), String::from)
    }

    fn variable(&self, key: &str) -> String {
        let derived = || {
            format!("{}_{}", self.variable_prefix, self.long(key).replace('-', "_").to_uppercase())
        };
        self.variable.map_or_else(derived, String::from)
    }
}

impl<T: Clone + Send + Sync + 'static> Setting<Option<T>> {
    /// Gives the setting a default.
    pub fn or(self, default: T) -> Setting<T>
    where
        T: Shown,
    {
        let Self { reader, shape, syntax, flag, .. } = self;
        Setting {
            default: Some(default.shown()),
            app_default: None,
            reader: Box::new(move |entry, flag| {
                reader(entry, flag).unwrap_or_else(|| default.clone())
            }),
            shape,
            syntax,
            flag,
        }
    }

    /// Gives the setting a default for each profile.
    pub fn or_by_profile(self, function: T, app: T) -> Setting<ByProfile<T>>
    where
        T: Shown,
    {
        let Self { reader, shape, syntax, flag, .. } = self;
        Setting {
            default: Some(function.shown()),
            app_default: Some(app.shown()),
            reader: Box::new(move |entry, flag| match reader(entry, flag) {
                Some(given) => ByProfile { function: given.clone(), app: given },
                None => ByProfile { function: function.clone(), app: app.clone() },
            }),
            shape,
            syntax,
            flag,
        }
    }
}

impl<T> Setting<T> {
    /// Sets the default that the schema and the manual show. This is for one that the caller applies
    /// itself, or that is usually spelled another way.
    pub fn showing(self, default: &impl Shown) -> Self {
        Self { default: Some(default.shown()), ..self }
    }

    pub fn showing_in_app(self, default: &impl Shown) -> Self {
        Self { app_default: Some(default.shown()), ..self }
    }

    /// Adds a flag and a `ROUSE_` variable, both named after the key.
    pub fn flag(mut self) -> Self {
        self.flag_mut();
        self
    }

    pub fn flag_named(mut self, long: &'static str) -> Self {
        self.flag_mut().long = Some(long);
        self
    }

    /// Adds a flag whose variable is Skipper's.
    pub fn skipper_flag(mut self) -> Self {
        self.flag_mut().variable_prefix = "SKIPPER";
        self
    }

    pub fn variable(mut self, name: &'static str) -> Self {
        self.flag_mut().variable = Some(name);
        self
    }

    /// Leaves the flag out of `--help`.
    pub fn hidden(mut self) -> Self {
        self.flag_mut().is_hidden = true;
        self
    }

    /// Leaves the variable's value out of `--help`.
    pub fn secret(mut self) -> Self {
        self.flag_mut().is_secret = true;
        self
    }

    pub fn may_be_bare(mut self) -> Self {
        self.flag_mut().may_be_bare = true;
        self
    }

    /// The file's entry is checked even if a flag beats it.
    pub fn read(&self, key: &'static str, table: Option<&Table<'_>>, flags: &Overrides) -> T {
        let values = self.flag.as_ref().and_then(|flag| flags.get(&flag.long(key)));
        (self.reader)(table.and_then(|table| table.get(key)), values)
    }

    pub fn into_key(self, name: &'static str, description: &'static str) -> Key {
        let Self { shape, default, app_default, flag, .. } = self;
        Key { default, app_default, flag, ..Key::new(name, description, shape) }
    }

    fn flag_mut(&mut self) -> &mut Flag {
        self.flag.get_or_insert_with(|| Flag {
            long: None,
            variable: None,
            variable_prefix: "ROUSE",
            syntax: self.syntax.clone(),
            is_hidden: false,
            is_secret: false,
            may_be_bare: false,
        })
    }
}
