//! Presets: named sets of exceptions that a request may pick.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;

use crate::PolicyPath;
use crate::network::ReadPattern;

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Preset {
    /// Programs that may start although the mode denies `processSpawn`; `*` for any.
    pub helpers: Vec<String>,
    pub expose: Vec<PolicyPath>,
    pub reads: Vec<ReadPattern>,
    /// Folders that the cell may change without the host's copy changing.
    pub private: Vec<PolicyPath>,
    pub state: Option<State>,
}

/// A folder of the program's own, which lasts between runs and which the host never acts on.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct State {
    /// Tells the program where the folder is.
    pub variable: String,
    /// What it starts with. Files are copied when the host's are newer, and folders are linked.
    #[serde(default)]
    pub seed: Vec<PolicyPath>,
}

pub(crate) static BUILT_IN: LazyLock<BTreeMap<String, Preset>> = LazyLock::new(|| {
    toml::from_str(include_str!("presets.toml")).expect("the built-in presets are valid")
});
