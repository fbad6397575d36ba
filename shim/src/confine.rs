//! Confinement, as one ordered list of steps. Any step that fails keeps every tool from starting.
//!
//! One process builds the cell and forks the shim, and then stays on as the broker.

use std::fs::File;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use pinfold_policy::posture::Network;
use pinfold_protocol::broker::HostHandles;
use pinfold_protocol::shim::Plan;
use pinfold_protocol::syscalls::Keys;
use rustix::process::{self, DumpableBehavior, Resource, Rlimit, Signal};

use crate::mounts::open_exact;
use crate::{filter, guards, mounts, network, privileges, ruleset, seeds, sys};

/// What the two processes share out between them.
pub struct Built {
    pub held: OwnedFd,
    /// The agent's socket and the gateway's.
    pub sockets: Vec<OwnedFd>,
}

pub struct Confined {
    pub keys: Keys,
    pub null: OwnedFd,
    pub listener: OwnedFd,
    /// The cell's `/proc`, for the supervisor to put in place.
    pub proc: OwnedFd,
}

/// What can be done before the plan is known. It lets go of what the supervisor's parent passed down.
pub fn detach(isolated: bool) -> Result<HostHandles> {
    sys::close_from(3).context("closing inherited descriptors")?;
    sys::default_signals();
    process::umask(rustix::fs::Mode::empty());
    rustix::thread::set_name(crate::BROKER)?;
    unshare(CloneFlags::CLONE_NEWIPC).context("making the IPC namespace")?;
    let network = if isolated { network::isolate()? } else { None };
    Ok(HostHandles {
        root: open_exact("/")?,
        proc: open_exact("/proc")?,
        network,
    })
}

/// The steps before the fork. `held` is the user's folder of held copies, as a detached mount.
pub fn build(plan: &Plan, host: &mut HostHandles, isolated: bool, held: OwnedFd) -> Result<Built> {
    let posture = &plan.posture;
    unshare(CloneFlags::CLONE_NEWNS).context("making the mount namespace")?;

    // From here on, paths are opened with the caller's rights alone.
    privileges::become_caller(&posture.user).context("taking the caller's identity")?;
    // A change of identity resets both, so they follow it. Tools cannot trace what is undumpable.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    process::set_parent_process_death_signal(Some(Signal::KILL))?;

    if posture.network != Network::Host && !isolated {
        host.network = network::isolate()?;
    }
    let listeners = network::listen(plan)?;
    let agent = mounts::build(plan, &held)?;
    if let Some(guard) = guards::apply(&posture.guards)?.first() {
        anyhow::bail!(
            "{} went away while the cell was being made; try again",
            guard.path
        );
    }
    process::chdir("/")?;

    // Landlock forbids mounting, and both it and seccomp need "no new privileges" first.
    privileges::seal().context("dropping capabilities")?;
    // The tools' rules nest inside these, so the broker can read and trace tools, and nothing else.
    ruleset::restrict_broker(&posture.landlock, &held, &host.proc).context("applying Landlock")?;
    Ok(Built {
        held,
        sockets: agent.into_iter().chain(listeners).collect(),
    })
}

/// The steps after the fork, in the first process of the cell's namespace.
pub fn confine_shim(plan: &Plan) -> Result<Confined> {
    let posture = &plan.posture;
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    process::setsid()?;
    sys::rename_process(crate::SHIM)?;
    // Only a process of the namespace can make it.
    let proc = mounts::new_proc()?;
    let null = File::options()
        .read(true)
        .write(true)
        .open("/dev/null")
        .context("opening /dev/null")?;
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    process::setrlimit(
        Resource::Nofile,
        Rlimit {
            current: plan.open_files,
            maximum,
        },
    )?;

    privileges::keep_only(rustix::thread::CapabilitySet::empty())
        .context("dropping capabilities")?;
    // Before the tools' rules, under which only the broker writes to these folders.
    seeds::sow(&posture.seeds)?;
    ruleset::restrict_tools(&posture.landlock).context("applying Landlock")?;
    // Last, because the broker answers trapped calls only once it holds the listener.
    let keys = Keys::random()?;
    let listener = filter::install(posture.seccomp, keys)?;
    Ok(Confined {
        keys,
        null: null.into(),
        listener,
        proc,
    })
}
