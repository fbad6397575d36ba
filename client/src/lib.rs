//! The `pinfold` command. Under another `argv[0]` the same binary is one of Pinfold's own processes.

mod approvals;
mod audit;
mod cli;
mod doctor;
mod held;
mod link;
mod mcp;
mod output;
mod policy;
mod posture;
mod prove;
mod run;
mod serve;
mod space;

use std::os::unix::ffi::OsStrExt;

use clap::Parser;

/// The exit status when Pinfold itself fails or refuses.
const FAILED: u8 = 125;

/// Returns the exit status.
pub fn main() -> u8 {
    let name = std::env::args_os().next().unwrap_or_default();
    if name.as_bytes() == pinfold_shim::BROKER.to_bytes() {
        return pinfold_shim::main().map_or_else(|status| status, pinfold_broker::serve);
    } else if name.as_bytes() == pinfold_protocol::held::NAME.to_bytes() {
        return pinfold_broker::serve_owner(pinfold_shim::become_user);
    }
    let error = match cli::Command::try_parse().map(cli::Command::execute) {
        Ok(Ok(status)) => return status,
        Ok(Err(error)) => error,
        Err(usage) => {
            _ = usage.print();
            return if usage.use_stderr() { FAILED } else { 0 };
        }
    };
    if error.is::<output::Closed>() {
        return 128 + nix::sys::signal::Signal::SIGPIPE as u8;
    }
    output::remark(format_args!("{error:#}"));
    FAILED
}
