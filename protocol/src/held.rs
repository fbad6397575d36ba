//! The one exchange with the process that reads, accepts and drops held copies for their owner.
//! Tools wrote them, so the supervisor leaves that to a process with the owner's rights alone.

use std::ffi::CStr;

use pinfold_policy::host::Identity;
use pinfold_policy::{OsText, named_enum};
use serde::{Deserialize, Serialize};

use crate::api::{Error, HeldCopies};

/// The `argv[0]` under which the `pinfold` binary is that process.
pub const NAME: &CStr = c"pinfold-held";

pub const MAX_OUTCOME: usize = 64 << 20;

named_enum! {
    Action, "action" {
        List = "list",
        Diff = "diff",
        Accept = "accept",
        Drop = "drop",
    }
}

/// Comes with the user's folder of held copies.
#[derive(Debug, Serialize, Deserialize)]
pub struct Task {
    pub user: Identity,
    pub worktree: OsText,
    pub action: Action,
    /// Empty for all.
    pub paths: Vec<OsText>,
}

/// What was done, and what stopped the rest. A copy's `run` is the run's tag.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    pub done: HeldCopies,
    pub error: Option<Error>,
}
