//! Running a tool.

use std::collections::BTreeMap;

use pinfold_policy::{ClassSet, Denial, Limits, Mode, OsText, Pattern, Posture};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const DEFAULT_MAX_OUTPUT: usize = 1 << 20;
pub const LARGEST_MAX_OUTPUT: usize = 64 << 20;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Run {
    pub space: Option<String>,
    pub worktree: Option<OsText>,
    pub mode: Option<Mode>,
    pub deny: ClassSet,
    pub presets: Vec<String>,
    pub protect: Vec<Pattern>,
    pub limits: Limits,
    pub argv: Vec<OsText>,
    /// Absolute, or relative to the worktree.
    pub cwd: Option<OsText>,
    pub env: BTreeMap<String, OsText>,
    /// `env` is the whole environment, rather than an addition to the default.
    pub replace_env: bool,
    pub umask: Option<u32>,
    pub timeout_ms: Option<u64>,
    pub stdin: Option<OsText>,
    /// More input follows through `run.input`.
    pub keep_stdin: bool,
    /// Output comes as `run.output` notifications instead of in the answer.
    pub stream: bool,
    /// Output that is not UTF-8 is answered as base64, rather than with replacement characters.
    pub exact: bool,
    pub max_output: Option<usize>,
    pub terminal: Option<Terminal>,
    /// Where standard input, output and error lead, if not to the supervisor or the terminal.
    pub stdio: Option<[Attach; 3]>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Terminal {
    pub rows: u16,
    pub columns: u16,
    /// The caller's own terminal echoes and edits lines, so this one must not. It follows `run.modes`.
    #[serde(default)]
    pub plain: bool,
}

/// How a tool wants its keys.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Modes {
    pub echo: bool,
    /// They come a line at a time.
    pub lines: bool,
    /// Enter gives a newline.
    pub newlines: bool,
}

impl Modes {
    pub const USUAL: Self = Self {
        echo: true,
        lines: true,
        newlines: true,
    };
}

/// The notification `run.modes`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Switched {
    pub request: Value,
    pub modes: Modes,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Attach {
    Null,
    /// The next descriptor sent with the call: a pipe that the caller owns.
    Descriptor,
    Terminal,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Report {
    pub run: String,
    pub mode: Mode,
    /// The posture's digest.
    pub posture: String,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub timed_out: bool,
    pub cancelled: bool,
    /// Why the program did not start, or its cell ended under it.
    pub error: Option<String>,
    pub denials: Vec<Denial>,
    pub duration_us: u64,
    pub cpu_us: u64,
    pub peak_memory_bytes: u64,
}

impl Report {
    /// The exit status of `pinfold run`.
    pub fn status(&self) -> i32 {
        if self.timed_out {
            124
        } else {
            self.exit_code
                .or(self.signal.map(|signal| 128 + signal))
                .unwrap_or(125)
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Finished {
    #[serde(flatten)]
    pub report: Report,
    pub stdout: OsText,
    pub stderr: OsText,
    pub stdout_truncated: bool,
    pub stderr_truncated: bool,
}

/// The notification `run.output`. `request` is the id of the `run` call, here and below.
#[derive(Debug, Serialize, Deserialize)]
pub struct Output {
    pub request: Value,
    pub stream: OutputStream,
    pub data: OsText,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OutputStream {
    Stdout,
    Stderr,
}

/// The notifications `run.started` and `run.stopped`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Progress {
    pub request: Value,
    pub run: String,
}

/// The notification `run.waiting`: the gateway holds a request until an approval is decided.
#[derive(Debug, Serialize, Deserialize)]
pub struct Waiting {
    pub request: Value,
    pub approval_id: i64,
    pub summary: String,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Input {
    pub request: Value,
    #[serde(default)]
    pub data: OsText,
    #[serde(default)]
    pub end: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SendSignal {
    pub request: Value,
    pub signal: i32,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Resize {
    pub request: Value,
    pub rows: u16,
    pub columns: u16,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cancel {
    pub request: Value,
}

/// Hands over pipes that a background process still writes to, so that it gets no `SIGPIPE`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Release {
    pub descriptors: usize,
}

/// The part of a run that decides its posture.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GetPosture {
    pub space: Option<String>,
    pub worktree: Option<OsText>,
    pub mode: Option<Mode>,
    pub deny: ClassSet,
    pub presets: Vec<String>,
    pub protect: Vec<Pattern>,
    pub limits: Limits,
    pub env: BTreeMap<String, OsText>,
}

impl From<GetPosture> for Run {
    fn from(
        GetPosture {
            space,
            worktree,
            mode,
            deny,
            presets,
            protect,
            limits,
            env,
        }: GetPosture,
    ) -> Self {
        Self {
            space,
            worktree,
            mode,
            deny,
            presets,
            protect,
            limits,
            env,
            ..Self::default()
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SealedPosture {
    pub digest: String,
    #[serde(flatten)]
    pub posture: Posture,
}
