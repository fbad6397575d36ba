//! Applies a posture's guards. Applying them again adds only what is missing, which is how the
//! supervisor restores a guard that the host detached by replacing its file.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result};
use pinfold_policy::posture::{CELL_FILES, Guard, GuardKind};

use crate::mounts::is_folder;
pub use crate::mounts::{attach, clone_tree, open_exact};

/// In [`CELL_FILES`]: what is mounted over hidden paths.
pub(crate) const HIDDEN_FILE: &str = "hidden-file";
pub(crate) const HIDDEN_FOLDER: &str = "hidden-folder";

/// Must run in the cell's mount namespace. Returns the guards whose path no longer exists.
pub fn apply(guards: &[Guard]) -> Result<Vec<&Guard>> {
    let mut vanished = Vec::new();
    for guard in guards {
        match open_exact(&guard.path).and_then(|target| cover(guard, &target)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => vanished.push(guard),
            applied => applied.with_context(|| format!("guarding {}", guard.path))?,
        }
    }
    Ok(vanished)
}

fn cover(guard: &Guard, target: &OwnedFd) -> io::Result<()> {
    let name = match guard.kind {
        GuardKind::Replaced(file) => file.name(),
        GuardKind::Hidden if is_folder(target)? => HIDDEN_FOLDER,
        GuardKind::Hidden => HIDDEN_FILE,
    };
    let source = open_exact(Path::new(CELL_FILES).join(name))?;
    let (ours, theirs) = (rustix::fs::fstat(&source)?, rustix::fs::fstat(target)?);
    if (ours.st_dev, ours.st_ino) == (theirs.st_dev, theirs.st_ino) {
        return Ok(());
    }
    attach(clone_tree(source)?, target)
}
