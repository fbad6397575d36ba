//! `pinfold doctor`: tries each thing that a cell needs, and says how to get what is missing.

use std::process::Command;

use anyhow::{Result, bail};
use nix::sched::{CloneFlags, unshare};
use pinfold_client::protocol::{Hello, Run};
use pinfold_policy::Mode;
use pinfold_supervisor::accounts;
use serde::Serialize;

use crate::{link, output};

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  pinfold doctor --json\n\nExits with 1 if no tool can run on this host."
)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Warn,
    Fail,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    status: Status,
    found: String,
    fix: Option<String>,
}

/// `lack` is how bad a failure is.
fn check(name: &'static str, found: Result<String>, lack: Status, fix: &str) -> Check {
    match found {
        Ok(found) => Check {
            name,
            status: Status::Ok,
            found,
            fix: None,
        },
        Err(error) => Check {
            name,
            status: lack,
            found: format!("{error:#}"),
            fix: Some(fix.into()),
        },
    }
}

impl Args {
    pub fn execute(self) -> Result<u8> {
        let daemon = link::daemon_socket();
        // With a daemon, this process's own rights matter only to the embedded path.
        let own = if daemon.is_some() {
            Status::Warn
        } else {
            Status::Fail
        };
        let namespaces = probe(Probe::Namespaces, "this user can make them");
        let can_mount = namespaces.is_ok();
        let mut checks = vec![
            landlock(),
            check("namespaces", namespaces, own, namespace_fix()),
        ];
        if can_mount {
            let fix = "Part of the host's /proc is masked, as in a container. Start the container with --security-opt systempaths=unconfined, or procMount: Unmasked in Kubernetes.";
            checks.push(check(
                "proc",
                probe(Probe::Proc, "a cell can mount its own"),
                own,
                fix,
            ));
        }
        let fix = "Another seccomp listener is installed above this process, as by WSL2's mirrored networking or a container runtime, or the kernel is older than 5.19. Start Pinfold outside that runtime; on WSL2, use NAT networking.";
        checks.push(check(
            "seccomp",
            probe(Probe::Seccomp, "a listener can be installed"),
            own,
            fix,
        ));
        let fix = "Runs that ask for a limit are refused. Use the system daemon, or `systemd-run --user --scope -p Delegate=yes pinfold ...`.";
        if daemon.is_none() {
            checks.push(check("cgroups", controllers(), Status::Warn, fix));
        }
        checks.push(check(
            "cell",
            try_cell(),
            Status::Fail,
            "Mend what is named here and above.",
        ));

        if self.json {
            output::json(&checks)?;
        } else {
            let rows = checks.iter().flat_map(|check| {
                let status = format!("{:?}", check.status).to_lowercase();
                [[status, check.name.into(), check.found.clone()]]
                    .into_iter()
                    .chain(
                        check
                            .fix
                            .as_ref()
                            .map(|fix| [String::new(), String::new(), format!("Fix: {fix}")]),
                    )
            });
            output::table(rows)?;
        }
        Ok(u8::from(
            checks.iter().any(|check| check.status == Status::Fail),
        ))
    }
}

fn landlock() -> Check {
    let (abi, kernel) = (
        pinfold_shim::usable_abi(),
        rustix::system::uname()
            .release()
            .to_string_lossy()
            .into_owned(),
    );
    let (status, fix) = match abi {
        0 => (
            Status::Fail,
            Some(
                "Use Linux 5.19 or later, with `landlock` in the lsm= list of its command line. In a container, allow the landlock_* system calls.",
            ),
        ),
        1 => (Status::Fail, Some("Use Linux 5.19 or later.")),
        2..9 => (
            Status::Warn,
            Some(
                "Every guarantee holds, but the supervisor checks each connection, and Unix datagram sockets are refused. Linux 7.1 does that in the kernel.",
            ),
        ),
        _ => (Status::Ok, None),
    };
    Check {
        name: "landlock",
        status,
        found: format!("ABI {abi} on Linux {kernel}"),
        fix: fix.map(Into::into),
    }
}

fn namespace_fix() -> &'static str {
    let is = |setting: &str, value: &str| {
        std::fs::read_to_string(format!("/proc/sys/{setting}"))
            .is_ok_and(|text| text.trim() == value)
    };
    if accounts::is_root() {
        "Root lacks CAP_SYS_ADMIN here, or a seccomp profile forbids namespaces. In a container, add the capabilities SYS_ADMIN, SYS_PTRACE and NET_ADMIN, or run Pinfold as another user."
    } else if is("kernel/apparmor_restrict_unprivileged_userns", "1") {
        "AppArmor restricts user namespaces. Install Pinfold's Debian package, which brings the daemon and an AppArmor profile."
    } else if is("user/max_user_namespaces", "0") {
        "User namespaces are turned off. Use the system daemon, or `sysctl user.max_user_namespaces=15000`."
    } else if is("kernel/unprivileged_userns_clone", "0") {
        "User namespaces are for root only. Use the system daemon, or `sysctl kernel.unprivileged_userns_clone=1`."
    } else {
        "User namespaces are restricted, most likely by a container's seccomp profile. Use the system daemon, or allow unshare, clone and mount there."
    }
}

fn controllers() -> Result<String> {
    match pinfold_supervisor::controllers()[..] {
        [_, _, _] => Ok("memory, pids and cpu can be limited".into()),
        [] => bail!("no controller can be used"),
        ref some => bail!("only these controllers can be used: {}", some.join(", ")),
    }
}

/// The real thing, through whichever supervisor a run would use.
fn try_cell() -> Result<String> {
    let worktree = tempfile::tempdir()?;
    link::with_client(None, |client| {
        let version = client.call(&Hello {})?.version;
        let argv = vec!["/proc/self/exe".into(), "--version".into()];
        let done = client.call(&Run {
            worktree: Some(worktree.path().into()),
            mode: Some(Mode::Plan),
            argv,
            ..Run::default()
        })?;
        anyhow::ensure!(
            done.report.status() == 0,
            "a tool failed in it: {}",
            done.report.error.unwrap_or(done.stderr.to_string())
        );
        Ok(
            link::daemon_socket().map_or("a tool ran, embedded".into(), |socket| {
                format!(
                    "a tool ran, through the daemon {version} at {}",
                    socket.display()
                )
            }),
        )
    })
}

/// Each changes its process for good, so it has one of its own.
#[derive(Debug, Clone, Copy, clap::ValueEnum)]
enum Probe {
    Namespaces,
    Proc,
    Seccomp,
}

fn probe(probe: Probe, success: &str) -> Result<String> {
    let output = Command::new("/proc/self/exe")
        .args(["probe", &format!("{probe:?}").to_lowercase()])
        .output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    anyhow::ensure!(
        output.status.success(),
        "{}",
        said.trim().trim_start_matches("pinfold: ")
    );
    Ok(success.into())
}

#[derive(clap::Args)]
pub struct ProbeArgs {
    probe: Probe,
}

impl ProbeArgs {
    pub fn execute(self) -> Result<()> {
        let enter = |more: CloneFlags| {
            if !accounts::is_root() {
                accounts::enter_user_namespace(&accounts::own_identity()?)?;
            }
            anyhow::Ok(unshare(CloneFlags::CLONE_NEWNS | more)?)
        };
        match self.probe {
            Probe::Namespaces => enter(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWPID),
            Probe::Seccomp => pinfold_shim::try_filter(),
            Probe::Proc if std::process::id() == 1 => pinfold_shim::new_proc().map(drop),
            Probe::Proc => {
                enter(CloneFlags::CLONE_NEWPID)?;
                if !accounts::is_root() {
                    accounts::pass_on_capabilities()?;
                }
                probe(Probe::Proc, "").map(drop)
            }
        }
    }
}
