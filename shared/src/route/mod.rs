//! This says what leads a request to a service. The proxy and `rouse explain` both decide with it.

mod path;
mod rules;
mod sharded_map;
mod split;
mod table;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use path::{AmbiguousPath, bare_segment, comparable};
pub use rules::Rule;
pub use split::{Draw, Split};
pub use table::{Found, RouteEditor, RouteTable};

use crate::config::Affinity;
use crate::name::ServiceId;

/// Longer prefixes are refused, which bounds the work of routing any path.
pub const MAX_PREFIX_BYTES: usize = 256;
/// A fallback may have a fallback of its own. A request is offered to at most this many services in all.
pub const MOST_IN_FALLBACK_CHAIN: usize = 4;

/// A route takes some requests of one host. `[[routes]]` makes one for each of its hosts, as a service's `hosts` does.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Route {
    /// The host is normalized. `*.` in front stands for one or more labels.
    pub host: String,
    /// A prefix is whole segments without a final slash, such as `/api/v1`. An empty one stands for
    /// every path.
    pub prefix: String,
    /// The prefix is the whole path, and may end in a slash.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_exact: bool,
    /// The request has one of these methods. An empty list stands for all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub methods: Vec<String>,
    /// The request has each of these headers, named in lower case, with exactly this value.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, String>,
    /// The service gets the path without the prefix.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub strip_prefix: bool,
    /// These services share the requests by weight. With none, all go to the service that has the route.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub services: BTreeMap<ServiceId, u32>,
    /// Requests with the same value of this header or cookie go to the same service.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub affinity: Option<Affinity>,
    /// A client that lacks the cookie of `affinity` is given one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub set_cookie: bool,
    /// A route of `[[routes]]` was declared here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
pub struct Origin {
    /// This names a file, or a service whose label or annotation has the route.
    pub source: String,
    /// This is the route's place in that list, from 0.
    pub index: usize,
}

/// Routing looks at this much of a request, besides its host.
pub trait Request {
    fn method(&self) -> &str;

    /// Returns the path as the client sent it, without the query.
    fn path(&self) -> &[u8];

    /// Returns the value of each line of this header, whose name may be in any case.
    fn header_values<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a [u8]>;

    /// Says whether the method is one of these. An empty list stands for all.
    fn has_method_in(&self, methods: &[String]) -> bool {
        methods.is_empty() || methods.iter().any(|method| method == self.method())
    }

    fn has_header(&self, name: &str, wanted: &str) -> bool {
        self.header_values(name).any(|value| value == wanted.as_bytes())
    }

    /// Says whether a line of this header contains `part`, in any case.
    fn header_mentions(&self, name: &str, part: &str) -> bool {
        let mut pieces =
            self.header_values(name).flat_map(|value| value.windows(part.len().max(1)));
        pieces.any(|piece| piece.eq_ignore_ascii_case(part.as_bytes()))
    }

    /// Returns the value of the header or the cookie, if the request has it.
    fn affinity_key(&self, affinity: &Affinity) -> Option<&[u8]> {
        match affinity {
            Affinity::Header(name) => self.header_values(name).next(),
            Affinity::Cookie(name) => {
                let mut cookies =
                    self.header_values("cookie").flat_map(|line| line.split(|&byte| byte == b';'));
                cookies.find_map(|cookie| {
                    cookie.trim_ascii().strip_prefix(name.as_bytes())?.strip_prefix(b"=")
                })
            }
        }
    }
}

/// A route of the request's host does not match it for this reason.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mismatch<'a> {
    Path,
    Method,
    /// The request lacks this header, or has another value in it.
    Header(&'a str),
}

/// Some requests are claimed by a route. No two routes may have an equal claim, since one of them would never get those.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Claim {
    place: Place,
    method: Option<String>,
    headers: BTreeMap<String, String>,
}

/// Routes that have the same place differ only in their methods and headers.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Place {
    host: String,
    is_exact: bool,
    /// This is the prefix in its comparable form.
    path: Vec<u8>,
}

impl Route {
    /// Returns a route that takes all requests of a host.
    pub fn of_host(host: impl Into<String>) -> Self {
        Self { host: host.into(), ..Self::default() }
    }

    /// Says whether the route is no more than a host and a prefix.
    pub fn is_short(&self) -> bool {
        self.origin.is_none() && !self.strip_prefix
    }

    /// Says whether the route asks for anything besides a host and a path.
    pub fn has_conditions(&self) -> bool {
        !self.methods.is_empty() || !self.headers.is_empty()
    }

    pub fn claims(&self) -> impl Iterator<Item = Claim> {
        let every_method = self.methods.is_empty().then_some(None);
        let methods = self.methods.iter().cloned().map(Some).chain(every_method);
        methods.map(|method| Claim { place: self.place(), method, headers: self.headers.clone() })
    }

    /// Of the routes that match a request, the one that sorts first by this gets it. The order is that of the Gateway
    /// API's HTTPRoute.
    pub fn precedence(&self) -> impl Ord {
        let host = (self.host.starts_with('*'), Reverse(self.host.len()));
        let path = (!self.is_exact, Reverse(self.depth()));
        (host, path, self.methods.is_empty(), Reverse(self.headers.len()), self.origin.as_ref())
    }

    /// Says whether the route is for this host, which is normalized.
    pub fn has_host(&self, host: &str) -> bool {
        match self.host.strip_prefix('*') {
            Some(suffix) => host.ends_with(suffix),
            None => self.host == host,
        }
    }

    /// Returns the first thing in which a request of the route's host fails to match it.
    pub fn mismatch(&self, request: &impl Request) -> Option<Mismatch<'_>> {
        let has_path = match comparable(request.path()).strip_prefix(&self.place().path[..]) {
            Some([]) => true,
            Some([next, ..]) => !self.is_exact && (*next == b'/' || self.prefix.is_empty()),
            None => false,
        };
        if has_path { self.unmet_condition(request) } else { Some(Mismatch::Path) }
    }

    /// Returns how many segments the prefix has.
    pub fn depth(&self) -> usize {
        path::depth(&self.prefix)
    }

    pub fn url(&self, has_tls: bool, port: u16) -> String {
        let Self { host, prefix, is_exact, .. } = self;
        let slash = if *is_exact { "" } else { "/" };
        match (has_tls, port) {
            (false, 80) => format!("http://{host}{prefix}{slash}"),
            (true, 443) => format!("https://{host}{prefix}{slash}"),
            _ => format!("{}://{host}:{port}{prefix}{slash}", crate::tls::scheme(has_tls)),
        }
    }

    fn unmet_condition(&self, request: &impl Request) -> Option<Mismatch<'_>> {
        if !request.has_method_in(&self.methods) {
            return Some(Mismatch::Method);
        }
        let unmet = self.headers.iter().find(|(name, wanted)| !request.has_header(name, wanted));
        unmet.map(|(name, _)| Mismatch::Header(name))
    }

    fn place(&self) -> Place {
        let path = comparable(self.prefix.as_bytes());
        Place { host: self.host.clone(), is_exact: self.is_exact, path }
    }
}

/// Returns the URLs at which these routes take an ordinary request, each of them once.
pub fn urls(routes: &[Route], has_tls: bool, port: u16) -> impl Iterator<Item = String> {
    // Two routes without conditions never have the same host and path.
    let open = routes.iter().filter(|route| !route.has_conditions());
    open.map(move |route| route.url(has_tls, port))
}

/// Shows which requests the route takes. The headers' values are left out, since this goes into logs and errors.
impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.methods.is_empty() {
            write!(f, "{} ", self.methods.join("|"))?;
        }
        write!(f, "{}{}", self.host, self.prefix)?;
        if self.is_exact {
            write!(f, " exactly")?;
        }
        if !self.headers.is_empty() {
            let names: Vec<&str> = self.headers.keys().map(String::as_str).collect();
            write!(f, " with {}", names.join(" and "))?;
        }
        Ok(())
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "routes[{}] of {}", self.index, self.source)
    }
}
