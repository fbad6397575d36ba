//! A config names scripts and hooks from the top of a checkout, so it names them anew in each
//! checkout that a tool makes.

use std::path::Path;

use super::{Node, Rules, Status};
use crate::git::repository::Repository;
use crate::host::{Entry, Files, resolve};

impl Rules {
    /// Each folder from which `path` would be such a name or lie in one, with that name. A link or a
    /// folder also counts if it is on the way to one.
    fn would_be_named<'a>(
        &'a self,
        path: &'a Path,
        node: Node,
    ) -> impl Iterator<Item = (&'a Path, &'a Path)> {
        let worktree = &self.posture.worktree;
        self.posture
            .protection
            .in_checkouts
            .iter()
            .flat_map(move |name| {
                let leads_there = move |inner: &Path| {
                    inner.starts_with(&**name) || node != Node::File && name.starts_with(inner)
                };
                path.ancestors()
                    .skip(1)
                    .take_while(|folder| worktree.holds(folder) && *folder != &**worktree)
                    .filter(move |folder| path.strip_prefix(folder).is_ok_and(leads_there))
                    .map(move |folder| (folder, &**name))
            })
    }

    /// Whether a `.git` file that lands could change what `path` is.
    pub fn depends_on_checkouts(&self, path: &Path) -> bool {
        self.would_be_named(path, Node::Link).next().is_some()
    }

    pub(super) fn is_named_in_checkout(&self, path: &Path, node: Node, files: &dyn Files) -> bool {
        let user = &self.posture.protection.user_config;
        self.would_be_named(path, node).any(|(checkout, name)| {
            Repository::at(files, checkout).is_some_and(
                |Repository {
                     git_dir,
                     common_dir,
                 }| {
                    let path = checkout.join(name);
                    // Either may come to have a config that it has not yet.
                    self.is_linked_git_dir(&git_dir, files)
                        || files.entry(&common_dir.join("config")) != Entry::File
                        || user
                            .settings(files, &[&common_dir, &git_dir])
                            .ok()
                            .is_none_or(|settings| {
                                user.hook_folders(&settings, checkout).contains(&path)
                                    || user
                                        .command_words(&settings, checkout)
                                        .iter()
                                        .any(|(word, _)| *word == path)
                            })
                },
            )
        })
    }

    /// Whether a config could name something in `folder` that tools have been free to write.
    pub(super) fn has_unprotected_scripts(&self, folder: &Path, files: &dyn Files) -> bool {
        self.posture.protection.in_checkouts.iter().any(|name| {
            let path = folder.join(name);
            let found = resolve(files, &path);
            (found.entry != Entry::Absent || !found.links.is_empty())
                && self.status(&path, Node::File, files) == Status::Ordinary
        })
    }
}
