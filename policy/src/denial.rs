//! Says which rule stands behind a refusal, and what to do about it.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::posture::MountKind;
use crate::{ClassSet, Decision, EffectClass, Posture, Source, UnknownName, serde_as_text};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Rule {
    Class(EffectClass),
    WorktreeReadOnly,
    ProtectedPath,
    HiddenPath,
    SystemCall,
    Limit,
}

impl Rule {
    pub fn name(self) -> &'static str {
        match self {
            Self::Class(class) => class.name(),
            Self::WorktreeReadOnly => "worktreeReadOnly",
            Self::ProtectedPath => "protectedPath",
            Self::HiddenPath => "hiddenPath",
            Self::SystemCall => "systemCall",
            Self::Limit => "limit",
        }
    }

    pub fn all() -> impl Iterator<Item = Self> {
        let others = [
            Self::WorktreeReadOnly,
            Self::ProtectedPath,
            Self::HiddenPath,
            Self::SystemCall,
            Self::Limit,
        ];
        EffectClass::ALL
            .iter()
            .copied()
            .map(Self::Class)
            .chain(others)
    }
}

impl From<EffectClass> for Rule {
    fn from(class: EffectClass) -> Self {
        Self::Class(class)
    }
}

impl FromStr for Rule {
    type Err = UnknownName;

    fn from_str(text: &str) -> Result<Self, UnknownName> {
        Self::all()
            .find(|rule| rule.name() == text)
            .ok_or_else(|| UnknownName::new("rule", text, Self::all().map(Self::name)))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

serde_as_text!(Rule);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Denial {
    pub rule: Rule,
    pub operation: String,
    pub target: String,
    pub count: u64,
    pub hint: String,
}

impl Denial {
    /// The operations that say what became of a change to a protected path, which was not refused.
    pub const HOLD: &str = "hold";
    pub const REMOVED: &str = "removed";
    pub const STAGED: &str = "staged";

    /// What happened, up to the target.
    pub fn headline(&self) -> String {
        let Self {
            rule, operation, ..
        } = self;
        match &**operation {
            Self::HOLD => format!("held {rule}:"),
            Self::REMOVED | Self::STAGED => format!("{operation} {rule}:"),
            _ => format!("denied {rule}: {operation}"),
        }
    }
}

impl Posture {
    /// The rule under which the cell's mounts refuse a change to a resolved path, if they do.
    pub fn refuses(&self, path: &Path) -> Option<Rule> {
        if let Some(guard) = self.guards.iter().find(|guard| guard.path.holds(path)) {
            return Some(guard.rule);
        }
        match self.mount_of(path).map(|mount| &mount.kind) {
            Some(kind) if kind.is_writable() => None,
            Some(MountKind::Cover) => Some(Rule::HiddenPath),
            Some(MountKind::Host { .. }) if !self.worktree_writable && is_checkout(self, path) => {
                Some(Rule::WorktreeReadOnly)
            }
            _ => Some(EffectClass::FileWriteOutsideWorktree.into()),
        }
    }

    /// The denial of executing a resolved path, if it lies in scratch that is not executable.
    pub fn refuses_to_execute(&self, program: &Path) -> Option<Denial> {
        let advice = "Programs under /tmp cannot be executed. A script can be run through its interpreter, as in `sh /tmp/script`; a binary must be built in a writable worktree, or under $TMPDIR beside one.";
        (self.mount_of(program)?.kind == MountKind::Scratch { executable: false }).then(|| {
            self.denial_with(
                EffectClass::PackageInstall.into(),
                "exec",
                crate::OsText::from(program),
                advice,
            )
        })
    }

    /// The denial of a connection that the gateway cannot read, under the class it most likely serves.
    pub fn unreadable(&self, to: impl fmt::Display, port: u16) -> Denial {
        let limited = ClassSet::READ_ON_THE_WIRE.without(self.decided(Decision::Allow));
        let likely = if matches!(port, 22 | 9418) {
            EffectClass::GitPush
        } else {
            EffectClass::VendorSyncWrite
        };
        let class = Some(likely)
            .filter(|class| limited.contains(*class))
            .or(limited.iter().next());
        let advice = "The gateway reads only HTTP and HTTPS, reached by name on ports 80 and 443 or through the proxy in HTTPS_PROXY. \
            For git, use an https:// remote. For SSH, WebSockets or raw TCP, the operator can list the host and port under [network] tunnels.";
        self.denial_with(
            class.unwrap_or(EffectClass::NetworkEgress).into(),
            "connect",
            to,
            advice,
        )
    }

    /// A denial with the usual advice for its rule.
    pub fn denial(&self, rule: Rule, operation: &str, target: impl fmt::Display) -> Denial {
        self.denial_with(rule, operation, target, self.advice(rule))
    }

    /// The denial of a change to a resolved path.
    pub fn denial_at(&self, rule: Rule, operation: &str, path: &Path) -> Denial {
        let is_kernels = rule == EffectClass::FileWriteOutsideWorktree.into()
            && ["/proc", "/sys"]
                .iter()
                .any(|folder| path.starts_with(folder));
        let advice = match is_kernels {
            true => {
                "But for a process's own name and settings, /proc and /sys are read-only in every mode. Most programs work without writing there."
            }
            false => self.advice(rule),
        };
        self.denial_with(rule, operation, crate::OsText::from(path), advice)
    }

    /// A denial with advice of its own. The hint begins with who denied the class.
    pub fn denial_with(
        &self,
        rule: Rule,
        operation: &str,
        target: impl fmt::Display,
        advice: &str,
    ) -> Denial {
        let cause = match rule {
            Rule::WorktreeReadOnly => format!("The worktree is read-only in {} mode. ", self.mode),
            Rule::Class(class) if self.denies(class) => match self.classes[&class].source {
                Source::Mode => format!("The {} mode denies {class}. ", self.mode),
                source => format!("The {source} denies {class}. "),
            },
            _ => String::new(),
        };
        Denial {
            rule,
            operation: operation.into(),
            target: target.to_string(),
            count: 1,
            hint: cause + advice,
        }
    }

    fn advice(&self, rule: Rule) -> &'static str {
        use EffectClass::*;
        let Rule::Class(class) = rule else {
            return match rule {
                Rule::WorktreeReadOnly => {
                    "Write scratch files under /tmp, or ask the operator to switch to chat."
                }
                Rule::ProtectedPath => {
                    "This path is protected, so no tool may change it in this way. Ask the operator to make the change."
                }
                Rule::HiddenPath => {
                    "This is hidden from tools. For git logins use --preset git-auth; otherwise the operator can list it under [files] expose."
                }
                Rule::Limit => "Use less, or ask the operator to raise the limit.",
                _ => {
                    "No mode allows this system call. Use the program's way of working without it."
                }
            };
        };
        match class {
            ProcessSpawn if self.landlock.executable.is_some() => {
                "Only the preset's helpers may start. Use one of those, or run this program as a call of its own."
            }
            ProcessSpawn if self.classes[&class].source == Source::Mode => {
                "Run each program as a call of its own, or add --preset shell."
            }
            ProcessSpawn => "Run each program as a call of its own.",
            FileDelete => {
                "Only what this run, or an earlier one in its space, made can be removed. Leave it, or ask the operator to delete it."
            }
            FileWriteOutsideWorktree if self.denies(class) => "Write under /tmp instead.",
            FileWriteOutsideWorktree => {
                "The host is read-only. Write in the worktree or under /tmp, or ask the operator to list the folder under [files] writable."
            }
            GitCommit => {
                "Leave the changes staged for the operator to commit. Status, diff, add and fetching branches work."
            }
            GitPush => {
                "Leave the commits local and ask the operator to push. Clone and fetch over HTTPS work."
            }
            PrCreate => {
                "Write the title and description down and ask the operator to open the request."
            }
            PrPublish => "Write the review or comment down and ask the operator to publish it.",
            VendorSyncWrite => {
                "Nothing may be written to outside systems. If this request only reads, the operator can list it under [network] reads."
            }
            PackageInstall => {
                "Work with what is installed, or ask the operator to install it. Package metadata can be read."
            }
            NetworkEgress => "Only the cell's own loopback can be reached. Work from local files.",
            SecretAccess => "Credentials and .env files are hidden. Work without them.",
            WorkspaceMutation => {
                "Worktrees, submodules and remotes cannot be changed. Ask the operator."
            }
            EnclosureControl => {
                "Containers, VMs and service managers are out of reach. Ask the operator."
            }
        }
    }
}

/// The worktree, or the git directory that a linked worktree keeps elsewhere.
fn is_checkout(posture: &Posture, path: &Path) -> bool {
    path.starts_with(&posture.worktree)
        || path
            .iter()
            .any(|part| part.as_encoded_bytes().ends_with(b".git"))
}
