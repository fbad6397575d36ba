//! Starts without Rust's runtime set-up, which reads `/proc` to guard the stack and so is a
//! thirtieth of a warm call. The two steps of it that matter are done here.
#![no_main]

use std::os::fd::{AsRawFd, IntoRawFd};

use nix::sys::signal::{SigSet, Signal};
use rustix::fs::{Mode, OFlags};

#[allow(unsafe_code)]
// SAFETY: with `no_main`, nothing else has this name.
#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    // A broken pipe is to be an error, and no file may take a closed standard stream's number.
    _ = SigSet::from(Signal::SIGPIPE).thread_block();
    while let Ok(null) = rustix::fs::open("/dev/null", OFlags::RDWR, Mode::empty())
        && null.as_raw_fd() <= 2
    {
        _ = null.into_raw_fd();
    }
    std::process::exit(pinfold_command::main().into())
}
