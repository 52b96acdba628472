//! This says what the proxy, the controller and the command line must agree on: the checked
//! configuration, the link's messages, and where things are in the state directory.

pub mod config;
pub mod function;
pub mod handover;
pub mod heap;
pub mod host;
pub mod link;
pub mod listen;
pub mod log;
pub mod management;
pub mod name;
pub mod postgres;
pub mod quantity;
pub mod route;
pub mod signals;
pub mod state_dir;
pub mod text;
pub mod tls;
