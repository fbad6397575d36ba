//! Finds the daemon, or stands in for it.

use std::env;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use pinfold_client::Client;
use pinfold_policy::OsText;
use pinfold_policy::posture::CELL_FILES;
use pinfold_supervisor::embedded::Embedded;
use pinfold_supervisor::{Home, Lifetime, accounts};

const SYSTEM_SOCKET: &str = "/run/pinfold/pinfold.sock";
/// While this exists the daemon counts as installed, even with its socket down.
const ENABLED_UNIT: &str = "/etc/systemd/system/sockets.target.wants/pinfold.socket";
const SYSTEM_STATE: &str = "/var/lib/pinfold";
const SYSTEM_POLICY: &str = "/etc/pinfold/policy.toml";

fn named(variable: &str) -> Option<PathBuf> {
    env::var_os(variable)
        .filter(|value| !value.is_empty())
        .map(Into::into)
}

/// Pinfold's folder in one of the XDG base folders.
fn own_folder(variable: &str, in_home: &str) -> Option<PathBuf> {
    let home = || {
        named("HOME").or_else(|| {
            Some(
                accounts::account(rustix::process::getuid().as_raw())?
                    .home
                    .clone(),
            )
        })
    };
    Some(
        named(variable)
            .filter(|path| path.is_absolute())
            .or_else(|| Some(home()?.join(in_home)))?
            .join("pinfold"),
    )
}

fn user_socket() -> Option<PathBuf> {
    Some(named("XDG_RUNTIME_DIR")?.join("pinfold/pinfold.sock"))
}

/// Whether something is there, or may be: a file that cannot be looked at is not skipped.
fn is_present(path: impl AsRef<Path>) -> bool {
    !path
        .as_ref()
        .symlink_metadata()
        .is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
}

/// The socket of the daemon that must be used, if there is one.
pub fn daemon_socket() -> Option<PathBuf> {
    let system =
        || (is_present(SYSTEM_SOCKET) || is_present(ENABLED_UNIT)).then(|| SYSTEM_SOCKET.into());
    named("PINFOLD_SOCKET")
        .or_else(system)
        .or_else(|| user_socket().filter(|path| path.exists()))
}

/// Where `pinfold serve` listens unless told.
pub fn default_socket() -> Result<PathBuf> {
    let usual = || {
        if accounts::is_root() {
            Some(SYSTEM_SOCKET.into())
        } else {
            user_socket()
        }
    };
    named("PINFOLD_SOCKET")
        .or_else(usual)
        .context("XDG_RUNTIME_DIR is not set, so name the socket with --socket")
}

pub fn home(state: Option<PathBuf>, policy: Option<PathBuf>) -> Result<Home> {
    let usual = || {
        if accounts::is_root() {
            Some(SYSTEM_STATE.into())
        } else {
            own_folder("XDG_STATE_HOME", ".local/state")
        }
    };
    let state = state
        .or_else(|| named("PINFOLD_STATE_DIR"))
        .or_else(usual)
        .context("you have no home folder, so set PINFOLD_STATE_DIR")?;
    let system = || is_present(SYSTEM_POLICY).then(|| SYSTEM_POLICY.into());
    let own = || {
        Some(own_folder("XDG_CONFIG_HOME", ".config")?.join("policy.toml"))
            .filter(|file| file.is_symlink() || file.exists())
    };
    Ok(Home {
        state,
        policy: policy.or_else(system).or_else(own),
    })
}

/// Does `work` over a connection to the supervisor. The process must still have one thread.
pub fn over_socket<T>(
    policy: Option<PathBuf>,
    lifetime: Lifetime,
    work: impl FnOnce(UnixStream) -> Result<T>,
) -> Result<T> {
    if let Some(path) = daemon_socket() {
        let name = OsText::from(&path);
        ensure!(
            policy.is_none(),
            "--policy is the supervisor's to choose, and the daemon at {name} has its own"
        );
        return work(UnixStream::connect(&path).with_context(|| format!("cannot reach the daemon at {name}; start it with `pinfold serve` or `systemctl start pinfold.socket`"))?);
    }
    ensure!(
        !Path::new(CELL_FILES).exists(),
        "this is already inside a cell, and cells do not nest; run the program directly"
    );
    let (socket, embedded) = Embedded::start(home(None, policy)?, lifetime)?;
    let done = work(socket);
    let finished = embedded.finish();
    done.and_then(|done| finished.map(|()| done))
}

pub fn with_client<T>(
    policy: Option<PathBuf>,
    work: impl FnOnce(&mut Client) -> Result<T>,
) -> Result<T> {
    over_socket(policy, Lifetime::OneCall, |socket| {
        work(&mut Client::over(socket))
    })
}

/// The worktree for a call, which has none if it names a space.
pub fn worktree(space: Option<&str>, named: Option<PathBuf>) -> Result<Option<OsText>> {
    Ok(match (space, named) {
        (Some(_), _) => None,
        (None, Some(path)) => Some(std::path::absolute(path)?.into()),
        (None, None) => Some(default_worktree()?.into()),
    })
}

/// The enclosing git checkout, or else the current folder.
pub fn default_worktree() -> Result<PathBuf> {
    let cwd = env::current_dir().context("cannot find the current folder")?;
    Ok(cwd
        .ancestors()
        .find(|folder| folder.join(".git").exists())
        .unwrap_or(&cwd)
        .into())
}
