//! Effect classes: the kinds of thing that a tool does to the world.

use serde::{Deserialize, Serialize};

use crate::named_enum;

named_enum! {
    EffectClass, "effect class" {
        ProcessSpawn = "processSpawn",
        FileDelete = "fileDelete",
        FileWriteOutsideWorktree = "fileWriteOutsideWorktree",
        GitCommit = "gitCommit",
        GitPush = "gitPush",
        PrCreate = "prCreate",
        PrPublish = "prPublish",
        VendorSyncWrite = "vendorSyncWrite",
        PackageInstall = "packageInstall",
        NetworkEgress = "networkEgress",
        SecretAccess = "secretAccess",
        WorkspaceMutation = "workspaceMutation",
        EnclosureControl = "enclosureControl",
    }
}

named_enum! {
    /// What happens to an effect. The order is from lax to strict.
    Decision, "decision" {
        Allow = "allow",
        Ask = "ask",
        Deny = "deny",
    }
}

/// A set of effect classes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "Vec<EffectClass>", into = "Vec<EffectClass>")]
pub struct ClassSet(u16);

impl ClassSet {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self::of(EffectClass::ALL);

    /// The classes that can be told apart only by reading a request.
    pub const READ_ON_THE_WIRE: Self = Self::of(&[
        EffectClass::GitPush,
        EffectClass::PrCreate,
        EffectClass::PrPublish,
        EffectClass::VendorSyncWrite,
        EffectClass::PackageInstall,
    ]);

    /// The classes that the gateway decides, and so the only ones that can be asked about.
    pub const GATEWAY: Self = Self::READ_ON_THE_WIRE.union(Self::of(&[EffectClass::NetworkEgress]));

    pub const fn of(classes: &[EffectClass]) -> Self {
        match classes {
            [] => Self::NONE,
            [first, rest @ ..] => Self(1 << *first as u16 | Self::of(rest).0),
        }
    }

    pub const fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub const fn intersection(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub const fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub const fn contains(self, class: EffectClass) -> bool {
        self.0 & 1 << class as u16 != 0
    }

    pub const fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn iter(self) -> impl Iterator<Item = EffectClass> {
        EffectClass::ALL
            .iter()
            .copied()
            .filter(move |class| self.contains(*class))
    }
}

impl FromIterator<EffectClass> for ClassSet {
    fn from_iter<I: IntoIterator<Item = EffectClass>>(classes: I) -> Self {
        classes
            .into_iter()
            .fold(Self::NONE, |set, class| set.union(Self::of(&[class])))
    }
}

impl From<Vec<EffectClass>> for ClassSet {
    fn from(classes: Vec<EffectClass>) -> Self {
        classes.into_iter().collect()
    }
}

impl From<ClassSet> for Vec<EffectClass> {
    fn from(set: ClassSet) -> Self {
        set.iter().collect()
    }
}

impl std::fmt::Display for ClassSet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(
            &self
                .iter()
                .map(EffectClass::name)
                .collect::<Vec<_>>()
                .join(", "),
        )
    }
}
