//! `pinfold mcp`: a space's tool surface for an agent, or the approvals for an operator.

mod agent;
mod calls;
mod operator;
pub mod tools;

use std::path::PathBuf;

use anyhow::Result;
use calls::Calls;
use pinfold_client::protocol::Error;
use pinfold_policy::harness::Builtin;
use pinfold_supervisor::Lifetime;
use rmcp::model::{
    CallToolResult, ContentBlock, Implementation, ServerCapabilities, ServerConfig, Tool,
    ToolAnnotations,
};
use rmcp::{ServerHandler, ServiceExt};

use crate::link;

#[derive(clap::Args)]
#[command(
    after_help = "Example, in an agent's MCP settings:\n  {\"command\": \"pinfold\", \"args\": [\"mcp\", \"--space\", \"work\"]}"
)]
pub struct Args {
    /// [default: a space named after the current worktree, made in chat mode if it is missing]
    #[arg(long, value_name = "NAME")]
    space: Option<String>,
    /// Who the agent is, to a review and to the limit on proposals
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Add a set of exceptions to each tool call
    #[arg(long = "preset", value_name = "NAME", value_delimiter = ',')]
    presets: Vec<String>,
    /// The policy to use when there is no daemon
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Serve the operator's tools instead: never give this to the agent that they gate
    #[arg(long, conflicts_with_all = ["space", "agent", "presets"])]
    operator: bool,
}

impl Args {
    pub fn execute(mut self) -> Result<()> {
        link::over_socket(self.policy.take(), Lifetime::Daemon, |socket| {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()?;
            let hang_up = socket.try_clone()?;
            let served = runtime.block_on(async {
                let (calls, reader) = Calls::over(socket)?;
                let server = async {
                    match self.operator {
                        true => serve(operator::Operator(calls)).await,
                        false => {
                            serve(
                                agent::Agent::new(calls, self.space, self.agent, self.presets)
                                    .await?,
                            )
                            .await
                        }
                    }
                };
                tokio::select! {
                    served = server => served,
                    lost = reader => Err(lost),
                }
            });
            _ = hang_up.shutdown(std::net::Shutdown::Both);
            runtime.shutdown_background();
            served
        })
    }
}

async fn serve(handler: impl ServerHandler) -> Result<()> {
    handler
        .serve(rmcp::transport::io::stdio_pipes())
        .await?
        .waiting()
        .await?;
    Ok(())
}

fn config(capabilities: ServerCapabilities, instructions: impl Into<String>) -> ServerConfig {
    ServerConfig::new(capabilities)
        .with_server_info(Implementation::new("pinfold", env!("CARGO_PKG_VERSION")))
        .with_instructions(instructions)
}

fn describe(own: Builtin) -> Tool {
    let (tool, mut schema) = (own.tool(), own.schema());
    schema.remove("title");
    let annotations = ToolAnnotations::new().read_only(tool.tier == pinfold_policy::Tier::Read);
    Tool::new(
        own.name(),
        tool.description.unwrap_or_default(),
        schema.ensure_object().clone(),
    )
    .with_annotations(annotations)
}

/// A refusal is a tool's result, so that the model reads it.
fn refusal(error: Error) -> CallToolResult {
    CallToolResult::error(vec![ContentBlock::text(error.message)])
}
