//! Removing and renaming for a tool that may not delete.
//!
//! No such call is ever let through to the kernel. The warden makes it, on a folder that it has
//! opened and a name that it has copied, so what was judged is what is removed.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use pinfold_policy::posture::MountKind;
use pinfold_policy::{EffectClass, OsText};
use pinfold_protocol::api::Error;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, RenameFlags};
use rustix::io::Errno;

use super::Warden;
use super::outlook::Outlook;
use super::paths::Place;
use super::tool::Tool;
use crate::store::Store;
use crate::survey::FileId;

/// The files that a space's runs made, and so may remove.
#[derive(Default)]
pub struct Made {
    space: Option<i64>,
    files: HashSet<FileId>,
    unsaved: HashMap<FileId, bool>,
}

impl Made {
    pub fn load(store: &Store, space: i64) -> Result<Self, Error> {
        Ok(Self {
            space: Some(space),
            files: store.made(space)?,
            unsaved: HashMap::new(),
        })
    }

    pub(super) fn set(&mut self, file: FileId, made: bool) {
        let changed = if made {
            self.files.insert(file)
        } else {
            self.files.remove(&file)
        };
        // A file that came and went between two saves needs no row.
        if changed && self.space.is_some() && self.unsaved.remove(&file).is_none() {
            self.unsaved.insert(file, made);
        }
    }

    /// What is not saved only stays protected.
    pub(super) fn save(&mut self, store: &Store) {
        if let Some(space) = self.space.filter(|_| !self.unsaved.is_empty())
            && store
                .update_made(
                    space,
                    self.unsaved.iter().map(|(file, made)| (*file, *made)),
                )
                .is_ok()
        {
            self.unsaved.clear();
        }
    }
}

const TAG: &str = "CACHEDIR.TAG";
const NANOS: i64 = 1_000_000_000;
/// In a cache folder: what builds would have removed.
const ASIDE: &str = ".pinfold-kept";

/// A build must clear its old output away. Moving it does that, and is no more than the tool may do itself.
fn set_aside(place: &Place, cache: &Path) -> Result<(), Errno> {
    let aside = Place::at(&cache.join(ASIDE)).map_err(|lost| lost.errno)?;
    _ = rustix::fs::mkdirat(&aside.folder, &aside.name, Mode::RWXU);
    let mut name = OsString::from(format!("{}-", super::quarantine::random_word()?));
    name.push(
        place
            .path
            .file_name()
            .filter(|name| name.len() < 240)
            .unwrap_or_default(),
    );
    rustix::fs::renameat_with(
        &place.folder,
        &place.name,
        aside.open(OFlags::PATH | OFlags::DIRECTORY)?,
        name,
        RenameFlags::NOREPLACE,
    )
}

impl Warden {
    /// Whether a name is the host's, rather than in one of the cell's own folders.
    pub(super) fn is_hosts(&self, path: &Path) -> bool {
        !self.posture.mount_of(path).is_some_and(|mount| {
            matches!(
                mount.kind,
                MountKind::Scratch { .. } | MountKind::Overlay | MountKind::State
            )
        })
    }

    /// The file at a place, if it must stay.
    fn kept(&self, made: &Made, place: &Place) -> Option<FileId> {
        place
            .found
            .map(|stat| stat.id)
            .filter(|file| self.is_hosts(&place.path) && !made.files.contains(file))
    }

    /// The folder of a build's output, such as Cargo's `target`, in which the file at `path` was born.
    /// A tool that plants a tag, by any means, leaves it with a change time that is too late.
    fn cache_around<'a>(&self, path: &'a Path, (_, _, born): FileId) -> Option<&'a Path> {
        let (worktree, is_aside) = (
            &self.posture.worktree,
            path.iter().any(|part| part == ASIDE),
        );
        let mut folders = path
            .ancestors()
            .skip(1)
            .take_while(|folder| worktree.holds(folder) && **worktree != **folder);
        let is_earlier = |tag: Metadata| {
            tag.is_file() && (tag.ctime(), tag.ctime_nsec()) <= (born / NANOS, born % NANOS)
        };
        folders
            .find(|folder| !is_aside && folder.join(TAG).symlink_metadata().is_ok_and(is_earlier))
    }

    fn refuse_removal(&self, tool: &Tool, operation: &str, place: &Place) -> Errno {
        if place.may_write_folder() {
            self.deny(
                tool,
                self.posture.denial(
                    EffectClass::FileDelete.into(),
                    operation,
                    OsText::from(&place.path),
                ),
            );
        }
        Errno::ACCESS
    }

    /// The lock is held from judging to acting, which keeps the space's other cells from swapping names.
    fn looked_again(&self, tool: &Tool, place: &mut Place) -> Result<(), Errno> {
        place.found = super::paths::stat_in(&place.folder, &place.name).ok();
        self.still_waits(tool)
    }

    pub(super) fn remove(&self, tool: &Tool, outlook: Outlook, flags: i32) -> Result<(), Errno> {
        let (mut place, mut made) = (outlook.place()?, self.made.lock());
        self.looked_again(tool, &mut place)?;
        let stat = place.found.ok_or(Errno::NOENT)?;
        let is_folder = place.kind() == Some(FileType::Directory);
        if self.kept(&made, &place).is_some() {
            if let Some(cache) = self.cache_around(&place.path, stat.id) {
                return set_aside(&place, cache);
            }
            // git tidies away empty folders of refs and objects as it goes, and does not mind failing.
            let is_tidying = is_folder
                && place
                    .path
                    .parent()
                    .is_some_and(|parent| parent.iter().any(|part| part == ".git"));
            return Err(if is_tidying {
                Errno::ACCESS
            } else {
                self.refuse_removal(tool, "remove", &place)
            });
        }
        rustix::fs::unlinkat(
            &place.folder,
            &place.name,
            AtFlags::from_bits_retain(flags as u32),
        )?;
        if is_folder || stat.links == 1 {
            made.set(stat.id, false);
        }
        Ok(())
    }

    pub(super) fn rename(
        &mut self,
        tool: &Tool,
        from: Outlook,
        to: Outlook,
        flags: u32,
    ) -> Result<Result<(), Errno>> {
        let (from, to) = match (from.place(), to.place()) {
            (Ok(from), Ok(to)) => (from, to),
            (Err(errno), _) | (_, Err(errno)) => return Ok(Err(errno)),
        };
        if self.void_claims(&from) | self.void_claims(&to)
            || self.is_watched(&to.path)
            || self.is_watched(&from.path)
        {
            self.doubt(tool)?;
        }
        Ok(self.move_name(tool, from, to, RenameFlags::from_bits_retain(flags)))
    }

    /// A move between mounts fails by itself, so nothing can leave the worktree this way.
    fn move_name(
        &self,
        tool: &Tool,
        mut from: Place,
        mut to: Place,
        flags: RenameFlags,
    ) -> Result<(), Errno> {
        let mut made = self.made.lock();
        self.looked_again(tool, &mut from)
            .and(self.looked_again(tool, &mut to))?;
        let moved = from.found.ok_or(Errno::NOENT)?.id;
        let overwritten = self
            .kept(&made, &to)
            .filter(|file| *file != moved && !flags.contains(RenameFlags::NOREPLACE));
        // Two files that must stay cannot end up as one.
        if overwritten.is_some()
            && self.kept(&made, &from).is_some()
            && !flags.contains(RenameFlags::EXCHANGE)
        {
            return Err(self.refuse_removal(tool, "rename", &to));
        }
        // An empty folder or a link in a file's place would be its removal by another name.
        if overwritten.is_some()
            && from.kind() != to.kind()
            && to.kind() != Some(FileType::Symlink)
            && from.kind() != Some(FileType::Directory)
        {
            return Err(self.refuse_removal(tool, "rename", &to));
        }
        // Unless the name is known to be free or expendable, it must not be replaced by surprise.
        let flags = if to.found.is_none() && flags.is_empty() && self.is_hosts(&to.path) {
            RenameFlags::NOREPLACE
        } else {
            flags
        };
        match rustix::fs::renameat_with(&from.folder, &from.name, &to.folder, &to.name, flags) {
            // Network file systems do not know the flag.
            Err(Errno::INVAL) if flags == RenameFlags::NOREPLACE && to.found.is_none() => {
                rustix::fs::renameat(&from.folder, &from.name, &to.folder, &to.name)?
            }
            renamed => renamed?,
        }
        // A file that was saved by renaming is still the user's.
        if overwritten.is_some() {
            made.set(moved, false);
        }
        if let Some(replaced) = to.found.filter(|stat| {
            stat.links == 1 && !flags.contains(RenameFlags::EXCHANGE) && stat.id != moved
        }) {
            made.set(replaced.id, false);
        }
        Ok(())
    }
}
