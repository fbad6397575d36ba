//! `pinfold approvals`.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use pinfold_client::Client;
use pinfold_client::protocol::*;
use pinfold_policy::harness::{Orchestration, Plan, Question, Ruling, WorkList};
use serde::Deserialize;
use serde_json::Value;

use crate::{link, output};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  pinfold approvals list\n  pinfold approvals approve 3")]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show what waits for a decision, in full
    #[command(after_help = "Example:\n  pinfold approvals list --space work")]
    List {
        #[arg(long, value_name = "NAME")]
        space: Option<String>,
        /// Decided ones too
        #[arg(long)]
        all: bool,
    },
    /// Show one approval, with its work list or answer once it is approved
    #[command(after_help = "Example:\n  pinfold approvals show 3 --wait --json")]
    Show {
        id: i64,
        /// Wait until it is decided
        #[arg(long)]
        wait: bool,
    },
    /// Let one action through, or accept a plan, an exit from plan mode or an orchestration
    #[command(after_help = "Example:\n  pinfold approvals approve 3")]
    Approve { id: i64 },
    /// Refuse it
    #[command(after_help = "Example:\n  pinfold approvals reject 3")]
    Reject { id: i64 },
    /// Answer an agent's question
    #[command(after_help = "Example:\n  pinfold approvals answer 4 'Use PostgreSQL'")]
    Answer { id: i64, text: String },
}

impl Args {
    pub fn execute(self) -> Result<()> {
        link::with_client(None, |client| self.call(client))
    }

    fn call(self, client: &mut Client) -> Result<()> {
        let approval = match self.action.unwrap_or(Action::List {
            space: None,
            all: false,
        }) {
            Action::Show { id, wait } => client.call(&ShowApproval { id, wait })?,
            Action::Approve { id } => client.call(&Decide {
                id,
                decision: Ruling::Approve,
            })?,
            Action::Reject { id } => client.call(&Decide {
                id,
                decision: Ruling::Reject,
            })?,
            Action::Answer { id, text } => client.call(&AnswerQuestion { id, text })?,
            Action::List { space, all } => {
                return match &client.call(&ListApprovals { space, all })?.approvals[..] {
                    approvals if self.json => output::json(&approvals),
                    [] => output::line("Nothing waits for a decision."),
                    approvals => approvals
                        .iter()
                        .try_for_each(|approval| print(approval).and_then(|()| output::line(""))),
                };
            }
        };
        if self.json {
            output::json(&approval)
        } else {
            print(&approval)
        }
    }
}

fn print(approval: &Approval) -> Result<()> {
    let Approval {
        id,
        kind,
        status,
        space,
        agent,
        request,
        ..
    } = approval;
    let opened = humantime::format_rfc3339_seconds(
        SystemTime::UNIX_EPOCH + Duration::from_millis(approval.opened_ms.max(0) as u64),
    );
    let by = if *kind == ApprovalKind::Effect {
        "a run"
    } else {
        agent
    };
    output::line(format_args!(
        "{id}  {kind}, {status}  (from {by} in {space}, {opened})"
    ))?;
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let list = |value: &Value| {
        value
            .as_array()
            .into_iter()
            .flatten()
            .map(text)
            .collect::<Vec<_>>()
            .join(", ")
    };
    match kind {
        ApprovalKind::Effect => {
            indent(
                1,
                &format!(
                    "{}: {} {}",
                    list(&request["classes"]),
                    text(&request["operation"]),
                    text(&request["target"])
                ),
            )?;
            labelled("Refs", &list(&request["refs"]))
        }
        ApprovalKind::PlanExit => indent(1, "Leave plan mode for chat.")
            .and_then(|()| labelled("Summary", &text(&request["summary"]))),
        ApprovalKind::Plan => graph(&Plan::deserialize(request)?.compile()?),
        ApprovalKind::Orchestration => {
            let proposal = Orchestration::deserialize(request)?;
            graph(&proposal.compile()?)?;
            proposal.roles.iter().try_for_each(|role| {
                indent(1, &format!("Role {}: {}", role.key, role.description))
            })?;
            labelled("Budget", &request["budget"].to_string())
        }
        ApprovalKind::Question => {
            let Question { question, options } = Question::deserialize(request)?;
            indent(1, &question)?;
            options
                .iter()
                .try_for_each(|option| indent(2, &format!("- {option}")))?;
            labelled("Answer", &text(&approval.result))
        }
    }
}

/// An agent's text never begins a line, so it cannot pass for another approval.
fn indent(depth: usize, text: &str) -> Result<()> {
    text.lines()
        .try_for_each(|line| output::line(format_args!("{}{line}", "    ".repeat(depth))))
}

fn labelled(label: &str, text: &str) -> Result<()> {
    if text.is_empty() {
        Ok(())
    } else {
        indent(1, &format!("{label}: {text}"))
    }
}

fn graph(work: &WorkList) -> Result<()> {
    labelled("Goal", &work.goal)?;
    for (index, wave) in work.waves.iter().enumerate() {
        indent(1, &format!("Wave {}", index + 1))?;
        for node in wave {
            let role = node
                .role
                .as_ref()
                .map(|role| format!("  [{role}]"))
                .unwrap_or_default();
            let after = if node.depends_on.is_empty() {
                String::new()
            } else {
                format!("  <- {}", node.depends_on.join(", "))
            };
            indent(2, &format!("{}: {}{role}{after}", node.key, node.title))?;
            indent(3, &node.description)?;
        }
    }
    Ok(())
}
