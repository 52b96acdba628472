//! This is a deterministic simulation of whole installations.
//!
//! The proxy's admission and link, and the controller's link, relay, driver, planner, pools' broker,
//! allocator and budget are the real code. Processes, the network, the platform and the programs behind
//! it are made up here. Time is Tokio's paused clock, and one seed fixes everything, timing included.

#![cfg(test)]

mod faults;
mod gateway;
mod lease;
mod network;
mod platform;
mod process;
mod program;
mod scenarios;
mod world;
