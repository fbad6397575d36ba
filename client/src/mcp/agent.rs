//! An agent's MCP surface: the tools of its space's present mode.

use std::collections::BTreeMap;

use anyhow::Result;
use pinfold_client::protocol::{
    AwaitChange, CallVerb, CheckTool, Code, CreateSpace, Error, Finished, GetProfile, Hello, Run,
};
use pinfold_policy::harness::{self, Bash, Builtin};
use pinfold_policy::{ClassSet, OsText};
use rmcp::model::*;
use rmcp::service::{NotificationContext, RequestContext, SubscriptionContext};
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::calls::Calls;
use crate::{link, output, posture};

/// Of each stream, in one result.
pub const MOST_OUTPUT: usize = 128 << 10;

pub struct Agent {
    calls: Calls,
    space: String,
    name: Option<String>,
    presets: Vec<String>,
    env: BTreeMap<String, OsText>,
    /// The agent is confined as a whole, so it brings its own tools and needs only the verbs.
    in_cell: bool,
    /// Changes with the space's terms.
    preamble: watch::Receiver<String>,
}

/// The space for the current worktree.
async fn default_space(calls: &Calls) -> Result<String> {
    let worktree = link::default_worktree()?;
    let folder: String = worktree
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .chars()
        .filter(char::is_ascii_alphanumeric)
        .take(32)
        .collect();
    let name = format!(
        "mcp-{folder}-{}",
        &pinfold_policy::digest(worktree.as_os_str().as_encoded_bytes())[..8]
    );
    match calls
        .call(&CreateSpace {
            protect: Vec::new(),
            name: name.clone(),
            worktree: worktree.into(),
            mode: None,
            deny: ClassSet::NONE,
            ask: ClassSet::NONE,
        })
        .await
    {
        Err(error) if error.code != Code::CONFLICT => Err(error.into()),
        _ => Ok(name).inspect(|name| output::remark(format_args!("serving the space {name}"))),
    }
}

fn profile_of(space: &str, in_cell: bool) -> GetProfile {
    GetProfile {
        space: Some(space.into()),
        mode: None,
        tools: in_cell.then(Vec::new),
    }
}

impl Agent {
    pub async fn new(
        calls: Calls,
        space: Option<String>,
        name: Option<String>,
        presets: Vec<String>,
    ) -> Result<Self> {
        let bound = calls.call(&Hello {}).await?.bound_to;
        let in_cell = bound.is_some();
        let space = match space.or(bound) {
            Some(space) => space,
            None => default_space(&calls).await?,
        };
        let mut change = AwaitChange {
            name: space.clone(),
            terms: None,
        };
        change.terms = Some(calls.call(&change).await?.terms);
        let (announce, preamble) =
            watch::channel(calls.call(&profile_of(&space, in_cell)).await?.preamble);
        let watcher = calls.clone();
        tokio::spawn(async move {
            while let Ok(space) = watcher.call(&change).await
                && let Ok(profile) = watcher.call(&profile_of(&change.name, in_cell)).await
            {
                change.terms = Some(space.terms);
                announce.send_replace(profile.preamble);
            }
        });
        Ok(Self {
            calls,
            space,
            name,
            presets,
            env: posture::environment(),
            in_cell,
            preamble,
        })
    }

    async fn call(&self, name: &str, arguments: JsonObject) -> Result<CallToolResult, Error> {
        let (tool, space): (Builtin, _) = (
            name.parse()
                .map_err(|error| Code::NOT_FOUND.because(error))?,
            Some(self.space.clone()),
        );
        if tool.is_verb() {
            return self
                .calls
                .call(&CallVerb {
                    space,
                    agent: self.name.clone(),
                    name: tool,
                    arguments,
                })
                .await
                .map(CallToolResult::structured);
        }
        if let Some(reason) = self
            .calls
            .call(&CheckTool {
                space: space.clone(),
                mode: None,
                tool: tool.tool(),
            })
            .await?
            .reason
        {
            return Err(Code::FORBIDDEN.because(reason));
        }
        let run = Run {
            space,
            presets: self.presets.clone(),
            env: self.env.clone(),
            max_output: Some(MOST_OUTPUT),
            ..Run::default()
        };
        let run = match tool {
            Builtin::Bash => {
                let Bash {
                    command,
                    timeout_ms,
                } = harness::arguments(Value::from(arguments))
                    .map_err(|error| Code::INVALID_PARAMS.because(error))?;
                Run {
                    argv: vec!["bash".into(), "-c".into(), command.into()],
                    timeout_ms,
                    ..run
                }
            }
            _ => {
                let subject = ["path", "url"]
                    .into_iter()
                    .find_map(|key| arguments.get(key)?.as_str())
                    .unwrap_or(".");
                let argv = ["/proc/self/exe", "tool", tool.name(), "--", subject]
                    .map(Into::into)
                    .into();
                Run {
                    argv,
                    stdin: Some(Value::from(arguments).to_string().into()),
                    timeout_ms: Some(120_000),
                    ..run
                }
            }
        };
        Ok(result(tool, self.calls.call(&run).await?))
    }

    fn changes(&self) -> watch::Receiver<String> {
        let mut changes = self.preamble.clone();
        changes.mark_unchanged();
        changes
    }
}

fn result(tool: Builtin, done: Finished) -> CallToolResult {
    let report = &done.report;
    let notes = [
        Some(done.stdout.0.to_string_lossy().into_owned()),
        done.stdout_truncated
            .then(|| "[the output is cut here]".into()),
        Some(done.stderr.0.to_string_lossy().into_owned()),
        done.stderr_truncated
            .then(|| "[the error output is cut here]".into()),
        report.error.clone(),
        report.timed_out.then(|| "[timed out]".into()),
        (tool == Builtin::Bash && report.status() != 0)
            .then(|| format!("[exit status {}]", report.status())),
        Some(output::explain(&report.denials, &report.run)),
    ];
    let join = |text: String, note: String| {
        if text.is_empty() || text.ends_with('\n') {
            text + &note
        } else {
            text + "\n" + &note
        }
    };
    let content = vec![ContentBlock::text(
        notes
            .into_iter()
            .flatten()
            .filter(|note| !note.is_empty())
            .fold(String::new(), join),
    )];
    // A file that was written, but held, is not on the host.
    let mut result = if report.status() == 0 && (tool == Builtin::Bash || report.denials.is_empty())
    {
        CallToolResult::success(content)
    } else {
        CallToolResult::error(content)
    };
    // Not `structuredContent`, which some clients show to the model in place of the text.
    result.meta = Some(object(json!({ "pinfold/report": report })).into());
    result
}

impl ServerHandler for Agent {
    fn get_info(&self) -> ServerConfig {
        super::config(
            ServerCapabilities::builder()
                .enable_tools()
                .enable_tool_list_changed()
                .build(),
            self.preamble.borrow().clone(),
        )
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let profile = self
            .calls
            .call(&profile_of(&self.space, self.in_cell))
            .await
            .map_err(|error| ErrorData::internal_error(error.message, None))?;
        Ok(ListToolsResult::with_all_items(
            profile
                .tools
                .iter()
                .filter_map(|tool| tool.name.parse().ok())
                .map(super::describe)
                .collect(),
        ))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let called = context
            .ct
            .run_until_cancelled(self.call(&request.name, request.arguments.unwrap_or_default()))
            .await;
        Ok(called
            .ok_or_else(|| ErrorData::internal_error("the call was cancelled", None))?
            .unwrap_or_else(super::refusal)
            .into())
    }

    /// Clients that initialize hear of changes unasked.
    async fn on_initialized(&self, context: NotificationContext<RoleServer>) {
        let mut changes = self.changes();
        tokio::spawn(async move {
            while changes.changed().await.is_ok()
                && context.peer.notify_tool_list_changed().await.is_ok()
            {}
        });
    }

    fn accepted_subscription_filter(&self, _: &SubscriptionFilter) -> Option<SubscriptionFilter> {
        Some(SubscriptionFilter::builder().tools_list_changed().build())
    }

    /// Newer clients subscribe.
    async fn listen(&self, context: SubscriptionContext) -> Result<(), ErrorData> {
        let mut changes = self.changes();
        let announce = async {
            while changes.changed().await.is_ok()
                && context.sink().notify_tool_list_changed().await.is_ok()
            {}
        };
        tokio::select! {
            () = context.cancelled() => {}
            () = announce => {}
        }
        Ok(())
    }
}
