//! The closed set of messages between the supervisor and a cell's broker.
//!
//! Orders have a socket of their own. On the other, the broker sends reports, and reads the reply to
//! each that is a [`Request`].

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use pinfold_policy::{Denial, OsText, Posture};
use rustix::fs::Statx;
use serde::{Deserialize, Serialize};

use crate::shim::{Start, Tag};

/// The longest report. The lists in them are cut to fit.
pub const MAX_REPORT: usize = 256 << 10;

/// Which file this is: its device, its inode, and the birth time that tells it from a later one with that number.
pub type FileId = (u64, u64, i64);

pub fn file_id(stat: &Statx) -> FileId {
    let device = rustix::fs::makedev(stat.stx_dev_major, stat.stx_dev_minor);
    let born = stat
        .stx_btime
        .tv_sec
        .wrapping_mul(1_000_000_000)
        .wrapping_add(stat.stx_btime.tv_nsec.into());
    (device, stat.stx_ino, born)
}

/// In a user's folder of held copies, the name of one worktree's.
pub fn held_folder(worktree: &OsText) -> String {
    pinfold_policy::digest(worktree.as_bytes())[..32].into()
}

/// In a user's folder of held copies: the file whose locks all that user's brokers share.
pub const LOCK_FILE: &str = "lock";

/// In a worktree's folder: it has a file for each held copy, and nothing else.
pub const HELD_RECORDS: &str = "records";

/// Each is answered by [`Report::Done`], and the next waits for that.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// A run is about to start, under this posture if it is a new one. The cell is to show the held copies as they are now.
    Prepare(Option<Arc<Posture>>),
    /// A run has ended. What it left is to be judged and reported.
    Settle(Tag),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// The first: the process id of the shim, which is the supervisor's child.
    Forked(i32),
    Denied(Option<Tag>, Denial),
    Program(Option<Tag>, Program),
    /// From now until it says otherwise, the broker needs both orders for each run.
    Busy,
    Done {
        is_busy: bool,
    },
    Failed(String),
    Request(Request),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Program {
    pub pid: i32,
    /// The nearest ancestor that started a program too.
    pub parent: Option<i32>,
    pub program: String,
    pub argv: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Comes with a held copy and the file in the cell that it is to cover.
    Show,
    /// Comes with the mount that `Show` made.
    Hide,
    /// Whether the space's runs made this file.
    IsMade(FileId),
    /// Each file, and whether it now counts as made.
    SetMade(Vec<(FileId, bool)>),
    /// Whether the gateway listens at an address.
    Address(SocketAddr),
    /// The gateway's next connection from this port is this run's.
    Expect(u16, Tag),
    StartOf(Tag),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Yes,
    No,
    /// The gateway does not listen there, but gave the address out for this name.
    Name(String),
    Start(Arc<Start>),
}

/// What the broker's process holds once it is confined and has forked the shim.
pub struct Handover {
    pub posture: Posture,
    pub shim: i32,
    pub listener: OwnedFd,
    pub orders: OwnedFd,
    pub reports: OwnedFd,
    /// The user's folder of held copies, on a mount of the cell's that no path leads to.
    pub held: OwnedFd,
    pub host: HostHandles,
}

/// Taken before the process left the host's namespaces.
pub struct HostHandles {
    pub root: OwnedFd,
    /// Trapped threads have the ids of this `/proc`.
    pub proc: OwnedFd,
    /// A socket for diagnostics of the host's network, if the cell has another.
    pub network: Option<OwnedFd>,
}
