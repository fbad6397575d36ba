//! Held copies: the tools' own versions of protected files.

use pinfold_policy::{OsText, named_enum};
use serde::{Deserialize, Serialize};

/// A worktree, by `space` or `worktree`, and some of its held copies.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HeldChoice {
    pub space: Option<String>,
    pub worktree: Option<OsText>,
    /// Absolute, or relative to the worktree. A folder stands for all beneath it.
    pub paths: Vec<OsText>,
    /// To accept or drop every copy takes this. Listing and comparing need neither it nor paths.
    pub all: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ListHeld(pub HeldChoice);

#[derive(Debug, Serialize, Deserialize)]
pub struct DiffHeld(pub HeldChoice);

#[derive(Debug, Serialize, Deserialize)]
pub struct AcceptHeld(pub HeldChoice);

#[derive(Debug, Serialize, Deserialize)]
pub struct DropHeld(pub HeldChoice);

named_enum! {
    /// How a copy differs from what the host has.
    HeldChange, "change" {
        Added = "added",
        Modified = "modified",
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct HeldCopy {
    /// Relative to the worktree, or absolute if it lies elsewhere.
    pub path: OsText,
    pub change: HeldChange,
    /// The run that wrote it last, once that has ended.
    pub run: Option<String>,
    /// SHA-256 of its content.
    pub digest: String,
    /// From `held.diff`: a unified diff from the host's version to this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub diff: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct HeldCopies {
    pub held: Vec<HeldCopy>,
}
