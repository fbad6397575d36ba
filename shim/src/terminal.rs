//! Runs on a terminal.
//!
//! The kernel ignores Ctrl-Z for a process group whose parent is in another session. So a small
//! leader owns the session, as a shell would, and mirrors the tool's stops and exit to the shim.

use std::io;
use std::os::fd::OwnedFd;

use nix::sys::signal::{SigSet, Signal, kill, killpg};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use pinfold_policy::OsText;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, InputModes, OptionalActions, Winsize};

use crate::sys::{self, Exec, Step};
use pinfold_protocol::shim::status_for;

pub struct Pty {
    pub master: OwnedFd,
    pub slave: OwnedFd,
}

pub fn open((rows, columns, plain): (u16, u16, bool)) -> io::Result<Pty> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
    termios::tcsetwinsize(
        &slave,
        Winsize {
            ws_row: rows,
            ws_col: columns,
            ws_xpixel: 0,
            ws_ypixel: 0,
        },
    )?;
    let mut modes = termios::tcgetattr(&slave)?;
    modes.input_modes |= InputModes::IUTF8;
    // This leaves echoing and editing to the caller, yet lets the tool turn them on and off.
    modes.local_modes.set(termios::LocalModes::EXTPROC, plain);
    modes.output_modes.set(termios::OutputModes::OPOST, !plain);
    termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;
    Ok(Pty { master, slave })
}

/// Starts the leader, which starts the tool.
pub fn lead(exec: &Exec, pty: &Pty, name: &OsText) -> io::Result<Pid> {
    sys::fork(exec.keys, exec.tag, &mut || {
        let started = take_terminal(pty)
            .map_err(|error| (Step::Other, error))
            .and_then(|()| exec.spawn());
        match started {
            Ok(tool) => mirror(tool, pty),
            Err((step, error)) => {
                let what = if step == Step::Folder {
                    " in its folder"
                } else {
                    ""
                };
                _ = rustix::io::write(
                    exec.stdio[2],
                    format!("pinfold: cannot run {name}{what}: {error}\n").as_bytes(),
                );
                if step == Step::Exec {
                    status_for(error.raw_os_error().unwrap_or(0))
                } else {
                    125
                }
            }
        }
    })
}

fn take_terminal(pty: &Pty) -> io::Result<()> {
    SigSet::all().thread_block()?;
    rustix::process::setsid()?;
    Ok(rustix::process::ioctl_tiocsctty(&pty.slave)?)
}

fn mirror(tool: Pid, pty: &Pty) -> i32 {
    // Holding the master or a pipe would hide their end from the other side.
    _ = rustix::stdio::dup2_stdin(&pty.slave);
    _ = sys::close_from(3);
    loop {
        match SigSet::all().wait() {
            Ok(Signal::SIGCHLD) | Err(_) => {}
            Ok(signal) => _ = killpg(tool, signal),
        }
        let ending = match waitpid(tool, Some(WaitPidFlag::WNOHANG | WaitPidFlag::WUNTRACED)) {
            Ok(WaitStatus::Stopped(..)) => {
                _ = kill(Pid::this(), Signal::SIGSTOP);
                continue;
            }
            Ok(WaitStatus::Exited(_, code)) => Ok(code),
            Ok(WaitStatus::Signaled(_, signal, _)) => Err(signal),
            Ok(_) => continue,
            Err(_) => Err(Signal::SIGKILL),
        };
        // The foreground group is hung up when its leader ends, and a background server may be in it.
        _ = termios::tcsetpgrp(rustix::stdio::stdin(), rustix::process::getpid());
        return ending.unwrap_or_else(|signal| {
            _ = kill(Pid::this(), signal).and_then(|()| SigSet::from(signal).thread_unblock());
            128 + signal as i32
        });
    }
}
