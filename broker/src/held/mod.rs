//! Held copies. A tool's version of a protected file goes to a copy that its cells see at that
//! path, and the host keeps its own.

mod content;
pub mod drafts;
pub mod owner;
pub mod removals;
mod store;
pub mod views;

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

pub use content::Content;
use parking_lot::Mutex;
use pinfold_policy::change::Kind;
use pinfold_policy::git::harmless;
use pinfold_policy::{EffectClass, OsText, Rule};
use pinfold_protocol::broker::FileId;
use pinfold_protocol::syscalls::Trap;
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};
pub use store::Store;
use store::{Base, Record, look_on_host, read_on_host};

use crate::call::{Call, Session};
use crate::deletion;
use crate::locks::Scope;
use crate::place::{Found, Place};
use crate::sys::Answer;
use crate::tool::HANDLE;

/// For one worktree. Each is a mount in every cell.
const MOST_COPIES: usize = 4096;

/// What this cell's tools have left for later.
#[derive(Default)]
pub struct Pending {
    lists: Mutex<Lists>,
    /// Whether a call has to look at the lists at all.
    has_work: AtomicBool,
}

#[derive(Default)]
struct Lists {
    drafts: HashMap<PathBuf, drafts::Draft>,
    /// git's own files, which it expects in place as soon as it has written them.
    urgent: Vec<PathBuf>,
    deferred: HashMap<PathBuf, removals::Deferred>,
    removed: HashMap<PathBuf, crate::tool::Origin>,
    /// The mounts that show copies, by the copy.
    views: HashMap<FileId, OwnedFd>,
}

impl Pending {
    fn change<T>(&self, change: impl FnOnce(&mut Lists) -> T) -> T {
        let mut lists = self.lists.lock();
        let changed = change(&mut lists);
        self.has_work.store(
            !(lists.drafts.is_empty() && lists.deferred.is_empty()),
            SeqCst,
        );
        changed
    }

    pub fn is_busy(&self) -> bool {
        let lists = self.lists.lock();
        self.has_work.load(SeqCst) || !lists.removed.is_empty() || !lists.views.is_empty()
    }
}

/// The broker sees opens, not content. So it judges what a tool has written at the tool's next call.
pub fn before_call(call: &Call, trap: Trap) -> Result<()> {
    if !call.broker.pending.has_work.load(SeqCst) {
        return Ok(());
    }
    let starts_program = matches!(trap, Trap::Exec(_));
    call.locks.tree(Scope::Shared)?;
    match trap {
        // git ends each checkout by renaming its new index into place.
        Trap::Rename(..) => removals::finish(call, |removal| {
            removal.origin.thread == call.tool.call.thread
        }),
        Trap::Exec(_) => removals::finish(call, |removal| removal.origin.is_gone()),
        _ => {}
    }
    drafts::land_finished(call, starts_program);
    call.locks.release();
    Ok(())
}

fn current(session: &Session, path: &Path) -> Result<Option<Record>> {
    session.locks.store()?;
    session.broker.store.current(&session.broker.host, path)
}

pub fn hosts_file(session: &Session, path: &Path) -> Result<Option<Found>> {
    look_on_host(&session.broker.host, path)
}

/// Whether the host has a file there, and no copy stands in for it.
pub fn is_hosts(session: &Session, path: &Path) -> Result<bool> {
    Ok(current(session, path)?.is_none() && hosts_file(session, path)?.is_some())
}

/// What the cell has at a path.
pub fn cells_version(session: &Session, path: &Path) -> Result<Content> {
    match current(session, path)? {
        Some(record) => session.broker.store.content(&record),
        None => read_on_host(&session.broker.host, path)?.ok_or(Errno::NOENT),
    }
}

/// Keeps the host's version of a file, as what it last had.
pub fn remember(session: &Session, path: &Path) -> Result<()> {
    let is_new = current(session, path)?.is_some_and(|record| record.is_new());
    let hosts = read_on_host(&session.broker.host, path)
        .ok()
        .flatten()
        .filter(|_| !is_new);
    hosts.map_or(Ok(()), |content| {
        session.broker.store.keep_removed(path, &content)
    })
}

/// Finds what the host has at a path. If that is nothing, it puts something there to mount a copy on.
fn lay_base(session: &Session, path: &Path, kind: Kind) -> Result<Option<Base>> {
    let (host, store) = (&session.broker.host, &session.broker.store);
    let (folder, name) = host.locate(path)?;
    let (mut is_placeholder, mut laid) = (false, None);
    if kind == Kind::Lock || hosts_file(session, path)?.is_none() {
        // A file that a run removes and then makes anew was replaced, and the host keeps its own.
        let was_removed = session
            .broker
            .pending
            .change(|lists| lists.removed.remove(path))
            .is_some();
        let placeholder = |text: &str| Content::Bytes(text.into(), Mode::from_raw_mode(0o644));
        let (content, is_new) = match (
            was_removed
                .then(|| store.removed(path))
                .transpose()?
                .flatten(),
            kind,
        ) {
            (Some(removed), _) => (removed, false),
            (None, Kind::GitFile) => return Ok(None),
            // git stops at an empty one, and this is the only one that is harmless.
            (None, Kind::CommonDir) => (placeholder("../..\n"), true),
            (None, _) => (placeholder(""), true),
        };
        content.write_new(&folder, name)?;
        deletion::note_made(session, path, || {
            hosts_file(session, path).map(|found| found.filter(|_| is_new))
        });
        (is_placeholder, laid) = (is_new, Some(content));
    }
    let found = hosts_file(session, path)?.ok_or(Errno::NOENT)?;
    // What the user may have saved there since is not the placeholder.
    let content = match laid {
        Some(content) => content,
        None => Content::at(&folder, name)?.ok_or(Errno::NOENT)?,
    };
    Ok(Some(Base {
        fingerprint: content.fingerprint()?,
        is_placeholder,
        id: found.id,
        changed: 0,
    }))
}

/// How many more copies can be held.
pub fn room(session: &Session) -> usize {
    MOST_COPIES.saturating_sub(session.broker.pending.lists.lock().views.len())
}

/// Holds a new version of a file. `fill` makes it, under the name that it gets, in the store.
fn hold<T>(
    call: &Call,
    path: &Path,
    kind: Kind,
    fill: impl FnOnce(&str) -> Result<T>,
) -> Result<(Record, T)> {
    let (store, earlier) = (&call.broker.store, current(call, path)?);
    if earlier.is_none() && room(call) == 0 {
        let advice = format!(
            "A worktree has at most {MOST_COPIES} held copies. Ask the operator to accept or drop some, with `pinfold held`."
        );
        call.deny(call.posture().denial_with(
            Rule::ProtectedPath,
            "create",
            OsText::from(path),
            &advice,
        ));
        return Err(Errno::DQUOT);
    }
    let copy = store.new_name()?;
    let filled = fill(&store.copy(&copy))?;
    let record = match earlier.clone() {
        Some(earlier) => Ok(Record {
            copy: copy.clone(),
            ..earlier
        }),
        None => lay_base(call, path, kind).map(|base| Record {
            path: path.into(),
            kind,
            copy: copy.clone(),
            base,
            reported: None,
            reviewed: None,
            moved_from: None,
        }),
    };
    let record = record
        .and_then(|record| store.save(&record).map(|()| record))
        .inspect_err(|_| store.remove_file(&store.copy(&copy)))?;
    views::hide_at(call, path);
    earlier
        .iter()
        .for_each(|earlier| store.remove_file(&store.copy_of(earlier)));
    Ok((record, filled))
}

/// Has the cell see a copy, and the broker judge it when the tool is done with it.
fn publish(call: &Call, record: &Record) -> Result<()> {
    drafts::add(call, record);
    views::show(call, record)
}

/// The record of a file that is about to be changed in place, with a copy of the host's if it had none.
fn copy_up(call: &Call, path: &Path, kind: Kind) -> Result<Record> {
    let store = &call.broker.store;
    loop {
        if let Some(record) = current(call, path)? {
            return Ok(record);
        }
        let hosts = cells_version(call, path)?;
        let (record, ()) = hold(call, path, kind, |copy| {
            hosts.write_new(store.user_folder(), copy)
        })?;
        let copied = store.content(&record)?.fingerprint()?;
        if record
            .base
            .as_ref()
            .is_none_or(|base| base.fingerprint == copied)
        {
            return Ok(record);
        }
        // The user has saved the file since it was copied.
        store.discard(&record);
    }
}

/// A handle on the copy of a file that exists.
pub fn edit(call: &Call, place: &Place, kind: Kind) -> Result<OwnedFd> {
    let (store, record) = (&call.broker.store, copy_up(call, &place.path, kind)?);
    publish(call, &record)?;
    rustix::fs::openat(
        store.user_folder(),
        store.copy_of(&record),
        HANDLE | OFlags::NOFOLLOW,
        Mode::empty(),
    )
}

/// Opens the copy of a file, and has `give` hand it to the tool. That learns whether the file is new.
pub fn open(
    call: &Call,
    place: &Place,
    kind: Kind,
    flags: OFlags,
    mode: Mode,
    give: impl FnOnce(OwnedFd, bool) -> Result<Answer>,
) -> Result<Answer> {
    let (path, store) = (&*place.path, &call.broker.store);
    let has_version = current(call, path)?.is_some() || hosts_file(call, path)?.is_some();
    let is_replaced = removals::take(call, path);
    let (record, file, is_new) = if has_version && !is_replaced {
        if flags.contains(OFlags::CREATE | OFlags::EXCL) {
            return Err(Errno::EXIST);
        } else if !place.may_write() {
            return Err(Errno::ACCESS);
        }
        let (record, flags) = (
            copy_up(call, path, kind)?,
            (flags - OFlags::CREATE - OFlags::EXCL) | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        );
        let file = rustix::fs::openat(
            store.user_folder(),
            store.copy_of(&record),
            flags,
            Mode::empty(),
        );
        (record, file, false)
    } else if !flags.contains(OFlags::CREATE) {
        return Err(Errno::NOENT);
    } else if !place.may_write_folder() {
        return Err(Errno::ACCESS);
    } else {
        let (record, file) = hold(call, path, kind, |copy| {
            rustix::fs::openat(store.user_folder(), copy, flags | OFlags::CLOEXEC, mode)
        })?;
        (record, Ok(file), true)
    };
    let given = publish(call, &record)
        .and(file)
        .and_then(|file| give(file, is_new));
    given.inspect_err(|_| {
        _ = (!has_version).then(|| removals::remove(call, path, call.tool.origin()))
    })
}

/// Gives a protected name a whole new version. It lands at once if it may.
pub fn put(call: &Call, path: &Path, kind: Kind, content: Content) -> Result<()> {
    let (store, record) = (&call.broker.store, current(call, path)?);
    // A view with no record is stale: the tool has acted on what the host no longer has.
    if kind != Kind::Settings && record.is_none() && views::hide_at(call, path) {
        return Err(Errno::STALE);
    }
    let mut content = content;
    if kind == Kind::Config && call.posture().denies(EffectClass::WorkspaceMutation) {
        let earlier = cells_version(call, path)
            .ok()
            .map(|it| it.bytes())
            .transpose()?
            .flatten()
            .unwrap_or_default();
        let Some(bytes) = content
            .bytes()?
            .filter(|bytes| !content.is_link() && harmless::has_same_workspace(&earlier, bytes))
        else {
            call.deny(call.posture().denial_at(
                EffectClass::WorkspaceMutation.into(),
                call.operation,
                path,
            ));
            return Err(Errno::ROFS);
        };
        content = Content::Bytes(bytes, content.mode());
    }
    removals::take(call, path);
    if drafts::try_land(call, path, kind, &content, record.as_ref())? {
        return Ok(());
    }
    publish(
        call,
        &hold(call, path, kind, |copy| {
            content.write_new(store.user_folder(), copy)
        })?
        .0,
    )
}

/// Notes that the copy at `to` is all that is left of the ordinary file at `from`, or of the one that
/// was moved there. Call it before `from` is removed.
pub fn note_move(call: &Call, from: &Path, to: &Path, is_ordinary: bool) -> Result<()> {
    let moved_from = match is_ordinary {
        true => (!call.tool.has_just_made(from)).then(|| from.into()),
        false => current(call, from)?.and_then(|record| record.moved_from),
    };
    match current(call, to)?.filter(|_| moved_from.is_some()) {
        Some(record) => call.broker.store.save(&Record {
            moved_from,
            ..record
        }),
        None => Ok(()),
    }
}

pub use drafts::adopt_config;

/// Takes the copies beneath a folder along with it. Their mounts have moved by themselves. If the
/// move was an exchange, those beneath `to` go the other way.
pub fn follow_move(session: &Session, from: &Path, to: &Path) {
    let moved = |path: &Path| {
        let swap = |old: &Path, new: &Path| Some(new.join(path.strip_prefix(old).ok()?));
        swap(from, to).or_else(|| swap(to, from))
    };
    let store = &session.broker.store;
    let records = session
        .locks
        .store()
        .and_then(|()| store.records())
        .unwrap_or_default();
    let records: Vec<_> = records
        .into_iter()
        .filter_map(|record| Some((moved(&record.path)?, record)))
        .collect();
    records.iter().for_each(|(_, record)| store.unlist(record));
    for (path, record) in records {
        _ = store.save(&Record {
            path: path.into(),
            ..record
        });
    }
    session.broker.pending.change(|lists| {
        let drafts: Vec<_> = lists
            .drafts
            .extract_if(|path, _| moved(path).is_some())
            .collect();
        lists.drafts.extend(
            drafts
                .into_iter()
                .filter_map(|(path, draft)| Some((moved(&path)?, draft))),
        );
        lists
            .urgent
            .iter_mut()
            .for_each(|path| *path = moved(path).unwrap_or_else(|| path.clone()));
    });
}
