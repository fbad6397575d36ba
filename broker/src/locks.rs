//! Keeps checking and acting together, against every other thread and every other cell of the user.
//!
//! The locks are byte ranges of one file that no tool can reach, so a killed broker holds none. They
//! are taken in the order of the methods here, and all let go at once.

use std::cell::{Cell, OnceCell};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::fcntl::{FcntlArg, fcntl};
use pinfold_policy::OsText;
use pinfold_protocol::broker::LOCK_FILE;
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};

const LEVELS: u32 = 7;
const NAMES: i64 = 1 << 60;
const STORES: i64 = 1 << 61;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// No folder can be moved by a tool, so a path stays true.
    Shared,
    /// No other change is under way at all.
    Exclusive,
}

pub struct Locks<'a> {
    folder: BorrowedFd<'a>,
    file: OnceCell<OwnedFd>,
    /// Starts and lengths.
    trees: Vec<(i64, i64)>,
    store: i64,
    tree: Cell<Option<Scope>>,
    has_store: Cell<bool>,
}

/// FNV-1a, which every release computes alike. Some file systems ignore case.
fn hash(bytes: &[u8]) -> i64 {
    let step = |hash: u64, byte: &u8| {
        (hash ^ u64::from(byte.to_ascii_lowercase())).wrapping_mul(0x100_0000_01b3)
    };
    (bytes.iter().fold(0xcbf2_9ce4_8422_2325, step) >> 16) as i64
}

/// A folder's range lies within its parent's, so cells on nested worktrees exclude each other too.
fn range_of(folder: &Path) -> (i64, i64) {
    let parts = folder.iter().skip(1).take(LEVELS as usize);
    parts.fold((0, 1 << (8 * LEVELS)), |(start, length), part| {
        let length = length >> 8;
        (start + (hash(part.as_bytes()) % 251) * length, length)
    })
}

impl<'a> Locks<'a> {
    pub fn new(folder: BorrowedFd<'a>, worktree: &OsText, git_dirs: &[OsText]) -> Self {
        // What linked worktrees share holds their own git directories.
        let shared = git_dirs.first().filter(|folder| !worktree.holds(folder));
        let mut trees: Vec<_> = shared
            .into_iter()
            .chain([worktree])
            .map(|folder| range_of(folder))
            .collect();
        trees.sort();
        let store = STORES + hash(worktree.as_bytes());
        Self {
            folder,
            file: OnceCell::new(),
            trees,
            store,
            tree: Cell::new(None),
            has_store: Cell::new(false),
        }
    }

    fn set(&self, kind: i32, (l_start, l_len): (i64, i64)) -> Result<()> {
        let file = match self.file.get() {
            Some(file) => file,
            None => {
                let file = rustix::fs::openat(
                    self.folder,
                    LOCK_FILE,
                    OFlags::RDWR | OFlags::CLOEXEC,
                    Mode::empty(),
                )?;
                self.file.get_or_init(|| file)
            }
        };
        let range = libc::flock {
            l_type: kind as _,
            l_whence: libc::SEEK_SET as _,
            l_start,
            l_len,
            l_pid: 0,
        };
        fcntl(file, FcntlArg::F_OFD_SETLKW(&range))
            .map(drop)
            .map_err(|errno| Errno::from_raw_os_error(errno as i32))
    }

    /// To go from shared to exclusive, release first and look again.
    pub fn tree(&self, scope: Scope) -> Result<()> {
        if self.tree.get().is_none() {
            self.tree.set(Some(scope));
            let kind = if scope == Scope::Shared {
                libc::F_RDLCK
            } else {
                libc::F_WRLCK
            };
            self.trees
                .iter()
                .try_for_each(|range| self.set(kind, *range))?;
        }
        Ok(())
    }

    pub fn is_exclusive(&self) -> bool {
        self.tree.get() == Some(Scope::Exclusive)
    }

    /// Keeps other calls that take it from changing what these names are.
    pub fn names<const N: usize>(&self, paths: [&Path; N]) -> Result<()> {
        if self.is_exclusive() {
            return Ok(());
        }
        let mut bytes = paths.map(|path| NAMES + hash(path.as_os_str().as_bytes()));
        bytes.sort();
        bytes
            .into_iter()
            .try_for_each(|byte| self.set(libc::F_WRLCK, (byte, 1)))
    }

    /// For the worktree's held copies.
    pub fn store(&self) -> Result<()> {
        if !self.has_store.get() {
            self.set(libc::F_WRLCK, (self.store, 1))?;
            self.has_store.set(true);
        }
        Ok(())
    }

    pub fn release(&self) {
        if self.tree.take().is_some() | self.has_store.take() {
            // This cannot fail: letting go of everything splits no range.
            _ = self.set(libc::F_UNLCK, (0, 0));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_nested_folders_share_a_range() {
        let overlap = |a: &str, b: &str| {
            let ((a, a_length), (b, b_length)) = (range_of(a.as_ref()), range_of(b.as_ref()));
            assert!(a_length > 0 && a + a_length <= NAMES);
            a < b + b_length && b < a + a_length
        };
        assert!(overlap("/home/u/work", "/home/u/work/libs/a/b/c/d/e/f"));
        assert!(overlap("/home/u/work", "/home/u/work"));
        assert!(!overlap("/home/u/work", "/home/u/other"));
    }
}
