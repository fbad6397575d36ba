//! Spaces. A name means the caller's own space; the administrator writes `USER/NAME` for another's.

use pinfold_policy::{Autonomy, ClassSet, Mode, OsText, Pattern, SpaceTerms};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Space {
    pub name: String,
    /// A uid.
    pub owner: u32,
    pub worktree: OsText,
    #[serde(flatten)]
    pub terms: SpaceTerms,
    pub protect: Vec<Pattern>,
    /// How many cells it has alive.
    pub cells: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Spaces {
    pub spaces: Vec<Space>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CreateSpace {
    pub name: String,
    pub worktree: OsText,
    #[serde(default)]
    pub mode: Option<Mode>,
    #[serde(default)]
    pub deny: ClassSet,
    #[serde(default)]
    pub ask: ClassSet,
    #[serde(default)]
    pub protect: Vec<Pattern>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ListSpaces {}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ShowSpace {
    pub name: String,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SetMode {
    pub name: String,
    pub mode: Mode,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SetAutonomy {
    pub name: String,
    pub autonomy: Autonomy,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StopSpace {
    pub name: String,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeleteSpace {
    pub name: String,
}

/// Answers once the space's terms are no longer these. Without terms, it answers at once.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AwaitChange {
    pub name: String,
    pub terms: Option<SpaceTerms>,
}
