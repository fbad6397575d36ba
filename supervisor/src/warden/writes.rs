//! Answers the calls that change files, and tells the sentry of each that can make a name.

use std::path::PathBuf;

use anyhow::Result;
use pinfold_policy::Change;
use pinfold_protocol::syscalls::{At, Trap};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::Warden;
use super::outlook::{Need, Outlook};
use super::paths::Place;
use super::tool::Tool;
use super::truncation::truncates_unwritten;
use crate::sys::{Answer, bind_raw};

impl Warden {
    pub(super) fn change(
        &mut self,
        tool: &Tool,
        operation: &'static str,
        trap: Trap,
    ) -> Result<Answer> {
        let args = &tool.call.args;
        Ok(match trap {
            Trap::Open(at, flags) if truncates_unwritten(flags.of(args)) => {
                self.open_truncating(tool, at, flags.of(args))?
            }
            Trap::Truncate(at) => self.truncate(tool, at)?,
            Trap::Open(at, flags) => {
                self.open(tool, at, OFlags::from_bits_retain(flags.of(args) as u32))?
            }
            Trap::Make(at) => {
                let outlook = self.outlook(tool, operation, tool.place(at, false), Need::New)?;
                self.creation(tool, outlook, None)?
            }
            Trap::Bind => self.bind(tool, operation)?,
            Trap::Link(from, to, flags) => {
                let source = tool.place(from, flags.of(args) & libc::AT_SYMLINK_FOLLOW != 0);
                self.link(tool, source.ok(), to)?
            }
            Trap::Alter(at, flags) => {
                let follow = flags.of(args) & libc::AT_SYMLINK_NOFOLLOW == 0;
                leave(self.outlook(tool, operation, tool.place(at, follow), Need::Metadata)?)
            }
            Trap::Remove(at, _) if self.is_plainly_removable(tool, at) => Answer::Continue,
            Trap::Remove(at, flags) => {
                let place = tool.place(at, false);
                let outlook = match place
                    .as_ref()
                    .ok()
                    .and_then(|place| place.resists_removal(flags.of(args)))
                {
                    Some(errno) => Outlook::Fails(errno),
                    None => self.outlook(tool, operation, place, Need::Removal)?,
                };
                if self.posture.landlock.removal {
                    leave(outlook)
                } else {
                    Answer::Return(self.remove(tool, outlook, flags.of(args)))
                }
            }
            Trap::Rename(from, to, flags) => {
                self.rename_call(tool, from, to, flags.of(args) as u32)?
            }
            _ => Answer::Return(Err(Errno::NOSYS)),
        })
    }

    fn bind(&mut self, tool: &Tool, operation: &str) -> Result<Answer> {
        let address = tool.socket_address();
        if let Some(path) = address.as_deref().ok().and_then(super::sockets::unix_path) {
            let place = tool.place_of(libc::AT_FDCWD, path, false);
            return match self.outlook(tool, operation, place, Need::New)? {
                Outlook::Open(place) => self.claim(tool, place, None).map(|()| Answer::Continue),
                Outlook::Fails(Errno::EXIST) => Ok(Answer::Return(Err(Errno::ADDRINUSE))),
                other => self.creation(tool, other, None),
            };
        }
        // The tool's own address could still be raced into a path.
        let copies = address
            .ok()
            .filter(|_| self.is_watching())
            .and_then(|address| Some((tool.descriptor(0).ok()?, address)));
        match copies {
            Some((socket, address)) => Ok(Answer::Return(
                self.still_waits(tool)
                    .and_then(|()| bind_raw(socket, &address)),
            )),
            None => self.creation(tool, Outlook::Unknown(Errno::INVAL), None),
        }
    }

    /// A second name for a guarded file would lie outside its guard, and outlast the cell.
    fn link(&mut self, tool: &Tool, source: Option<Place>, to: At) -> Result<Answer> {
        if let Some(source) = source
            .as_ref()
            .filter(|it| self.is_on_writable_mount(&it.path))
            && let Some(rule) = self.guard_of(&source.path)
        {
            if source.found.is_none() {
                return Ok(Answer::Return(Err(Errno::NOENT)));
            }
            self.deny(tool, self.posture.denial_at(rule, "link", &source.path));
            return Ok(Answer::Return(Err(Errno::XDEV)));
        }
        let outlook = self.outlook(tool, "link", tool.place(to, false), Need::New)?;
        let moved = source.and_then(|place| place.found).map(|found| found.id);
        self.creation(tool, outlook, Some(moved.unwrap_or_default()))
    }

    /// Spares the common case, a bare name that nothing guards, a look at the file system.
    fn is_plainly_removable(&self, tool: &Tool, at: At) -> bool {
        let is_free = |path: PathBuf| {
            !self.is_watched(&path)
                && self
                    .rule_for(&path, Change::Remove)
                    .or_else(|| self.posture.fences(&path))
                    .or_else(|| self.posture.keeps(&path))
                    .is_none()
                && self.locked_by(&path).is_none()
        };
        self.posture.landlock.removal && tool.bare_name(at).is_some_and(is_free)
    }

    fn open(&mut self, tool: &Tool, at: At, flags: OFlags) -> Result<Answer> {
        let creates = flags.contains(OFlags::CREATE);
        let exclusive = creates && flags.contains(OFlags::EXCL);
        if flags.contains(OFlags::PATH) {
            return Ok(Answer::Continue);
        }
        let place = tool.place(at, !exclusive && !flags.contains(OFlags::NOFOLLOW));
        if flags.contains(OFlags::TMPFILE) {
            let inside = place.and_then(|folder| Place::at(&folder.path.join("(unnamed)")));
            return Ok(leave(self.outlook(tool, "create", inside, Need::New)?));
        }
        let exists = place.as_ref().is_ok_and(|place| place.found.is_some());
        let only_reads = exists
            && !exclusive
            && !flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC);
        let need = if exclusive {
            Need::New
        } else if creates {
            Need::Any
        } else {
            Need::Existing
        };
        let outlook = match place {
            Ok(place) if creates && place.name != place.bare_name() => Outlook::Fails(Errno::ISDIR),
            Ok(place) if exclusive && self.locked_by(&place.path).is_some() => {
                return Ok(self.take_lock(tool, at, place, flags));
            }
            Ok(place) if only_reads => Outlook::Open(place),
            place => self.outlook(tool, if exists { "write" } else { "create" }, place, need)?,
        };
        let (reopened, outlook) = match outlook {
            _ if !creates => return Ok(leave(outlook)),
            _ if !self.is_watching() => (None, outlook),
            Outlook::Open(place) if exists => (
                self.reopen(tool, &place, flags),
                Outlook::Unknown(Errno::EXIST),
            ),
            Outlook::Unknown(_) => (self.reopen_descriptor(tool, at, flags), outlook),
            _ => (None, outlook),
        };
        match reopened {
            Some(fd) => Ok(Answer::opened(Ok(fd), flags)),
            None => self.creation(tool, outlook, None),
        }
    }

    fn rename_call(&mut self, tool: &Tool, from: At, to: At, flags: u32) -> Result<Answer> {
        let from = self.outlook(tool, "rename", tool.place(from, false), Need::Removal)?;
        if let (Outlook::Open(lock), 0) = (&from, flags)
            && let Some(answer) = self.commit_unchanged(tool, lock, to)
        {
            return Ok(answer);
        }
        let need = if flags & libc::RENAME_NOREPLACE == 0 {
            Need::Replacement
        } else {
            Need::New
        };
        let to = match from {
            Outlook::Open(_) => self.outlook(tool, "rename", tool.place(to, false), need)?,
            _ => Outlook::Unknown(Errno::INVAL),
        };
        if !self.posture.landlock.removal {
            return self.rename(tool, from, to, flags).map(Answer::Return);
        }
        match (from, to) {
            (Outlook::Open(from), Outlook::Open(to)) => {
                match (from.found.map(|stat| stat.id), to.found.map(|stat| stat.id)) {
                    (Some(moved), replaced)
                        if replaced != Some(moved)
                            && flags & !libc::RENAME_NOREPLACE == 0
                            && !self.is_watched(&from.path) =>
                    {
                        self.creation(tool, Outlook::Open(to), Some(moved))
                    }
                    _ => self.creation(tool, Outlook::Unknown(Errno::INVAL), None),
                }
            }
            (Outlook::Open(_), other) | (other, _) => self.creation(tool, other, None),
        }
    }

    /// Answers a call that can make a name. `moved` is the file that will have it, if it is not new.
    fn creation(
        &mut self,
        tool: &Tool,
        outlook: Outlook,
        moved: Option<crate::survey::FileId>,
    ) -> Result<Answer> {
        match outlook {
            Outlook::Stopped(errno) => return Ok(Answer::Return(Err(errno))),
            _ if !self.is_watching() => {}
            Outlook::Fails(errno) => return Ok(Answer::Return(Err(errno))),
            Outlook::Open(place) => self.claim(tool, place, moved)?,
            _ => self.doubt(tool)?,
        }
        Ok(Answer::Continue)
    }
}

/// Answers a call that makes no name.
fn leave(outlook: Outlook) -> Answer {
    match outlook {
        Outlook::Stopped(errno) => Answer::Return(Err(errno)),
        _ => Answer::Continue,
    }
}
