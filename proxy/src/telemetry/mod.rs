//! This says where a request's record goes: metrics, the access log, traces and the dashboard's
//! sample.

pub mod access_log;
pub mod metrics;
pub mod recent;
pub mod refusals;
pub mod trace;
