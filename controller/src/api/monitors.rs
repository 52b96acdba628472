//! This is a monitor rule as the admin API shows it.

use rouse_shared::config::Monitor;
use rouse_shared::route::Request;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A request that meets each condition given here neither wakes the service nor keeps it awake.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct MonitorRule {
    pub path: Option<String>,
    pub methods: Vec<String>,
    pub networks: Vec<String>,
    pub user_agent: Option<String>,
    pub header: Option<String>,
    /// That header must have a certain value. It is not shown, since it may be a secret.
    pub has_header_value: bool,
    /// The answer has this status while no instance is free.
    pub status: u16,
}

impl MonitorRule {
    /// Says whether a request meets every condition but those on its client's network and on the header's value.
    pub fn may_match(&self, request: &impl Request) -> bool {
        let shown = Monitor {
            path: self.path.clone(),
            methods: self.methods.clone(),
            user_agent: self.user_agent.clone(),
            header: self.header.clone().map(|name| (name, None)),
            ..Monitor::default()
        };
        shown.matches_head(request)
    }
}

impl From<&Monitor> for MonitorRule {
    fn from(rule: &Monitor) -> Self {
        Self {
            path: rule.path.clone(),
            methods: rule.methods.clone(),
            networks: rule.networks.iter().map(ToString::to_string).collect(),
            user_agent: rule.user_agent.clone(),
            header: rule.header.as_ref().map(|(name, _)| name.clone()),
            has_header_value: matches!(rule.header, Some((_, Some(_)))),
            status: rule.status,
        }
    }
}
