//! Tool surfaces, verbs and approvals. On the socket inside a cell, `space` and `agent` are left out.

use pinfold_policy::harness::{Builtin, Finding, Ruling, Surface, Tool};
use pinfold_policy::{ClassSet, Mode, Tier, named_enum};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The name of an agent that the harness did not name.
pub const DEFAULT_AGENT: &str = "agent";

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GetProfile {
    pub space: Option<String>,
    pub mode: Option<Mode>,
    /// The harness's own tools, to filter in place of Pinfold's.
    pub tools: Option<Vec<Tool>>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ModeProfile {
    pub mode: Mode,
    pub label: String,
    pub worktree_writable: bool,
    pub highest_tier: Tier,
    pub must_deliver: Option<Builtin>,
    pub denied: ClassSet,
    pub pinned: Vec<Builtin>,
    /// The surface.
    pub tools: Vec<Tool>,
    pub preamble: String,
}

impl ModeProfile {
    pub fn new(surface: &Surface, tools: Option<Vec<Tool>>) -> Self {
        let (profile, tools) = (&surface.profile, surface.tools(tools));
        Self {
            mode: surface.mode,
            label: profile.label.into(),
            worktree_writable: profile.worktree_writable,
            highest_tier: profile.highest_tier,
            must_deliver: profile.must_deliver,
            denied: surface.denied,
            pinned: profile.pinned.into(),
            preamble: surface.preamble(&tools),
            tools,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CheckTool {
    pub space: Option<String>,
    pub mode: Option<Mode>,
    pub tool: Tool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Permission {
    pub allowed: bool,
    pub reason: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EndTurn {
    pub space: String,
    pub agent: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Turn {
    /// If set, pass it to the model, and end the turn again after its reply.
    pub nudge: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CallVerb {
    pub space: Option<String>,
    pub agent: Option<String>,
    pub name: Builtin,
    #[serde(default)]
    pub arguments: serde_json::Map<String, Value>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ListFindings {
    pub space: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Findings {
    pub nodes: Vec<ReviewNode>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ReviewNode {
    pub node_id: i64,
    pub author: String,
    pub status: NodeStatus,
    pub confirmed_by: Option<String>,
    pub finding: Finding,
}

named_enum! {
    NodeStatus, "status" {
        Open = "open",
        ConsensusReady = "consensusReady",
    }
}

named_enum! {
    ApprovalKind, "kind of approval" {
        /// A request that the gateway holds.
        Effect = "effect",
        Plan = "plan",
        PlanExit = "plan_exit",
        Orchestration = "orchestration",
        Question = "question",
    }
}

named_enum! {
    ApprovalStatus, "status" {
        Pending = "pending",
        Approved = "approved",
        Rejected = "rejected",
        /// It was granted or answered, and the one who asked has had that.
        Used = "used",
        /// Nobody decided in time, or what it was for has passed.
        Expired = "expired",
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Approval {
    pub id: i64,
    pub kind: ApprovalKind,
    pub status: ApprovalStatus,
    pub owner: u32,
    pub space: String,
    pub agent: String,
    pub opened_ms: i64,
    pub request: Value,
    /// Once approved: the work list of a plan or an orchestration, or the answer to a question.
    pub result: Value,
    pub decided_by: Option<u32>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ListApprovals {
    pub space: Option<String>,
    /// Decided ones too.
    pub all: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Approvals {
    /// The newest 200, oldest first.
    pub approvals: Vec<Approval>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ShowApproval {
    pub id: i64,
    /// Answers only once it is no longer pending.
    #[serde(default)]
    pub wait: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Decide {
    pub id: i64,
    pub decision: Ruling,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AnswerQuestion {
    pub id: i64,
    pub text: String,
}
