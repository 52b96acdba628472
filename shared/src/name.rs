//! These are the names of applications, services and instances.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::openapi::{ObjectBuilder, RefOr, Schema, Type};
use utoipa::{PartialSchema, ToSchema};

/// This says how a name must be spelled, worded to follow "use".
pub const NAME_RULE: &str = "1 to 40 lower-case letters, digits and hyphens, \
                             starting with a letter and not ending in a hyphen";

/// Says whether `name` may name an application or a service. Such a name is also a DNS label and a
/// harmless path component.
pub fn is_name(name: &str) -> bool {
    name.len() <= 40
        && name.starts_with(|first: char| first.is_ascii_lowercase())
        && is_dns_label(name)
}

/// Applies Kubernetes' rule for a namespace's name.
pub fn is_dns_label(name: &str) -> bool {
    name.len() <= 63 && !name.contains('.') && is_object_name(name)
}

/// Applies Kubernetes' rule for the names of most objects.
pub fn is_object_name(name: &str) -> bool {
    let is_part = |part: &str| {
        !part.is_empty()
            && part.trim_matches('-') == part
            && part.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
    };
    name.len() <= 253 && name.split('.').all(is_part)
}

/// Applies Kubernetes' rule for a label's value, unless that is empty.
pub fn is_label_value(text: &str) -> bool {
    let is_plain = |character: char| character.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(is_plain)
        && text.ends_with(is_plain)
        && text.chars().all(|character| is_plain(character) || "-_.".contains(character))
}

/// A service's full name is `APP/SERVICE`. A function's is `NAMESPACE/POOL/TENANT`, with one part more
/// if it is oneshot.
///
/// A function is a service whose id names a pool, and [`Self::pool`] is the one place that says so.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct ServiceId {
    text: Arc<str>,
    /// A function's text begins with so many bytes of its pool's name.
    pool_length: Option<usize>,
}

#[derive(Debug, thiserror::Error)]
#[error("a service's full name is APP/SERVICE, each part {NAME_RULE}")]
pub struct BadServiceId;

impl ServiceId {
    pub fn new(app: &str, service: &str) -> Result<Self, BadServiceId> {
        if is_name(app) && is_name(service) {
            Ok(Self { text: format!("{app}/{service}").into(), pool_length: None })
        } else {
            Err(BadServiceId)
        }
    }

    pub(crate) fn of_function(pool: &str, tenant: &str, variant: Option<&str>) -> Self {
        let parts: Vec<&str> = [pool, tenant].into_iter().chain(variant).collect();
        Self { text: parts.join("/").into(), pool_length: Some(pool.len()) }
    }

    /// Returns a function's pool, as `NAMESPACE/POOL`. Any other service has none.
    pub fn pool(&self) -> Option<&str> {
        self.text.get(..self.pool_length?)
    }

    pub fn is_function(&self) -> bool {
        self.pool().is_some()
    }

    /// Returns the name under which the service counts in metrics and in the room. A function
    /// counts under its pool.
    pub fn label(&self) -> &str {
        self.pool().unwrap_or(&self.text)
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn app(&self) -> &str {
        self.parts().0
    }

    pub fn service(&self) -> &str {
        self.parts().1
    }

    fn parts(&self) -> (&str, &str) {
        self.text.split_once('/').unwrap_or_default()
    }
}

impl FromStr for ServiceId {
    type Err = BadServiceId;

    fn from_str(text: &str) -> Result<Self, BadServiceId> {
        match text.split('/').collect::<Vec<_>>()[..] {
            [app, service] => Self::new(app, service),
            ref parts @ [namespace, pool, tenant, ref variant @ ..]
                if variant.len() <= 1 && parts.iter().all(|part| is_label_value(part)) =>
            {
                Ok(Self::of_function(
                    &format!("{namespace}/{pool}"),
                    tenant,
                    variant.first().copied(),
                ))
            }
            _ => Err(BadServiceId),
        }
    }
}

impl TryFrom<String> for ServiceId {
    type Error = BadServiceId;

    fn try_from(text: String) -> Result<Self, BadServiceId> {
        text.parse()
    }
}

impl Serialize for ServiceId {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.text)
    }
}

impl PartialSchema for ServiceId {
    fn schema() -> RefOr<Schema> {
        let description = "A service's full name is `APP/SERVICE`. A function's is `NAMESPACE/POOL/TENANT`, with one part more if it is oneshot.";
        ObjectBuilder::new().schema_type(Type::String).description(Some(description)).into()
    }
}

impl ToSchema for ServiceId {}

impl fmt::Display for ServiceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// This names one life of one process or pod. An address is used again; an id never is, even across
/// restarts of the controller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct InstanceId(pub u64);

impl fmt::Display for InstanceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// This names one life of one proxy process, over however many connections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProxyId(pub u64);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_short_lower_case_labels() {
        for good in ["a", "api-2", &"a".repeat(40)] {
            assert!(is_name(good), "{good}");
        }
        for bad in ["", "2a", "Api", "a-", "a_b", "a.b", "..", "é", &"a".repeat(41)] {
            assert!(!is_name(bad), "{bad}");
        }
    }

    #[test]
    fn a_stored_id_cannot_name_another_directory() {
        assert!(serde_json::from_str::<ServiceId>(r#""../etc""#).is_err());
        let id: ServiceId = serde_json::from_str(r#""shop/api""#).unwrap();
        assert_eq!((id.app(), id.service()), ("shop", "api"));
    }
}
