//! Sockets.

pub mod pool;
