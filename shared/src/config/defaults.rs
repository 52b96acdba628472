//! This reads `profile` and `[defaults]`: what a service has where its `serverless` table is silent.
//!
//! A service's own key comes first, then its file's, then the main file's, and last the profile's value.

use clap::ValueEnum;

use super::document::Document;
use super::limits::{Limits, LimitsSettings};
use super::reader::Table;
use super::service::serverless_keys;
use super::setting::kinds::{choice, shown_by_name};
use super::setting::{Shape, settings};
use super::{Overrides, policy, scaling};

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub enum Profile {
    /// Small functions, with Hakopod's tight limits
    #[default]
    Function,
    /// Ordinary applications
    App,
}

shown_by_name!(Profile);

settings! {
    /// This is the key at the top of a file. Its flag is for the main file.
    pub(super) struct TopProfileSetting {
        /// The profile chooses the defaults. `"app"` suits ordinary applications, and `"function"` small functions.
        profile: Option<Profile> = choice().showing(&Profile::Function).flag(),
    }
}

settings! {
    /// This is the key in `serverless`.
    pub(super) struct ProfileSetting {
        /// The profile chooses the defaults. `"app"` suits ordinary applications, and `"function"` small functions.
        profile: Option<Profile> = choice().showing(&Profile::Function),
    }
}

settings! {
    pub(super) struct DefaultsTable {}
    by_hand {
        /// Any key of `serverless` may be given here, for each service that does not set it. The main file's
        /// also apply to the other files, and to workloads and containers that opt in.
        defaults: Shape::Shared("serverless", Box::new(Shape::Table(serverless_keys()))),
    }
}

/// These are the defaults in force in one file.
#[derive(Clone, Default)]
pub(super) struct Defaults<'a> {
    /// The nearest table comes first.
    tables: Vec<Table<'a>>,
    pub profile: Profile,
    /// One of the tables has a mistake, so no service can be read as it was meant.
    pub is_faulty: bool,
}

impl<'a> Defaults<'a> {
    pub fn of_profile(profile: Profile) -> Self {
        Self { profile, ..Self::default() }
    }

    /// Reads a file's defaults, which come before those that it has from the main file.
    pub fn read(root: &Table<'a>, outer: &Self) -> Self {
        Self::read_with(root, outer, &Overrides::default())
    }

    pub fn of_main_file(root: &Table<'a>, flags: &Overrides) -> Self {
        Self::read_with(root, &Self::default(), flags)
    }

    fn read_with(root: &Table<'a>, outer: &Self, flags: &Overrides) -> Self {
        let errors_before = root.error_count();
        let table = DefaultsTable::defaults(root).and_then(|entry| entry.table());
        let at_top = TopProfileSetting::read(Some(root), flags).profile;
        let profile = Profile::given_in(table.as_ref()).or(at_top).unwrap_or(outer.profile);
        if let Some(table) = &table {
            // Whether the keys agree with each other depends on the service, and is judged there.
            policy::check_values(table);
            scaling::check_values(table);
            table.finish();
        }
        let is_faulty = root.error_count() > errors_before;
        let tables = table.filter(|_| !is_faulty).into_iter().chain(outer.tables.clone()).collect();
        Self { tables, profile, is_faulty: is_faulty || outer.is_faulty }
    }

    /// Returns a service's `serverless` table with these behind it, and the service's profile.
    pub fn apply_to(&self, serverless: Table<'a>) -> (Table<'a>, Profile) {
        let profile = Profile::given_in(Some(&serverless)).unwrap_or(self.profile);
        (serverless.falling_back_on(&self.tables), profile)
    }
}

impl Profile {
    fn given_in(table: Option<&Table<'_>>) -> Option<Self> {
        ProfileSetting::read(table, &Overrides::default()).profile
    }
}

/// This is what the main file gives to services that are in no file.
#[derive(Clone, Debug, PartialEq)]
pub struct MainDefaults {
    /// This has only `profile` and `[defaults]`, so that it costs little to read for each service.
    pub(super) document: Document,
    pub(super) limits: LimitsSettings,
    /// The user has chosen a profile for the installation.
    pub names_profile: bool,
}

impl MainDefaults {
    pub(super) fn of(main: &Document, limits: LimitsSettings, flags: &Overrides) -> Self {
        let mut root: toml::Table = main.text.parse().unwrap_or_default();
        root.retain(|key, _| matches!(key, "profile" | "defaults"));
        if let Some(profile) = TopProfileSetting::read(None, flags).profile {
            let name = if profile == Profile::App { "app" } else { "function" };
            root.insert("profile".into(), name.into());
        }
        let in_defaults = root.get("defaults").and_then(|defaults| defaults.get("profile"));
        Self {
            names_profile: root.get("profile").or(in_defaults).is_some(),
            document: Document { path: main.path.clone(), text: root.to_string() },
            limits,
        }
    }

    /// Returns the installation's limits once any service has the `app` profile.
    pub fn limits_for_apps(&self) -> Limits {
        self.limits.clone().under(Profile::App)
    }
}
