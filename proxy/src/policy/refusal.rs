//! This is every way in which the gateway turns a request down.

use rouse_shared::function::BadFunction;

use crate::admission::Rejection;
use crate::message::Malformed;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Malformed(Malformed),
    BadFunction(BadFunction),
    ReservedPath,
    NetworkNotAllowed,
    UnknownDatabase,
    UnknownHost,
    UnknownPool,
    HeadTimeout,
    BodyTimeout,
    BodyTooLarge,
    ServiceBusy,
    UpstreamFailed,
    NotProcessed,
    GatewayBusy,
    TooManyStreams,
    GatewayStreamsFull,
    TooManyFunctions,
    TooManyConnections,
    TooManyHeads,
    NoCapacity,
    Stopped,
    NoSnapshot,
    CutOff,
    NoGoodRelease,
    StartFailed,
    DependencyFailed,
    StartTimeout,
    RequestTimeout,
    SilenceTimeout,
}

impl From<Rejection> for Refusal {
    fn from(rejection: Rejection) -> Self {
        match rejection {
            Rejection::ServiceBusy => Self::ServiceBusy,
            Rejection::GatewayBusy => Self::GatewayBusy,
            Rejection::TooManyStreams => Self::TooManyStreams,
            Rejection::GatewayStreamsFull => Self::GatewayStreamsFull,
            Rejection::NoCapacity => Self::NoCapacity,
            Rejection::Stopped => Self::Stopped,
            Rejection::Removed => Self::UnknownHost,
            Rejection::NoGoodRelease => Self::NoGoodRelease,
            Rejection::StartFailed => Self::StartFailed,
            Rejection::DependencyFailed => Self::DependencyFailed,
            Rejection::StartTimeout => Self::StartTimeout,
        }
    }
}

impl Refusal {
    /// Returns the status, the reason for headers, metrics and logs, and the body. The public reads
    /// the body, so it says nothing about the service itself.
    #[rustfmt::skip]
    pub fn describe(self) -> (u16, &'static str, &'static str) {
        match self {
            Self::Malformed(cause @ Malformed::HeadTooLarge) => (431, "headers_too_large", cause.text()),
            Self::Malformed(cause) => (400, "bad_request", cause.text()),
            Self::BadFunction(cause) => (400, "bad_function", cause.text()),
            Self::ReservedPath => (403, "reserved_path", "Only the gateway may ask an instance for its assign path.\n"),
            Self::NetworkNotAllowed => (403, "network_not_allowed", "This address is not in the service's allowed_networks.\n"),
            Self::UnknownDatabase => (404, "unknown_host", "No service on this port has this database or host; each lists its own in `databases` and `hosts`.\n"),
            Self::UnknownPool => (404, "unknown_pool", "No pool of this namespace and deployment is served; `rouse status` lists the ones that are.\n"),
            Self::UnknownHost => (404, "unknown_host", "No route matches this request; `rouse explain URL` says why.\n"),
            Self::HeadTimeout => (408, "head_timeout", "The request's headers took longer than head_timeout_seconds.\n"),
            Self::BodyTimeout => (408, "body_timeout", "Nothing more of the request's body came within stall_timeout_seconds.\n"),
            Self::BodyTooLarge => (413, "body_too_large", "The request's body is larger than max_body_bytes.\n"),
            Self::ServiceBusy => (429, "service_busy", "The service has as many requests as it takes; try again shortly.\n"),
            Self::UpstreamFailed => (502, "upstream_failed", "The service broke off or did not speak HTTP; the request was not sent again.\n"),
            Self::NotProcessed => (502, "upstream_failed", "The service turned the request away unprocessed, too often or with too large a body to send again.\n"),
            Self::GatewayBusy => (503, "gateway_busy", "The gateway has reached max_requests, or this service its share of that; try again shortly.\n"),
            Self::TooManyStreams => (429, "service_busy", "The service has reached max_streams; try again shortly.\n"),
            Self::GatewayStreamsFull => (503, "gateway_busy", "The gateway has reached max_streams, or this service its share of that; try again shortly.\n"),
            Self::TooManyFunctions => (503, "gateway_busy", "The gateway has reached max_functions; try again shortly.\n"),
            Self::TooManyConnections => (503, "gateway_busy", "The gateway has reached max_connections; try again shortly.\n"),
            Self::TooManyHeads => (503, "gateway_busy", "Too many large heads are arriving slowly; try again shortly.\n"),
            Self::NoCapacity => (503, "no_capacity", "There is no room to start the service; `rouse explain` says what is short.\n"),
            Self::Stopped => (503, "stopped", "The service was stopped by hand; `rouse resume` lets it wake again.\n"),
            Self::NoSnapshot => (503, "unavailable", "The gateway has not yet heard from its controller.\n"),
            Self::CutOff => (503, "unavailable", "This gateway has lost touch with the others; try again shortly.\n"),
            Self::NoGoodRelease => (503, "unavailable", "The service has no release that starts; `rouse status` says why.\n"),
            Self::StartFailed => (503, "start_failed", "The service failed while starting; `rouse status` says why.\n"),
            Self::DependencyFailed => (503, "dependency_failed", "A service that this one depends on is not available; `rouse status` says why.\n"),
            Self::StartTimeout => (504, "start_timeout", "No instance was free within startup_timeout_seconds.\n"),
            Self::RequestTimeout => (504, "request_timeout", "The service did not answer within request_timeout_seconds.\n"),
            Self::SilenceTimeout => (504, "request_timeout", "Nothing came from the service within silence_timeout_seconds.\n"),
        }
    }

    pub fn reason(self) -> &'static str {
        self.describe().1
    }

    /// Returns the settings that raise the limit behind the refusal. There are none if no setting would help.
    pub fn keys(self) -> &'static [&'static str] {
        match self {
            Self::HeadTimeout => &["limits.head_timeout_seconds"],
            Self::BodyTimeout => &["limits.stall_timeout_seconds"],
            Self::BodyTooLarge => &["max_body_bytes"],
            Self::ServiceBusy => &["max_concurrency", "queue_depth"],
            Self::GatewayBusy => &["limits.max_requests"],
            Self::TooManyStreams => &["max_streams"],
            Self::GatewayStreamsFull => &["limits.max_streams"],
            Self::TooManyFunctions => &["pools.max_functions"],
            Self::TooManyConnections => &["limits.max_connections"],
            Self::NoCapacity => {
                &["queue_depth", "capacity.memory", "capacity.cpu", "capacity.cluster_autoscaler"]
            }
            Self::StartTimeout => &["startup_timeout_seconds"],
            Self::RequestTimeout => &["request_timeout_seconds"],
            Self::SilenceTimeout => &["silence_timeout_seconds"],
            Self::Malformed(_)
            | Self::BadFunction(_)
            | Self::ReservedPath
            | Self::NetworkNotAllowed
            | Self::UnknownDatabase
            | Self::DependencyFailed
            | Self::UnknownHost
            | Self::UnknownPool
            | Self::UpstreamFailed
            | Self::NotProcessed
            | Self::TooManyHeads
            | Self::Stopped
            | Self::NoSnapshot
            | Self::CutOff
            | Self::NoGoodRelease
            | Self::StartFailed => &[],
        }
    }

    /// Says whether the instance that had the request is to blame.
    pub fn is_failure_of_instance(self) -> bool {
        matches!(self, Self::UpstreamFailed | Self::RequestTimeout | Self::SilenceTimeout)
    }

    /// Says whether the service had no instance to offer, so that nothing of the request has been sent.
    pub fn is_lack_of_instance(self) -> bool {
        matches!(
            self,
            Self::Stopped
                | Self::NoCapacity
                | Self::NoGoodRelease
                | Self::StartFailed
                | Self::DependencyFailed
                | Self::StartTimeout
        )
    }

    /// Says whether the same request may well be served in a few seconds.
    pub fn is_transient(self) -> bool {
        matches!(
            self,
            Self::ServiceBusy
                | Self::GatewayBusy
                | Self::NoCapacity
                | Self::NoGoodRelease
                | Self::StartFailed
                | Self::DependencyFailed
                | Self::StartTimeout
        )
    }
}
