//! Reading the trail.

use pinfold_policy::{Mode, Rule, named_enum};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// The most events in one answer.
pub const MAX_PAGE: usize = 5000;

named_enum! {
    EventKind, "event kind" {
        RunStart = "run.start",
        RunEnd = "run.end",
        RunRefused = "run.refused",
        Program = "program",
        Denial = "denial",
        Request = "request",
        Folded = "folded",
        Space = "space",
        Policy = "policy",
        Approval = "approval",
        Held = "held",
        Pruned = "pruned",
    }
}

named_enum! {
    ExportFormat, "format" {
        Jsonl = "jsonl",
        Ocsf = "ocsf",
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ListEvents {
    pub space: Option<String>,
    /// A name or a uid.
    pub user: Option<String>,
    pub mode: Option<Mode>,
    pub class: Option<Rule>,
    /// Empty for all.
    pub kinds: Vec<EventKind>,
    /// Milliseconds since 1970, both inclusive.
    pub since_ms: Option<i64>,
    pub until_ms: Option<i64>,
    /// The first matches after this cursor, rather than the newest.
    pub after: Option<i64>,
    pub limit: Option<usize>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Events {
    /// Oldest first.
    pub events: Vec<Box<RawValue>>,
    /// Pass it as `after` to go on.
    pub cursor: i64,
    /// The number of the trail's last event.
    pub last: i64,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ShowRun {
    pub run: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RunRecord {
    pub events: Vec<Box<RawValue>>,
    /// Exactly the bytes that the digest is of.
    pub posture: Option<Box<RawValue>>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Export {
    pub format: ExportFormat,
    #[serde(default)]
    pub after: i64,
    /// Has `audit.progress` give the page's `cursor` and `last` ahead of the page.
    #[serde(default)]
    pub progress: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Verify {
    /// A head that was saved earlier: `NUMBER:HASH`.
    pub head: Option<String>,
    /// The public key that checkpoints must be signed with, in hexadecimal.
    pub key: Option<String>,
    /// Asks for `audit.progress` notifications.
    pub progress: bool,
}

/// The notification `audit.progress`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Checked {
    pub done: i64,
    pub total: i64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Verdict {
    pub events: i64,
    pub head: String,
    /// The last event under a signed checkpoint.
    pub signed: i64,
    pub key: String,
    pub fault: Option<Fault>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Fault {
    pub event: i64,
    pub reason: String,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MakeReport {
    pub since_ms: Option<i64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Page {
    pub html: String,
}
