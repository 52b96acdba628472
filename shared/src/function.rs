//! This is a function: one tenant's share of a pool, as callers describe it in
//! `X-Skipper-Function`.

use std::fmt::Write;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::name::{ServiceId, is_dns_label, is_label_value};

pub const HEADER: &str = "x-skipper-function";
pub const MAX_HEADER_BYTES: usize = 16 * 1024;

/// A function is checked only by [`Function::parse`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Function {
    pub namespace: String,
    /// This names the pool.
    pub deployment: String,
    pub tenant: String,
    /// This is the caller's own text. It may be a secret, and is never logged.
    pub metadata: String,
    pub oneshot: bool,
    pub scale: Scale,
}

/// A target of 0 is off.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scale {
    pub min_instances: u32,
    pub max_instances: u32,
    pub target_in_flight_requests: u32,
    pub target_cpu_usage_milli: u32,
    pub target_memory_usage_mib: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadFunction {
    Missing,
    TooLarge,
    Malformed,
    Namespace,
    Deployment,
    Tenant,
    Scale,
    Bounds,
}

impl BadFunction {
    /// Returns the message for the caller, which quotes nothing.
    #[rustfmt::skip]
    pub fn text(self) -> &'static str {
        match self {
            Self::Missing => "The request needs exactly one X-Skipper-Function header.\n",
            Self::TooLarge => "X-Skipper-Function is over 16 KiB; shorten its metadata.\n",
            Self::Malformed => "X-Skipper-Function must be a JSON object of at most 127 levels, with each key once, text for names and metadata, and true or false for oneshot.\n",
            Self::Namespace => "X-Skipper-Function needs a namespace: up to 63 lower-case letters, digits and hyphens.\n",
            Self::Deployment => "X-Skipper-Function needs a deployment: up to 63 letters, digits, dots, hyphens and underscores, beginning and ending with a letter or digit.\n",
            Self::Tenant => "X-Skipper-Function needs a tenant: up to 63 letters, digits, dots, hyphens and underscores, beginning and ending with a letter or digit.\n",
            Self::Scale => "X-Skipper-Function needs a scale: an object of whole numbers that are not negative.\n",
            Self::Bounds => "X-Skipper-Function needs a scale.max_instances of at least 1 and at least min_instances.\n",
        }
    }
}

/// This is read as protobuf's JSON: either spelling of a key, null for absent, and unknown keys
/// ignored.
#[derive(Deserialize)]
struct RawFunction {
    namespace: Option<String>,
    deployment: Option<String>,
    tenant: Option<String>,
    metadata: Option<String>,
    oneshot: Option<bool>,
    scale: Option<RawScale>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RawScale {
    #[serde(alias = "minInstances")]
    min_instances: Value,
    #[serde(alias = "maxInstances")]
    max_instances: Value,
    #[serde(alias = "targetInFlightRequests")]
    target_in_flight_requests: Value,
    #[serde(alias = "targetCpuUsageMilli")]
    target_cpu_usage_milli: Value,
    #[serde(alias = "targetMemoryUsageMib")]
    target_memory_usage_mib: Value,
}

impl Function {
    pub fn parse(json: &[u8]) -> Result<Self, BadFunction> {
        if json.len() > MAX_HEADER_BYTES {
            return Err(BadFunction::TooLarge);
        }
        // The derived reader would skip any depth of unknown keys, and take a list for an object.
        match serde_json::from_slice(json) {
            Ok(Value::Object(whole))
                if whole.get("scale").is_none_or(|scale| scale.is_object() || scale.is_null()) => {}
            Ok(Value::Object(_)) => return Err(BadFunction::Scale),
            _ => return Err(BadFunction::Malformed),
        }
        let raw: RawFunction = serde_json::from_slice(json).or(Err(BadFunction::Malformed))?;
        let function = Self {
            namespace: raw
                .namespace
                .filter(|namespace| is_dns_label(namespace))
                .ok_or(BadFunction::Namespace)?,
            deployment: raw
                .deployment
                .filter(|deployment| is_label_value(deployment))
                .ok_or(BadFunction::Deployment)?,
            tenant: raw
                .tenant
                .filter(|tenant| is_label_value(tenant))
                .ok_or(BadFunction::Tenant)?,
            metadata: raw.metadata.unwrap_or_default(),
            oneshot: raw.oneshot.unwrap_or(false),
            scale: raw.scale.and_then(Scale::of).ok_or(BadFunction::Scale)?,
        };
        let Scale { min_instances, max_instances, .. } = function.scale;
        if max_instances < min_instances.max(1) { Err(BadFunction::Bounds) } else { Ok(function) }
    }

    /// A oneshot instance is never replaced, so it must be assigned what its own request said.
    /// Oneshot requests that say different things are therefore kept apart.
    pub fn id(&self) -> ServiceId {
        let variant = self
            .oneshot
            .then(|| format!("oneshot-{:.16}", format!("{:x}", Sha256::digest(self.to_json()))));
        ServiceId::of_function(&self.pool(), &self.tenant, variant.as_deref())
    }

    /// Returns the pool's name, `NAMESPACE/DEPLOYMENT`.
    pub fn pool(&self) -> String {
        format!("{}/{}", self.namespace, self.deployment)
    }

    /// Returns JSON in snake_case, and in printable ASCII so that it can be a header's value.
    pub fn to_json(&self) -> String {
        let mut ascii = String::new();
        for unit in serde_json::to_string(self).unwrap_or_default().encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ b' '..=b'~') => ascii.push(byte.into()),
                _ => {
                    let _ = write!(ascii, "\\u{unit:04x}");
                }
            }
        }
        ascii
    }
}

impl Scale {
    fn of(raw: RawScale) -> Option<Self> {
        let number = |value: Value| {
            let real: f64 = match value {
                Value::Null => 0.0,
                Value::String(text) if text.trim() == text => serde_json::from_str(&text).ok()?,
                other => other.as_f64()?,
            };
            (real.fract() == 0.0 && (0.0..=u32::MAX.into()).contains(&real)).then_some(real as u32)
        };
        Some(Self {
            min_instances: number(raw.min_instances)?,
            max_instances: number(raw.max_instances)?,
            target_in_flight_requests: number(raw.target_in_flight_requests)?,
            target_cpu_usage_milli: number(raw.target_cpu_usage_milli)?,
            target_memory_usage_mib: number(raw.target_memory_usage_mib)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(more: &str) -> Result<Function, BadFunction> {
        Function::parse(
            format!(r#"{{"namespace":"prod","deployment":"runner",{more}}}"#).as_bytes(),
        )
    }

    #[test]
    fn protobufs_other_spellings_mean_the_same() {
        let plain =
            with(r#""tenant":"T_4.2","scale":{"max_instances":10,"target_in_flight_requests":2}"#)
                .unwrap();
        let other = r#""tenant":"T_4.2","metadata":null,"new":[1],"scale":{"maxInstances":"1e1","minInstances":null,"targetInFlightRequests":2.0}"#;
        assert_eq!(with(other).unwrap(), plain);
    }

    #[test]
    fn each_mistake_has_its_own_cause() {
        let scaled = |scale: &str| format!(r#""tenant":"t","scale":{scale}"#);
        let cases = [
            (r#""tenant":"a/b""#.into(), BadFunction::Tenant),
            (r#""tenant":"a\",\"b""#.into(), BadFunction::Tenant),
            (r#""tenant":"a","tenant":"b""#.into(), BadFunction::Malformed),
            (r#""tenant":7"#.into(), BadFunction::Malformed),
            (scaled("null"), BadFunction::Scale),
            (scaled("[0,1,0,0,0]"), BadFunction::Scale),
            (scaled(r#"{"max_instances":-1}"#), BadFunction::Scale),
            (scaled(r#"{"max_instances":1.5}"#), BadFunction::Scale),
            (scaled(r#"{"max_instances":4294967296}"#), BadFunction::Scale),
            (scaled("{}"), BadFunction::Bounds),
            (scaled(r#"{"max_instances":1,"min_instances":2}"#), BadFunction::Bounds),
            (format!(r#""x":{}{}"#, "[".repeat(200), "]".repeat(200)), BadFunction::Malformed),
            (format!(r#""metadata":"{}""#, "x".repeat(MAX_HEADER_BYTES)), BadFunction::TooLarge),
        ];
        for (more, cause) in cases {
            assert_eq!(with(&more), Err(cause), "{more:.80}");
        }
    }

    #[test]
    fn metadata_of_any_kind_survives_being_a_header_and_is_no_part_of_the_identity() {
        let plain = with(r#""tenant":"t","scale":{"max_instances":1}"#).unwrap();
        let odd = Function { metadata: "\"\r\n\u{7f}é😀".into(), ..plain.clone() };
        assert!(odd.to_json().bytes().all(|byte| (b' '..=b'~').contains(&byte)));
        assert_eq!(Function::parse(odd.to_json().as_bytes()).unwrap(), odd);
        assert_eq!((odd.id(), odd.id().label()), (plain.id(), "prod/runner"));
        assert_ne!(Function { oneshot: true, ..plain.clone() }.id(), plain.id());
    }
}
