//! These are the flags and variables that stand in for keys of the file.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::LazyLock;

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Flag, Key, Shape};
use crate::config::{root_keys, skipper};

/// This has the text that was given for each flag, by the flag's name.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Overrides(BTreeMap<String, Vec<String>>);

impl Overrides {
    pub fn set(&mut self, flag: &str, value: impl Into<String>) {
        self.0.insert(flag.into(), vec![value.into()]);
    }

    pub fn take(&mut self, flag: &str) -> Option<String> {
        self.0.remove(flag)?.pop()
    }

    pub(in crate::config) fn reads_variable(name: &str) -> bool {
        static VARIABLES: LazyLock<Vec<Arg>> = LazyLock::new(arguments);
        VARIABLES.iter().any(|argument| argument.get_env().is_some_and(|variable| variable == name))
    }

    pub(in crate::config) fn get(&self, flag: &str) -> Option<&[String]> {
        self.0.get(flag).map(Vec::as_slice)
    }
}

/// A value may be a secret, so only the names are shown.
impl fmt::Debug for Overrides {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

impl Args for Overrides {
    fn augment_args(command: Command) -> Command {
        command.args(arguments())
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Overrides {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut overrides = Self::default();
        overrides.update_from_arg_matches(matches)?;
        Ok(overrides)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        for argument in arguments() {
            let name = argument.get_id().as_str();
            if let Some(values) = matches.get_many::<String>(name) {
                self.0.insert(name.into(), values.cloned().collect());
            }
        }
        Ok(())
    }
}

/// Only the top of the file, and the installation's own tables there, have flags.
fn arguments() -> Vec<Arg> {
    let mut arguments = Vec::from_iter(skipper::arguments());
    for table in root_keys() {
        if let Some(flag) = &table.flag {
            arguments.push(argument(&table, flag).help_heading("Settings (each beats the file's)"));
        }
        let Shape::Table(keys) = &table.shape else { continue };
        let heading = format!("Settings of [{}] (each beats the file's)", table.name);
        for key in keys {
            if let Some(flag) = &key.flag {
                arguments.push(argument(key, flag).help_heading(heading.clone()));
            }
        }
    }
    arguments
}

fn argument(key: &Key, flag: &Flag) -> Arg {
    let mut argument = Arg::new(flag.long(key.name))
        .long(flag.long(key.name))
        .ignore_case(true)
        .help(help(key))
        .value_name(flag.syntax.placeholder)
        .value_parser(flag.syntax.parser.clone())
        .hide(flag.is_hidden)
        .hide_env_values(flag.is_secret)
        // A key in PEM begins with hyphens.
        .allow_hyphen_values(flag.syntax.placeholder == "PEM");
    // Compose files and charts set a variable to nothing when they mean not to set it.
    let variable = flag.variable(key.name);
    if std::env::var_os(&variable).is_none_or(|value| !value.is_empty()) {
        argument = argument.env(variable);
    }
    if flag.syntax.is_list {
        let placeholder = format!("{},...", flag.syntax.placeholder);
        argument = argument.action(ArgAction::Append).value_delimiter(',').value_name(placeholder);
    }
    if flag.may_be_bare {
        argument = argument.num_args(0..=1).default_missing_value("true");
    }
    argument
}

/// Returns the first sentence of a key's description without its Markdown, and the default.
fn help(key: &Key) -> String {
    let first_sentence = key.description.split(". ").next().unwrap_or_default();
    let mut help = first_sentence.trim_end_matches('.').replace('`', "");
    while let Some((before, link)) = help.split_once("](")
        && let Some((lead, words)) = before.rsplit_once('[')
        && let Some((_, rest)) = link.split_once(')')
    {
        help = format!("{lead}{words}{rest}");
    }
    let plain =
        |default: &Value| default.as_str().map_or_else(|| default.to_string(), String::from);
    match (key.default.as_ref().map(plain), key.app_default.as_ref().map(plain)) {
        (Some(usual), Some(in_app)) => format!("{help} [default: {usual}; for app: {in_app}]"),
        (Some(usual), None) => format!("{help} [default: {usual}]"),
        (None, _) => help,
    }
}
