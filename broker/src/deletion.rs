//! What may be removed while `fileDelete` is denied: what the space's runs made, and a build's output.

use std::collections::HashSet;
use std::path::Path;

use parking_lot::Mutex;
use pinfold_policy::change::Status;
use pinfold_policy::posture::MountKind;
use pinfold_policy::{EffectClass, Posture};
use pinfold_protocol::broker::{FileId, Request};
use rustix::fs::FileType;
use rustix::io::{Errno, Result};

use crate::call::{Call, Session};
use crate::explain::Need;
use crate::link::Link;
use crate::place::{Found, Place, stat_in, stat_of};
use crate::{held, judge};

/// Build tools mark the folder of their output with it.
const TAG: &str = "CACHEDIR.TAG";
/// In one request.
const MOST_SAVED: usize = 2048;

/// The files that tools made. The supervisor keeps those of a space, from the end of each run on.
pub struct Made {
    is_in_space: bool,
    unsaved: Mutex<HashSet<FileId>>,
}

impl Made {
    pub fn new(posture: &Posture) -> Self {
        Self {
            is_in_space: posture.agent_socket,
            unsaved: Mutex::default(),
        }
    }

    pub fn is_unsaved(&self) -> bool {
        // A save that is under way holds the lock while it waits for the link.
        self.is_in_space
            && self
                .unsaved
                .try_lock()
                .is_none_or(|files| !files.is_empty())
    }

    /// What is not saved only stays protected from the space's other cells.
    pub fn save(&self, link: &Link) {
        let mut unsaved = self.unsaved.lock();
        let files: Vec<FileId> = unsaved
            .iter()
            .copied()
            .filter(|_| self.is_in_space)
            .collect();
        for some in files.chunks(MOST_SAVED) {
            if link.agrees(
                Request::SetMade(some.iter().map(|file| (*file, true)).collect()),
                &[],
            ) {
                some.iter().for_each(|file| _ = unsaved.remove(file));
            }
        }
    }

    fn contains(&self, link: &Link, file: FileId) -> bool {
        let is_unsaved = self.unsaved.lock().contains(&file);
        is_unsaved || self.is_in_space && link.agrees(Request::IsMade(file), &[])
    }

    fn forget(&self, link: &Link, file: FileId) -> Result<()> {
        let was_unsaved = self.unsaved.lock().remove(&file);
        let is_forgotten = was_unsaved
            || !self.is_in_space
            || link.agrees(Request::SetMade(vec![(file, false)]), &[]);
        is_forgotten.then_some(()).ok_or(Errno::IO)
    }
}

/// Whether removals at a path are denied. Scratch and presets' state are the tools' own.
pub fn applies(session: &Session, path: &Path) -> bool {
    let posture = session.posture();
    posture.denies(EffectClass::FileDelete)
        && posture
            .mount_of(path)
            .is_some_and(|mount| mount.kind == MountKind::Host { writable: true })
}

pub fn is_made(session: &Session, found: Found) -> bool {
    session.broker.made.contains(session.broker.link, found.id)
}

/// When the nearest folder of a build's output above `path` was last marked as one.
fn tagged_at(session: &Session, path: &Path) -> Option<i64> {
    let (broker, worktree) = (session.broker, &session.posture().worktree);
    let mut folders = path
        .ancestors()
        .skip(1)
        .take_while(|folder| worktree.holds(folder) && **worktree != **folder);
    folders.find_map(|folder| {
        let folder = broker.host.folder(folder).ok()?;
        let tag = stat_in(&folder, TAG)
            .ok()?
            .filter(|tag| tag.kind == FileType::RegularFile)?;
        (!broker.store.has_planted_tag(stat_of(folder).ok()?.id)).then_some(tag.changed)
    })
}

fn is_kept(session: &Session, path: &Path, found: Found) -> bool {
    let (_, _, born) = found.id;
    !is_made(session, found) && tagged_at(session, path).is_none_or(|tagged| born < tagged)
}

/// Whether what has the name is not the tools' to remove. The name must be locked.
pub fn must_stay(call: &Call, place: &Place, status: Status) -> Result<bool> {
    if !applies(call, &place.path) {
        return Ok(false);
    }
    // The host's file, where the cell may see a copy.
    let found = if status == Status::Ordinary {
        place.found()?
    } else {
        held::hosts_file(call, &place.path)?
    };
    Ok(found.is_some_and(|found| is_kept(call, &place.path, found)))
}

/// Call it before a tool gives anything the name at `place`.
pub fn before_naming(call: &Call, place: &Place) -> Result<()> {
    if place.bare_name() == TAG && applies(call, &place.path) {
        let folder = stat_of(&place.folder)?;
        // A tool's tag must not make the user's files into output.
        if !is_made(call, folder) {
            call.broker.store.note_planted_tag(folder.id)?;
        }
    }
    Ok(())
}

/// Records a new file. `look` says which it is.
pub fn note_made(call: &Session, path: &Path, look: impl FnOnce() -> Result<Option<Found>>) {
    if applies(call, path)
        && let Ok(Some(found)) = look()
    {
        call.broker.made.unsaved.lock().insert(found.id);
        if call.broker.made.is_in_space {
            call.broker.link.busy();
        }
    }
}

/// A file that is gone needs no record, and a later one may get its number.
pub fn note_removed(session: &Session, found: Found) {
    if found.kind == FileType::Directory || found.links == 1 {
        _ = session.broker.made.forget(session.broker.link, found.id);
    }
}

/// Refuses a rename that would be a removal by another name. Says whether it replaces a file that must stay.
pub fn check_move(
    call: &Call,
    from: &Place,
    moved: Found,
    to: &Place,
    replaced: Option<Found>,
) -> Result<bool> {
    let refuse = |place| {
        Err(judge::refuse(
            call,
            place,
            Need::Source,
            EffectClass::FileDelete.into(),
        ))
    };
    if tagged_at(call, &to.path).is_some() {
        let is_safe = |path: &Path, found| {
            if is_kept(call, path, found) && !is_kept(call, &to.path, found) {
                refuse(from)
            } else {
                Ok(())
            }
        };
        is_safe(&from.path, moved)?;
        if moved.kind == FileType::Directory {
            call.broker.host.walk(&from.path, |inner, _| {
                let path = from.path.join(inner);
                Place::at(&path)?
                    .found()?
                    .map_or(Ok(()), |found| is_safe(&path, found))
            })?;
        }
    }
    let Some(replaced) = replaced.filter(|it| it.id != moved.id && is_kept(call, &to.path, *it))
    else {
        return Ok(false);
    };
    // Two files that must stay cannot end up as one, and a link in a file's place would be its end.
    let is_other_kind = moved.kind != replaced.kind
        && replaced.kind != FileType::Symlink
        && moved.kind != FileType::Directory;
    if is_other_kind || is_kept(call, &from.path, moved) {
        refuse(to)?;
    }
    Ok(true)
}

/// A file that is saved by renaming another over it is still the user's.
pub fn pass_to_user(call: &Call, file: Found) -> Result<()> {
    call.broker.made.forget(call.broker.link, file.id)
}
