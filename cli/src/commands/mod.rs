//! Each command, or family of commands, has one module.

pub mod capacity;
pub mod check;
pub mod control;
pub mod explain;
pub mod init;
pub mod keygen;
pub mod logs;
pub mod reference;
pub mod render;
pub mod restore;
pub mod serve;
pub mod status;
pub mod up;
pub mod upgrade;
