//! Modes and their profiles. This is the only code that branches on a mode.

use crate::harness::{Builtin, guidance};
use crate::{ClassSet, EffectClass, named_enum};

named_enum! {
    /// A name for a [`Profile`].
    Mode, "mode" {
        Chat = "chat",
        Review = "review",
        Plan = "plan",
        Orchestrate = "orchestrate",
    }
}

named_enum! {
    /// How much a tool can do, from least to most.
    Tier, "tier" {
        Read = "read",
        Write = "write",
        Exec = "exec",
    }
}

/// The single declaration of what a mode guarantees.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Profile {
    pub label: &'static str,
    pub worktree_writable: bool,
    pub highest_tier: Tier,
    /// The verb that a turn must end with.
    pub must_deliver: Option<Builtin>,
    pub denied: ClassSet,
    /// On the surface past every filter.
    pub pinned: &'static [Builtin],
    /// Off the surface, whatever tier a harness gives a tool of that name.
    pub denied_tools: &'static [Builtin],
    /// If set, the only tools above the `read` tier.
    pub allowed_tools: Option<&'static [Builtin]>,
    pub guidance: &'static str,
}

const CHAT: Profile = Profile {
    label: "Agent",
    worktree_writable: true,
    highest_tier: Tier::Exec,
    must_deliver: None,
    denied: ClassSet::NONE,
    pinned: &[Builtin::AskUser],
    denied_tools: &[
        Builtin::SubmitPlan,
        Builtin::ExitPlanMode,
        Builtin::ProposeOrchestration,
        Builtin::AddReviewNode,
        Builtin::ConfirmReviewNode,
        Builtin::FinalizeReview,
        Builtin::DecideApproval,
    ],
    allowed_tools: None,
    guidance: guidance::CHAT,
};

/// Read-only modes exist for research, so they keep the network and secrets.
const READ_ONLY: Profile = Profile {
    worktree_writable: false,
    highest_tier: Tier::Write,
    denied: ClassSet::ALL.without(ClassSet::of(&[
        EffectClass::NetworkEgress,
        EffectClass::SecretAccess,
    ])),
    denied_tools: &[
        Builtin::WriteFile,
        Builtin::EditFile,
        Builtin::Bash,
        Builtin::DecideApproval,
    ],
    allowed_tools: Some(&[]),
    ..CHAT
};

impl Mode {
    /// The mode of a run that names neither a space nor a mode.
    pub const DEFAULT: Self = Self::Chat;
    /// Where an approved plan, or an approved exit from planning, leads.
    pub const AFTER_PLANNING: Self = Self::Chat;

    pub const fn profile(self) -> Profile {
        use Builtin::*;
        match self {
            Self::Chat => CHAT,
            Self::Review => Profile {
                label: "Review",
                pinned: &[FinalizeReview, AskUser],
                allowed_tools: Some(&[AddReviewNode, ConfirmReviewNode]),
                guidance: guidance::REVIEW,
                ..READ_ONLY
            },
            Self::Plan => Profile {
                label: "Plan",
                must_deliver: Some(SubmitPlan),
                pinned: &[SubmitPlan, ExitPlanMode, AskUser],
                guidance: guidance::PLAN,
                ..READ_ONLY
            },
            Self::Orchestrate => Profile {
                label: "Orchestrate",
                must_deliver: Some(ProposeOrchestration),
                pinned: &[ProposeOrchestration, AskUser],
                guidance: guidance::ORCHESTRATE,
                ..READ_ONLY
            },
        }
    }
}

impl Profile {
    /// Whether this profile allows nothing that `other` forbids.
    pub fn within(&self, other: &Self) -> bool {
        other.denied.without(self.denied).is_empty()
            && self.worktree_writable <= other.worktree_writable
            && self.highest_tier <= other.highest_tier
    }
}
