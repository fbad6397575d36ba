//! Lists, compares, accepts and drops held copies for their owner, in a process of its own.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use pinfold_policy::OsText;
use pinfold_policy::change::Kind;
use pinfold_policy::host::Identity;
use pinfold_protocol::api::{Code, Error, HeldChange, HeldCopy};
use pinfold_protocol::held::{Action, Outcome, Task};
use pinfold_protocol::shim::MAX_ORDER;
use pinfold_protocol::wire::{self, Inbox};
use rustix::fs::{AtFlags, Mode};

use super::Content;
use super::store::{Look, Record, Store, read_on_host};
use crate::host::Host;
use crate::locks::{Locks, Scope};
use crate::make;
use crate::tool::HANDLE;

/// Of all the diffs in one answer.
const MOST_DIFF_BYTES: usize = 8 << 20;

/// Does the task that comes on standard input, once `become_user` has left the process that user's rights alone.
pub fn serve(become_user: impl FnOnce(&Identity) -> Result<()>) -> u8 {
    let (socket, mut outcome) = (rustix::stdio::stdin(), Outcome::default());
    let work = || {
        let mut inbox = Inbox::new(MAX_ORDER);
        let task: Task = inbox.receive(socket)?;
        let folder = inbox
            .take_fds(1)
            .and_then(|mut fds| fds.pop())
            .context("the task came without its folder")?;
        become_user(&task.user)?;
        carry_out(&task, folder, &mut outcome.done.held)
    };
    outcome.error = work().err().map(|error| {
        error
            .downcast()
            .unwrap_or_else(|error| Code::STORAGE.because(error))
    });
    wire::send(socket, &outcome, &[]).is_err().into()
}

fn carry_out(task: &Task, folder: OwnedFd, done: &mut Vec<HeldCopy>) -> Result<()> {
    let (store, host) = (
        Store::new(folder, &task.worktree),
        Host::new(rustix::fs::open("/", HANDLE, Mode::empty())?),
    );
    let locks = Locks::new(store.user_folder(), &task.worktree, &[]);
    locks
        .tree(Scope::Shared)
        .and_then(|()| locks.store())
        .context("cannot lock the held copies")?;
    let mut records = Vec::new();
    for record in store
        .records()
        .context("cannot read the held copies")?
        .into_iter()
        .filter(|it| it.kind != Kind::Lock)
    {
        let path = record.path.clone();
        records.extend(
            store
                .check(&host, record, Look::Thorough)
                .with_context(|| format!("cannot look at {path}"))?,
        );
    }
    records.sort_by(|a, b| a.path.cmp(&b.path));
    let wanted: Vec<_> = task
        .paths
        .iter()
        .map(|path| task.worktree.join(path))
        .collect();
    if let Some(unknown) = wanted
        .iter()
        .find(|path| !records.iter().any(|record| record.path.starts_with(path)))
    {
        let why = format!(
            "no copy of {} is held; `pinfold held list` shows those that are",
            OsText::from(unknown)
        );
        return Err(Code::NOT_FOUND.because(why).into());
    }
    records.retain(|record| {
        wanted.is_empty() || wanted.iter().any(|path| record.path.starts_with(path))
    });
    let owner = Owner {
        store: &store,
        host: &host,
        worktree: &task.worktree,
    };
    if task.action == Action::Accept {
        records
            .iter()
            .try_for_each(|record| owner.check_reviewed(record, &owner.content(record)?))?;
    }
    let is_spared = |record: &mut Record| {
        task.action == Action::Drop
            && record.moved_from.is_some()
            && !wanted.iter().any(|path| *path == *record.path)
    };
    let spared: Vec<_> = records.extract_if(.., is_spared).collect();
    let mut room = MOST_DIFF_BYTES;
    for record in records {
        let (content, path) = (owner.content(&record)?, owner.shown(&record.path));
        let mut copy = HeldCopy {
            change: if record.is_new() {
                HeldChange::Added
            } else {
                HeldChange::Modified
            },
            run: record
                .reported
                .as_ref()
                .and_then(|(_, tag)| Some(tag.as_ref()?.to_string())),
            digest: content.fingerprint()?.digest,
            diff: None,
            path: path.clone(),
        };
        match task.action {
            Action::List => Ok(()),
            Action::Diff => owner
                .diff(record, &content, &mut room)
                .map(|diff| copy.diff = Some(diff)),
            Action::Accept => owner.accept(&record, &content),
            Action::Drop => owner.drop(&record),
        }
        .with_context(|| format!("cannot {} {path}", task.action))?;
        done.push(copy);
    }
    let Some(Record {
        path,
        moved_from: Some(from),
        ..
    }) = spared.first()
    else {
        return Ok(());
    };
    let (path, from) = (owner.shown(path), owner.shown(from));
    let why = format!(
        "a tool moved {from} to {path}, so that copy is all that is left of it; accept it, move it back with `pinfold run -- mv`, or drop it by its own name"
    );
    Err(Code::CONFLICT.because(why).into())
}

struct Owner<'a> {
    store: &'a Store,
    host: &'a Host,
    worktree: &'a Path,
}

/// A version in memory, where no tool can change it, unless it is too large for that.
fn snapshot(content: Content) -> Result<Content> {
    Ok(match content.bytes()? {
        Some(bytes) if !content.is_link() => Content::Bytes(bytes, content.mode()),
        _ => content,
    })
}

impl Owner<'_> {
    fn shown(&self, path: &Path) -> OsText {
        path.strip_prefix(self.worktree).unwrap_or(path).into()
    }

    fn content(&self, record: &Record) -> Result<Content> {
        // A tool can take away even the owner's right to read its copy.
        let content = self.store.content(record).or_else(|_| {
            rustix::fs::chmodat(
                self.store.user_folder(),
                self.store.copy_of(record),
                Mode::RUSR | Mode::WUSR,
                AtFlags::empty(),
            )?;
            self.store.content(record)
        });
        snapshot(
            content
                .with_context(|| format!("cannot read the copy of {}", self.shown(&record.path)))?,
        )
    }

    fn check_reviewed(&self, record: &Record, content: &Content) -> Result<()> {
        if record.reviewed.is_none() || record.reviewed == Some(content.fingerprint()?) {
            return Ok(());
        }
        let why = format!(
            "a tool has changed {} since you compared it; look again with `pinfold held diff`",
            self.shown(&record.path)
        );
        Err(Error::into(Code::CONFLICT.because(why)))
    }

    fn accept(&self, record: &Record, content: &Content) -> Result<()> {
        let ((folder, name), mut refusal) = (self.host.locate(&record.path)?, Ok(()));
        // It is the new file that is checked, as a tool may be writing the copy.
        let replaced = make::replace(&folder, name, |temporary| {
            content.write_new(&folder, temporary)?;
            refusal = Content::at(&folder, temporary)?
                .map_or(Ok(()), |written| self.check_reviewed(record, &written));
            refusal
                .as_ref()
                .map(drop)
                .map_err(|_| rustix::io::Errno::CANCELED)
        });
        refusal.and(replaced.map_err(Into::into))?;
        self.store.discard(record);
        self.store.forget_removed(&record.path);
        Ok(())
    }

    fn drop(&self, record: &Record) -> Result<()> {
        // One that the user has open is about to be the user's own.
        if record.is_new()
            && read_on_host(self.host, &record.path)?
                .is_some_and(|placeholder| !placeholder.has_writer())
        {
            let (folder, name) = self.host.locate(&record.path)?;
            rustix::fs::unlinkat(folder, name, AtFlags::empty())?;
        }
        self.store.discard(record);
        Ok(())
    }

    /// In the form that `git diff` prints.
    fn diff(&self, record: Record, content: &Content, room: &mut usize) -> Result<String> {
        let (path, hosts) = (
            self.shown(&record.path).to_string(),
            read_on_host(self.host, &record.path)?.filter(|_| !record.is_new()),
        );
        let mode = |it: &Content| {
            if it.is_link() {
                0o120000
            } else {
                0o100000 | it.mode().bits()
            }
        };
        let [old_name, new_name] =
            ["a", "b"].map(|side| format!("{side}/{}", path.trim_start_matches('/')));
        let mut diff = format!("diff --git {old_name} {new_name}\n");
        match &hosts {
            None => diff += &format!("new file mode {:o}\n", mode(content)),
            Some(hosts) if mode(hosts) != mode(content) => {
                diff += &format!("old mode {:o}\nnew mode {:o}\n", mode(hosts), mode(content))
            }
            Some(_) => {}
        }
        let old_name = if hosts.is_some() {
            &old_name
        } else {
            "/dev/null"
        };
        let old = hosts
            .as_ref()
            .map_or(Ok(Some(Vec::new())), Content::bytes)?;
        match old
            .zip(content.bytes()?)
            .filter(|(old, new)| old.len() + new.len() <= *room)
        {
            Some((old, new)) => {
                let [old, new] = [&old, &new].map(|bytes| String::from_utf8_lossy(bytes));
                let lines = similar::TextDiff::configure()
                    .timeout(Duration::from_secs(1))
                    .diff_lines(&*old, &*new);
                diff += &lines.unified_diff().header(old_name, &new_name).to_string();
            }
            None => {
                diff += "The file is too large to compare here. Read it in a cell, or compare fewer files.\n"
            }
        }
        *room = room.saturating_sub(diff.len());
        self.store.save(&Record {
            reviewed: Some(content.fingerprint()?),
            ..record
        })?;
        Ok(diff)
    }
}
