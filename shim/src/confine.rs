//! Confinement, as one ordered list of steps. Any step that fails keeps every tool from starting.

use std::fs::File;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use pinfold_policy::posture::Network;
use rustix::process::{self, DumpableBehavior, Resource, Rlimit, Signal};

use crate::{filter, guards, mounts, network, privileges, ruleset, seeds, sys};
use pinfold_protocol::shim::Plan;
use pinfold_protocol::syscalls::Keys;

pub struct Cell {
    pub keys: Keys,
    pub null: OwnedFd,
    pub for_supervisor: Vec<OwnedFd>,
}

/// What can be done before the plan is known. It lets go of what the supervisor's parent passed down.
pub fn detach(isolated: bool) -> Result<()> {
    sys::close_from(3).context("closing inherited descriptors")?;
    sys::default_signals();
    process::umask(rustix::fs::Mode::empty());
    rustix::thread::set_name(crate::NAME)?;
    unshare(CloneFlags::CLONE_NEWIPC).context("making the IPC namespace")?;
    if isolated { network::isolate() } else { Ok(()) }
}

pub fn confine(plan: &Plan, isolated: bool) -> Result<Cell> {
    let posture = &plan.posture;
    let hard = process::getrlimit(Resource::Nofile).maximum;

    unshare(CloneFlags::CLONE_NEWNS).context("making the mount namespace")?;

    // From here on, paths are opened with the caller's rights alone.
    privileges::become_caller(&posture.user).context("taking the caller's identity")?;
    // A change of identity resets both, so they follow it. Tools cannot trace an undumpable shim.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    process::set_parent_process_death_signal(Some(Signal::KILL))?;

    if posture.network != Network::Host && !isolated {
        network::isolate()?;
    }
    let sockets = network::listen(plan)?;
    let (pins, agent) = mounts::build(plan)?;
    let vanished = guards::apply(&posture.guards, &pins)?;
    if let Some(guard) = vanished.first() {
        anyhow::bail!(
            "{} went away while the cell was being made; try again",
            guard.path
        );
    }
    process::chdir("/")?;
    let null = File::options()
        .read(true)
        .write(true)
        .open("/dev/null")
        .context("opening /dev/null")?;
    process::setrlimit(
        Resource::Nofile,
        Rlimit {
            current: plan.open_files,
            maximum: hard,
        },
    )?;

    // Landlock forbids mounting, and both it and seccomp need "no new privileges" first.
    privileges::drop_all().context("dropping capabilities")?;
    ruleset::restrict(&posture.landlock).context("applying Landlock")?;
    // With no more rights than a tool, which may have left links in these folders.
    seeds::sow(&posture.seeds)?;
    // Last, because the supervisor answers trapped calls only once it holds the listener.
    let keys = Keys::random()?;
    let listener = filter::install(posture.seccomp, keys)?;
    Ok(Cell {
        keys,
        null: null.into(),
        for_supervisor: [listener, pins.0]
            .into_iter()
            .chain(agent)
            .chain(sockets)
            .collect(),
    })
}
