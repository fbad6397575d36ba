//! Where held copies lie, and the process that works on them for their owner.
//!
//! Each user has a folder in the state, which that user reaches only through a descriptor from here.
//! Tools wrote what is in it, so the supervisor reads none of that.

use std::fs::{DirBuilder, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result};
use pinfold_policy::OsText;
use pinfold_policy::host::Identity;
use pinfold_protocol::broker::{HELD_RECORDS, LOCK_FILE, held_folder};
use pinfold_protocol::held::{self, MAX_OUTCOME, Outcome, Task};
use pinfold_protocol::wire::{self, Inbox};
use rustix::fs::{Dir, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::cell::Image;

/// A handle on a user's folder, which is made if need be.
pub fn user_folder(state: &Path, user: &Identity) -> Result<OwnedFd> {
    let (parent, name) = (state.join("held"), user.uid.to_string());
    let open = || {
        rustix::fs::open(
            parent.join(&name),
            OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        )
    };
    let make = || -> std::io::Result<OwnedFd> {
        _ = DirBuilder::new().mode(0o700).create(&parent);
        // It gets its name only once it is whole, as other supervisors may share the state.
        let new = tempfile::tempdir_in(&parent)?;
        let lock = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(new.path().join(LOCK_FILE))?;
        for (file, mode) in [(lock, 0o600), (File::open(new.path())?, 0o700)] {
            file.set_permissions(PermissionsExt::from_mode(mode))?;
            if user.uid != rustix::process::getuid().as_raw() {
                std::os::unix::fs::fchown(&file, Some(user.uid), Some(user.gid))?;
            }
        }
        _ = std::fs::rename(new.path(), parent.join(&name));
        Ok(open()?)
    };
    open().or_else(|_| make()).with_context(|| {
        format!(
            "making a folder for held copies in {}",
            OsText::from(&parent)
        )
    })
}

/// Tells without a word to a broker whether a worktree has any held copy.
pub struct Probe {
    user: OwnedFd,
    records: String,
}

impl Probe {
    pub fn new(user: OwnedFd, worktree: &OsText) -> Self {
        Self {
            user,
            records: format!("{}/{HELD_RECORDS}", held_folder(worktree)),
        }
    }

    pub fn has_copies(&self) -> bool {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        match rustix::fs::openat2(
            &self.user,
            &self.records,
            flags,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        )
        .and_then(Dir::new)
        {
            // Beside `.` and `..`.
            Ok(mut entries) => entries.nth(2).is_some(),
            Err(errno) => errno != Errno::NOENT,
        }
    }
}

/// Blocks until the task is done.
pub fn carry_out(image: &Image, state: &Path, task: &Task) -> Result<Outcome> {
    let folder = user_folder(state, &task.user)?;
    let (_process, socket) = image.start(&[held::NAME])?;
    wire::send(&socket, task, &[folder.as_fd()])?;
    Ok(Inbox::new(MAX_OUTCOME).receive(&socket)?)
}
