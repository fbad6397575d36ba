//! Opening files for a tool.
//!
//! `O_CREAT` on something that exists leaves no trace, so the sentry could not tell it from a call
//! that was raced into making a protected name. For the common cases the warden makes the call.

use std::os::fd::OwnedFd;

use pinfold_protocol::syscalls::At;
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;

use super::Warden;
use super::paths::{Place, own_descriptor};
use super::tool::Tool;
use crate::sys::Answer;

/// Keeps a lease, or a FIFO that was swapped in, from holding the warden.
pub const CAREFULLY: OFlags = OFlags::NONBLOCK
    .union(OFlags::NOCTTY)
    .union(OFlags::CLOEXEC);

impl Answer {
    pub(super) fn opened(fd: Result<OwnedFd, Errno>, flags: OFlags) -> Self {
        match fd {
            Ok(fd) => Self::Descriptor {
                fd,
                close_on_exec: flags.contains(OFlags::CLOEXEC),
            },
            Err(errno) => Self::Return(Err(errno)),
        }
    }
}

fn kind_of(fd: &OwnedFd) -> Option<FileType> {
    Some(FileType::from_raw_mode(rustix::fs::fstat(fd).ok()?.st_mode))
}

/// Takes back the flags that were added for care.
fn as_asked(fd: OwnedFd, flags: OFlags) -> Result<OwnedFd, Errno> {
    rustix::fs::fcntl_setfl(&fd, flags).map(|()| fd)
}

/// The descriptor that a name such as `/dev/stderr` stands for.
fn descriptor_named(path: &[u8]) -> Option<i32> {
    match str::from_utf8(path).ok()? {
        "/dev/stdout" => Some(1),
        "/dev/stderr" => Some(2),
        path => path
            .strip_prefix("/dev/fd/")
            .or(path.strip_prefix("/proc/self/fd/"))?
            .parse()
            .ok(),
    }
}

impl Warden {
    /// Opens or makes the file at `place`, with the mode that the call gave and the tool's umask.
    pub(super) fn open_for(
        &self,
        tool: &Tool,
        at: At,
        place: &Place,
        flags: OFlags,
    ) -> Result<OwnedFd, Errno> {
        // This thread has a umask of its own.
        let own = rustix::process::umask(tool.umask().ok_or(Errno::SRCH)?);
        let mode = Mode::from_raw_mode(tool.call.args[at.1 + 2] as u32 & 0o7777);
        let careful = flags | CAREFULLY | OFlags::NOFOLLOW;
        let fd = self
            .still_waits(tool)
            .and_then(|()| rustix::fs::openat(&place.folder, &place.name, careful, mode));
        rustix::process::umask(own);
        as_asked(fd?, flags)
    }

    /// Opens a regular file that exists, or `/dev/null`.
    pub(super) fn reopen(&self, tool: &Tool, place: &Place, flags: OFlags) -> Option<OwnedFd> {
        let is_plain =
            |kind: FileType| kind == FileType::RegularFile || place.path.as_os_str() == "/dev/null";
        if !place.kind().is_some_and(is_plain) || place.path.starts_with("/proc") {
            return None;
        }
        self.still_waits(tool).ok()?;
        let fd = place
            .open(flags.difference(OFlags::CREATE) | CAREFULLY)
            .ok()?;
        kind_of(&fd)
            .is_some_and(is_plain)
            .then(|| as_asked(fd, flags).ok())?
    }

    /// Opens a descriptor's name for writing, if the tool can write to that descriptor already.
    pub(super) fn reopen_descriptor(&self, tool: &Tool, at: At, flags: OFlags) -> Option<OwnedFd> {
        let number = descriptor_named(&tool.string(tool.call.args[at.1]).ok()?)?;
        let held = tool.copy_of(number).ok()?;
        let access = rustix::fs::fcntl_getfl(&held).ok()? & OFlags::ACCMODE;
        if flags & (OFlags::ACCMODE | OFlags::EXCL | OFlags::NOFOLLOW) != OFlags::WRONLY
            || ![OFlags::WRONLY, OFlags::RDWR].contains(&access)
        {
            return None;
        }
        self.still_waits(tool).ok()?;
        match kind_of(&held)? {
            // What a device opens to can depend on who opens it.
            FileType::CharacterDevice => Some(held),
            FileType::RegularFile | FileType::Fifo => {
                let careful = flags.difference(OFlags::CREATE) | CAREFULLY;
                let fd = rustix::fs::open(own_descriptor(&held), careful, Mode::empty());
                as_asked(fd.ok()?, flags).ok()
            }
            _ => None,
        }
    }

    /// If so, what was read under the thread's id was that thread's.
    pub(super) fn still_waits(&self, tool: &Tool) -> Result<(), Errno> {
        self.listener
            .is_waiting(&tool.call)
            .then_some(())
            .ok_or(Errno::SRCH)
    }
}
