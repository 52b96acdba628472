//! This says what leads a request to a service.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Longer prefixes are refused, which bounds the work of routing any path.
pub const MAX_PREFIX_BYTES: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
pub struct Route {
    /// The host is normalized. `*.` in front stands for one or more labels.
    pub host: String,
    /// A prefix is whole segments without a final slash, such as `/api/v1`. An empty one stands for
    /// every path.
    pub prefix: String,
}

impl Route {
    pub fn url(&self, has_tls: bool, port: u16) -> String {
        let Self { host, prefix } = self;
        match (has_tls, port) {
            (false, 80) => format!("http://{host}{prefix}/"),
            (true, 443) => format!("https://{host}{prefix}/"),
            _ => format!("{}://{host}:{port}{prefix}/", crate::tls::scheme(has_tls)),
        }
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.host, self.prefix)
    }
}
