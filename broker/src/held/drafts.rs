//! Judges the copies that this cell's tools have written. One lands if it equals what the host has
//! or last had there, or is harmless. The rest are reported.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use pinfold_policy::change::{self, Kind};
use pinfold_policy::git::named;
use pinfold_policy::{Denial, OsText, Rule};
use rustix::fs::Mode;
use rustix::io::{Errno, Result};

use super::store::{Record, read_on_host};
use super::{Content, current, hosts_file, views};
use crate::call::{Call, Session};
use crate::place::stat_of;
use crate::staged::Staged;
use crate::tool::{Ended, Origin};
use crate::{deletion, make};

const HELD: &str = "The host runs or trusts this path, so it keeps its own version, and only cells see the tool's. \
    The owner can review that with `pinfold held diff`, and take it with `pinfold held accept`.";
const ALSO_STAGED: &str = " git's index or HEAD has the tool's version too, as `git diff HEAD` shows on the host, \
    so a checkout or a stash there would put it in place.";
const UNSEEN: &str = "This does not lead to a git directory that is protected, so neither the host nor a cell sees it. \
    The owner can review it with `pinfold held diff`, and take it with `pinfold held accept`.";

#[derive(Clone, Copy)]
pub struct Draft {
    kind: Kind,
    origin: Origin,
    is_judged: bool,
}

pub fn add(call: &Call, record: &Record) {
    let (path, draft) = (
        record.path.to_path_buf(),
        Draft {
            kind: record.kind,
            origin: call.tool.origin(),
            is_judged: false,
        },
    );
    // A lock is judged when it is renamed.
    if draft.kind == Kind::Lock {
        return;
    }
    call.broker.pending.change(|lists| {
        if draft.kind != Kind::Settings && !lists.urgent.contains(&path) {
            lists.urgent.push(path.clone());
        }
        lists.drafts.insert(path, draft);
    });
    call.broker.link.busy();
}

/// Puts a fresh copy on the host, so no descriptor or link of a tool's leads to it.
fn land(session: &Session, path: &Path, content: &Content) -> Result<()> {
    let (folder, name) = session.broker.host.locate(path)?;
    let earlier = hosts_file(session, path)?;
    let is_tools = deletion::applies(session, path)
        && earlier.is_none_or(|found| deletion::is_made(session, found));
    views::hide_at(session, path);
    make::replace(&folder, name, |temporary| {
        content.write_new(&folder, temporary)
    })?;
    earlier
        .filter(|_| is_tools)
        .into_iter()
        .for_each(|found| deletion::note_removed(session, found));
    deletion::note_made(session, path, || {
        Ok(hosts_file(session, path)?.filter(|_| is_tools))
    });
    Ok(())
}

/// Lands a snapshot of one of git's files, if that is harmless.
fn land_if_harmless(
    session: &Session,
    path: &Path,
    kind: Kind,
    content: &Content,
    earlier: Option<&Content>,
) -> Result<bool> {
    let (host, store) = (&session.broker.host, &session.broker.store);
    let (Some(bytes), earlier @ (None | Some(Some(_)))) =
        (content.bytes()?, earlier.map(Content::bytes).transpose()?)
    else {
        return Ok(false);
    };
    let earlier = earlier.flatten();
    let draft = change::Draft {
        path,
        kind,
        bytes: &bytes,
        is_link: content.is_link(),
        earlier: earlier.as_deref(),
    };
    let git_dir = stat_of(host.locate(path)?.0)?.id;
    let before = if kind == Kind::Config {
        store.history(git_dir)?
    } else {
        Default::default()
    };
    let mut after = before.clone();
    if !session.rules.may_land(&draft, &mut after, host) {
        return Ok(false);
    }
    // First, so that no remote is ever on the host without being known for a tool's.
    if after != before {
        store.set_history(git_dir, &after)?;
    }
    let mode = content.mode() & Mode::from_raw_mode(0o664) | Mode::RUSR | Mode::WUSR;
    land(
        session,
        path,
        &if content.is_link() {
            Content::Link(bytes)
        } else {
            Content::Bytes(bytes, mode)
        },
    )?;
    Ok(true)
}

/// What the host had before a tool removed it, if that may simply come back. A posture that was made
/// while a config was away has not protected the files that it names.
fn last_had(session: &Session, path: &Path, kind: Kind) -> Result<Option<Content>> {
    let content = session.broker.store.removed(path)?;
    let is_recent = session
        .broker
        .pending
        .lists
        .lock()
        .removed
        .contains_key(path);
    let Some(config) = content
        .as_ref()
        .filter(|_| kind == Kind::Config && !is_recent)
    else {
        return Ok(content);
    };
    let names_files = config
        .bytes()?
        .is_none_or(|bytes| named::names_files(&bytes));
    Ok(content.filter(|_| !names_files))
}

/// Says whether the host now has this version. The record, if there is one, has then ended.
pub fn try_land(
    session: &Session,
    path: &Path,
    kind: Kind,
    content: &Content,
    record: Option<&Record>,
) -> Result<bool> {
    let (host, store) = (&session.broker.host, &session.broker.store);
    let (hosts, fingerprint) = (read_on_host(host, path)?, content.fingerprint()?);
    let is_same = |other: &Content| other.fingerprint().map(|it| it == fingerprint);
    let lacks_it = hosts.is_none() || record.is_some_and(Record::is_new);
    let has_landed = match if lacks_it {
        last_had(session, path, kind)?
    } else {
        None
    } {
        _ if kind == Kind::Lock => false,
        Some(last_had) if is_same(&last_had)? => land(session, path, &last_had).map(|()| true)?,
        // To equal a placeholder is to be a new file.
        _ if kind == Kind::Settings && lacks_it => false,
        _ if hosts.as_ref().map_or(Ok(false), is_same)? => true,
        _ if kind == Kind::Settings => false,
        last_had => land_if_harmless(
            session,
            path,
            kind,
            content,
            if lacks_it { last_had } else { hosts }.as_ref(),
        )?,
    };
    if has_landed {
        views::hide_at(session, path);
        record.into_iter().for_each(|record| store.discard(record));
        store.forget_removed(path);
        session
            .broker
            .pending
            .change(|lists| (lists.drafts.remove(path), lists.removed.remove(path)));
    }
    Ok(has_landed)
}

/// Judges the config of a folder that is about to become a git directory.
pub fn adopt_config(session: &Session, path: &Path) -> Result<bool> {
    session.locks.store()?;
    let content = read_on_host(&session.broker.host, path)?.ok_or(Errno::NOENT)?;
    land_if_harmless(
        session,
        path,
        Kind::Config,
        &content,
        session.broker.store.removed(path)?.as_ref(),
    )
}

enum Outcome {
    /// It has landed, or ended in another way.
    Over,
    IsBeingWritten(Box<Record>),
    Stays,
}

/// An error leaves the copy held.
fn judge(session: &Session, path: &Path) -> Result<Outcome> {
    let outcome = match current(session, path)? {
        None => Outcome::Over,
        Some(record) => match session.broker.store.content(&record) {
            Ok(content) if content.has_writer() => {
                return Ok(Outcome::IsBeingWritten(record.into()));
            }
            Ok(content)
                if try_land(session, path, record.kind, &content, Some(&record)) == Ok(true) =>
            {
                Outcome::Over
            }
            _ => Outcome::Stays,
        },
    };
    session.broker.pending.change(|lists| {
        lists.urgent.retain(|urgent| urgent != path);
        match outcome {
            Outcome::Over => _ = lists.drafts.remove(path),
            _ => lists
                .drafts
                .get_mut(path)
                .into_iter()
                .for_each(|draft| draft.is_judged = true),
        }
    });
    Ok(outcome)
}

/// Judges git's own files, and as a program starts, those whose writer has ended. A file that git
/// has checked out must keep its inode until then, or git would take it for changed.
pub fn land_finished(session: &Session, starts_program: bool) {
    let due: Vec<PathBuf> = {
        let (lists, mut gone) = (session.broker.pending.lists.lock(), HashMap::new());
        let drafts = starts_program
            .then_some(&lists.drafts)
            .into_iter()
            .flatten();
        // What a `.git` file leads to may have become a git directory since.
        let waiting = drafts.filter(|(_, draft)| !draft.is_judged || draft.kind == Kind::GitFile);
        let finished = waiting.filter(|(_, draft)| {
            draft.kind == Kind::GitFile
                || *gone
                    .entry(draft.origin.thread)
                    .or_insert_with(|| draft.origin.is_gone())
        });
        lists
            .urgent
            .iter()
            .chain(finished.map(|(path, _)| path))
            .cloned()
            .collect()
    };
    due.iter().for_each(|path| _ = judge(session, path));
}

/// Judges what an ended run has written, and returns the paths of what stays held.
pub fn land_after(session: &Session, ended: Ended) -> Vec<(PathBuf, Origin)> {
    let lists = session.broker.pending.lists.lock();
    let mut due: Vec<_> = lists
        .drafts
        .iter()
        .map(|(path, draft)| (path.clone(), draft.origin))
        .collect();
    drop(lists);
    due.retain(|(path, origin)| {
        let outcome = ended.covers(*origin).then(|| judge(session, path));
        if matches!(outcome, Some(Ok(Outcome::Stays) | Err(_))) {
            session.broker.pending.change(|lists| {
                lists.urgent.retain(|urgent| urgent != path);
                lists.drafts.remove(path)
            });
        }
        match outcome {
            // A server that only has the file open has changed nothing yet.
            Some(Ok(Outcome::IsBeingWritten(record))) => {
                let now = session
                    .broker
                    .store
                    .content(&record)
                    .and_then(|content| content.fingerprint());
                now.ok() != record.base.map(|base| base.fingerprint)
            }
            Some(Ok(Outcome::Stays) | Err(_)) => true,
            _ => false,
        }
    });
    due.sort_by(|a, b| a.0.cmp(&b.0));
    due
}

/// Reports each version once. It takes the paths that it reports out of `staged`.
pub fn report(session: &Session, held: Vec<(PathBuf, Origin)>, staged: &mut Staged) {
    let store = &session.broker.store;
    for (path, origin) in held {
        let record = match current(session, &path) {
            Ok(None) => continue,
            record => record.ok().flatten(),
        };
        let is_unseen = record.as_ref().is_some_and(|record| record.base.is_none());
        if let Some(record) = record
            && let Ok(now) = store
                .content(&record)
                .and_then(|content| content.fingerprint())
        {
            if record
                .reported
                .as_ref()
                .is_some_and(|(reported, _)| *reported == now)
            {
                continue;
            }
            _ = store.save(&Record {
                reported: Some((now, origin.tag)),
                ..record
            });
        }
        let also = if staged.remove(&path).is_some() {
            ALSO_STAGED
        } else {
            ""
        };
        let advice = if is_unseen {
            UNSEEN.into()
        } else {
            format!("{HELD}{also}")
        };
        let denial = session.posture().denial_with(
            Rule::ProtectedPath,
            Denial::HOLD,
            OsText::from(path),
            &advice,
        );
        session.broker.link.deny(origin.tag, denial);
    }
}
