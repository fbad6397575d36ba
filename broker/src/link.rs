//! The broker's side of its socket to the supervisor.

use std::fmt::Display;
use std::os::fd::{BorrowedFd, OwnedFd};

use parking_lot::Mutex;
use pinfold_policy::Denial;
use pinfold_protocol::broker::{Reply, Report, Request};
use pinfold_protocol::shim::{MAX_ORDER, Tag};
use pinfold_protocol::wire::{self, Inbox};

/// A path can be longer than any call takes, when it is made a step at a time.
const LONGEST_TEXT: usize = 16 << 10;

pub struct Link {
    socket: OwnedFd,
    /// Whether the supervisor takes the broker for busy. It is held for a whole message.
    is_busy: Mutex<bool>,
    /// Held from a request to its reply.
    replies: Mutex<Inbox>,
}

impl Link {
    pub fn new(socket: OwnedFd) -> Self {
        Self {
            socket,
            is_busy: Mutex::new(false),
            replies: Mutex::new(Inbox::new(MAX_ORDER)),
        }
    }

    /// Nothing may happen in a cell that cannot be recorded, so a failure ends the process.
    fn write(&self, report: &Report, fds: &[BorrowedFd]) {
        if wire::send(&self.socket, report, fds).is_err() {
            std::process::exit(1);
        }
    }

    pub fn send(&self, report: &Report) {
        let _turn = self.is_busy.lock();
        self.write(report, &[]);
    }

    pub fn deny(&self, tag: Option<Tag>, mut denial: Denial) {
        for text in [&mut denial.target, &mut denial.hint] {
            text.truncate(text.floor_char_boundary(LONGEST_TEXT));
        }
        self.send(&Report::Denied(tag, denial));
    }

    /// Call it after leaving work for a run's end, and before answering the tool.
    pub fn busy(&self) {
        let mut is_busy = self.is_busy.lock();
        if !std::mem::replace(&mut *is_busy, true) {
            self.write(&Report::Busy, &[]);
        }
    }

    pub fn done(&self, is_still_busy: impl FnOnce() -> bool) {
        let mut is_busy = self.is_busy.lock();
        *is_busy = is_still_busy();
        self.write(&Report::Done { is_busy: *is_busy }, &[]);
    }

    pub fn ask(&self, request: Request, fds: &[BorrowedFd]) -> Reply {
        let mut replies = self.replies.lock();
        let turn = self.is_busy.lock();
        self.write(&Report::Request(request), fds);
        drop(turn);
        replies
            .receive(&self.socket)
            .unwrap_or_else(|_| std::process::exit(1))
    }

    pub fn agrees(&self, request: Request, fds: &[BorrowedFd]) -> bool {
        matches!(self.ask(request, fds), Reply::Yes)
    }

    /// Ends the process, and so the cell. It takes no lock, as the thread that failed may hold one.
    pub fn fail(&self, why: impl Display) -> ! {
        self.write(&Report::Failed(why.to_string()), &[]);
        std::process::exit(1)
    }
}
