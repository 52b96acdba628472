//! These are the keys that describe a container. The local platform uses only the requests, but
//! judges all, so that a file which passes there is a valid application file anywhere.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::capacity::Footprint;
use super::reader::{Entry, Table};
use super::setting::kinds::{Optional, custom, positive, shape, switch, text, whole};
use super::setting::{Key, Shape, settings};
use super::values::{accept, object_name};
use super::{Overrides, Profile, units};
use crate::quantity::parse_milli;

/// These are a CPU request and limit, then a memory request and limit.
type Amounts = [[&'static str; 2]; 2];

const SIZES: [(&str, Amounts); 4] = [
    ("small", [["120m", "600m"], ["154Mi", "308Mi"]]),
    ("medium", [["300m", "1200m"], ["308Mi", "615Mi"]]),
    ("large", [["600m", "2400m"], ["615Mi", "1229Mi"]]),
    ("compute", [["1200m", "4800m"], ["2458Mi", "4916Mi"]]),
];
pub(super) const PRE_STOP_SECONDS_OF_APP: u32 = 1;
const DEFAULT_PORT: u16 = 8080;
/// This is neither root nor an account that an image or a node is likely to have.
const DEFAULT_ID: u32 = 10_001;
const MOST_ID: u32 = i32::MAX.unsigned_abs();
const ARCHITECTURES: [&str; 6] = ["amd64", "arm64", "arm", "ppc64le", "s390x", "riscv64"];

/// This is part of a [`super::Release`], and is stored with it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PodConfig {
    pub image: String,
    pub port: u16,
    pub cpu: RequestAndLimit,
    pub memory: RequestAndLimit,
    pub node_name: Option<String>,
    pub architecture: Option<String>,
    pub run_as_user: u32,
    pub run_as_group: u32,
    pub fs_group: u32,
    pub read_only_root_filesystem: bool,
    pub registry_credential: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub priority_class: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pre_stop_seconds: Option<u32>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub listens_on_ipv6: bool,
    /// The pod may not connect to private addresses, other than those of DNS and the gateway.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_only_public_egress: bool,
}

/// The amounts are spelled as Kubernetes spells them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RequestAndLimit {
    pub request: String,
    pub limit: String,
}

settings! {
    pub(super) struct PodSettings {
        /// The container listens on this port, which it is also given as `PORT`. By default it is
        /// `local_port`, or 8080. With `workload`, it may be a port's name.
        port: Option<u16> = whole(1..=u16::MAX).or_any_text(),
        /// The pod runs on exactly this node.
        node_name: Option<String> =
            text("NAME", |name| object_name(name, "use a name that `kubectl get nodes` lists")),
        /// The pod runs on a node of this architecture, such as `amd64` or `arm64`.
        architecture: Option<String> = text("NAME", architecture),
        /// The container runs as this user, which is never root.
        run_as_user: u32 = positive(MOST_ID).or(DEFAULT_ID),
        /// The container runs in this group.
        run_as_group: u32 = positive(MOST_ID).or(DEFAULT_ID),
        /// The container's files belong to this group. By default it is `run_as_group`.
        fs_group: Option<u32> = positive(MOST_ID).showing(&DEFAULT_ID),
        /// The container can write only under `/tmp`.
        read_only_root_filesystem: bool = switch().or(false),
        /// A pod that is deleted, as by an eviction, goes on for this long before its program is signalled, so that it
        /// has left routing by then. With 0 it is signalled at once.
        pre_stop_seconds: Option<u32> = whole(0..=300).showing(&0_u32).showing_in_app(&PRE_STOP_SECONDS_OF_APP),
        /// The image is pulled with the secret of this name, which has the text of a Docker `config.json`.
        registry_credential: Option<String> =
            text("NAME", |name| object_name(name, "use an image pull Secret's name")),
    }
}

settings! {
    /// A pool has a `size` of another kind.
    struct SizeSetting {
        /// This chooses the container's requests and limits.
        size: Option<Amounts> = size().showing(&SIZES[0].0.to_owned()),
    }
}

/// Returns the keys that describe a service's container, apart from `resources`.
pub(super) fn keys() -> Vec<Key> {
    SizeSetting::keys().into_iter().chain(PodSettings::keys()).collect()
}

settings! {
    /// A local pool has this key too.
    pub(super) struct ResourcesTable {}
    by_hand {
        /// These amounts, such as `"250m"` or `"256Mi"`, replace those of the size. Locally and on Docker the
        /// requests count against the budget.
        resources: Shape::Shared("resources", Box::new(Shape::Table(ResourceKeys::keys()))),
    }
}

settings! {
    struct ResourceKeys {}
    by_hand {
        /// An instance is sure of this much CPU.
        cpu_request: shape(json!({ "type": "string" })),
        /// It may use at most this much CPU.
        cpu_limit: shape(json!({ "type": "string" })),
        /// It is sure of this much memory.
        memory_request: shape(json!({ "type": "string" })),
        /// It may use at most this much memory.
        memory_limit: shape(json!({ "type": "string" })),
    }
}

fn size() -> Optional<Amounts> {
    let names = SIZES.map(|(name, _)| name);
    let spellings: Vec<&str> = names.into_iter().chain([""]).collect();
    let words = names.map(|name| format!("`\"{name}\"`")).join(", ");
    custom(Shape::Value { schema: json!({ "enum": spellings }), words }, |entry| {
        let find =
            |text| SIZES.into_iter().find(|(name, _)| *name == text).map(|(_, amounts)| amounts);
        entry.parsed(find, "use \"small\", \"medium\", \"large\" or \"compute\"")
    })
}

fn read_size(table: &Table<'_>) -> Amounts {
    SizeSetting::read(Some(table), &Overrides::default()).size.unwrap_or(SIZES[0].1)
}

fn architecture(text: &str) -> Result<String, String> {
    accept(
        text,
        |name| ARCHITECTURES.contains(&name),
        format!("use one of {}", ARCHITECTURES.join(", ")),
    )
}

/// This says when a request must not be above its limit.
#[derive(Clone, Copy, PartialEq)]
enum Comparison {
    /// The one that is not given comes from `size`.
    Always,
    /// Where no limit is enforced, nobody should have to raise one that they never wrote.
    IfBothGiven,
}

impl PodConfig {
    /// A program that cannot be told its port has `fixed_port` in a container too.
    pub(super) fn read(table: &Table<'_>, image: String, fixed_port: Option<u16>) -> Self {
        Self { image, ..Self::read_keys(table, read_size(table), fixed_port, Comparison::Always) }
    }

    pub(super) fn read_for_pool(table: &Table<'_>, image: String) -> Self {
        Self { image, ..Self::read_keys(table, SIZES[0].1, None, Comparison::Always) }
    }

    pub(super) fn is_sized(table: &Table<'_>) -> bool {
        SizeSetting::size(table).or(ResourcesTable::resources(table)).is_some()
    }

    fn read_keys(
        table: &Table<'_>,
        size: Amounts,
        fixed_port: Option<u16>,
        comparison: Comparison,
    ) -> Self {
        let settings = PodSettings::read(Some(table), &Overrides::default());
        let [cpu, memory] = RequestAndLimit::read_both(table, size, comparison);
        Self {
            image: String::new(),
            port: settings.port.or(fixed_port).unwrap_or(DEFAULT_PORT),
            cpu,
            memory,
            node_name: settings.node_name,
            architecture: settings.architecture,
            run_as_user: settings.run_as_user,
            run_as_group: settings.run_as_group,
            fs_group: settings.fs_group.unwrap_or(settings.run_as_group),
            read_only_root_filesystem: settings.read_only_root_filesystem,
            registry_credential: settings.registry_credential,
            pre_stop_seconds: settings.pre_stop_seconds.filter(|seconds| *seconds > 0),
            ..Self::default()
        }
    }

    /// Checks the keys on a platform that runs no pods, and returns what an instance counts for.
    pub(super) fn check(table: &Table<'_>, is_auto: bool, profile: Profile) -> Footprint {
        let comparison = match profile {
            Profile::Function => Comparison::Always,
            Profile::App => Comparison::IfBothGiven,
        };
        let pod = Self::read_keys(table, read_size(table), None, comparison);
        notice_unapplied_keys(table);
        warn_of_lone_limits(table);
        Footprint::of(&pod, is_auto || Self::is_sized(table))
    }

    /// Does the same for a pool, whose `size` is a count.
    pub(super) fn check_for_pool(table: &Table<'_>) -> Self {
        notice_unapplied_keys(table);
        warn_of_lone_limits(table);
        Self::read_for_pool(table, String::new())
    }
}

fn notice_unapplied_keys(table: &Table<'_>) {
    static KEYS: LazyLock<Vec<&str>> =
        LazyLock::new(|| PodSettings::keys().iter().map(|key| key.name).collect());
    let present: Vec<&str> = KEYS.iter().copied().filter(|key| table.get(key).is_some()).collect();
    if !present.is_empty() {
        table.notice(
            format!("the local platform does not apply {}", present.join(", ")),
            "the program runs as `user` or as Rouse's own, without limits, on the port given in $PORT",
        );
    }
}

/// Where nothing enforces limits, one that is given without its request does nothing at all.
fn warn_of_lone_limits(table: &Table<'_>) {
    let resources = ResourcesTable::resources(table).filter(|entry| entry.raw().is_table());
    let Some(resources) = resources.and_then(|entry| entry.table()) else { return };
    let resources = resources.ignoring_empty_values();
    let pairs = [
        ("cpu", ResourceKeys::cpu_request(&resources), ResourceKeys::cpu_limit(&resources)),
        (
            "memory",
            ResourceKeys::memory_request(&resources),
            ResourceKeys::memory_limit(&resources),
        ),
    ];
    for (resource, request, limit) in pairs {
        if let (None, Some(limit)) = (request, limit) {
            limit.warn(
                "is not enforced on the local platform, and does not count against the budget",
                format!("set {resource}_request to what the program needs"),
            );
        }
    }
}

impl RequestAndLimit {
    /// Reads CPU and memory.
    fn read_both(table: &Table<'_>, [cpu, memory]: Amounts, comparison: Comparison) -> [Self; 2] {
        Table::with(ResourcesTable::resources(table), |resources| {
            [
                Self::read(
                    "cpu",
                    |text| Some(text.into()),
                    resources.and_then(ResourceKeys::cpu_request),
                    resources.and_then(ResourceKeys::cpu_limit),
                    cpu,
                    comparison,
                ),
                Self::read(
                    "memory",
                    units::memory_quantity,
                    resources.and_then(ResourceKeys::memory_request),
                    resources.and_then(ResourceKeys::memory_limit),
                    memory,
                    comparison,
                ),
            ]
        })
    }

    fn read(
        resource: &str,
        as_quantity: fn(&str) -> Option<String>,
        request: Option<Entry<'_>>,
        limit: Option<Entry<'_>>,
        size: [&str; 2],
        comparison: Comparison,
    ) -> Self {
        let request = request.filter(|entry| !entry.is_empty());
        let limit = limit.filter(|entry| !entry.is_empty());
        let parse = |text: &str| {
            let quantity = as_quantity(text)?;
            let milli = parse_milli(&quantity).filter(|milli| *milli > 0)?;
            Some((quantity, milli))
        };
        let amount = |entry: &Option<Entry<'_>>, default: &str| match entry {
            Some(entry) => {
                entry.parsed(parse, "use an amount above zero, such as \"250m\" or \"256Mi\"")
            }
            None => parse(default),
        };
        let (least, most) =
            amount(&request, size[0]).zip(amount(&limit, size[1])).unwrap_or_default();
        let is_compared =
            comparison == Comparison::Always || (request.is_some() && limit.is_some());
        if is_compared
            && least.1 > most.1
            && let Some(entry) = request.or(limit)
        {
            entry.refuse(
                format!("{resource}_request is above {resource}_limit"),
                "raise the limit or lower the request; one that is not given comes from `size`",
            );
        }
        Self { request: least.0, limit: most.0 }
    }
}
