//! Process 1 of a cell. It turns a posture into a confined process, then starts runs in it.
//!
//! The shim is freshly executed, has one thread, and talks to the supervisor on its standard
//! input. When that socket closes it exits, and the kernel ends every process in the cell.

mod confine;
mod filter;
pub mod guards;
mod launch;
mod mounts;
mod network;
mod pins;
mod privileges;
mod ruleset;
mod runs;
mod seeds;
#[allow(unsafe_code)]
pub mod sys;
mod terminal;

use std::os::fd::AsFd;

pub use filter::try_filter;
pub use mounts::try_proc;
use pinfold_protocol::wire::Inbox;
pub use pins::Pins;
pub use ruleset::usable_abi;

use pinfold_protocol::shim::{MAX_ORDER, Notice, Plan};

/// The `argv[0]` under which the `pinfold` binary is the shim.
pub const NAME: &std::ffi::CStr = c"pinfold-shim";

/// As its argument, has it make a network namespace while it waits for its plan.
pub const ISOLATED: &std::ffi::CStr = c"isolated";

pub fn main() -> u8 {
    match serve() {
        Ok(()) => 0,
        Err(error) => {
            _ = pinfold_protocol::wire::send(
                rustix::stdio::stdin(),
                &Notice::Broken(format!("{error:#}")),
                &[],
            );
            1
        }
    }
}

fn serve() -> anyhow::Result<()> {
    let control = rustix::stdio::stdin();
    anyhow::ensure!(
        std::process::id() == 1,
        "the shim must be process 1 of a new namespace"
    );
    let isolated = std::env::args_os().len() > 1;
    confine::detach(isolated)?;
    let mut inbox = Inbox::new(MAX_ORDER);
    let plan: Plan = inbox.receive(control)?;
    let cell = confine::confine(&plan, isolated)?;
    let handed: Vec<_> = cell.for_supervisor.iter().map(AsFd::as_fd).collect();
    pinfold_protocol::wire::send(control, &Notice::Ready, &handed)?;
    drop(cell.for_supervisor);
    let launcher = launch::Launcher {
        keys: cell.keys,
        null: cell.null,
        helpers: plan.posture.landlock.executable,
    };
    runs::serve(control, inbox, launcher)
}
