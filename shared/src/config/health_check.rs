//! This reads `healthcheck`: a path, or a table that also says how it is asked.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Overrides;
use super::reader::{Entry, Table};
use super::setting::kinds::{any_text, positive, positive_seconds, text};
use super::setting::{Shape, settings};
use super::values::accept;
use crate::host;

const INTERVAL_SECONDS: u32 = 5;
const TIMEOUT_SECONDS: u32 = 5;
const FAILURES: u32 = 3;

/// This says how a health check is asked. It is part of a release, and has only what the file gives.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HealthCheckOptions {
    pub host: Option<String>,
    pub interval_seconds: Option<u32>,
    pub timeout_seconds: Option<u32>,
    pub failures: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub send: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expect: Option<String>,
}

settings! {
    struct HealthCheckSettings {
        /// This path must answer 2xx or 3xx. For HTTP this key is required.
        path: Option<String> = text("PATH", path).matching("^/"),
        /// The check carries this `Host`. By default it carries the first of the service's that the program accepts.
        host: Option<String> = text("HOST", authority),
        /// A TCP service is sent this text, if it does not speak first.
        send: Option<String> = any_text("TEXT"),
        /// Its answer must have this text within the first 4 KiB. For TCP this key is required.
        expect: Option<String> = any_text("TEXT"),
        /// An instance that is ready is asked this often.
        interval_seconds: Option<u32> = positive_seconds(3600).showing(&INTERVAL_SECONDS),
        /// It has this long to answer, unless it is busy with a request.
        timeout_seconds: Option<u32> = positive_seconds(3600).showing(&TIMEOUT_SECONDS),
        /// It is replaced when it has failed this many times in a row.
        failures: Option<u32> = positive(1000).showing(&FAILURES),
    }
}

pub(super) fn shape() -> Shape {
    let table = Shape::TextOr(Box::new(Shape::Table(HealthCheckSettings::keys())));
    Shape::Shared("healthcheck", Box::new(table))
}

/// Returns the path if there is one, and how the service is asked.
pub(super) fn read(entry: &Entry<'_>) -> Option<(Option<String>, HealthCheckOptions)> {
    if !entry.raw().is_table() {
        return Some((Some(entry.checked(path)?), HealthCheckOptions::default()));
    }
    Table::with(Some(entry.clone()), |table| {
        let HealthCheckSettings {
            path,
            host,
            send,
            expect,
            interval_seconds,
            timeout_seconds,
            failures,
        } = HealthCheckSettings::read(table, &Overrides::default());
        let table = table?;
        match (
            HealthCheckSettings::path(table),
            HealthCheckSettings::expect(table),
            HealthCheckSettings::send(table),
        ) {
            (None, None, None) => {
                return table.missing("path", "add the path to ask, such as path = \"/up\"");
            }
            (None, None, Some(_)) => {
                return table
                    .missing("expect", "add what a good answer has, such as expect = \"+PONG\"");
            }
            (Some(_), Some(entry), _) | (Some(_), _, Some(entry)) => {
                return entry.error("is for TCP, and `path` is for HTTP", "keep one of the two");
            }
            _ => {}
        }
        let options =
            HealthCheckOptions { host, interval_seconds, timeout_seconds, failures, send, expect };
        (path.is_some() || options.expect.is_some()).then_some((path, options))
    })
}

impl HealthCheckOptions {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    pub fn interval(&self) -> Duration {
        Duration::from_secs(self.interval_seconds.unwrap_or(INTERVAL_SECONDS).into())
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_seconds.unwrap_or(TIMEOUT_SECONDS).into())
    }

    pub fn failure_threshold(&self) -> u32 {
        self.failures.unwrap_or(FAILURES)
    }
}

pub(super) fn path(text: &str) -> Result<String, &'static str> {
    let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"#<>`\"".contains(&byte);
    let is_path =
        |path: &str| path.bytes().all(is_plain) && path.starts_with('/') && !path.starts_with("//");
    accept(text, is_path, "use a path that starts with one slash, such as \"/readyz\"")
}

fn authority(text: &str) -> Result<String, &'static str> {
    let is_authority = |text: &str| host::of_authority(text.as_bytes()).is_some();
    accept(
        text,
        is_authority,
        "use a host name without a scheme or a path, such as \"shop.example.com\"",
    )
}
