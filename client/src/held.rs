//! `pinfold held`.

use std::io::IsTerminal;
use std::path::{Component, PathBuf};

use anyhow::Result;
use pinfold_client::Client;
use pinfold_client::protocol::{AcceptHeld, DiffHeld, DropHeld, HeldChoice, HeldCopy, ListHeld};
use pinfold_policy::{OsText, printable};

use crate::{link, output};

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  pinfold held diff\n  pinfold held accept .vscode/settings.json"
)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// Use this space's worktree
    #[arg(long, global = true, value_name = "NAME", conflicts_with = "worktree")]
    space: Option<String>,
    /// [default: the enclosing git checkout, or the current folder]
    #[arg(long, global = true, value_name = "DIR")]
    worktree: Option<PathBuf>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Args)]
struct Shown {
    /// Files, or folders above them [default: all]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Every held copy
    #[arg(long, conflicts_with = "paths")]
    all: bool,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Chosen {
    /// Files, or folders above them
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Every held copy
    #[arg(long)]
    all: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the protected files of which cells see a tool's version
    #[command(after_help = "Example:\n  pinfold held list --json")]
    List(Shown),
    /// Show how the copies differ from the host's files
    #[command(after_help = "Example:\n  pinfold held diff .git/config")]
    Diff(Shown),
    /// Put the copies in place on the host, which will then run or trust them
    #[command(after_help = "Example:\n  pinfold held accept --all")]
    Accept(Chosen),
    /// Throw the copies away, so that cells see the host's files again
    #[command(after_help = "Example:\n  pinfold held drop .claude")]
    Drop(Chosen),
}

impl Args {
    pub fn execute(self) -> Result<()> {
        link::with_client(None, |client| self.call(client))
    }

    /// Paths start from the current folder, or from the worktree if that was named and lies elsewhere.
    fn choice(&self, client: &mut Client, paths: &[PathBuf], all: bool) -> Result<HeldChoice> {
        let worktree = link::worktree(self.space.as_deref(), self.worktree.clone())?;
        let top = match &self.space {
            Some(name) => client
                .call(&pinfold_client::protocol::ShowSpace { name: name.clone() })?
                .worktree
                .to_path_buf(),
            None => worktree
                .iter()
                .find_map(|it| it.canonicalize().ok())
                .unwrap_or_default(),
        };
        let start = std::env::current_dir()
            .ok()
            .filter(|folder| folder.starts_with(&top))
            .unwrap_or(top);
        let tidy = |path: &PathBuf| {
            let mut tidy = start.clone();
            for part in path.components() {
                if part == Component::ParentDir {
                    _ = tidy.pop()
                } else {
                    tidy.push(part)
                }
            }
            OsText::from(tidy)
        };
        Ok(HeldChoice {
            space: self.space.clone(),
            worktree,
            paths: paths.iter().map(tidy).collect(),
            all,
        })
    }

    fn call(self, client: &mut Client) -> Result<()> {
        let (Action::List(Shown { paths, all })
        | Action::Diff(Shown { paths, all })
        | Action::Accept(Chosen { paths, all })
        | Action::Drop(Chosen { paths, all })) = &self.action;
        let choice = self.choice(client, paths, *all)?;
        let held = match self.action {
            Action::List(_) => client.call(&ListHeld(choice)),
            Action::Diff(_) => client.call(&DiffHeld(choice)),
            Action::Accept(_) => client.call(&AcceptHeld(choice)),
            Action::Drop(_) => client.call(&DropHeld(choice)),
        }?
        .held;
        match self.action {
            _ if self.json => output::json(&held),
            _ if held.is_empty() => Ok(()),
            Action::List(_) => list(&held),
            Action::Diff(_) => held
                .iter()
                .flat_map(|copy| &copy.diff)
                .try_for_each(|diff| print_diff(diff)),
            Action::Accept(_) => held
                .iter()
                .try_for_each(|copy| output::line(format_args!("accepted {}", copy.path))),
            Action::Drop(_) => held
                .iter()
                .try_for_each(|copy| output::line(format_args!("dropped {}", copy.path))),
        }
    }
}

fn list(held: &[HeldCopy]) -> Result<()> {
    let row = |copy: &HeldCopy| {
        [
            copy.change.to_string(),
            copy.run.clone().unwrap_or("-".into()),
            copy.path.to_string(),
        ]
    };
    output::table(
        [["CHANGE", "RUN", "PATH"].map(String::from)]
            .into_iter()
            .chain(held.iter().map(row)),
    )
}

/// Control characters are shown, as a tool could otherwise hide a line from whoever reviews it.
fn print_diff(diff: &str) -> Result<()> {
    let is_coloured = std::io::stdout().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty());
    let shown = |line: &str| {
        let text = line
            .split('\t')
            .map(printable)
            .collect::<Vec<_>>()
            .join("\t");
        match line.bytes().next().filter(|_| is_coloured) {
            Some(b'+') => format!("\x1b[32m{text}\x1b[m\n"),
            Some(b'-') => format!("\x1b[31m{text}\x1b[m\n"),
            Some(b'@') => format!("\x1b[36m{text}\x1b[m\n"),
            _ => text + "\n",
        }
    };
    output::write(
        diff.split_terminator('\n')
            .map(shown)
            .collect::<String>()
            .as_bytes(),
    )
}
