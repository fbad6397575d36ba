//! Applies a posture's guards. Applying them again adds only what is missing, which is how the
//! supervisor restores a guard that the host detached by replacing its file.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use pinfold_policy::posture::{CELL_FILES, Guard, GuardKind};
use rustix::fs::{AtFlags, Mode, StatVfsMountFlags, StatxAttributes, StatxFlags};
use rustix::io::Errno;
use rustix::mount::MountAttrFlags as Attr;

use crate::Pins;
pub use crate::mounts::open_exact;
use crate::mounts::{READ_ONLY, attach, clone_tree, is_folder};
use crate::sys::{Reach, set_mount_flags};

/// In [`CELL_FILES`]: what is mounted over hidden paths.
pub(crate) const HIDDEN_FILE: &str = "hidden-file";
pub(crate) const HIDDEN_FOLDER: &str = "hidden-folder";

/// Must run in the cell's mount namespace. Returns the guards whose path no longer exists.
pub fn apply<'a>(guards: &'a [Guard], pins: &Pins) -> Result<Vec<&'a Guard>> {
    for guard in guards
        .iter()
        .filter(|guard| guard.kind == GuardKind::Reopened)
    {
        if let (Some(Ok(parent)), Some(name)) =
            (guard.path.parent().map(open_exact), guard.path.file_name())
        {
            // This has to come before the parent turns read-only. If it fails, the path stays so.
            _ = rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(0o755));
        }
    }
    let mut vanished = Vec::new();
    for guard in guards {
        match open_exact(&guard.path).and_then(|target| apply_one(guard, &target, pins)) {
            Err(error) if is_gone(guard, &error) => {
                vanished.extend((guard.kind != GuardKind::Reopened).then_some(guard))
            }
            applied => applied.with_context(|| format!("guarding {}", guard.path))?,
        }
    }
    Ok(vanished)
}

/// A link or a file may have taken the place of a folder on the way. For what is hidden, that is an error.
fn is_gone(guard: &Guard, error: &io::Error) -> bool {
    match Errno::from_io_error(error) {
        Some(Errno::NOENT) => true,
        Some(Errno::LOOP | Errno::NOTDIR) => guard.kind <= GuardKind::ReadOnly,
        _ => false,
    }
}

fn apply_one(guard: &Guard, target: &OwnedFd, pins: &Pins) -> io::Result<()> {
    let rebind = |set: Attr, clear: Attr, reach: Reach| {
        let tree = clone_tree(target)?;
        set_mount_flags(&tree, set, clear, reach)?;
        attach(tree, target)
    };
    let cover = |name: &str| {
        let source = open_exact(Path::new(CELL_FILES).join(name))?;
        let (ours, theirs) = (rustix::fs::fstat(&source)?, rustix::fs::fstat(target)?);
        if (ours.st_dev, ours.st_ino) == (theirs.st_dev, theirs.st_ino) {
            return Ok(());
        }
        attach(clone_tree(source)?, target)
    };
    match guard.kind {
        GuardKind::Pinned if !is_folder(target)? => Err(Errno::NOTDIR.into()),
        GuardKind::Pinned if !is_mount_root(target)? => {
            pins.add(target, &Path::new(CELL_FILES).join(HIDDEN_FOLDER))
        }
        GuardKind::ReadOnly if !is_read_only(target)? => {
            rebind(READ_ONLY, Attr::empty(), Reach::Tree)
        }
        GuardKind::Reopened if is_read_only(target)? && !is_mount_root(target)? => {
            // Undo only the guard on the parent, never a mount that the host made read-only.
            let above_guard = open_exact(guard.path.ancestors().nth(2).unwrap_or(&guard.path))?;
            let parent = open_exact(guard.path.parent().unwrap_or(&guard.path))?;
            let same_device =
                rustix::fs::fstat(&above_guard)?.st_dev == rustix::fs::fstat(parent)?.st_dev;
            if is_read_only(above_guard)? || !same_device {
                Ok(())
            } else {
                rebind(Attr::empty(), READ_ONLY, Reach::One)
            }
        }
        GuardKind::Replaced(file) => cover(file.name()),
        GuardKind::Hidden => cover(if is_folder(target)? {
            HIDDEN_FOLDER
        } else {
            HIDDEN_FILE
        }),
        _ => Ok(()),
    }
}

pub fn is_read_only(fd: impl AsFd) -> io::Result<bool> {
    Ok(rustix::fs::fstatvfs(fd)?
        .f_flag
        .contains(StatVfsMountFlags::RDONLY))
}

pub(crate) fn is_mount_root(fd: impl AsFd) -> io::Result<bool> {
    let stat = rustix::fs::statx(fd, "", AtFlags::EMPTY_PATH, StatxFlags::empty())?;
    Ok(stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}
