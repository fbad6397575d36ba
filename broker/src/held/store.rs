//! A worktree's held copies on disk, in the user's folder in Pinfold's state.
//!
//! Files there are named by digests, so nothing in it is ever a repository or a project. Whoever
//! uses it holds the store's lock.

use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pinfold_policy::OsText;
use pinfold_policy::change::Kind;
use pinfold_policy::git::harmless::History;
use pinfold_protocol::broker::{FileId, HELD_RECORDS, held_folder};
use pinfold_protocol::shim::Tag;
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::{Errno, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::content::{Content, Fingerprint};
use crate::host::{self, Host};
use crate::place::{Found, stat_in};
use crate::sys::errno_of;

const COPIES: &str = "copies";
/// What the host had at protected paths that tools removed.
const REMOVED: &str = "removed";
/// What is known of folders, by their identity.
const NOTES: &str = "notes";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub path: OsText,
    pub kind: Kind,
    /// The name of the copy. Each new version that replaces the file has a new one.
    pub copy: String,
    /// What the host has at the path. A `.git` file has nothing in its place, as git stops at an empty one.
    pub base: Option<Base>,
    /// The version that a run has reported, and that run.
    pub reported: Option<(Fingerprint, Option<Tag>)>,
    /// The version that the owner has been shown.
    pub reviewed: Option<Fingerprint>,
    /// The ordinary file that a tool moved here, and that the host therefore no longer has.
    pub moved_from: Option<OsText>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Base {
    pub fingerprint: Fingerprint,
    /// The broker made it, for the copy to be mounted on.
    pub is_placeholder: bool,
    pub id: FileId,
    /// The change time at which the file was last seen to have that fingerprint.
    pub changed: i64,
}

impl Record {
    /// Whether the host has no version of its own.
    pub fn is_new(&self) -> bool {
        self.base.as_ref().is_none_or(|base| base.is_placeholder)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Look {
    /// An unchanged change time will do. It is enough to show a copy, but not to replace the host's file.
    Quick,
    Thorough,
}

pub struct Store {
    user: OwnedFd,
    name: String,
    is_made: AtomicBool,
}

/// The host's file at a path, with the folder that it is in.
pub fn look_on_host(host: &Host, path: &Path) -> Result<Option<Found>> {
    match host.locate(path) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
        located => located.and_then(|(folder, name)| stat_in(folder, name)),
    }
}

pub fn read_on_host(host: &Host, path: &Path) -> Result<Option<Content>> {
    host.locate(path)
        .and_then(|(folder, name)| Content::at(folder, name))
}

impl Store {
    pub fn new(user: OwnedFd, worktree: &OsText) -> Self {
        Self {
            user,
            name: held_folder(worktree),
            is_made: false.into(),
        }
    }

    pub fn user_folder(&self) -> BorrowedFd<'_> {
        self.user.as_fd()
    }

    fn file(&self, shelf: &str, path: &Path) -> String {
        format!(
            "{}/{shelf}/{}",
            self.name,
            pinfold_policy::digest(path.as_os_str().as_bytes())
        )
    }

    fn note(&self, kind: &str, (_, inode, born): FileId) -> String {
        // A device's number can change with a restart.
        format!("{}/{NOTES}/{kind}-{inode}-{born}", self.name)
    }

    /// The path of a record's copy, from [`Self::user_folder`].
    pub fn copy_of(&self, record: &Record) -> String {
        self.copy(&record.copy)
    }

    pub fn copy(&self, name: &str) -> String {
        format!("{}/{COPIES}/{name}", self.name)
    }

    /// A name that no copy has.
    pub fn new_name(&self) -> Result<String> {
        if !self.is_made.load(Relaxed) {
            for folder in ["", HELD_RECORDS, COPIES, REMOVED, NOTES]
                .map(|shelf| format!("{}/{shelf}", self.name))
            {
                match rustix::fs::mkdirat(&self.user, &folder, Mode::RWXU) {
                    Err(Errno::EXIST) => {}
                    // The thread may have a tool's umask.
                    made => made.and_then(|()| {
                        rustix::fs::chmodat(&self.user, &folder, Mode::RWXU, AtFlags::empty())
                    })?,
                }
            }
            self.is_made.store(true, Relaxed);
        }
        let mut bytes = [0; 16];
        rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
        Ok(hex::encode(bytes))
    }

    pub fn remove_file(&self, file: &str) {
        _ = rustix::fs::unlinkat(&self.user, file, AtFlags::empty());
    }

    fn write(&self, file: &str, content: &Content) -> Result<()> {
        let new = self.copy(&self.new_name()?);
        content.write_new(&self.user, &new)?;
        rustix::fs::renameat(&self.user, &new, &self.user, file)
            .inspect_err(|_| self.remove_file(&new))
    }

    fn write_json(&self, file: &str, value: &impl Serialize) -> Result<()> {
        self.write(
            file,
            &Content::Bytes(
                serde_json::to_vec(value).map_err(errno_of)?,
                Mode::RUSR | Mode::WUSR,
            ),
        )
    }

    /// What a power cut has left empty counts as missing.
    fn read_json<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>> {
        let mut bytes = Vec::with_capacity(1024);
        match rustix::fs::openat(&self.user, file, OFlags::CLOEXEC, Mode::empty()) {
            Err(Errno::NOENT) => return Ok(None),
            opened => std::fs::File::from(opened?)
                .read_to_end(&mut bytes)
                .map_err(errno_of)?,
        };
        Ok(serde_json::from_slice(&bytes)
            .inspect_err(|_| self.remove_file(file))
            .ok())
    }

    pub fn save(&self, record: &Record) -> Result<()> {
        self.write_json(&self.file(HELD_RECORDS, &record.path), record)
    }

    /// Forgets a record, but leaves its copy for another to name.
    pub fn unlist(&self, record: &Record) {
        self.remove_file(&self.file(HELD_RECORDS, &record.path));
    }

    pub fn discard(&self, record: &Record) {
        self.unlist(record);
        self.remove_file(&self.copy_of(record));
    }

    pub fn content(&self, record: &Record) -> Result<Content> {
        Content::at(&self.user, self.copy_of(record))?.ok_or(Errno::NOENT)
    }

    /// Every record, whether or not the host has changed its file since.
    pub fn records(&self) -> Result<Vec<Record>> {
        let shelf = format!("{}/{HELD_RECORDS}", self.name);
        let names = match rustix::fs::openat(
            &self.user,
            &shelf,
            OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        ) {
            Err(Errno::NOENT) => return Ok(Vec::new()),
            opened => host::entries(opened?)?,
        };
        names
            .iter()
            .filter_map(|(name, _)| {
                self.read_json(&format!("{shelf}/{}", name.display()))
                    .transpose()
            })
            .collect()
    }

    /// The record for a path, unless the host has changed that file. The copy then ends.
    pub fn current(&self, host: &Host, path: &Path) -> Result<Option<Record>> {
        let record = self.read_json(&self.file(HELD_RECORDS, path))?;
        record.map_or(Ok(None), |record| self.check(host, record, Look::Thorough))
    }

    pub fn check(&self, host: &Host, mut record: Record, look: Look) -> Result<Option<Record>> {
        let (path, mut has_new_stamp) = (record.path.clone(), false);
        let holds = match (&mut record.base, look_on_host(host, &path)?) {
            (None, None) => host.locate(&path).is_ok(),
            // The host's git has just made a lock of its own, which is as empty as a placeholder.
            (Some(base), Some(now)) if record.kind == Kind::Lock && now.id != base.id => false,
            (Some(base), Some(now)) => {
                has_new_stamp = std::mem::replace(&mut base.changed, now.changed) != now.changed;
                base.id = now.id;
                let is_same = || {
                    Ok::<_, Errno>(
                        read_on_host(host, &path)?
                            .ok_or(Errno::NOENT)?
                            .fingerprint()?
                            == base.fingerprint,
                    )
                };
                look == Look::Quick && !has_new_stamp
                    || now.kind != rustix::fs::FileType::Directory && is_same()?
            }
            _ => false,
        };
        if !holds {
            self.discard(&record);
        } else if has_new_stamp {
            _ = self.save(&record);
        }
        Ok(holds.then_some(record))
    }

    pub fn keep_removed(&self, path: &Path, content: &Content) -> Result<()> {
        self.write(&self.file(REMOVED, path), content)
    }

    pub fn removed(&self, path: &Path) -> Result<Option<Content>> {
        Content::at(&self.user, self.file(REMOVED, path))
    }

    pub fn forget_removed(&self, path: &Path) {
        self.remove_file(&self.file(REMOVED, path));
    }

    pub fn history(&self, git_dir: FileId) -> Result<History> {
        self.read_json(&self.note("remotes", git_dir))
            .map(Option::unwrap_or_default)
    }

    pub fn set_history(&self, git_dir: FileId, history: &History) -> Result<()> {
        self.write_json(&self.note("remotes", git_dir), history)
    }

    pub fn note_planted_tag(&self, folder: FileId) -> Result<()> {
        self.write_json(&self.note("tag", folder), &())
    }

    pub fn has_planted_tag(&self, folder: FileId) -> bool {
        stat_in(&self.user, self.note("tag", folder)) != Ok(None)
    }
}
