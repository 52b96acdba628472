//! This reads Sablier's labels, and the options of its Traefik middleware, as Rouse's settings.

use std::time::Duration;

use rouse_shared::config::{self, GivenSetting};

use super::traefik::SablierOptions;
use crate::platforms::docker::container::Container;

pub const ENABLE: &str = "sablier.enable";

/// These labels have settings of the same meaning, whose values are spelled alike.
const SAME_LABELS: [(&str, &str); 1] = [("sablier.idle.replicas", "min_replicas")];
const SAME_OPTIONS: [(&str, &str); 2] =
    [("sessionduration", "idle_seconds"), ("blocking.timeout", "startup_timeout_seconds")];
const OTHER_LABELS: [&str; 6] = [
    ENABLE,
    "sablier.group",
    "sablier.ready-after",
    "sablier.ready-on-start",
    "sablier.running-days",
    "sablier.running-hours",
];

pub struct SablierLabels<'a> {
    pub container: &'a Container,
    pub options: Option<&'a SablierOptions>,
}

impl<'a> SablierLabels<'a> {
    /// Returns the groups that the container is in, or else the one that its own router wakes.
    pub fn groups(&self) -> Vec<&'a str> {
        list(self.container.label("sablier.group").or(self.option("group")))
    }

    /// Returns the containers that its router wakes by name.
    pub fn names(&self) -> Vec<&'a str> {
        list(self.option("names"))
    }

    pub fn is_waited_for(&self) -> bool {
        self.container.label("sablier.ready-on-start") != Some("true")
    }

    pub fn ready_after(&self) -> Result<Duration, &'static str> {
        let Some(text) = self.container.label("sablier.ready-after") else {
            return Ok(Duration::ZERO);
        };
        let time = config::time(text).filter(|time| time.as_secs() <= 3600);
        time.ok_or(
            "sablier.ready-after: not a valid value; write a time of up to an hour, such as 5s",
        )
    }

    pub fn settings(&self) -> Vec<GivenSetting> {
        let setting = |origin: &str, key: &str, text: String| GivenSetting {
            origin: origin.into(),
            key: key.into(),
            text,
        };
        let option = |name: &str| self.options?.get(name);
        let quoted = |text: &str| serde_json::json!(text).to_string();
        let mut settings = Vec::new();
        for (label, key) in SAME_LABELS {
            settings
                .extend(self.container.label(label).map(|text| setting(label, key, text.into())));
        }
        for (name, key) in SAME_OPTIONS {
            settings.extend(option(name).map(|(label, text)| setting(label, key, text.clone())));
        }
        if let Some(hours) = self.container.label("sablier.running-hours") {
            let days = self.container.label("sablier.running-days").unwrap_or_default();
            let windows = format!("[{}]", quoted(&format!("{days} {hours}")));
            settings.push(setting("sablier.running-hours", "awake_hours", windows));
        }
        let mut options = self.options.into_iter().flatten();
        if let Some((_, (label, _))) = options.find(|(name, _)| name.starts_with("dynamic.")) {
            settings.push(setting(label, "waiting_page", "true".into()));
        }
        if let Some((label, agent)) = option("ignoreuseragent") {
            settings.push(setting(
                label,
                "monitors",
                format!("[{{ user_agent = {} }}]", quoted(agent)),
            ));
        }
        settings
    }

    /// Returns the labels that have no effect.
    pub fn unread(&self) -> Vec<&'a str> {
        let names = self.container.definition.labels.keys().map(String::as_str);
        let is_read = |name: &str| {
            OTHER_LABELS.contains(&name) || SAME_LABELS.iter().any(|(label, _)| *label == name)
        };
        names.filter(|name| name.starts_with("sablier.") && !is_read(name)).collect()
    }

    fn option(&self, name: &str) -> Option<&'a str> {
        self.options?.get(name).map(|(_, value)| value.as_str())
    }
}

fn list(text: Option<&str>) -> Vec<&str> {
    text.unwrap_or_default().split(',').map(str::trim).filter(|name| !name.is_empty()).collect()
}
