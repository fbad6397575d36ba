//! The mounts that show held copies in the cell. The host takes one off by replacing its file, which
//! costs a view and never a guarantee: no tool can write the host's file in any case.

use std::collections::HashSet;
use std::os::fd::AsFd;
use std::path::Path;

use pinfold_policy::change::Kind;
use pinfold_protocol::broker::{FileId, Request};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};

use super::store::{Look, Record};
use crate::call::Session;
use crate::place::{Place, stat_in, stat_of};
use crate::tool::HANDLE;

/// git writes a lock and renames it, and never reads it.
fn is_shown(session: &Session, record: &Record) -> bool {
    let (posture, path) = (session.posture(), &*record.path);
    record.base.is_some()
        && record.kind != Kind::Lock
        && posture
            .mount_of(path)
            .is_none_or(|mount| mount.kind.shows_host())
        && !posture.guards.iter().any(|guard| guard.path.holds(path))
}

pub fn show(session: &Session, record: &Record) -> Result<()> {
    if !is_shown(session, record) {
        return Ok(());
    }
    let (broker, place) = (session.broker, Place::at(&record.path)?);
    let copy = rustix::fs::openat(
        broker.store.user_folder(),
        broker.store.copy_of(record),
        HANDLE | OFlags::NOFOLLOW,
        Mode::empty(),
    )?;
    let id = stat_of(&copy)?.id;
    if place.found()?.is_some_and(|found| found.id == id) {
        return Ok(());
    }
    // An older copy may be there, and this one may be where the host has moved its file to.
    hide_at(session, &record.path);
    hide(session, id);
    if !broker
        .link
        .agrees(Request::Show, &[copy.as_fd(), place.handle()?.as_fd()])
    {
        return Err(Errno::IO);
    }
    let view = place.handle()?;
    broker.pending.change(|lists| lists.views.insert(id, view));
    broker.link.busy();
    Ok(())
}

fn hide(session: &Session, copy: FileId) -> bool {
    let view = session
        .broker
        .pending
        .change(|lists| lists.views.remove(&copy));
    view.is_some_and(|view| session.broker.link.agrees(Request::Hide, &[view.as_fd()]))
}

/// Says whether a view was there.
pub fn hide_at(session: &Session, path: &Path) -> bool {
    let found = Place::at(path).and_then(|place| place.found());
    found
        .ok()
        .flatten()
        .is_some_and(|found| hide(session, found.id))
}

/// Brings the views in line with the store, which the owner and other cells change too.
pub fn refresh(session: &Session) -> Result<()> {
    let (host, store) = (&session.broker.host, &session.broker.store);
    session.locks.store()?;
    // One whose file cannot be looked at just now is neither ended nor shown.
    let current = store
        .records()?
        .into_iter()
        .filter_map(|record| store.check(host, record, Look::Quick).ok()?);
    let records: Vec<Record> = current.filter(|record| is_shown(session, record)).collect();
    let id_of = |record| {
        Some(
            stat_in(store.user_folder(), store.copy_of(record))
                .ok()??
                .id,
        )
    };
    let wanted: HashSet<FileId> = records.iter().filter_map(id_of).collect();
    let shown: Vec<FileId> = session
        .broker
        .pending
        .lists
        .lock()
        .views
        .keys()
        .copied()
        .collect();
    shown
        .into_iter()
        .filter(|id| !wanted.contains(id))
        .for_each(|id| _ = hide(session, id));
    records
        .iter()
        .try_for_each(|record| match show(session, record) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::ACCESS) => Ok(()),
            shown => shown,
        })
}
