//! The methods of the JSON-RPC socket. Each call's type is its parameters.

mod audit;
mod harness;
mod held;
mod run;
mod space;

pub use audit::*;
pub use harness::*;
pub use held::*;
pub use run::*;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub use space::*;

pub const VERSION: u32 = 1;

/// The longest line that a supervisor reads.
pub const MAX_MESSAGE: usize = 8 << 20;

pub trait Call: Serialize + DeserializeOwned {
    const METHOD: &'static str;
    type Answer: Serialize + DeserializeOwned;
}

macro_rules! methods {
    ($($method:literal: $call:ty => $answer:ty,)+) => {
        $(impl Call for $call {
            const METHOD: &'static str = $method;
            type Answer = $answer;
        })+

        pub const METHODS: &[&str] = &[$($method),+];
    };
}

methods! {
    "hello": Hello => Greeting,
    "run": Run => Finished,
    "run.input": Input => Done,
    "run.signal": SendSignal => Done,
    "run.resize": Resize => Done,
    "run.cancel": Cancel => Done,
    "run.release": Release => Done,
    "posture": GetPosture => SealedPosture,
    "policy.check": CheckPolicy => Done,
    "policy.reload": ReloadPolicy => Done,
    "space.create": CreateSpace => Space,
    "space.list": ListSpaces => Spaces,
    "space.show": ShowSpace => Space,
    "space.set_mode": SetMode => Space,
    "space.set_autonomy": SetAutonomy => Space,
    "space.wait": AwaitChange => Space,
    "space.stop": StopSpace => Space,
    "space.delete": DeleteSpace => Done,
    "profile": GetProfile => ModeProfile,
    "tool.check": CheckTool => Permission,
    "turn.end": EndTurn => Turn,
    "verb": CallVerb => serde_json::Value,
    "review.list": ListFindings => Findings,
    "approvals.list": ListApprovals => Approvals,
    "approvals.show": ShowApproval => Approval,
    "approvals.decide": Decide => Approval,
    "approvals.answer": AnswerQuestion => Approval,
    "held.list": ListHeld => HeldCopies,
    "held.diff": DiffHeld => HeldCopies,
    "held.accept": AcceptHeld => HeldCopies,
    "held.drop": DropHeld => HeldCopies,
    "audit.list": ListEvents => Events,
    "audit.show": ShowRun => RunRecord,
    "audit.export": Export => Events,
    "audit.verify": Verify => Verdict,
    "audit.report": MakeReport => Page,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Done {}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Hello {}

#[derive(Debug, Serialize, Deserialize)]
pub struct Greeting {
    pub protocol: u32,
    pub version: String,
    /// Who the supervisor takes the caller to be.
    pub uid: u32,
    /// Set on the socket inside a cell, which takes only this space's verbs.
    pub bound_to: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CheckPolicy {
    pub text: pinfold_policy::OsText,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReloadPolicy {}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub code: Code,
    pub message: String,
}

/// A stable error code.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Code(pub i32);

impl Code {
    pub const PARSE: Self = Self(-32700);
    pub const INVALID_REQUEST: Self = Self(-32600);
    pub const UNKNOWN_METHOD: Self = Self(-32601);
    pub const INVALID_PARAMS: Self = Self(-32602);
    pub const INTERNAL: Self = Self(-32603);
    pub const NOT_FOUND: Self = Self(-32001);
    pub const CONFLICT: Self = Self(-32002);
    pub const FORBIDDEN: Self = Self(-32003);
    /// A promised guarantee could not be set up.
    pub const CANNOT_CONFINE: Self = Self(-32004);
    pub const TOO_LARGE: Self = Self(-32005);
    pub const OVER_QUOTA: Self = Self(-32006);
    /// The trail or the stored state could not be read or written.
    pub const STORAGE: Self = Self(-32007);

    /// An error with this code. The message includes the chain of causes, where there is one.
    pub fn because(self, cause: impl std::fmt::Display) -> Error {
        Error {
            code: self,
            message: format!("{cause:#}"),
        }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Code::INTERNAL.because(error)
    }
}
