//! What a path is to git, in any repository at any depth.

use std::path::{Path, PathBuf};

use super::names::{self, is, is_any};
use super::rules::{is_inert, name_of};
use super::{Kind, Node, Rules, Status};
use crate::EffectClass::{GitCommit, WorkspaceMutation};
use crate::git::repository::Repository;
use crate::host::{Entry, Files, resolve};
use crate::{Rule, git};

/// The names that mean something at the top of a git directory.
#[rustfmt::skip]
pub(super) const MEMBERS: &[&str] = &[
    "config", "hooks", "remotes", "branches", "worktrees", "rebase-merge", "sequencer", "head", "refs", "packed-refs",
    "packed-refs.new", "reftable", "info",
];

/// The names whose making can turn their folder into a git directory.
pub(super) const SIGNS: [&str; 3] = ["head", "objects", "worktrees"];

/// git replaces a file by renaming its lock, which has this ending.
fn unlocked(name: &[u8]) -> (&[u8], bool) {
    names::without(name, ".lock").map_or((name, false), |name| (name, true))
}

impl Rules {
    pub(super) fn is_git_dir_by_name(&self, folder: &Path) -> bool {
        is(name_of(folder), ".git") || self.git_dirs.contains(folder.as_os_str())
    }

    /// Whether git could take a folder for a repository, or for what linked worktrees share. One
    /// that cannot be looked into could be either.
    pub fn is_git_dir(&self, folder: &Path, files: &dyn Files) -> bool {
        let has = |name: &str| files.entry(&folder.join(name)) != Entry::Absent;
        self.is_git_dir_by_name(folder) || has("objects") && (has("HEAD") || has("worktrees"))
    }

    /// Whether a folder is where a linked worktree keeps its own `HEAD` and index.
    pub(super) fn is_linked_git_dir(&self, folder: &Path, files: &dyn Files) -> bool {
        let list = folder
            .parent()
            .filter(|list| is(name_of(list), "worktrees"));
        list.and_then(Path::parent)
            .is_some_and(|common| self.is_git_dir(common, files))
    }

    /// Whether a path lies in a git directory that is known without looking at any file.
    pub fn is_beneath_git_dir(&self, path: &Path) -> bool {
        path.ancestors()
            .skip(1)
            .any(|folder| self.is_git_dir_by_name(folder))
    }

    /// Whether making `path` could turn its folder into a git directory, and so protect what is in that.
    pub fn is_sign_of_git_dir(&self, path: &Path) -> bool {
        is_any(name_of(path), &SIGNS)
            && self.lasting_mount(path).is_some()
            && path
                .parent()
                .is_some_and(|folder| !self.is_git_dir_by_name(folder))
    }

    /// `parts` are the end of `path`, from its mount on.
    pub(super) fn in_git_dir(
        &self,
        path: &Path,
        parts: &[&[u8]],
        node: Node,
        files: &dyn Files,
    ) -> Status {
        let mut status = self.by_own_name(path, node, files);
        // The host's git writes through a link that it finds there.
        if node == Node::Link && self.is_beneath_git_dir(path) {
            status = status.or_stricter(Status::Held(Kind::Settings));
        }
        for (depth, _) in parts
            .iter()
            .rev()
            .enumerate()
            .filter(|(_, name)| is_any(unlocked(name).0, MEMBERS))
        {
            let Some(folder) = path.ancestors().nth(depth + 1) else {
                break;
            };
            let found = self.as_member(path, &parts[parts.len() - 1 - depth..], node, files);
            if found != Status::Ordinary
                && (self.is_git_dir(folder, files) || self.is_linked_git_dir(folder, files))
            {
                status = found.or_stricter(status);
            }
        }
        status
    }

    /// The names that git reads wherever it is led to them.
    fn by_own_name(&self, path: &Path, node: Node, files: &dyn Files) -> Status {
        let (name, is_lock) = unlocked(name_of(path));
        let Some(folder) = path.parent().filter(|_| node != Node::Folder) else {
            return Status::Ordinary;
        };
        let is_top =
            *self.posture.worktree == *folder && self.posture.protection.own_git_dir.is_some();
        let kind = match name {
            // With `.git` broken, git would take a folder that has a `HEAD` for the repository.
            _ if is_top && is_any(name_of(path), &[".git", "head"]) => {
                return Status::Denied(Rule::ProtectedPath);
            }
            _ if is(name_of(path), ".git") => Kind::GitFile,
            _ if is(name, "commondir") && self.is_linked_git_dir(folder, files) => Kind::CommonDir,
            _ if is(name, "commondir") && self.is_git_dir(folder, files) => {
                return Status::Denied(Rule::ProtectedPath);
            }
            _ if is(name, "commondir") => Kind::Settings,
            _ if is(name, "gitdir") && self.is_linked_git_dir(folder, files) => Kind::BackLink,
            _ if is(name, "config.worktree") => Kind::Config,
            _ if is(name, "git-rebase-todo") => Kind::Steps,
            _ if is(name, ".gitmodules")
                && self.posture.denies(WorkspaceMutation)
                && !self.is_among_packages(path) =>
            {
                return Status::Denied(WorkspaceMutation.into());
            }
            _ => return Status::Ordinary,
        };
        let is_own = self.posture.protection.own_git_dir.as_deref() == Some(folder);
        match kind {
            Kind::CommonDir | Kind::BackLink if is_own => Status::Denied(Rule::ProtectedPath),
            _ => Status::Held(if is_lock { Kind::Lock } else { kind }),
        }
    }

    /// What `path` would be, if the folder above `inner` were a git directory.
    fn as_member(&self, path: &Path, inner: &[&[u8]], node: Node, files: &dyn Files) -> Status {
        let (last, is_lock) = unlocked(inner[inner.len() - 1]);
        let member = if inner.len() == 1 { last } else { inner[0] };
        let held = |kind| Status::Held(if is_lock { Kind::Lock } else { kind });
        let (no_commits, is_fixed) = (
            self.posture.denies(GitCommit),
            self.posture.denies(WorkspaceMutation),
        );
        let is_own = || {
            self.posture
                .protection
                .own_git_dir
                .as_ref()
                .is_some_and(|own| own.holds(path) && !own.ends_with(".git"))
        };
        let in_member = |names: &[&str]| is_any(member, names);
        match inner.len() {
            _ if in_member(&["worktrees"]) && is_fixed && !is_own() => {
                Status::Denied(WorkspaceMutation.into())
            }
            _ if node == Node::Folder => Status::Ordinary,
            1 if in_member(&["config"]) => held(Kind::Config),
            _ if in_member(&["hooks"]) && !is_inert(path) => Status::Held(Kind::Settings),
            // git looks there for remotes that its config does not have.
            1 | 2 if in_member(&["remotes", "branches"]) => match is_fixed {
                true => Status::Denied(WorkspaceMutation.into()),
                false => Status::Held(Kind::Settings),
            },
            1 if in_member(&["rebase-merge", "sequencer"]) => Status::Held(Kind::Settings),
            2 if in_member(&["rebase-merge"]) && is(last, "strategy") => held(Kind::Strategy),
            2 if in_member(&["sequencer"]) && is(last, "opts") => held(Kind::Options),
            _ if !no_commits => Status::Ordinary,
            1 if in_member(&["head", "packed-refs"]) && is_lock => Status::Held(Kind::Lock),
            // The first `HEAD` of a new repository moves nothing.
            1 if in_member(&["head"])
                && files.entry(path) == Entry::Absent
                && !self.is_in_known_git_dir(path) =>
            {
                Status::Ordinary
            }
            3.. if in_member(&["refs"]) && inner[1] == b"remotes" => Status::Ordinary,
            _ if in_member(&["head", "refs", "packed-refs", "packed-refs.new", "reftable"]) => {
                Status::Denied(GitCommit.into())
            }
            2 if in_member(&["info"]) && is(last, "grafts") => Status::Denied(GitCommit.into()),
            _ => Status::Ordinary,
        }
    }

    fn is_in_known_git_dir(&self, path: &Path) -> bool {
        path.parent()
            .is_some_and(|folder| self.git_dirs.contains(folder.as_os_str()))
    }

    /// The folders of hooks that the repositories above `path` name now. `None` if a config is too large to tell.
    pub(super) fn hook_folders_around(
        &self,
        path: &Path,
        files: &dyn Files,
    ) -> Option<Vec<PathBuf>> {
        let (user, mut found) = (&self.posture.protection.user_config, Vec::new());
        for checkout in path
            .ancestors()
            .skip(1)
            .take_while(|folder| self.posture.worktree.holds(folder))
        {
            if let Some(repository) = Repository::at(files, checkout) {
                let settings = user
                    .settings(files, &[&repository.common_dir, &repository.git_dir])
                    .ok()?;
                found.extend(
                    user.hook_folders(&settings, checkout)
                        .iter()
                        .map(|folder| resolve(files, folder).path),
                );
            }
        }
        Some(found)
    }

    /// Only a file with a hook's name costs a look at the configs, so no tree is searched for repositories.
    pub(super) fn is_named_hook(&self, path: &Path, files: &dyn Files) -> bool {
        let has_it = |folders: Vec<PathBuf>| {
            folders
                .iter()
                .any(|folder| Some(&**folder) == path.parent())
        };
        is_any(name_of(path), git::HOOKS)
            && self.hook_folders_around(path, files).is_none_or(has_it)
    }
}
