//! The signals that are meant for the tool.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::Result;
use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigSet, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

const CAUGHT: [Signal; 9] = [
    SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH, SIGTSTP, SIGCONT,
];

pub struct Signals {
    caught: SignalFd,
    pub interrupt: Option<Interrupt>,
}

/// How a Ctrl-C at the caller's terminal arrived.
#[derive(Clone, Copy)]
pub enum Interrupt {
    /// As a signal to the caller's whole job.
    Signalled,
    /// As a key, which only the cell's terminal made a signal of.
    Typed,
}

impl Interrupt {
    /// Dies as the tool did, since a shell goes on with its script or loop after a mere exit.
    pub fn pass_on(self) {
        if rustix::process::getsid(None) != Ok(rustix::process::getpid()) {
            _ = kill(
                if let Self::Typed = self {
                    Pid::from_raw(0)
                } else {
                    Pid::this()
                },
                SIGINT,
            );
        }
    }
}

/// As under `nohup`, where the tool would have inherited that.
fn is_ignored(signal: Signal) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal as i32 - 1) & 1 == 1)
}

impl Signals {
    pub fn catch() -> Result<Self> {
        let set = SigSet::from_iter(CAUGHT);
        set.thread_block()?;
        let caught = SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        Ok(Self {
            caught,
            interrupt: None,
        })
    }

    pub fn next(&mut self) -> Result<Option<Signal>> {
        let Some(caught) = self.caught.read_signal()? else {
            return Ok(None);
        };
        if (caught.ssi_signo, caught.ssi_code) == (SIGINT as u32, nix::libc::SI_KERNEL) {
            self.interrupt = Some(Interrupt::Signalled);
        }
        Ok(Some(Signal::try_from(caught.ssi_signo as i32)?).filter(|signal| !is_ignored(*signal)))
    }

    /// Returns once this process has been continued.
    pub fn stop(&self, whole_job: bool) -> Result<()> {
        let stop = SigSet::from(SIGTSTP);
        kill(
            if whole_job {
                Pid::from_raw(0)
            } else {
                Pid::this()
            },
            SIGTSTP,
        )?;
        Ok(stop.thread_unblock().and_then(|()| stop.thread_block())?)
    }
}

impl Drop for Signals {
    /// What is left to do may block on a slow reader, and must be open to Ctrl-C.
    fn drop(&mut self) {
        while let Ok(Some(_)) = self.caught.read_signal() {}
        _ = SigSet::from_iter(CAUGHT).thread_unblock();
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.caught.as_fd()
    }
}
