//! What a path is, by its name and the few files around it that git would look at too.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::names;
use crate::host::{Entry, Files};
use crate::pattern::Matcher;
use crate::posture::{Mount, Treatment};
use crate::{EffectClass, Posture, Rule};

/// Ends the name of a file that the broker is about to rename into place.
pub const TEMPORARY: &str = ".pinfold-new";

/// What has a name, or is to have it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Node {
    File,
    Link,
    Folder,
}

/// How a held copy is judged.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Kind {
    /// Anything in it may be run, so no new content is harmless.
    Settings,
    /// The lock of one of git's files. It is judged when it is renamed to that file.
    Lock,
    Config,
    /// A `.git` that is a file or a link.
    GitFile,
    /// A linked worktree's `commondir`.
    CommonDir,
    /// A linked worktree's `gitdir`.
    BackLink,
    /// A rebase's list of steps.
    Steps,
    /// A rebase's merge strategy.
    Strategy,
    /// The options of a cherry-pick or a revert.
    Options,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Ordinary,
    /// It may be changed, but not removed.
    Kept,
    /// The host runs or trusts it.
    Held(Kind),
    /// The policy, the space or the request protects it.
    Protected,
    Denied(Rule),
}

impl Status {
    fn strictness(self) -> u8 {
        match self {
            Self::Ordinary => 0,
            Self::Kept => 1,
            Self::Held(_) => 2,
            Self::Protected => 3,
            Self::Denied(_) => 4,
        }
    }

    /// The first wins a tie.
    pub(super) fn or_stricter(self, other: Self) -> Self {
        if other.strictness() > self.strictness() {
            other
        } else {
            self
        }
    }
}

/// A posture, made ready to judge paths. Each path is absolute, with no link or dot on the way.
pub struct Rules {
    pub posture: Arc<Posture>,
    pub(super) protect: Vec<Matcher>,
    pub(super) unprotect: Option<Matcher>,
    named: HashMap<OsString, Vec<Treatment>>,
    /// The folders above what the posture names. Moving one would take that along.
    pub(super) pinned: HashMap<OsString, Rule>,
    pub(super) git_dirs: HashSet<OsString>,
}

pub(super) fn name_of(path: &Path) -> &[u8] {
    path.file_name().unwrap_or_default().as_bytes()
}

pub(super) fn parts_beneath<'a>(path: &'a Path, folder: &Path) -> Vec<&'a [u8]> {
    let rest = path
        .as_os_str()
        .as_bytes()
        .get(folder.as_os_str().len()..)
        .unwrap_or_default();
    rest.split(|byte| *byte == b'/')
        .filter(|part| !part.is_empty())
        .collect()
}

impl Rules {
    pub fn new(posture: Arc<Posture>) -> Result<Self, String> {
        let protection = &posture.protection;
        let mut named = HashMap::<OsString, Vec<Treatment>>::new();
        let mut pinned = HashMap::new();
        let mut pin = |path: &Path, rule| {
            for folder in path.ancestors().skip(1) {
                pinned.entry(folder.into()).or_insert(rule);
            }
        };
        for (path, treatment) in &protection.named {
            named.entry(path.0.clone()).or_default().push(*treatment);
            pin(
                path,
                match treatment {
                    Treatment::Denied(rule) => *rule,
                    Treatment::InstallTree => EffectClass::PackageInstall.into(),
                    _ => Rule::ProtectedPath,
                },
            );
        }
        posture
            .guards
            .iter()
            .for_each(|guard| pin(&guard.path, guard.rule));
        posture
            .mounts
            .iter()
            .for_each(|mount| pin(&mount.path, Rule::ProtectedPath));
        protection
            .own_git_dir
            .iter()
            .for_each(|folder| pin(&folder.join("HEAD"), Rule::ProtectedPath));
        let unprotect = Some(&protection.unprotect).filter(|list| !list.is_empty());
        Ok(Self {
            protect: protection
                .protect
                .iter()
                .map(|list| Matcher::new(list))
                .collect::<Result<_, _>>()?,
            unprotect: unprotect.map(|list| Matcher::new(list)).transpose()?,
            git_dirs: protection
                .git_dirs
                .iter()
                .map(|folder| folder.0.clone())
                .collect(),
            named,
            pinned,
            posture,
        })
    }

    /// The mount that holds `path`, if what a tool writes there stays on the host.
    pub(super) fn lasting_mount(&self, path: &Path) -> Option<&Mount> {
        self.posture
            .mount_of(path)
            .filter(|mount| mount.kind.changes_host())
    }

    pub(super) fn in_worktree<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let start = self.posture.worktree.as_bytes().len() + 1;
        let rest = path
            .as_os_str()
            .as_bytes()
            .get(start..)
            .filter(|_| self.posture.worktree.holds(path));
        rest.map(|rest| Path::new(OsStr::from_bytes(rest)))
    }

    /// `files` are the host's own, with no held copy in front of them.
    pub fn status(&self, path: &Path, node: Node, files: &dyn Files) -> Status {
        if let Some(rule) = self.posture.refuses(path) {
            return Status::Denied(rule);
        }
        let Some(mount) = self.lasting_mount(path) else {
            return Status::Ordinary;
        };
        if names::without(name_of(path), TEMPORARY).is_some() {
            return Status::Denied(Rule::ProtectedPath);
        }
        let parts = parts_beneath(path, &mount.path);
        self.in_git_dir(path, &parts, node, files)
            .or_stricter(self.by_installing(path, &parts, node, files))
            .or_stricter(self.by_posture(path, node))
            .or_stricter(self.by_name(path, node, files))
    }

    fn by_installing(&self, path: &Path, parts: &[&[u8]], node: Node, files: &dyn Files) -> Status {
        let Some((name, above)) = parts
            .split_last()
            .filter(|_| self.posture.denies(EffectClass::PackageInstall))
        else {
            return Status::Ordinary;
        };
        // A build makes the folder for its cache, where a workspace's packages lie further up.
        let is_empty_tree = || {
            node == Node::Folder
                && names::is(name, "node_modules")
                && files.entry(&path.with_file_name("package.json")) == Entry::File
        };
        match names::is_installed(parts) && (names::is_installed(above) || !is_empty_tree()) {
            true => Status::Denied(EffectClass::PackageInstall.into()),
            false => Status::Ordinary,
        }
    }

    /// What the posture found on the host and named, path by path.
    fn by_posture(&self, path: &Path, node: Node) -> Status {
        let mut status = match self.pinned.get(path.as_os_str()) {
            // A link there would choose what the named path is.
            Some(rule) if node == Node::Link => Status::Denied(*rule),
            _ => Status::Ordinary,
        };
        if self.named.is_empty() {
            return status;
        }
        let locked = names::without(path.as_os_str().as_bytes(), ".lock").map(OsStr::from_bytes);
        if locked
            .and_then(|file| self.named.get(file))
            .is_some_and(|all| all.contains(&Treatment::Held))
        {
            status = status.or_stricter(Status::Held(Kind::Lock));
        }
        for step in path.ancestors() {
            for treatment in self.named.get(step.as_os_str()).into_iter().flatten() {
                status = status.or_stricter(match treatment {
                    Treatment::Held if is_inert(path) => Status::Ordinary,
                    Treatment::Held => Status::Held(Kind::Settings),
                    Treatment::Protected => Status::Protected,
                    Treatment::Denied(rule) => Status::Denied(*rule),
                    Treatment::Kept if name_of(path).ends_with(b".lock") => Status::Ordinary,
                    Treatment::Kept => Status::Kept,
                    Treatment::InstallTree
                        if node == Node::File
                            && path.parent() == Some(step)
                            && is_lock_of_uv(path) =>
                    {
                        Status::Ordinary
                    }
                    Treatment::InstallTree => Status::Denied(EffectClass::PackageInstall.into()),
                });
            }
        }
        status
    }

    fn by_name(&self, path: &Path, node: Node, files: &dyn Files) -> Status {
        let Some(inner) = self.in_worktree(path) else {
            return Status::Ordinary;
        };
        // A link can stand for a folder.
        let matches = |list: &Matcher| list.matches(inner, node != Node::File);
        if self
            .protect
            .iter()
            .any(|list| matches(list) || node == Node::Link && list.leads_through(inner))
        {
            return Status::Protected;
        }
        let is_built_in = self.built_in_root(path).is_some()
            || node == Node::Link
                && names::is_on_the_way(name_of(path))
                && !self.is_among_packages(path);
        let is_held = is_built_in
            && !(node == Node::File && is_inert(path))
            && !self.unprotect.as_ref().is_some_and(matches);
        let is_named = || {
            self.is_named_hook(path, files)
                || !is_inert(path) && self.is_named_in_checkout(path, node, files)
        };
        match is_held || node != Node::Folder && is_named() {
            true => Status::Held(Kind::Settings),
            false => Status::Ordinary,
        }
    }

    pub(super) fn is_among_packages(&self, path: &Path) -> bool {
        let parts = self
            .in_worktree(path)
            .map(|inner| parts_beneath(inner, Path::new("")));
        parts.is_some_and(|parts| parts.into_iter().any(names::holds_packages))
    }

    /// The outermost file or folder with a built-in name that `path` is, or lies in.
    fn built_in_root<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let parts = parts_beneath(self.in_worktree(path)?, Path::new(""));
        // A branch may be called `.vscode`.
        let own = parts.split(|part| names::is(part, ".git")).next()?;
        path.ancestors()
            .nth(parts.len() - 1 - names::built_in(own)?)
    }

    /// The project or git directory that a protected file belongs to. With that gone, nobody misses the file.
    pub fn owner_of<'a>(&self, path: &'a Path) -> &'a Path {
        let hooks = path
            .ancestors()
            .find(|step| names::is(name_of(step), "hooks"));
        self.built_in_root(path)
            .or(hooks)
            .unwrap_or(path)
            .parent()
            .unwrap_or(path)
    }
}

/// uv takes it even to find that there is nothing to install, and makes it under a temporary name.
fn is_lock_of_uv(path: &Path) -> bool {
    name_of(path) == b".lock" || name_of(path).starts_with(b".tmp")
}

/// Among files that are run, these are not: git's examples, and its lists of what to ignore.
pub(super) fn is_inert(path: &Path) -> bool {
    let name = name_of(path);
    name == b".gitignore"
        || name.ends_with(b".sample") && path.parent().is_some_and(|it| it.ends_with("hooks"))
}
