//! The two calls that can shorten a file without Landlock's right to write it.
//!
//! Neither is ever let through to the kernel. The warden makes each on the name that it judged, so
//! it is the second lock beside the mount.

use anyhow::Result;
use pinfold_protocol::syscalls::At;
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;

use super::Warden;
use super::opening::CAREFULLY;
use super::outlook::Need;
use super::paths::Place;
use super::tool::Tool;
use crate::sys::Answer;

pub fn truncates_unwritten(flags: i32) -> bool {
    flags & (libc::O_TRUNC | libc::O_PATH) == libc::O_TRUNC
        && !matches!(flags & 3, libc::O_WRONLY | libc::O_RDWR)
}

/// What a device opens to depends on who opens it: `/dev/tty` would be the supervisor's terminal.
fn plain(place: Place) -> Result<Place, Errno> {
    match place.kind() {
        None | Some(FileType::RegularFile) => Ok(place),
        Some(FileType::Directory) => Err(Errno::ISDIR),
        Some(_) => Err(Errno::INVAL),
    }
}

impl Warden {
    pub(super) fn truncate(&mut self, tool: &Tool, at: At) -> Result<Answer> {
        let place = self
            .outlook(tool, "truncate", tool.place(at, true), Need::Existing)?
            .place()
            .and_then(plain);
        Ok(Answer::Return(place.and_then(|place| {
            self.still_waits(tool)?;
            rustix::fs::ftruncate(
                place.open(OFlags::WRONLY | CAREFULLY)?,
                tool.call.args[at.1 + 1],
            )
        })))
    }

    pub(super) fn open_truncating(&mut self, tool: &Tool, at: At, flags: i32) -> Result<Answer> {
        let flags = OFlags::from_bits_retain(flags as u32);
        let place = tool.place(at, !flags.intersects(OFlags::EXCL | OFlags::NOFOLLOW));
        let need = if flags.contains(OFlags::CREATE) {
            Need::Any
        } else {
            Need::Existing
        };
        let place = match self
            .outlook(tool, "write", place, need)?
            .place()
            .and_then(plain)
        {
            Ok(place) => place,
            Err(errno) => return Ok(Answer::Return(Err(errno))),
        };
        if self.is_watched(&place.path) {
            self.doubt(tool)?;
        }
        let opened = self.open_for(tool, at, &place, flags);
        if opened.is_ok() && place.found.is_none() && self.is_watching() {
            self.claim(tool, place, None)?;
        }
        Ok(Answer::opened(opened, flags))
    }
}
