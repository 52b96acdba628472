//! This says whether a request would count as a monitor's, and so would wake nothing.

use rouse_controller::api::MonitorRule;
use serde::Serialize;

use super::request::ExampleRequest;

#[derive(Serialize)]
pub struct MonitorMatch {
    /// This is the rule's place among the service's `monitors`.
    pub index: usize,
    /// The answer has this status while no instance is free.
    pub status: u16,
    /// The match depends on this, which `rouse explain` cannot see. It is null if the match is certain.
    pub only_if: Option<String>,
}

impl MonitorMatch {
    /// Returns the rules that the request may match, up to the first that it certainly does.
    pub fn find(rules: &[MonitorRule], request: &ExampleRequest) -> Vec<Self> {
        let mut matches = Vec::new();
        for (index, rule) in rules.iter().enumerate().filter(|(_, rule)| rule.may_match(request)) {
            matches.push(Self { index, status: rule.status, only_if: unseen_conditions(rule) });
            if matches.last().is_some_and(Self::is_certain) {
                break;
            }
        }
        matches
    }

    pub fn is_certain(&self) -> bool {
        self.only_if.is_none()
    }
}

fn unseen_conditions(rule: &MonitorRule) -> Option<String> {
    let mut conditions = Vec::new();
    if !rule.networks.is_empty() {
        conditions.push(format!("its client is in {}", rule.networks.join(" or ")));
    }
    if let Some(name) = rule.header.as_ref().filter(|_| rule.has_header_value) {
        conditions.push(format!("its header {name} has the rule's value"));
    }
    (!conditions.is_empty()).then(|| conditions.join(" and "))
}
