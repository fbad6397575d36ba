//! `pinfold serve`: a supervisor on a socket, for as long as it is wanted.

use std::fs::{DirBuilder, File, Permissions};
use std::io::Read;
use std::net::Shutdown;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use pinfold_policy::OsText;
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};

use crate::{Home, Lifetime, Supervisor, accounts, api, sys};

/// How long runs in progress get to finish when the daemon is told to stop.
const DRAIN: Duration = Duration::from_secs(30);
/// How long a new daemon waits for a silent socket to close, before it takes its owner to be alive.
const HANDOVER: Duration = Duration::from_secs(5);

pub fn serve(home: Home, socket: PathBuf) -> Result<()> {
    let activated = sys::activated_socket()?;
    let address = activated
        .as_ref()
        .and_then(|listener| listener.local_addr().ok());
    let socket = address
        .as_ref()
        .and_then(|address| address.as_pathname())
        .map_or(socket, Into::into);
    let supervisor = Supervisor::new(home, Some(socket.clone()), Lifetime::Daemon)?;
    supervisor.image()?;
    let runtime = crate::runtime()?;
    let is_ours = activated.is_none();
    runtime.block_on(async {
        let signals = [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()].map(signal);
        let [terminate, interrupt, hangup] = signals;
        let (mut terminate, mut interrupt, mut hangup) = (terminate?, interrupt?, hangup?);
        let listener = activated.map_or_else(|| bind(&socket), Ok).with_context(|| format!("cannot listen on {}", OsText::from(&socket)))?;
        api::serve_operators(&supervisor, listener)?;
        tokio::spawn(supervisor.clone().keep_up());
        tokio::spawn(feed_watchdog());
        tracing::info!(socket = %OsText::from(&socket), state = %OsText::from(&supervisor.home.state), landlock_abi = supervisor.platform.landlock_abi, "ready");
        sd_notify::notify(&[NotifyState::Ready])?;
        loop {
            tokio::select! {
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
                _ = hangup.recv() => match supervisor.reload(rustix::process::getuid().as_raw()).await {
                    Ok(()) => tracing::info!("reloaded the policy"),
                    Err(error) => tracing::error!(%error, "the old policy stays in force"),
                },
            }
        }
        _ = sd_notify::notify(&[NotifyState::Stopping]);
        supervisor.draining.cancel();
        if is_ours {
            _ = std::fs::remove_file(&socket);
        }
        tracing::info!(runs = supervisor.runs.total(), "stopping once the runs in progress have finished");
        tokio::select! {
            () = supervisor.runs_finished(DRAIN) => {}
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        supervisor.end_cells().await;
        anyhow::Ok(())
    })?;
    runtime.shutdown_background();
    supervisor.close_trail()
}

impl Supervisor {
    pub(crate) async fn runs_finished(&self, patience: Duration) {
        let began = Instant::now();
        while self.runs.total() + self.answers.total() > 0 && began.elapsed() < patience {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    /// Runs that are cut short still get their last event and their answer.
    pub(crate) async fn end_cells(self: &Arc<Self>) {
        self.pool.stop(None).await;
        self.runs_finished(Duration::from_secs(2)).await;
        tokio::task::yield_now().await;
    }
}

fn bind(path: &Path) -> Result<UnixListener> {
    let folder = path
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    DirBuilder::new()
        .recursive(true)
        .mode(if accounts::is_root() { 0o755 } else { 0o700 })
        .create(folder)?;
    // Two daemons that start together must not both take the other's socket for a stale one.
    let turn = File::open(folder)?;
    turn.lock()?;
    if let Ok(found) = path.symlink_metadata() {
        ensure!(
            found.file_type().is_socket(),
            "something else has that name"
        );
        ensure!(!is_served(path), "another daemon already listens there");
        std::fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    // Callers are told apart by their credentials. Only root can serve other users.
    std::fs::set_permissions(
        path,
        Permissions::from_mode(if accounts::is_root() { 0o666 } else { 0o600 }),
    )?;
    Ok(listener)
}

/// A killed daemon's socket stays open for as long as a child that it was starting has not yet
/// executed. A living daemon hangs up on a caller with nothing to say, and so does that child's
/// `exec`, but only the daemon takes a second call.
fn is_served(path: &Path) -> bool {
    UnixStream::connect(path).is_ok_and(|mut probe| {
        _ = probe.set_read_timeout(Some(HANDOVER));
        _ = probe.shutdown(Shutdown::Write);
        _ = probe.read(&mut [0]);
        UnixStream::connect(path).is_ok()
    })
}

/// It runs on the thread that takes calls, so systemd learns when that one stalls.
async fn feed_watchdog() {
    let Some(period) = sd_notify::watchdog_enabled() else {
        return;
    };
    loop {
        _ = sd_notify::notify(&[NotifyState::Watchdog]);
        tokio::time::sleep(period / 3).await;
    }
}
