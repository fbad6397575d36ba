//! Presets: named sets of exceptions that a request may pick.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::de::Error;
use serde::{Deserialize, Deserializer};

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
    #[serde(deserialize_with = "variable")]
    pub variable: String,
    /// What it starts with. Files are copied when the host's are newer, and folders are linked.
    #[serde(default)]
    pub seed: Vec<PolicyPath>,
}

fn variable<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    let name = String::deserialize(from)?;
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    if name.is_empty() || !name.chars().all(is_allowed) {
        return Err(D::Error::custom(format_args!(
            "{name:?} is not the name of a variable; write the name alone, as in \"TOOL_HOME\""
        )));
    }
    Ok(name)
}

/// A name that `--preset` can pick, and that is safe to print.
#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
struct Name(String);

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let is_plain = !name.is_empty()
            && name.trim() == name
            && !name.starts_with('-')
            && !name.contains(|c: char| c == ',' || c.is_control());
        if !is_plain {
            return Err(format!(
                "{name:?} cannot name a preset; a name is not empty, does not begin with \"-\", and has no comma, control character or outer space"
            ));
        }
        Ok(Self(name))
    }
}

/// Reads a table of presets, and checks their names.
pub(crate) fn by_name<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<BTreeMap<String, Preset>, D::Error> {
    let presets = BTreeMap::<Name, Preset>::deserialize(from)?;
    Ok(presets
        .into_iter()
        .map(|(Name(name), preset)| (name, preset))
        .collect())
}

pub(crate) static BUILT_IN: LazyLock<BTreeMap<String, Preset>> = LazyLock::new(|| {
    toml::Deserializer::parse(include_str!("presets.toml"))
        .and_then(by_name)
        .expect("the built-in presets are valid")
});

#[cfg(test)]
mod tests {
    use super::by_name;

    #[test]
    fn a_name_must_be_one_that_can_be_picked() {
        let read = |name: &str| by_name(toml::Deserializer::parse(&format!("[\"{name}\"]"))?);
        for name in ["reviewer", "node_20.x", "my tools", "pr\u{fc}fer"] {
            assert!(read(name).is_ok_and(|presets| presets.contains_key(name)));
        }
        for name in ["", "a,b", " a", "-a", "a\\nb", "a\\u001b"] {
            assert!(read(name).is_err_and(|error| error.message().contains("cannot name")));
        }
    }
}
