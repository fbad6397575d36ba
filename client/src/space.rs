//! `pinfold space`.

use std::path::PathBuf;

use anyhow::Result;
use pinfold_client::Client;
use pinfold_client::protocol::*;
use pinfold_policy::{Autonomy, ClassSet, EffectClass, Mode, Pattern};
use pinfold_supervisor::accounts::user_name;

use crate::{link, output};

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  pinfold space create work --worktree . --mode plan\n  pinfold run --space work -- git status"
)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Store a worktree and a mode under a name
    #[command(
        after_help = "Example:\n  pinfold space create work --worktree ~/project --deny fileDelete --ask gitPush"
    )]
    Create {
        name: String,
        /// [default: the enclosing git checkout, or the current folder]
        #[arg(long, value_name = "DIR")]
        worktree: Option<PathBuf>,
        /// chat, review, plan or orchestrate [default: chat]
        #[arg(long)]
        mode: Option<Mode>,
        /// An effect class to deny in every mode
        #[arg(long, value_name = "CLASS", value_delimiter = ',')]
        deny: Vec<EffectClass>,
        /// A class of the gateway that needs an approval each time
        #[arg(long, value_name = "CLASS", value_delimiter = ',')]
        ask: Vec<EffectClass>,
        /// Keep tools from changing what matches this .gitignore pattern
        #[arg(long, value_name = "PATTERN")]
        protect: Vec<Pattern>,
    },
    /// Change the mode from the next run, and end what earlier runs left in the background
    #[command(after_help = "Example:\n  pinfold space set-mode work chat")]
    SetMode { name: String, mode: Mode },
    /// Choose what happens to an ask: proposeOnly, actWithApproval or actFreely
    #[command(after_help = "Example:\n  pinfold space set-autonomy work proposeOnly")]
    SetAutonomy { name: String, level: Autonomy },
    /// List your spaces, or as the administrator everyone's
    #[command(after_help = "Example:\n  pinfold space list --json")]
    List,
    /// Show one space
    #[command(after_help = "Example:\n  pinfold space show work")]
    Show { name: String },
    /// End the space's cells and every process in them
    #[command(after_help = "Example:\n  pinfold space stop work")]
    Stop { name: String },
    /// Stop the space and forget it. Its worktree and its trail stay
    #[command(after_help = "Example:\n  pinfold space delete work")]
    Delete { name: String },
}

impl Args {
    pub fn execute(self) -> Result<()> {
        link::with_client(None, |client| self.call(client))
    }

    fn call(self, client: &mut Client) -> Result<()> {
        let space = match self.action {
            Action::Create {
                name,
                worktree,
                mode,
                deny,
                ask,
                protect,
            } => {
                let worktree = worktree
                    .map_or_else(link::default_worktree, |path| {
                        Ok(std::path::absolute(path)?)
                    })?
                    .into();
                client.call(&CreateSpace {
                    name,
                    worktree,
                    mode,
                    deny: deny.into(),
                    ask: ask.into(),
                    protect,
                })?
            }
            Action::SetMode { name, mode } => client.call(&SetMode { name, mode })?,
            Action::SetAutonomy { name, level } => client.call(&SetAutonomy {
                name,
                autonomy: level,
            })?,
            Action::Show { name } => client.call(&ShowSpace { name })?,
            Action::Stop { name } => client.call(&StopSpace { name })?,
            Action::Delete { name } => {
                let done = client.call(&DeleteSpace { name })?;
                return if self.json {
                    output::json(&done)
                } else {
                    Ok(())
                };
            }
            Action::List => {
                let spaces = client.call(&ListSpaces {})?.spaces;
                return if self.json {
                    output::json(&spaces)
                } else {
                    print(&spaces)
                };
            }
        };
        if self.json {
            output::json(&space)
        } else {
            print(&[space])
        }
    }
}

fn print(spaces: &[Space]) -> Result<()> {
    let own = rustix::process::getuid().as_raw();
    let classes = |set: ClassSet| {
        if set.is_empty() {
            "-".into()
        } else {
            set.to_string()
        }
    };
    let row = |Space {
                   name,
                   owner,
                   worktree,
                   terms,
                   cells,
                   ..
               }: &Space| {
        let name = if *owner == own {
            name.clone()
        } else {
            format!("{}/{name}", user_name(*owner))
        };
        [
            name,
            terms.mode.to_string(),
            terms.autonomy.to_string(),
            classes(terms.deny),
            classes(terms.ask),
            cells.to_string(),
            worktree.to_string(),
        ]
    };
    output::table(
        [[
            "NAME", "MODE", "AUTONOMY", "DENY", "ASK", "CELLS", "WORKTREE",
        ]
        .map(String::from)]
        .into_iter()
        .chain(spaces.iter().map(row)),
    )
}
