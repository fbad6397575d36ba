//! The messages and the framing of every socket of Pinfold's.
//!
//! [`api`] is what callers speak. The other modules are between Pinfold's own processes.
#![forbid(unsafe_code)]

pub mod api;
pub mod broker;
pub mod held;
pub mod shim;
pub mod syscalls;
pub mod wire;
