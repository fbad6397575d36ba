//! Pinfold's own tools and verbs, with their arguments.

use schemars::{JsonSchema, Schema, generate::SchemaSettings};
use serde::{Deserialize, Serialize};

use super::{Confirm, FieldError, Finalize, Finding, Orchestration, Plan, Tool, filled};
use crate::{ClassSet, EffectClass, Tier, named_enum};

named_enum! {
    Builtin, "tool" {
        ReadFile = "read_file",
        ListFiles = "list_files",
        Search = "search",
        Fetch = "fetch",
        WriteFile = "write_file",
        EditFile = "edit_file",
        Bash = "bash",
        SubmitPlan = "submit_plan",
        ExitPlanMode = "exit_plan_mode",
        ProposeOrchestration = "propose_orchestration",
        AddReviewNode = "add_review_node",
        ConfirmReviewNode = "confirm_review_node",
        FinalizeReview = "finalize_review",
        AskUser = "ask_user",
        DecideApproval = "decide_approval",
    }
}

impl Builtin {
    /// A verb is answered by the supervisor. The other tools run in the cell.
    pub fn is_verb(self) -> bool {
        self >= Self::SubmitPlan
    }

    pub fn tool(self) -> Tool {
        let (tier, effects): (Tier, &[EffectClass]) = match self {
            Self::ReadFile | Self::ListFiles | Self::Search | Self::AskUser => (Tier::Read, &[]),
            Self::Fetch => (Tier::Read, &[EffectClass::NetworkEgress]),
            Self::Bash => (Tier::Exec, &[EffectClass::ProcessSpawn]),
            _ => (Tier::Write, &[]),
        };
        Tool {
            name: self.name().into(),
            tier,
            effects: ClassSet::of(effects),
            description: Some(self.description().into()),
        }
    }

    fn description(self) -> &'static str {
        match self {
            Self::ReadFile => "Read a text file, or a range of its lines.",
            Self::ListFiles => "List the files under a folder, leaving out what git ignores.",
            Self::Search => "Search file contents with a regular expression.",
            Self::Fetch => "Get a URL and return its body as text.",
            Self::WriteFile => "Create a file, or replace all of one.",
            Self::EditFile => "Replace an exact piece of text in a file.",
            Self::Bash => {
                "Run a shell command. Files in /tmp and background processes last between calls."
            }
            Self::SubmitPlan => {
                "Deliver the plan, as a graph of steps, for the operator to approve."
            }
            Self::ExitPlanMode => {
                "Ask the operator to leave plan mode. Call it again to learn the answer."
            }
            Self::ProposeOrchestration => {
                "Deliver roles, tickets and a budget for the operator to approve."
            }
            Self::AddReviewNode => "Record one finding of the review.",
            Self::ConfirmReviewNode => "Agree with a finding that another agent recorded.",
            Self::FinalizeReview => "Get the verdict on the findings: ship, hold or block.",
            Self::AskUser => "Ask the operator a question, and wait for the answer.",
            Self::DecideApproval => {
                "Approve or reject a pending approval, other than an orchestration."
            }
        }
    }

    /// The JSON Schema of its arguments.
    pub fn schema(self) -> Schema {
        let generator = SchemaSettings::draft2020_12()
            .with(|settings| settings.inline_subschemas = true)
            .into_generator();
        match self {
            Self::ReadFile => generator.into_root_schema_for::<ReadFile>(),
            Self::ListFiles => generator.into_root_schema_for::<ListFiles>(),
            Self::Search => generator.into_root_schema_for::<Search>(),
            Self::Fetch => generator.into_root_schema_for::<Fetch>(),
            Self::WriteFile => generator.into_root_schema_for::<WriteFile>(),
            Self::EditFile => generator.into_root_schema_for::<EditFile>(),
            Self::Bash => generator.into_root_schema_for::<Bash>(),
            Self::SubmitPlan => generator.into_root_schema_for::<Plan>(),
            Self::ExitPlanMode => generator.into_root_schema_for::<ExitPlanMode>(),
            Self::ProposeOrchestration => generator.into_root_schema_for::<Orchestration>(),
            Self::AddReviewNode => generator.into_root_schema_for::<Finding>(),
            Self::ConfirmReviewNode => generator.into_root_schema_for::<Confirm>(),
            Self::FinalizeReview => generator.into_root_schema_for::<Finalize>(),
            Self::AskUser => generator.into_root_schema_for::<Question>(),
            Self::DecideApproval => generator.into_root_schema_for::<DecideApproval>(),
        }
    }
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadFile {
    /// Absolute, or relative to the worktree.
    pub path: String,
    /// The first line to read, counted from 1.
    pub offset: Option<usize>,
    /// How many lines to read. The default is 2000.
    pub limit: Option<usize>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListFiles {
    /// The default is the worktree.
    pub path: Option<String>,
    /// Only files that match, such as `*.rs`.
    pub glob: Option<String>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Search {
    /// A regular expression, in ripgrep's syntax.
    pub pattern: String,
    /// A file or folder. The default is the worktree.
    pub path: Option<String>,
    /// Only files that match, such as `*.rs`.
    pub glob: Option<String>,
    #[serde(default)]
    pub ignore_case: bool,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Fetch {
    pub url: String,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WriteFile {
    /// Absolute, or relative to the worktree. Missing folders are made.
    pub path: String,
    pub content: String,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EditFile {
    /// Absolute, or relative to the worktree.
    pub path: String,
    /// Must occur exactly once, unless `replace_all` is set.
    pub old_string: String,
    pub new_string: String,
    #[serde(default)]
    pub replace_all: bool,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Bash {
    pub command: String,
    /// Without it, the command may take as long as it needs.
    pub timeout_ms: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExitPlanMode {
    /// Why planning is over.
    pub summary: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Question {
    pub question: String,
    /// Answers to offer. The operator may give another.
    #[serde(default)]
    pub options: Vec<String>,
}

impl Question {
    pub fn check(&self) -> Result<(), FieldError> {
        filled("question", &self.question)?;
        if self.options.len() > 32
            || self
                .options
                .iter()
                .chain([&self.question])
                .map(String::len)
                .sum::<usize>()
                > 32 << 10
        {
            return Err(FieldError::new(
                "question",
                "holds at most 32 options, and 32 KiB in all",
            ));
        }
        self.options
            .iter()
            .enumerate()
            .try_for_each(|(index, option)| filled(format_args!("options[{index}]"), option))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Ruling {
    Approve,
    Reject,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DecideApproval {
    pub approval_id: i64,
    pub decision: Ruling,
}
