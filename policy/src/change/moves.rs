//! Moving a folder changes the path of all that is in it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::git_dir::{MEMBERS, SIGNS};
use super::rules::name_of;
use super::{Node, Rules, Status, names};
use crate::host::{Entry, Files};
use crate::{EffectClass, Rule};

impl Rules {
    /// The rule that keeps a folder where it is, and keeps another from taking its place.
    pub fn pins(&self, folder: &Path) -> Option<Rule> {
        self.pinned.get(folder.as_os_str()).copied()
    }

    /// Whether everything in a folder keeps its status when that moves, whatever it is. If not, each
    /// thing in it has to be judged.
    pub fn is_plain_move(&self, from: &Path, to: &Path, files: &dyn Files) -> bool {
        let is_plain = |folder: &Path| {
            let name = name_of(folder);
            let is_among = |names: &[&str]| {
                folder
                    .iter()
                    .any(|part| names::is_any(part.as_encoded_bytes(), names))
            };
            let names_hooks =
                |hooks: Vec<PathBuf>| hooks.iter().any(|hooks| hooks.starts_with(folder));
            self.status(folder, Node::Folder, files) == Status::Ordinary
                && self.status(&folder.join("file"), Node::Link, files) == Status::Ordinary
                && !names::is_any(name, MEMBERS)
                && !names::is_any(name, &SIGNS)
                && !names::is_on_the_way(name)
                && (!self.posture.denies(EffectClass::GitCommit) || !is_among(&["refs"]))
                && !self.is_linked_git_dir(folder, files)
                && !self.is_named_in_checkout(folder, Node::Folder, files)
                && !self
                    .hook_folders_around(folder, files)
                    .is_none_or(names_hooks)
        };
        let zone = |folder| {
            (
                self.in_worktree(folder).is_some(),
                self.is_among_packages(folder),
            )
        };
        self.lasting_mount(from).is_none()
            || self.protect.is_empty()
                && self.unprotect.is_none()
                && zone(from) == zone(to)
                && is_plain(from)
                && is_plain(to)
    }
}

/// The host's files as they would be if `path` had what `source` has now.
pub struct Assuming<'a> {
    pub files: &'a dyn Files,
    pub path: &'a Path,
    pub source: &'a Path,
}

impl Assuming<'_> {
    fn now(&self, path: &Path) -> PathBuf {
        let moved = path
            .strip_prefix(self.path)
            .map(|rest| self.source.iter().chain(rest).collect());
        moved.unwrap_or_else(|_| path.into())
    }
}

impl Files for Assuming<'_> {
    fn entry(&self, path: &Path) -> Entry {
        self.files.entry(&self.now(path))
    }

    fn list(&self, folder: &Path, most: usize) -> Option<Vec<OsString>> {
        self.files.list(&self.now(folder), most)
    }

    fn read(&self, file: &Path) -> Option<Vec<u8>> {
        self.files.read(&self.now(file))
    }
}
