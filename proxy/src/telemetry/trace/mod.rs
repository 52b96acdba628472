//! This is OpenTelemetry. A request's spans are made when it has ended, from times that are taken
//! anyway.
//!
//! The SDK is not used: it would add a second account of each request, and Protobuf, for three spans.

mod context;
mod export;
mod spans;

pub use context::{Context, PARENT, STATE};
pub use export::Tracer;
pub use spans::Trace;
