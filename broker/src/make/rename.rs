//! Renaming.
//!
//! Decisions go by name, but descriptors and links go by inode. So only a rename that changes the
//! status of nothing is the kernel's. Any other copies each file whose status changes.

use std::path::Path;

use pinfold_policy::Rule;
use pinfold_policy::change::{Action, Assuming, Node, Status};
use pinfold_protocol::syscalls::At;
use rustix::fs::{AtFlags, FileType, Mode, RenameFlags};
use rustix::io::{Errno, Result};

use super::{lost, names, replace};
use crate::call::Call;
use crate::explain::{self, Need};
use crate::host::node_of;
use crate::judge::{self, Allowed, Named};
use crate::place::{Found, Last, Place, stat_of};
use crate::sys::Answer;
use crate::{deletion, held};

pub fn rename(call: &Call, from: At, to: At, flags: i32) -> Result<Answer> {
    let flags = RenameFlags::from_bits(flags as u32)
        .filter(|flags| !flags.contains(RenameFlags::EXCHANGE) || *flags == RenameFlags::EXCHANGE);
    let flags = flags.filter(|flags| flags.bits() < 8).ok_or(Errno::INVAL)?;
    let named = [from, to].map(|at| Named::read(call, at));
    loop {
        let locate = |index: usize| {
            Ok(named[index]
                .as_ref()
                .map_err(|errno| *errno)?
                .locate(call, Last::Name)?
                .0)
        };
        let (from, to) = match locate(0).and_then(|from| Ok((from, locate(1)?))) {
            Ok(places) => places,
            Err(errno) => return lost(call, errno),
        };
        if !judge::is_brokered(call, &from) && !judge::is_brokered(call, &to) {
            _ = explain::by_mounts(call, &from, Need::Source)
                || from.found().is_ok_and(|it| it.is_some())
                    && explain::by_mounts(call, &to, Need::Replacement);
            return Ok(Answer::Continue);
        }
        if stat_of(&from.folder)?.mount != stat_of(&to.folder)?.mount {
            return Err(Errno::XDEV);
        } else if from.is_dots() || to.is_dots() {
            return Err(if !from.is_dots() && flags == RenameFlags::NOREPLACE {
                Errno::EXIST
            } else {
                Errno::BUSY
            });
        } else if flags.contains(RenameFlags::WHITEOUT) {
            // It leaves a device behind, and no tool may make one.
            return Err(Errno::ACCESS);
        }
        call.locks.names([&from.path, &to.path])?;
        let (moved, replaced) = (from.found()?.ok_or(Errno::NOENT)?, to.found()?);
        let swapped = replaced.filter(|_| flags == RenameFlags::EXCHANGE);
        let moves_folder = swapped
            .into_iter()
            .chain([moved])
            .any(|found| found.kind == FileType::Directory);
        if (moves_folder || call.rules.is_sign_of_git_dir(&to.path)) && !call.locks.is_exclusive() {
            judge::lock_exclusively(call)?;
            continue;
        }
        return Move {
            from: &from,
            to: &to,
            moved,
            replaced,
            flags,
        }
        .make(call)
        .map(|()| Answer::DONE);
    }
}

#[derive(Clone, Copy)]
struct Move<'a> {
    from: &'a Place,
    to: &'a Place,
    moved: Found,
    replaced: Option<Found>,
    flags: RenameFlags,
}

impl Move<'_> {
    /// Why the kernel would refuse, in the order in which it looks.
    fn obstacle(&self) -> Option<Errno> {
        let (from, to, is_exchange) = (self.from, self.to, self.flags == RenameFlags::EXCHANGE);
        let (is_folder, replaces_folder) = (
            self.moved.kind == FileType::Directory,
            self.replaced.map(|it| it.kind == FileType::Directory),
        );
        let is_beneath = |inner: &Place, outer: &Place| {
            inner.path != outer.path && inner.path.starts_with(&outer.path)
        };
        Some(match replaces_folder {
            _ if to.is_nameless() => Errno::NOENT,
            Some(_) if self.flags == RenameFlags::NOREPLACE => Errno::EXIST,
            None if is_exchange => Errno::NOENT,
            _ if is_beneath(to, from) || is_beneath(from, to) && is_exchange => Errno::INVAL,
            _ if is_beneath(from, to) => Errno::NOTEMPTY,
            Some(false) if is_exchange && to.has_slash() => Errno::NOTDIR,
            _ if !is_folder && (from.has_slash() || to.has_slash() && !is_exchange) => {
                Errno::NOTDIR
            }
            _ => return None,
        })
    }

    /// What the kernel finds only once it tries.
    fn late_obstacle(&self) -> Option<Errno> {
        let is_folder = self.moved.kind == FileType::Directory;
        Some(
            match self.replaced.map(|it| it.kind == FileType::Directory) {
                _ if !self.from.may_write_folder() || !self.to.may_write_folder() => Errno::ACCESS,
                Some(false) if is_folder => Errno::NOTDIR,
                Some(true) if !is_folder => Errno::ISDIR,
                Some(true) if self.to.has_entries() => Errno::NOTEMPTY,
                _ => return None,
            },
        )
    }

    fn make(self, call: &Call) -> Result<()> {
        self.obstacle().map_or(Ok(()), Err)?;
        if self.from.path == self.to.path {
            return Ok(());
        }
        let back = self
            .replaced
            .filter(|_| self.flags == RenameFlags::EXCHANGE)
            .map(|moved| Self {
                from: self.to,
                to: self.from,
                moved,
                replaced: Some(self.moved),
                ..self
            });
        let keeps_status =
            self.keeps_status(call)? & back.map_or(Ok(true), |back| back.keeps_status(call))?;
        deletion::before_naming(call, self.to)?;
        match back {
            _ if keeps_status => self.by_kernel(call, back),
            // As on a file system that cannot exchange names.
            Some(_) => Err(Errno::INVAL),
            None => {
                self.late_obstacle().map_or(Ok(()), Err)?;
                if self.moved.kind == FileType::Directory {
                    self.piece_by_piece(call)
                } else {
                    self.by_copying(call)
                }
            }
        }
    }

    /// Refuses what may not be moved at all.
    fn keeps_status(&self, call: &Call) -> Result<bool> {
        let (from, to, node) = (self.from, self.to, node_of(self.moved.kind));
        let refuse = |rule| Err(judge::refuse(call, from, Need::Source, rule));
        let is_ordinary = |path: &Path, node| call.status(path, node) == Status::Ordinary;
        if node != Node::Folder {
            let is_made =
                judge::change(call, to, node, Action::Replace, Need::Replacement)? == Allowed::Make;
            let replaces_link = self.replaced.is_some_and(|it| it.kind == FileType::Symlink)
                && !is_ordinary(&to.path, Node::Link);
            return Ok(is_made
                && !replaces_link
                && is_ordinary(&from.path, node)
                && judge::change(call, from, node, Action::Alias, Need::Source).is_ok());
        }
        call.rules.pins(&from.path).map_or(Ok(false), refuse)?;
        for (place, need) in [(from, Need::Source), (to, Need::Replacement)] {
            match call.status(&place.path, node) {
                Status::Protected | Status::Kept => {
                    return Err(judge::refuse(call, place, need, Rule::ProtectedPath));
                }
                _ => judge::change(call, place, node, Action::WriteFolder, need)?,
            };
        }
        let host = &call.broker.host;
        if call.rules.pins(&to.path).is_none()
            && call.rules.is_plain_move(&from.path, &to.path, host)
        {
            return Ok(true);
        }
        // The host's own files may move with their project, but not from one protected folder to another.
        let is_project = call.rules.pins(&to.path).is_none()
            && is_ordinary(&from.path.join("file"), Node::File)
            && is_ordinary(&to.path.join("file"), Node::File);
        let (after, mut keeps) = (
            Assuming {
                files: host,
                path: &to.path,
                source: &from.path,
            },
            true,
        );
        host.walk(&from.path, |inner, node| {
            let statuses = [
                call.status(&from.path.join(inner), node),
                call.rules.status(&to.path.join(inner), node, &after),
            ];
            for status in statuses {
                match status {
                    Status::Denied(rule) => refuse(rule)?,
                    Status::Protected | Status::Kept => refuse(Rule::ProtectedPath)?,
                    _ => false,
                };
            }
            keeps &= node == Node::Folder
                || statuses[0] == statuses[1] && (is_project || statuses[0] == Status::Ordinary);
            Ok(())
        })?;
        Ok(keeps)
    }

    fn by_kernel(self, call: &Call, back: Option<Self>) -> Result<()> {
        let (from, to) = (self.from, self.to);
        let rename = |flags| {
            rustix::fs::renameat_with(&from.folder, &from.name, &to.folder, &to.name, flags)
        };
        if !deletion::applies(call, &to.path) {
            rename(self.flags)?;
        } else if let Some(back) = back {
            for it in [self, back] {
                deletion::check_move(call, it.from, it.moved, it.to, None)?;
            }

            rename(self.flags)?;
        } else {
            if deletion::check_move(call, from, self.moved, to, self.replaced)? {
                self.late_obstacle().map_or(Ok(()), Err)?;
                deletion::pass_to_user(call, self.moved)?;
            }
            // A name that was free must not be replaced by surprise. Network file systems do not know the flag.
            match rename(if self.replaced.is_none() {
                RenameFlags::NOREPLACE
            } else {
                self.flags
            }) {
                Err(Errno::INVAL) if self.flags.is_empty() => rename(self.flags)?,
                renamed => renamed?,
            }
            self.replaced
                .filter(|it| it.id != self.moved.id)
                .into_iter()
                .for_each(|it| deletion::note_removed(call, it));
        }
        if back
            .into_iter()
            .chain([self])
            .any(|it| it.moved.kind == FileType::Directory)
        {
            held::follow_move(call, &from.path, &to.path);
        }
        Ok(())
    }

    fn by_copying(self, call: &Call) -> Result<()> {
        let (from, to, node) = (self.from, self.to, node_of(self.moved.kind));
        judge::change(call, from, node, Action::Remove, Need::Source)?;
        let action = if matches!(self.moved.kind, FileType::RegularFile | FileType::Symlink) {
            Action::Replace
        } else {
            Action::CreateSpecial
        };
        let allowed = judge::change(call, to, node, action, Need::Replacement)?;
        let content = held::cells_version(call, &from.path)?;
        let is_ordinary = call.status(&from.path, node) == Status::Ordinary;
        match allowed {
            Allowed::Hold(kind) => {
                held::put(call, &to.path, kind, content)?;
                held::note_move(call, &from.path, &to.path, is_ordinary)?;
            }
            _ => {
                if self.replaced.is_some_and(|it| it.kind == FileType::Symlink)
                    && call.status(&to.path, Node::Link) != Status::Ordinary
                {
                    judge::change(call, to, Node::Link, Action::Remove, Need::Source)?;
                    held::removals::remove(call, &to.path, call.tool.origin())?;
                }
                let is_users = deletion::applies(call, &to.path)
                    && deletion::must_stay(call, to, Status::Ordinary)?;
                replace(&to.folder, &to.name, |name| {
                    content.write_new(&to.folder, name)
                })?;
                deletion::note_made(call, &to.path, || Ok(to.found()?.filter(|_| !is_users)));
            }
        }
        match is_ordinary {
            true => rustix::fs::unlinkat(&from.folder, &from.name, AtFlags::empty()),
            false => held::removals::remove(call, &from.path, call.tool.origin()),
        }
    }

    /// A folder with a piece that could not be moved by itself is not begun on. Programs take `EXDEV`
    /// as their cue to copy.
    fn check_pieces(&self, call: &Call) -> Result<()> {
        let mut room = held::room(call);
        call.broker.host.walk(&self.from.path, |inner, node| {
            let (piece, target) = (
                Place::at(&self.from.path.join(inner))?,
                self.to.path.join(inner),
            );
            if node == Node::Folder {
                return piece.may_write().then_some(()).ok_or(Errno::XDEV);
            } else if [&piece.path, &target]
                .iter()
                .any(|path| call.status(path, node) != Status::Ordinary)
            {
                held::cells_version(call, &piece.path).map_err(|_| Errno::XDEV)?;
                room = room.checked_sub(1).ok_or(Errno::XDEV)?;
            }
            Ok(())
        })
    }

    /// Everything in the folder has been judged, and no other change is under way.
    fn piece_by_piece(self, call: &Call) -> Result<()> {
        let (from, to) = (self.from, self.to);
        if deletion::must_stay(call, from, Status::Ordinary)? {
            return Err(judge::refuse(
                call,
                from,
                Need::Source,
                pinfold_policy::EffectClass::FileDelete.into(),
            ));
        } else if !from.may_write() {
            return Err(Errno::ACCESS);
        }
        self.check_pieces(call)?;
        if self.replaced.is_none() {
            names::create_folder(call, to, Mode::RWXU)?;
        }
        rustix::fs::chmodat(
            &to.folder,
            &to.name,
            Mode::from_raw_mode(self.moved.mode),
            AtFlags::empty(),
        )?;
        let mut children = call.broker.host.children(&from.path)?;
        // What makes a git directory goes first, so that the rest is judged as a part of that.
        children.sort_by_key(|(name, _)| !call.rules.is_sign_of_git_dir(&to.path.join(name)));
        for (name, _) in children {
            let (from, to) = (
                Place::at(&from.path.join(&name))?,
                Place::at(&to.path.join(&name))?,
            );
            let moved = from.found()?.ok_or(Errno::NOENT)?;
            Move {
                from: &from,
                to: &to,
                moved,
                replaced: None,
                flags: RenameFlags::empty(),
            }
            .make(call)?;
        }
        names::remove_folder(call, from)
    }
}
