//! `pinfold serve`.

use std::path::PathBuf;

use anyhow::Result;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;

use crate::link;

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  pinfold serve --socket /tmp/pinfold.sock --state-dir ~/pinfold-state\n\nSIGHUP reloads the policy. SIGTERM lets runs finish for 30 s, then ends the cells."
)]
pub struct Args {
    /// Where to listen [default: /run/pinfold/pinfold.sock, or under XDG_RUNTIME_DIR]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Where to keep spaces and the trail [default: /var/lib/pinfold, or ~/.local/state/pinfold]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// [default: /etc/pinfold/policy.toml or ~/.config/pinfold/policy.toml, if there is one]
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
}

impl Args {
    pub fn execute(self) -> Result<()> {
        let log = tracing_subscriber::registry().with(LevelFilter::INFO);
        match is_under_journal().then(tracing_journald::layer) {
            Some(Ok(journal)) => log
                .with(journal.with_field_prefix(Some("PINFOLD".into())))
                .init(),
            _ => log
                .with(
                    tracing_subscriber::fmt::layer()
                        .with_target(false)
                        .with_writer(std::io::stderr),
                )
                .init(),
        }
        pinfold_supervisor::daemon::serve(
            link::home(self.state_dir, self.policy)?,
            self.socket.map_or_else(link::default_socket, Ok)?,
        )
    }
}

/// systemd names the stream that it connected, as the variable may have been inherited past it.
fn is_under_journal() -> bool {
    let stream =
        rustix::fs::fstat(std::io::stderr()).map(|stat| format!("{}:{}", stat.st_dev, stat.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}
