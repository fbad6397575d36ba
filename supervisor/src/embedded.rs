//! A supervisor inside the command, for one caller.

use std::os::unix::net::UnixStream;
use std::thread::JoinHandle;

use anyhow::{Result, anyhow};
use nix::sys::signal::SigSet;

use crate::{Home, Lifetime, Supervisor, accounts, api};

pub struct Embedded(JoinHandle<Result<()>>);

impl Embedded {
    /// Returns the caller's end of its only connection. The process must still have one thread.
    pub fn start(home: Home, lifetime: Lifetime) -> Result<(UnixStream, Self)> {
        let user = accounts::own_identity()?;
        let supervisor = Supervisor::new(home, None, lifetime)?;
        let (ours, theirs) = UnixStream::pair()?;
        let serve = move || {
            // Signals are the command's to handle.
            SigSet::all().thread_block()?;
            let runtime = crate::runtime()?;
            runtime.block_on(async {
                tokio::spawn(supervisor.clone().keep_up());
                api::serve_caller(&supervisor, ours, user).await;
                // One call's run has left no process, so only its cgroup is worth waiting for.
                if lifetime == Lifetime::Daemon || supervisor.runs.total() > 0 {
                    supervisor
                        .runs_finished(std::time::Duration::from_secs(1))
                        .await;
                    supervisor.end_cells().await;
                }
            });
            runtime.shutdown_background();
            supervisor.close_trail()
        };
        Ok((
            theirs,
            Self(
                std::thread::Builder::new()
                    .name("supervisor".into())
                    .spawn(serve)?,
            ),
        ))
    }

    /// Call it after closing the connection. It returns once the trail is on the disk.
    pub fn finish(self) -> Result<()> {
        self.0
            .join()
            .map_err(|_| anyhow!("the supervisor failed"))?
    }
}
