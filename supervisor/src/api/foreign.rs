//! Closing descriptors that a caller sent.
//!
//! The last close of a socket can linger for as long as its maker chose, which would stop the one
//! thread that takes calls. The kernel does not linger for a thread that is exiting.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::mpsc;

use nix::sched::{CloneFlags, unshare};
use pinfold_wire::Inbox;
use rustix::net::Shutdown;

/// Drops `held` while another thread has a copy of every descriptor, and lets that thread exit.
pub fn close<T>(held: T) {
    let ((tell_copied, copied), (dropped, hear_dropped)) =
        (mpsc::channel::<()>(), mpsc::channel::<()>());
    _ = std::thread::Builder::new().stack_size(64 << 10).spawn(move || {
        _ = unshare(CloneFlags::CLONE_FILES);
        drop(tell_copied);
        _ = hear_dropped.recv();
    });
    _ = copied.recv();
    drop((held, dropped));
}

pub fn close_all(descriptors: Vec<OwnedFd>) {
    if !descriptors.is_empty() {
        close(descriptors);
    }
}

/// Empties a connection that will be read no more, so that closing it closes nothing else.
pub fn drain(socket: impl AsFd) {
    _ = rustix::net::shutdown(&socket, Shutdown::Read);
    let mut inbox = Inbox::new(0);
    while rustix::io::ioctl_fionread(&socket).is_ok_and(|waiting| waiting > 0) {
        let filled = inbox.fill(&socket);
        close_all(inbox.sift());
        if filled.is_ok_and(|(bytes, _)| bytes == 0) {
            break;
        }
        inbox = Inbox::new(0);
    }
}
