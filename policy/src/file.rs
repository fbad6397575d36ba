//! The operator's policy file.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use crate::network::NetworkPolicy;
use crate::preset::BUILT_IN;
use crate::{
    ClassSet, Decision, EffectClass, Limits, Pattern, Preset, Quotas, UnknownName, serde_as_text,
    suggest_key,
};

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    version: Version,
    #[serde(default)]
    pub(crate) effects: Effects,
    #[serde(default, deserialize_with = "crate::preset::by_name")]
    presets: BTreeMap<String, Preset>,
    #[serde(default)]
    pub(crate) files: FilePolicy,
    #[serde(default)]
    pub network: NetworkPolicy,
    #[serde(default)]
    pub(crate) limits: Limits,
    #[serde(default)]
    pub(crate) kernel: KernelPolicy,
    #[serde(default)]
    pub per_user: Quotas,
    #[serde(default)]
    pub users: BTreeMap<String, Floor>,
    #[serde(default)]
    pub groups: BTreeMap<String, Floor>,
    #[serde(default)]
    pub audit: AuditPolicy,
    #[serde(default)]
    pub approvals: ApprovalPolicy,
    /// Of the file's bytes.
    #[serde(skip)]
    pub digest: Option<String>,
}

/// A stricter floor for one user or group.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Floor {
    effects: Effects,
    limits: Limits,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AuditPolicy {
    /// Its members may read the whole trail.
    pub group: Option<String>,
    /// Unset, nothing is pruned.
    pub retention: Option<Retention>,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ApprovalPolicy {
    /// How long an `ask` waits before it is denied.
    pub timeout: Span,
}

impl Default for ApprovalPolicy {
    fn default() -> Self {
        Self {
            timeout: Span(Duration::from_secs(120)),
        }
    }
}

/// A length of time, such as `90s` or `30d`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Span(pub Duration);

impl TryFrom<String> for Span {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        humantime::parse_duration(&text)
            .map(Self)
            .map_err(|error| format!("{text:?} is not a length of time such as \"30d\": {error}"))
    }
}

/// What is pruned is gone for good, so a length that is likely a slip is refused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Retention(pub Duration);

impl TryFrom<String> for Retention {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match Span::try_from(text.clone())?.0 {
            Duration::ZERO => Err("this would keep no event; leave it out to keep all".into()),
            _ if text
                .trim_start_matches(|it: char| !it.is_alphabetic())
                .trim()
                == "m" =>
            {
                Err(format!(
                    "{text:?} would be minutes; write \"months\" or \"min\""
                ))
            }
            keep => Ok(Self(keep)),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "i64")]
struct Version;

impl TryFrom<i64> for Version {
    type Error = String;

    fn try_from(version: i64) -> Result<Self, String> {
        (version == 1)
            .then_some(Self)
            .ok_or_else(|| format!("this Pinfold reads policy version 1, not {version}"))
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
pub(crate) struct Effects(BTreeMap<EffectClass, Spanned<Decision>>);

impl Effects {
    pub(crate) fn get(&self, class: EffectClass) -> Decision {
        self.0
            .get(&class)
            .map_or(Decision::Allow, |decision| *decision.get_ref())
    }

    /// The first `ask` for a class that cannot wait for an answer, with its offset in the file.
    fn misplaced_ask(&self) -> Option<(EffectClass, usize)> {
        self.0
            .iter()
            .find(|(class, decision)| {
                *decision.get_ref() == Decision::Ask && !ClassSet::GATEWAY.contains(**class)
            })
            .map(|(class, decision)| (*class, decision.span().start))
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct FilePolicy {
    pub writable: Vec<PolicyPath>,
    pub expose: Vec<PolicyPath>,
    pub hide: Vec<PolicyPath>,
    pub protect: Vec<Pattern>,
    pub unprotect: Vec<Unprotected>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct KernelPolicy {
    pub max_landlock_abi: Option<u8>,
}

/// Why a policy does not load. The caller puts the file's name in front.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{line}: {message}")]
pub struct PolicyError {
    pub line: usize,
    pub message: String,
}

/// The line at `offset`, in which invisible characters show.
fn quoted_line(text: &str, offset: usize) -> String {
    let start = text[..text.floor_char_boundary(offset)]
        .rfind('\n')
        .map_or(0, |at| at + 1);
    let line = crate::Redactor::default().text(text[start..].lines().next().unwrap_or_default());
    let show = |c: char| {
        if c.is_ascii() {
            c.to_string()
        } else {
            c.escape_debug().to_string()
        }
    };
    format!(
        " (the line is: {})",
        line.trim().chars().take(100).map(show).collect::<String>()
    )
}

impl Policy {
    pub const MAX_BYTES: usize = 1 << 20;

    pub fn parse(bytes: &[u8]) -> Result<Self, PolicyError> {
        let at = |offset: usize, message: String| PolicyError {
            line: 1 + bytes[..offset.min(bytes.len())]
                .iter()
                .filter(|byte| **byte == b'\n')
                .count(),
            message,
        };
        if bytes.len() > Self::MAX_BYTES {
            return Err(at(0, "the policy is larger than 1 MiB".into()));
        }
        let text = str::from_utf8(bytes).map_err(|error| {
            at(
                error.valid_up_to(),
                "this is not UTF-8 text; save the policy as UTF-8".into(),
            )
        })?;
        let policy: Self = toml::from_str(text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            let message = match error.message() {
                "missing field `version`" => "the policy must begin with `version = 1`".into(),
                other => suggest_key(other) + &quoted_line(text, offset),
            };
            at(offset, message)
        })?;
        let floors = policy
            .users
            .values()
            .chain(policy.groups.values())
            .map(|floor| &floor.effects);
        let misplaced = floors
            .chain([&policy.effects])
            .find_map(Effects::misplaced_ask);
        match misplaced {
            Some((class, offset)) => {
                Err(at(offset, crate::TermsError::CannotAsk(class).to_string()))
            }
            None => Ok(Self {
                digest: Some(crate::digest(bytes)),
                ..policy
            }),
        }
    }

    /// This policy, tightened by the floors of one caller.
    pub fn with_floors<'a>(&self, floors: impl Iterator<Item = &'a Floor>) -> Self {
        let mut policy = self.clone();
        for floor in floors {
            policy.limits = policy.limits.least(floor.limits);
            for (class, decision) in &floor.effects.0 {
                if *decision.get_ref() > policy.effects.get(*class) {
                    policy.effects.0.insert(*class, decision.clone());
                }
            }
        }
        policy
    }

    pub(crate) fn preset(&self, name: &str) -> Result<&Preset, UnknownName> {
        self.presets
            .get(name)
            .or_else(|| BUILT_IN.get(name))
            .ok_or_else(|| {
                UnknownName::new(
                    "preset",
                    name,
                    self.presets
                        .keys()
                        .chain(BUILT_IN.keys())
                        .map(String::as_str),
                )
            })
    }
}

/// A path in a policy: absolute, under `~`, or the caller's SSH agent.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum PolicyPath {
    Absolute(PathBuf),
    Home(PathBuf),
    SshAgent,
}

/// What a shell would expand is not, and would quietly match nothing.
pub(crate) fn reject_expansions(text: &str) -> Result<(), String> {
    let is_variable =
        |rest: &str| rest.starts_with(|it: char| it == '{' || it.is_ascii_uppercase());
    let is_list = |rest: &str| {
        rest.split_once('}')
            .is_some_and(|(inside, _)| inside.contains(','))
    };
    if text.split('$').skip(1).any(is_variable) || text.split('{').skip(1).any(is_list) {
        return Err(format!(
            "{text:?} holds a variable or a list in braces, which are not expanded; write each path out, with ~ for the home folder"
        ));
    }
    Ok(())
}

/// Patterns are refused, because a pattern taken as a name would quietly match nothing.
fn literal(text: &str) -> Result<PathBuf, String> {
    if text.contains(['*', '?', '\0']) || text.trim() != text {
        return Err(format!(
            "{text:?} is not a plain path; name a file or folder, without wildcards or outer spaces"
        ));
    }
    reject_expansions(text)?;
    if text.contains('\\') {
        return Err(format!(
            "{text:?} holds a backslash; separate folders with /"
        ));
    }
    let path = Path::new(text);
    if path.components().any(|part| part == Component::ParentDir) {
        return Err(format!("{text:?} holds \"..\"; write the path out"));
    }
    Ok(path
        .components()
        .filter(|part| *part != Component::CurDir)
        .collect())
}

impl FromStr for PolicyPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text == "$SSH_AUTH_SOCK" {
            return Ok(Self::SshAgent);
        }
        let path = literal(text)?;
        if let Ok(rest) = path.strip_prefix("~") {
            Ok(Self::Home(rest.into()))
        } else if path.is_absolute() {
            Ok(Self::Absolute(path))
        } else {
            Err(format!("{text:?} must begin with / or ~/"))
        }
    }
}

impl std::fmt::Display for PolicyPath {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Absolute(path) => path.display().fmt(f),
            Self::Home(rest) => write!(f, "~/{}", rest.display()),
            Self::SshAgent => f.write_str("$SSH_AUTH_SOCK"),
        }
    }
}

serde_as_text!(PolicyPath);

/// A pattern that lifts built-in names. git's own files are not among those.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Pattern")]
pub(crate) struct Unprotected(pub Pattern);

impl TryFrom<Pattern> for Unprotected {
    type Error = String;

    fn try_from(pattern: Pattern) -> Result<Self, String> {
        let text = pattern.to_string();
        match text
            .split('/')
            .any(|part| part.eq_ignore_ascii_case(".git"))
        {
            true => Err(format!(
                "{text:?} names git's own files, which are always protected"
            )),
            false => Ok(Self(pattern)),
        }
    }
}
