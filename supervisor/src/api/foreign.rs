//! Closing descriptors that a caller sent.
//!
//! The last close of a socket can linger for as long as its maker chose, which would stop the one
//! thread that takes calls. The kernel does not linger for a thread that is exiting.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::mpsc;

use nix::sched::{CloneFlags, unshare};
use parking_lot::Mutex;
use pinfold_protocol::wire::Inbox;
use rustix::net::Shutdown;

/// What waits to be dropped, as no thread could be had when it came.
static PENDING: Mutex<Vec<Box<dyn Send>>> = Mutex::new(Vec::new());

/// Drops `held` while another thread has a copy of every descriptor, and lets that thread exit.
pub fn close(held: impl Send + 'static) {
    let ((tell_copied, copied), (_dropped, hear_dropped)) =
        (mpsc::channel(), mpsc::channel::<()>());
    let mut pending = PENDING.lock();
    pending.push(Box::new(held));
    _ = std::thread::Builder::new()
        .stack_size(64 << 10)
        .spawn(move || {
            _ = tell_copied.send(unshare(CloneFlags::CLONE_FILES));
            _ = hear_dropped.recv();
        });
    if copied.recv() == Ok(Ok(())) {
        pending.clear();
    }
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
