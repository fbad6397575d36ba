//! Removing protected files, and the removals of git's that wait for a new file.
//!
//! git replaces a file by removing it and making it anew. If the host is to keep its own, or the
//! file is to stay, the removal only answers success.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;

use pinfold_policy::change::{Kind, Node, Status};
use pinfold_policy::host::{Entry, Files};
use pinfold_policy::{Denial, OsText, Rule};
use rustix::fs::{AtFlags, FileType};
use rustix::io::{Errno, Result};

use super::{current, hosts_file, remember, views};
use crate::call::{Call, Session};
use crate::deletion;
use crate::place::Found;
use crate::tool::{Ended, Origin};

const STAYS: &str = "git was told that the file is gone, so that it could finish, but the file stays. Ask the operator to delete it.";
const REMOVED: &str = "The host ran or trusted this file, and a tool has removed it. If git has it, `git restore` brings it back.";

pub struct Deferred {
    origin: Origin,
    /// The rule under which the file stays, if no new one follows.
    stays: Option<Rule>,
    /// What the host had, which is all that may be removed later.
    found: Option<Found>,
}

pub struct Removal<'a> {
    pub path: &'a Path,
    pub origin: Origin,
}

pub fn defer(call: &Call, path: &Path, stays: Option<Rule>) -> Result<()> {
    let record = current(call, path)?;
    // The user has edited the file in place, behind the view that git looked at.
    let is_stale = record.is_none() && views::hide_at(call, path);
    let stays = stays.or(is_stale.then_some(Rule::ProtectedPath));
    // What a tool's checkout added is the tool's own to take away again.
    let is_tools = !deletion::applies(call, path) && record.is_some_and(|record| record.is_new());
    let deferred = Deferred {
        origin: call.tool.origin(),
        stays: stays.filter(|_| !is_tools),
        found: hosts_file(call, path)?,
    };
    call.broker
        .pending
        .change(|lists| lists.deferred.insert(path.into(), deferred));
    call.broker.link.busy();
    Ok(())
}

/// Says whether a removal was waiting for the new file that now comes to this path.
pub fn take(session: &Session, path: &Path) -> bool {
    let pending = &session.broker.pending;
    pending.has_work.load(SeqCst)
        && pending
            .change(|lists| lists.deferred.remove(path))
            .is_some()
}

/// Ends the wait of the removals that `is_due` picks, as no new file has followed.
pub fn finish(session: &Session, is_due: impl Fn(Removal) -> bool) {
    let pending = &session.broker.pending;
    if !pending.has_work.load(SeqCst) {
        return;
    }
    let is_due = |path: &PathBuf, deferred: &mut Deferred| {
        is_due(Removal {
            path,
            origin: deferred.origin,
        })
    };
    let mut due: Vec<_> = pending.change(|lists| lists.deferred.extract_if(is_due).collect());
    due.sort_by(|a, b| a.0.cmp(&b.0));
    for (
        path,
        Deferred {
            origin,
            stays,
            found,
        },
    ) in due
    {
        let stays = stays.or_else(|| {
            let is_unchanged = hosts_file(session, &path).is_ok_and(|now| now == found);
            (is_unchanged && remove(session, &path, origin).is_err()).then_some(Rule::ProtectedPath)
        });
        if let Some(rule) = stays {
            session.broker.link.deny(
                origin.tag,
                session
                    .posture()
                    .denial_with(rule, "remove", OsText::from(path), STAYS),
            );
        }
    }
}

/// Removes a protected file with its copy. The store keeps what the host had.
pub fn remove(session: &Session, path: &Path, origin: Origin) -> Result<()> {
    let (broker, record, found) = (
        session.broker,
        current(session, path)?,
        hosts_file(session, path)?,
    );
    let node = if found.is_some_and(|found| found.kind == FileType::Symlink) {
        Node::Link
    } else {
        Node::File
    };
    let status = session.status(path, node);
    if record.is_none() && (found.is_none() || status == Status::Held(Kind::Lock)) {
        return Err(Errno::NOENT);
    }
    // git makes and removes its other files in the course of its work.
    let is_missed = matches!(status, Status::Held(Kind::Settings | Kind::Config))
        && !record.as_ref().is_some_and(|it| it.is_new());
    if is_missed {
        remember(session, path)?;
    }
    views::hide_at(session, path);
    if let Some(found) = found {
        let (folder, name) = broker.host.locate(path)?;
        rustix::fs::unlinkat(folder, name, AtFlags::empty())
            .inspect_err(|_| record.iter().for_each(|it| _ = views::show(session, it)))?;
        if deletion::applies(session, path) {
            deletion::note_removed(session, found);
        }
    }
    record
        .iter()
        .for_each(|record| broker.store.discard(record));
    broker.pending.change(|lists| {
        lists.drafts.remove(path);
        lists
            .removed
            .extend(is_missed.then(|| (path.into(), origin)));
    });
    if is_missed {
        broker.link.busy();
    }
    Ok(())
}

/// A repository that is made where another was is a new one. The worktree's own is not.
pub fn note_folder_removed(session: &Session, folder: &Path) {
    if !session
        .posture()
        .protection
        .git_dirs
        .iter()
        .any(|own| **own == *folder)
    {
        session.broker.store.forget_removed(&folder.join("config"));
    }
}

/// Reports the protected files that an ended run has removed, unless their project went with them.
pub fn report(session: &Session, ended: Ended) {
    let broker = session.broker;
    let mut removed: Vec<_> = broker.pending.change(|lists| {
        lists
            .removed
            .extract_if(|_, origin| ended.covers(*origin))
            .collect()
    });
    removed.sort_by(|a, b| a.0.cmp(&b.0));
    for (path, origin) in removed {
        let owner = session.rules.owner_of(&path);
        let is_own = session
            .posture()
            .protection
            .git_dirs
            .iter()
            .any(|own| **own == *owner);
        if broker.host.entry(owner) == Entry::Absent && !is_own {
            broker.store.forget_removed(&path);
        } else if broker.host.entry(&path) == Entry::Absent {
            let denial = session.posture().denial_with(
                Rule::ProtectedPath,
                Denial::REMOVED,
                OsText::from(path),
                REMOVED,
            );
            broker.link.deny(origin.tag, denial);
        }
    }
}
