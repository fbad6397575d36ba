//! The lock files through which git replaces a guarded file.
//!
//! One that the host's git holds is about to become that file, so a tool may touch only those that
//! were made for it. A rewrite that changes nothing, as in `git branch -d`, succeeds.

use std::path::{Path, PathBuf};

use pinfold_policy::host::LONGEST_READ;
use pinfold_policy::{Change, OsText, Rule};
use pinfold_protocol::syscalls::At;
use rustix::fs::{AtFlags, OFlags};
use rustix::io::Errno;

use super::Warden;
use super::paths::{Place, stat_in};
use super::tool::Tool;
use crate::sys::Answer;

pub const LOCKED: &str = "This is the lock of a protected file, and the host's git may hold it. If it is stale, ask the operator to remove it.";

const LOCKS: [&str; 6] = [
    ".gitmodules.lock",
    "config.lock",
    "config.worktree.lock",
    "HEAD.lock",
    "packed-refs.lock",
    "packed-refs.new",
];

impl Warden {
    /// The guarded file that `path` is the lock of, and the rule that guards it.
    pub(super) fn locked_by(&self, path: &Path) -> Option<(PathBuf, Rule)> {
        let name = path.file_name()?;
        let is_of = |file: &OsText| file.with_added_extension("lock") == path;
        let is_lock =
            LOCKS.iter().any(|lock| name == *lock) || self.posture.included.iter().any(is_of);
        let file = is_lock.then(|| path.with_extension(""))?;
        let rule = self.rule_for(&file, Change::Write)?;
        self.rule_for(path, Change::Write)
            .is_none()
            .then_some((file, rule))
    }

    fn is_own_lock(&self, place: &Place) -> bool {
        place
            .found
            .is_some_and(|found| self.locks.get(&place.path) == Some(&found.id))
    }

    pub(super) fn foreign_lock(&self, place: &Place) -> Option<Rule> {
        self.locked_by(&place.path)
            .filter(|_| !self.is_own_lock(place))
            .map(|(_, rule)| rule)
    }

    /// Answers an exclusive creation of a lock.
    pub(super) fn take_lock(&mut self, tool: &Tool, at: At, place: Place, flags: OFlags) -> Answer {
        let made = self.open_for(tool, at, &place, flags).and_then(|fd| {
            let id = stat_in(&fd, "".as_ref())?.id;
            if !self.posture.landlock.removal {
                self.made.lock().set(id, true);
            }
            self.locks.insert(place.path, id);
            Ok(fd)
        });
        Answer::opened(made, flags)
    }

    /// Answers the rename of a tool's lock onto a file that has the same content, by removing the lock.
    pub(super) fn commit_unchanged(&self, tool: &Tool, lock: &Place, to: At) -> Option<Answer> {
        let (file, _) = self
            .locked_by(&lock.path)
            .filter(|_| self.is_own_lock(lock))?;
        let to = tool.place(to, false).ok().filter(|to| to.path == file)?;
        (lock.content(LONGEST_READ)? == to.content(LONGEST_READ)?).then_some(())?;
        let removed: Result<(), Errno> = self
            .still_waits(tool)
            .and_then(|()| rustix::fs::unlinkat(&lock.folder, &lock.name, AtFlags::empty()));
        Some(Answer::Return(removed))
    }
}
