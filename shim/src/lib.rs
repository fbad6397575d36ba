//! Turns a posture into a cell, and starts runs in it.
//!
//! A freshly executed process reads its plan on standard input, builds the cell, and forks. The
//! parent becomes the broker. The child is the shim: process 1 of the cell, with one thread. When
//! its socket closes it exits, and the kernel ends every process in the cell.

mod confine;
mod filter;
pub mod guards;
mod launch;
mod mounts;
mod network;
mod privileges;
mod ruleset;
mod runs;
mod seeds;
#[allow(unsafe_code)]
pub mod sys;
mod terminal;

use std::ffi::CStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
pub use filter::try_filter;
pub use mounts::new_proc;
use pinfold_protocol::broker::{Handover, Report};
use pinfold_protocol::shim::{MAX_ORDER, Notice, Plan};
use pinfold_protocol::wire::{self, Inbox};
pub use privileges::become_user;
pub use ruleset::usable_abi;
use rustix::thread::CapabilitySet;

/// The `argv[0]` under which the `pinfold` binary builds a cell.
pub const BROKER: &CStr = c"pinfold-broker";
const SHIM: &CStr = c"pinfold-shim";

/// As its argument, has it make a network namespace while it waits for its plan.
pub const ISOLATED: &CStr = c"isolated";

/// Returns in both processes. The parent gets what a broker needs; the shim, when it is done, its exit status.
pub fn main() -> Result<Handover, u8> {
    match start() {
        Ok(handover) => handover.ok_or(0),
        Err(error) => {
            _ = wire::send(
                rustix::stdio::stdin(),
                &Notice::Broken(format!("{error:#}")),
                &[],
            );
            Err(1)
        }
    }
}

fn start() -> Result<Option<Handover>> {
    let isolated = std::env::args_os().len() > 1;
    let mut host = confine::detach(isolated)?;
    let mut inbox = Inbox::new(MAX_ORDER);
    let plan: Plan = inbox.receive(rustix::stdio::stdin())?;
    let fds = inbox.take_fds(3).and_then(|fds| fds.try_into().ok());
    let [held, orders, reports]: [OwnedFd; 3] =
        fds.context("the plan came without its descriptors")?;
    let confine::Built { held, sockets } = confine::build(&plan, &mut host, isolated, held)?;

    let (from_shim, to_broker) = UnixStream::pair()?;
    let Some(shim) =
        sys::fork_namespace().context("starting the first process of a new namespace")?
    else {
        drop((host, held, orders, reports, from_shim));
        return serve(plan, inbox, sockets, to_broker).map(|()| None);
    };
    drop((sockets, to_broker));
    wire::send(&reports, &Report::Forked(shim), &[])?;
    privileges::keep_only(CapabilitySet::SYS_PTRACE).context("dropping capabilities")?;
    // If the listener does not come, the shim has said why.
    let mut inbox = Inbox::new(64);
    let Some(listener) = inbox
        .receive(&from_shim)
        .ok()
        .and_then(|()| inbox.take_fds(1)?.pop())
    else {
        return Ok(None);
    };
    // The supervisor learns of the shim's end from its socket, so no copy of that may stay here.
    let null = std::fs::File::options()
        .read(true)
        .write(true)
        .open("/dev/null")?;
    for replace in [
        rustix::stdio::dup2_stdin,
        rustix::stdio::dup2_stdout,
        rustix::stdio::dup2_stderr,
    ] {
        replace(&null)?;
    }
    Ok(Some(Handover {
        posture: plan.posture,
        shim,
        listener,
        orders,
        reports,
        held,
        host,
    }))
}

fn serve(plan: Plan, inbox: Inbox, sockets: Vec<OwnedFd>, broker: UnixStream) -> Result<()> {
    let control = rustix::stdio::stdin();
    let confine::Confined {
        keys,
        null,
        listener,
        proc,
    } = confine::confine_shim(&plan)?;
    wire::send(&broker, &(), &[listener.as_fd()])?;
    let handed: Vec<_> = [&proc]
        .into_iter()
        .chain(&sockets)
        .map(AsFd::as_fd)
        .collect();
    wire::send(control, &Notice::Ready, &handed)?;
    drop((broker, listener, proc, sockets));
    let helpers = plan.posture.landlock.executable;
    runs::serve(
        control,
        inbox,
        launch::Launcher {
            keys,
            null,
            helpers,
        },
    )
}
