//! Whether a tool's version of one of git's files is harmless, and so may reach the host.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::{Kind, Node, Rules, Status};
use crate::git::config::Setting;
use crate::git::harmless::{self, History, Setup};
use crate::host::{Files, resolve};

/// A tool's version of a file.
pub struct Draft<'a> {
    pub path: &'a Path,
    pub kind: Kind,
    /// Its content, or for a link its target.
    pub bytes: &'a [u8],
    pub is_link: bool,
    /// What the host has there, or last had.
    pub earlier: Option<&'a [u8]>,
}

impl Rules {
    /// Where a path in one of git's files leads, if that is by no link to where these rules hold.
    fn place_in(&self, folder: &Path, text: &[u8], files: &dyn Files) -> Option<PathBuf> {
        let text = text.strip_suffix(b"\n").unwrap_or(text);
        let found = resolve(files, &folder.join(OsStr::from_bytes(text)));
        let is_plain =
            !text.is_empty() && text == text.trim_ascii() && !text.iter().any(u8::is_ascii_control);
        (is_plain && found.links.is_empty() && self.lasting_mount(&found.path).is_some())
            .then_some(found.path)
    }

    /// If so, it brings `history` up to date with the change.
    pub fn may_land(&self, draft: &Draft, history: &mut History, files: &dyn Files) -> bool {
        let (Some(folder), bytes) = (draft.path.parent(), draft.bytes) else {
            return false;
        };
        match draft.kind {
            Kind::GitFile => {
                let target = if draft.is_link {
                    Some(bytes)
                } else {
                    bytes.strip_prefix(b"gitdir: ")
                };
                // git writes this file before it has filled the directory.
                let is_guarded = |it: PathBuf| {
                    self.is_git_dir(&it, files)
                        || self.is_beneath_git_dir(&it)
                        || self.is_linked_git_dir(&it, files)
                };
                target
                    .and_then(|target| self.place_in(folder, target, files))
                    .is_some_and(is_guarded)
                    && !self.has_unprotected_scripts(folder, files)
            }
            _ if draft.is_link => false,
            Kind::Settings | Kind::Lock => false,
            Kind::CommonDir => bytes == b"../..\n",
            // git removes the folder that this names, and may write a `.git` file there. One in the
            // cell's scratch is nothing to the host.
            Kind::BackLink => {
                let named = resolve(
                    files,
                    &folder.join(OsStr::from_bytes(bytes.trim_ascii_end())),
                )
                .path;
                named.ends_with(".git") && self.posture.refuses(&named).is_none()
            }
            Kind::Steps => harmless::steps(bytes),
            Kind::Strategy => harmless::strategy(bytes),
            Kind::Options => harmless::options(bytes),
            Kind::Config => self
                .is_harmless_config(folder, draft, history, files)
                .map(|after| *history = after)
                .is_some(),
        }
    }

    fn is_harmless_config(
        &self,
        git_dir: &Path,
        draft: &Draft,
        history: &History,
        files: &dyn Files,
    ) -> Option<History> {
        let is_shared = draft.path.ends_with("config");
        let earlier = draft.earlier.unwrap_or_default();
        let mut known = self
            .posture
            .protection
            .user_config
            .settings(files, &[git_dir])
            .ok()?
            .all;
        known.extend(crate::git::config::Config::parse(earlier).settings);
        let is_new = is_shared && draft.earlier.is_none();
        // A submodule's git directory lies apart from its files.
        let is_checkout = |setting: &Setting| {
            let is_ordinary = |it: PathBuf| {
                self.status(&it.join("file"), Node::Link, files) == Status::Ordinary
                    && !self.has_unprotected_scripts(&it, files)
            };
            // In another folder, the scripts that a config names would be other files.
            let may_move = is_new
                || history.is_tools
                || self.posture.protection.in_checkouts.is_empty()
                    && !known.iter().any(|it| it.is("core", "hookspath"));
            may_move
                && !self.git_dirs.contains(git_dir.as_os_str())
                && self
                    .place_in(git_dir, setting.bytes(), files)
                    .is_some_and(is_ordinary)
        };
        let setup = Setup {
            history: &if is_new {
                History {
                    is_tools: true,
                    ..History::default()
                }
            } else {
                history.clone()
            },
            remotes: &harmless::remotes(&known),
            is_shared,
            is_checkout: &is_checkout,
        };
        harmless::config(earlier, draft.bytes, &setup)
    }
}
