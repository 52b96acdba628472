//! This crate runs the real `rouse` binary, with real programs behind it, for tests and benchmarks.
#![expect(clippy::unwrap_used, clippy::panic, reason = "panicking is how a test fails")]

mod app;
pub mod cluster;
pub mod docker;
pub mod http;
pub mod process;
mod site;
mod wait;

pub use app::{App, now};
pub use site::{CommandOutput, Site};
pub use wait::{TIMEOUT, eventually, eventually_after};
