//! This library is what the tests share with the long runs.

pub mod faults;
