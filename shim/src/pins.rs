//! Keeps a folder from being renamed or removed, without a mount on the tool's path to it. Such a
//! mount would make each move in or out of the folder fail with `EXDEV`.
//!
//! The kernel refuses to move a folder that is a mount point anywhere in the namespace. So the
//! folder is bound to a spot that no path reaches, and something is mounted on it there.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::guards::is_mount_root;
use crate::mounts::{attach, clone_tree, open_exact};

/// The folder of spots, each named for the folder that is bound to it.
pub struct Pins(pub OwnedFd);

impl Pins {
    pub fn name_of(folder: impl AsFd) -> io::Result<String> {
        let stat = rustix::fs::fstat(folder)?;
        Ok(format!("{}-{}", stat.st_dev, stat.st_ino))
    }

    pub(crate) fn add(&self, folder: &OwnedFd, cover: &Path) -> io::Result<()> {
        let name = Self::name_of(folder)?;
        match rustix::fs::mkdirat(self, &name, Mode::RWXU) {
            Err(Errno::EXIST) => {}
            made => made?,
        }
        let top = || rustix::fs::openat(self, &name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        if !is_mount_root(top()?)? {
            attach(clone_tree(folder)?, top()?)?;
        }
        // The cover can come off by itself, as when a network file system loses sight of the folder.
        if Self::name_of(top()?)? == name {
            attach(clone_tree(open_exact(cover)?)?, top()?)?;
        }
        Ok(())
    }
}

impl AsFd for Pins {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
