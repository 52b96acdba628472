//! Lists may be long, so the controller searches and pages them.

use rouse_shared::config::{Service, ServicePort};
use rouse_shared::host;
use rouse_shared::route::Route;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::State;

const PAGE_LENGTH: usize = 50;

#[derive(Clone, Debug, Default, Deserialize, IntoParams)]
#[serde(default)]
#[into_params(parameter_in = Query)]
pub struct Search {
    /// This matches part of a name, a group, a container or a host, in any case; or a URL that leads to the service.
    pub search: String,
    /// This filters the list of services by their state.
    #[param(inline)]
    pub state: Option<State>,
    /// Pages count from 1, and each has 50 entries.
    pub page: usize,
}

#[derive(Serialize, ToSchema)]
pub struct Paging {
    pub page: usize,
    pub pages: usize,
    pub matching: usize,
}

impl Search {
    /// Says whether the text that is searched for is part of this name.
    pub fn is_in(&self, name: &str) -> bool {
        let wanted = self.search.trim().as_bytes();
        wanted.is_empty()
            || name.as_bytes().windows(wanted.len()).any(|part| part.eq_ignore_ascii_case(wanted))
    }

    pub fn allows(&self, state: State) -> bool {
        self.state.is_none_or(|wanted| wanted == state)
    }

    pub fn finds(&self, service: &Service) -> bool {
        self.is_in(service.id.as_str())
            || service.group.as_ref().is_some_and(|group| self.is_in(group.as_str()))
            || service.release.container().is_some_and(|container| self.is_in(container))
            || service.routes.iter().any(|route| self.finds_route(route))
            || service.ports.iter().any(|port| self.finds_port(port))
    }

    pub fn finds_route(&self, route: &Route) -> bool {
        self.is_in(&route.host)
            || host::of_authority(self.authority().as_bytes())
                .is_some_and(|host| route.has_host(&host))
    }

    /// A port answers under any name of the machine, so only its number is compared.
    pub fn finds_port(&self, port: &ServicePort) -> bool {
        self.authority().rsplit(':').next() == Some(&port.address.port().to_string())
    }

    /// Returns the page that was asked for. A page past the end is the last one.
    pub fn page_of<T>(&self, matching: Vec<T>) -> (impl Iterator<Item = T> + use<T>, Paging) {
        let pages = matching.len().div_ceil(PAGE_LENGTH).max(1);
        let paging = Paging { page: self.page.clamp(1, pages), pages, matching: matching.len() };
        (matching.into_iter().skip((paging.page - 1) * PAGE_LENGTH).take(PAGE_LENGTH), paging)
    }

    /// Takes the text for a URL, whose scheme may be left out, and returns its host and port.
    fn authority(&self) -> &str {
        let text = self.search.trim();
        let after_scheme = text.split_once("://").map_or(text, |(_, rest)| rest);
        let before_path = after_scheme.split(['/', '?', '#']).next().unwrap_or_default();
        before_path.rsplit('@').next().unwrap_or_default()
    }
}
