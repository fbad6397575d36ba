//! The command line.

use std::path::PathBuf;

use anyhow::Result;
use clap::{CommandFactory, Parser};

use crate::{approvals, audit, doctor, held, mcp, policy, posture, prove, run, serve, space};

const AFTER_HELP: &str = "Example:
  pinfold run --mode plan -- git log -3

Environment:
  PINFOLD_SOCKET     The daemon's socket. With no daemon, each command is its own supervisor.
  PINFOLD_STATE_DIR  The folder that holds pinfold.db.";

/// Runs AI agents' tools under modes that the kernel enforces
#[derive(Parser)]
#[command(name = "pinfold", version, after_help = AFTER_HELP, defer = true)]
pub enum Command {
    /// Run a program under a mode
    Run(run::Args),
    /// Start the daemon
    Serve(serve::Args),
    /// Manage spaces: named pairs of a worktree and a mode, whose cells stay warm
    Space(space::Args),
    /// Review, accept or drop tools' own versions of protected files
    Held(held::Args),
    /// Check or reload the operator's policy
    Policy(policy::Args),
    /// Show a mode's tools, pinned verbs and prompt preamble
    Profile(posture::ProfileArgs),
    /// Show what would be in force for a run, or prove it
    Posture(posture::Args),
    /// Read, verify and export the trail
    Audit(audit::Args),
    /// Decide what agents wait for
    Approvals(approvals::Args),
    /// Serve a space's tools to an agent over MCP, on standard input and output
    Mcp(mcp::Args),
    /// Check what this host offers, and how to fix what it lacks
    Doctor(doctor::Args),
    /// Write the man pages and shell completions into a folder
    #[command(after_help = "Example:\n  pinfold manual ./out && man ./out/pinfold-run.1")]
    Manual { folder: PathBuf },
    /// The part of an MCP tool that runs in the cell
    #[command(hide = true)]
    Tool(mcp::tools::Args),
    /// One attempt of `posture --prove`
    #[command(hide = true)]
    Attempt(prove::attempts::Args),
    /// One probe of `doctor`
    #[command(hide = true)]
    Probe(doctor::ProbeArgs),
}

impl Command {
    pub fn execute(self) -> Result<u8> {
        match self {
            Self::Run(args) => return args.execute(),
            Self::Posture(args) => return args.execute(),
            Self::Audit(args) => return args.execute(),
            Self::Doctor(args) => return args.execute(),
            Self::Tool(args) => return Ok(args.execute()),
            Self::Attempt(args) => return Ok(args.execute()),
            Self::Serve(args) => args.execute(),
            Self::Space(args) => args.execute(),
            Self::Held(args) => args.execute(),
            Self::Policy(args) => args.execute(),
            Self::Profile(args) => args.execute(),
            Self::Approvals(args) => args.execute(),
            Self::Mcp(args) => args.execute(),
            Self::Probe(args) => args.execute(),
            Self::Manual { folder } => write_manual(folder),
        }
        .map(|()| 0)
    }
}

fn write_manual(folder: PathBuf) -> Result<()> {
    use clap_complete::Shell::{Bash, Fish, Zsh};
    std::fs::create_dir_all(&folder)?;
    for shell in [Bash, Fish, Zsh] {
        clap_complete::generate_to(shell, &mut Command::command(), "pinfold", &folder)?;
    }
    Ok(clap_mangen::generate_to(Command::command(), folder)?)
}
