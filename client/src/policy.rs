//! `pinfold policy`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use pinfold_client::protocol::ReloadPolicy;
use pinfold_policy::OsText;
use pinfold_supervisor::Settings;

use crate::{link, output};

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  pinfold policy check /etc/pinfold/policy.toml && pinfold policy reload"
)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Load a policy as the daemon would, and name any fault
    #[command(after_help = "Example:\n  pinfold policy check policy.toml")]
    Check { file: PathBuf },
    /// Have the daemon read its policy again. If the new one is bad, the old one stays
    #[command(after_help = "Example:\n  sudo pinfold policy reload")]
    Reload,
}

impl Args {
    pub fn execute(self) -> Result<()> {
        match self.action {
            Action::Check { file } => Settings::load(Some(&file))
                .and_then(|_| output::line(format_args!("{}: ok", OsText::from(file)))),
            Action::Reload => {
                ensure!(
                    link::daemon_socket().is_some(),
                    "there is no daemon; without one, each command reads the policy afresh"
                );
                link::with_client(None, |client| Ok(client.call(&ReloadPolicy {})?))?;
                output::line("The policy applies from the next run.")
            }
        }
    }
}
