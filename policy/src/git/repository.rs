//! Finds a worktree's git directories.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::config::Config;
use crate::host::{Entry, Files, resolve};

pub struct Repository {
    /// This worktree's own `HEAD` and index.
    pub git_dir: PathBuf,
    /// Objects, refs, config and hooks.
    pub common_dir: PathBuf,
}

impl Repository {
    /// The repository that git would use in `checkout`, wherever that lies.
    pub fn at(files: &dyn Files, checkout: &Path) -> Option<Self> {
        let dot_git = resolve(files, &checkout.join(".git"));
        let git_dir = match dot_git.entry {
            Entry::Folder => dot_git.path,
            Entry::File => {
                let text = files.read(&dot_git.path)?;
                resolve(
                    files,
                    &checkout.join(path_in(text.strip_prefix(b"gitdir:")?)),
                )
                .path
            }
            _ => return None,
        };
        let shared = files.read(&git_dir.join("commondir"));
        let common_dir = shared.map(|text| resolve(files, &git_dir.join(path_in(&text))).path);
        Some(Self {
            common_dir: common_dir.unwrap_or_else(|| git_dir.clone()),
            git_dir,
        })
    }

    /// The repository of `worktree`. One that lies elsewhere counts only if it points back.
    pub fn find(files: &dyn Files, worktree: &Path) -> Option<Self> {
        let git_dir = Self::at(files, worktree)?.git_dir;
        if git_dir.starts_with(worktree) {
            return Some(Self {
                common_dir: git_dir.clone(),
                git_dir,
            });
        }
        // A tool that had the folder above as its worktree could have written both pointers.
        let is_git_dir = |folder: &Path| {
            files.entry(&folder.join("HEAD")) != Entry::Absent
                && files.entry(&folder.join(".git")) == Entry::Absent
        };
        if worktree_of(files, &git_dir).is_some_and(|named| named == worktree)
            && is_git_dir(&git_dir)
        {
            return Some(Self {
                common_dir: git_dir.clone(),
                git_dir,
            });
        }
        let common_dir = git_dir
            .parent()
            .filter(|parent| parent.ends_with("worktrees"))?
            .parent()?
            .to_path_buf();
        let points_back = checkout_of(files, &git_dir)? == worktree;
        (points_back && is_git_dir(&common_dir)).then_some(Self {
            git_dir,
            common_dir,
        })
    }

    /// The git directories of linked worktrees.
    pub fn linked(&self, files: &dyn Files, most: usize) -> Vec<PathBuf> {
        let folder = self.common_dir.join("worktrees");
        let names = files.list(&folder, most).unwrap_or_default();
        names.iter().map(|name| folder.join(name)).collect()
    }
}

/// The worktree that a linked worktree's git directory names, unless it is gone.
pub fn checkout_of(files: &dyn Files, git_dir: &Path) -> Option<PathBuf> {
    let dot_git = git_dir.join(path_in(&files.read(&git_dir.join("gitdir"))?));
    let checkout = resolve(files, dot_git.parent()?).path;
    (resolve(files, &checkout.join(".git")).entry != Entry::Absent).then_some(checkout)
}

fn path_in(text: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(text.trim_ascii()))
}

/// The worktree that a submodule's git directory names.
fn worktree_of(files: &dyn Files, git_dir: &Path) -> Option<PathBuf> {
    let config = files.read(&git_dir.join("config"))?;
    let named = Config::parse(&config)
        .settings
        .into_iter()
        .rfind(|setting| setting.is("core", "worktree"))?
        .path();
    Some(resolve(files, &git_dir.join(named)).path)
}
