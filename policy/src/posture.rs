//! A posture: all that is in force for a run, as plain data.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::git::named::UserConfig;
use crate::host::{Identity, Platform};
use crate::network::GatewayRules;
use crate::{
    ClassSet, Decision, EffectClass, Limits, Mode, OsText, Pattern, Rule, Source, named_enum,
};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Posture {
    pub mode: Mode,
    pub worktree: OsText,
    pub worktree_writable: bool,
    pub user: Identity,
    pub platform: Platform,
    /// The digest of the policy file, if there is one.
    pub policy: Option<String>,
    pub classes: BTreeMap<EffectClass, Stance>,
    /// What presets and the policy opened, a sentence each.
    pub exceptions: Vec<String>,
    /// Laid over a read-only view of the host, parents first.
    pub mounts: Vec<Mount>,
    /// Laid over the mounts, parents first. Guards can be added to a living cell.
    pub guards: Vec<Guard>,
    pub protection: Protection,
    /// Presets' state folders, each with what is put in it as a cell starts.
    pub seeds: Vec<(OsText, Vec<OsText>)>,
    pub landlock: Landlock,
    pub seccomp: Seccomp,
    pub network: Network,
    pub environment: Environment,
    pub limits: Limits,
    /// The cell has [`AGENT_SOCKET`].
    pub agent_socket: bool,
}

/// What the trail shows of a stored posture. Every release's postures have these members.
#[derive(Debug, Deserialize)]
pub struct Summary {
    pub mode: Mode,
    pub worktree: OsText,
    pub worktree_writable: bool,
    pub user: Identity,
    pub platform: Platform,
    pub classes: BTreeMap<EffectClass, Stance>,
    pub exceptions: Vec<String>,
    pub landlock: LandlockSummary,
}

#[derive(Debug, Deserialize)]
pub struct LandlockSummary {
    pub abi: u8,
}

impl Summary {
    pub fn decided(&self, decision: Decision) -> ClassSet {
        decided(&self.classes, decision)
    }
}

fn decided(classes: &BTreeMap<EffectClass, Stance>, decision: Decision) -> ClassSet {
    let chosen = classes
        .iter()
        .filter(|(_, stance)| stance.decision == decision);
    chosen.map(|(class, _)| *class).collect()
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stance {
    pub decision: Decision,
    pub source: Source,
    /// Absent when the class is allowed, as is `strength`.
    pub mechanism: Option<String>,
    pub strength: Option<Strength>,
    /// What a `partial` class lets through.
    pub gap: Option<String>,
}

named_enum! {
    /// From weakest to strongest.
    Strength, "strength" {
        Partial = "partial",
        /// The broker or the gateway decides, and its failure means denial.
        Mediated = "mediated",
        /// Holds even with those stalled.
        Kernel = "kernel",
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    pub path: OsText,
    pub kind: MountKind,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum MountKind {
    /// The host's own file or folder.
    Host { writable: bool },
    /// A device of the host.
    Device,
    /// An empty folder that only this cell sees.
    Scratch { executable: bool },
    /// The host's folder, with changes kept in the cell.
    Overlay,
    /// A preset's state folder: the host's, writable and not executable.
    State,
    /// An empty, read-only folder that holds only the mounts beneath it.
    Cover,
    /// A link of the host, made again where the cell's own folder would have lost it.
    Link { target: OsText },
    /// The cell's `/dev`.
    Devices,
    /// The cell's `/dev/pts`.
    Terminals,
    /// The cell's `/proc`.
    Processes,
}

impl MountKind {
    /// Whether the host's files show through.
    pub fn shows_host(&self) -> bool {
        matches!(
            self,
            Self::Host { .. } | Self::Overlay | Self::State | Self::Device
        )
    }

    /// Whether what a tool writes there stays on the host.
    pub fn changes_host(&self) -> bool {
        matches!(self, Self::Host { writable: true } | Self::State)
    }

    pub fn is_writable(&self) -> bool {
        matches!(
            self,
            Self::Host { writable: true }
                | Self::Scratch { .. }
                | Self::Overlay
                | Self::State
                | Self::Terminals
                | Self::Device
        )
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Guard {
    pub path: OsText,
    pub kind: GuardKind,
    /// The rule that a refusal here is reported under.
    pub rule: Rule,
}

/// From weakest to strongest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum GuardKind {
    /// The cell's own version of a system file.
    Replaced(CellFile),
    /// A folder looks empty and a file cannot be opened.
    Hidden,
}

named_enum! {
    /// Files that a cell with a gateway gets in [`CELL_FILES`].
    CellFile, "cell file" {
        Resolver = "resolv.conf",
        Hosts = "hosts",
        Authority = "ca.pem",
    }
}

/// Where a cell finds what Pinfold made for it.
pub const CELL_FILES: &str = "/dev/.pinfold";

/// In a space's cell: takes that space's verbs, and nothing else.
pub const AGENT_SOCKET: &str = "/dev/.pinfold/agent.sock";

/// The gateway's address on the cell's loopback. Names resolve to addresses beside it.
pub const GATEWAY_ADDRESS: std::net::Ipv4Addr = std::net::Ipv4Addr::new(127, 77, 0, 1);
/// Low, so that it cannot collide with a server that a tool starts.
pub const GATEWAY_PORT: u16 = 777;

/// What the broker protects, beside the built-in names and git's own files.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Protection {
    /// The lists of the policy, the space and the request.
    pub protect: Vec<Vec<Pattern>>,
    pub unprotect: Vec<Pattern>,
    /// Paths that were found on the host, each with all that is beneath it.
    pub named: Vec<(OsText, Treatment)>,
    /// The scripts and folders of hooks that configs name, each from the top of a checkout.
    pub in_checkouts: Vec<OsText>,
    /// Folders that are git directories whatever is in them.
    pub git_dirs: Vec<OsText>,
    /// Where the worktree's `.git` leads.
    pub own_git_dir: Option<OsText>,
    pub user_config: UserConfig,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Treatment {
    /// A built-in name or git's config leads there.
    Held,
    /// A pattern leads there.
    Protected,
    Denied(Rule),
    /// It may change, but not be removed.
    Kept,
    InstallTree,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Landlock {
    pub abi: u8,
    /// A tool can write nothing else by itself.
    pub writable: Vec<OsText>,
    /// The mounts in which the broker makes each change for the tool.
    pub brokered: Vec<OsText>,
    /// The host's Unix sockets that can be reached.
    pub sockets: Vec<OsText>,
    /// If set, only these and a run's own program can be executed.
    pub executable: Option<Vec<OsText>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seccomp {
    pub spawn: bool,
    /// This Landlock cannot guard Unix sockets, so the broker connects for the tool.
    pub mediate_connect: bool,
    /// The cell has mounts in which the broker makes the changes.
    pub brokered: bool,
    /// The shim adds Landlock rules for each run, on what it may execute.
    pub limits_programs: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Network {
    Host,
    /// The cell's own loopback and nothing else.
    Loopback,
    Gateway(GatewayRules),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Environment {
    /// If set, only these variables are passed on. A name that ends in `_` is a prefix.
    pub keep: Option<Vec<String>>,
    pub unset: Vec<String>,
    pub set: BTreeMap<String, OsText>,
}

impl Environment {
    /// Whether the caller's value of a variable reaches the tool.
    pub fn passes(&self, name: &str) -> bool {
        let kept = |entry: &String| {
            if entry.ends_with('_') {
                name.starts_with(entry)
            } else {
                name == entry
            }
        };
        self.keep.as_ref().is_none_or(|keep| keep.iter().any(kept))
            && !self.unset.iter().any(|unset| unset == name)
            && !self.set.contains_key(name)
    }
}

/// The deepest of the sorted `mounts` that holds `path`.
pub(crate) fn mount_of<'a>(mounts: &'a [Mount], path: &Path) -> Option<&'a Mount> {
    mounts.iter().rev().find(|mount| mount.path.holds(path))
}

impl Posture {
    /// The posture as it is stored, and the digest of those bytes.
    pub fn seal(&self) -> (String, String) {
        let json = serde_json::to_string(self).expect("a posture is plain data");
        let digest = crate::digest(json.as_bytes());
        (json, digest)
    }

    pub fn denies(&self, class: EffectClass) -> bool {
        self.classes[&class].decision == Decision::Deny
    }

    pub fn decided(&self, decision: Decision) -> ClassSet {
        decided(&self.classes, decision)
    }

    pub fn mount_of(&self, path: &Path) -> Option<&Mount> {
        mount_of(&self.mounts, path)
    }

    /// Whether the broker makes the changes at a path.
    pub fn is_brokered(&self, path: &Path) -> bool {
        self.mount_of(path)
            .is_some_and(|mount| self.landlock.brokered.contains(&mount.path))
    }

    /// The same for all postures that one cell can enforce, given each one's guards and named paths.
    pub fn cell_digest(&self) -> String {
        Self {
            guards: Vec::new(),
            protection: Protection {
                protect: self.protection.protect.clone(),
                ..Protection::default()
            },
            ..self.clone()
        }
        .seal()
        .1
    }
}
