//! Keeps a cell's guards in step with the host, which detaches one by replacing its file, and
//! takes one along by renaming it.

use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::Result;
use pinfold_policy::posture::{Guard, GuardKind};
use pinfold_shim::Pins;
use pinfold_shim::guards::{self, is_read_only, open_exact};
use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::mount::{UnmountFlags, unmount};
use rustix::thread::CapabilitySet;

use super::Warden;
use super::paths::own_descriptor;
use crate::accounts;

/// Each takes a descriptor, so only the shallowest guards are followed through a rename.
const MOST_FOLLOWED: usize = 32;

/// A read-only guard's mount, and where it was last seen.
pub struct Placed {
    mount: OwnedFd,
    path: PathBuf,
}

impl Placed {
    fn at(path: &Path) -> Option<Self> {
        Some(Self {
            mount: open_exact(path).ok()?,
            path: path.into(),
        })
    }

    fn whereabouts(&self) -> Option<PathBuf> {
        std::fs::read_link(own_descriptor(&self.mount)).ok()
    }

    /// Nothing, if it has been detached.
    fn follow(self) -> Option<Self> {
        let mount_id = |it: &Self| {
            let stat = rustix::fs::statx(&it.mount, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID);
            stat.map(|stat| stat.stx_mnt_id).ok()
        };
        Self::at(&self.whereabouts()?).filter(|now| mount_id(now) == mount_id(&self))
    }
}

fn as_mounter<T>(work: impl FnOnce() -> T) -> Result<T> {
    accounts::use_capabilities(CapabilitySet::SYS_ADMIN)?;
    let done = work();
    accounts::use_capabilities(CapabilitySet::SYS_PTRACE)?;
    Ok(done)
}

impl Warden {
    pub(super) fn is_on_writable_mount(&self, path: &Path) -> bool {
        self.posture
            .mount_of(path)
            .is_some_and(|mount| mount.kind.is_writable())
    }

    pub(super) fn restore_guards(&mut self) -> Result<()> {
        let wanted = [&self.posture.guards, self.sentry.guards()].concat();
        let mut vanished = as_mounter(|| guards::apply(&wanted, &self.pins))??;
        vanished.retain(|guard| self.is_on_writable_mount(&guard.path));
        self.sentry.watch(vanished.into_iter());

        let is_read_only = |guard: &&Guard| {
            guard.kind == GuardKind::ReadOnly && self.is_on_writable_mount(&guard.path)
        };
        let mut paths: Vec<&Path> = wanted
            .iter()
            .filter(is_read_only)
            .map(|guard| &*guard.path)
            .collect();
        paths.sort_by_key(|path| path.iter().count());
        let earlier = std::mem::take(&mut self.placed)
            .into_iter()
            .filter_map(Placed::follow);
        let strays = earlier.filter(|placed| !paths.contains(&&*placed.path));
        let present = paths.iter().copied().filter_map(Placed::at);
        self.placed = present
            .take(MOST_FOLLOWED)
            .chain(strays.take(MOST_FOLLOWED))
            .collect();
        Ok(())
    }

    /// The mount table gives no notice of a rename.
    pub(super) fn follow_renames(&mut self) -> Result<()> {
        let has_moved = |placed: &Placed| placed.whereabouts().is_none_or(|now| now != placed.path);
        if self.placed.iter().any(has_moved) {
            self.restore_guards()
        } else {
            Ok(())
        }
    }

    /// Takes off the guards that the posture no longer has. One that cannot come off stays.
    pub(super) fn release_strays(&mut self) -> Result<()> {
        let guards = &self.posture.guards;
        let is_stray = |placed: &mut Placed| {
            !guards
                .iter()
                .any(|guard| guard.path.starts_with(&placed.path))
        };
        let strays: Vec<PathBuf> = self
            .placed
            .extract_if(.., is_stray)
            .map(|placed| placed.path)
            .collect();
        for path in strays {
            if self.is_ours(&path) && as_mounter(|| take_off(&path))?.is_none() {
                self.placed.extend(Placed::at(&path));
            }
        }

        let pinned = self
            .posture
            .guards
            .iter()
            .filter(|guard| guard.kind == GuardKind::Pinned);
        let wanted: HashSet<String> = pinned
            .filter_map(|guard| open_exact(&guard.path).and_then(Pins::name_of).ok())
            .collect();
        for spot in std::fs::read_dir(own_descriptor(&self.pins))? {
            let spot = spot?;
            if !wanted.contains(&*spot.file_name().to_string_lossy()) {
                as_mounter(|| while unmount(spot.path(), UnmountFlags::DETACH).is_ok() {})?;
                std::fs::remove_dir(spot.path())?;
            }
        }
        Ok(())
    }

    /// Whether a path is read-only by a guard alone, and not by the posture's mounts or the host's.
    fn is_ours(&self, path: &Path) -> bool {
        let (flags, resolve) = (
            OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS,
        );
        let on_host = rustix::fs::openat2(&self.host_root, path, flags, Mode::empty(), resolve);
        self.is_on_writable_mount(path)
            && self.posture.mounts.iter().all(|mount| *mount.path != *path)
            && on_host.is_ok_and(|file| is_read_only(file).is_ok_and(|is| !is))
    }
}

/// It fails if the mount is in use or holds another. A tool cannot steer it: the folder is opened
/// with no link on the way, and the names of guards and of the folders above them cannot move.
fn take_off(path: &Path) -> Option<()> {
    let folder = open_exact(path.parent()?).ok()?;
    let point = Path::new(&own_descriptor(&folder)).join(path.file_name()?);
    unmount(point, UnmountFlags::NOFOLLOW).ok()
}
