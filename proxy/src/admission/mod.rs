//! This decides who may come in, who waits, and which instance each request gets.
//!
//! A request takes a [`Permit`], which counts it against the gateway's and the service's limits, and
//! then a [`Slot`] on one instance, waiting in the service's queue if none is free. Both are given
//! back on drop. With a slot free, all of this is a few atomic operations and takes no lock.
//! A request that turns into a WebSocket or an event stream trades both for a [`StreamPermit`].
//! A TCP connection keeps both, and its permit follows whether it is in use.
//!
//! Nothing here knows HTTP.

mod gateway_load;
mod instance;
mod load;
#[cfg(test)]
mod model;
mod permit;
mod queue;
mod rejection;
mod report;
mod service;
mod stream;
#[cfg(test)]
mod tests;
mod usage;
mod view;

/// Threads meet at these types. The model check puts its own in their place.
mod sync {
    pub use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

    pub use arc_swap::ArcSwap;
    pub use parking_lot::Mutex;
}

pub use gateway_load::GatewayLoad;
pub use permit::{Permit, PortChoice, Slot};
pub use rejection::Rejection;
pub use report::{ReportRequests, ReportTrigger};
pub use service::Service;
pub use stream::StreamPermit;
