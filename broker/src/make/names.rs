//! Making and removing names.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use pinfold_policy::Rule;
use pinfold_policy::change::{Action, Node, Status};
use pinfold_protocol::syscalls::At;
use rustix::fs::{AtFlags, FileType, Mode, ResolveFlags};
use rustix::io::{Errno, Result};

use super::{lost, replace};
use crate::call::Call;
use crate::explain::{self, Need};
use crate::held::Content;
use crate::host::node_of;
use crate::judge::{self, Allowed, Named};
use crate::place::{Found, Last, Place, stat_of};
use crate::sys::{Answer, bind_raw};
use crate::tool::HANDLE;
use crate::{deletion, held, sockets};

/// Has `make` make a new name, if that is the broker's to do.
fn with_new_name(
    call: &Call,
    named: Result<Named>,
    make: impl FnOnce(&Place) -> Result<()>,
) -> Result<Answer> {
    let place = match named.and_then(|named| named.locate_new(call, Last::Name)) {
        Ok((place, _)) => place,
        Err(errno) => return lost(call, errno),
    };
    if !judge::is_brokered(call, &place) {
        explain::by_mounts(call, &place, Need::New);
        return Ok(Answer::Continue);
    } else if place.is_dots() {
        return Err(Errno::EXIST);
    }
    // A rename judges by what has the name, so that must not turn into a folder or a link under it.
    call.locks.names([&place.path])?;
    deletion::before_naming(call, &place)?;
    make(&place).map(|()| Answer::DONE)
}

fn note_made(call: &Call, place: &Place) {
    deletion::note_made(call, &place.path, || place.found());
}

fn mode_at(call: &Call, index: usize) -> Mode {
    Mode::from_raw_mode(call.argument(index) as u32 & 0o7777)
}

pub fn make_folder(call: &Call, at: At) -> Result<Answer> {
    with_new_name(call, Named::read(call, at), |place| {
        held::removals::finish(call, |removal| removal.path == place.path);
        create_folder(call, place, mode_at(call, at.1 + 1))
    })
}

pub fn create_folder(call: &Call, place: &Place, mode: Mode) -> Result<()> {
    judge::change(call, place, Node::Folder, Action::WriteFolder, Need::New)?;
    call.tool.take_umask()?;
    rustix::fs::mkdirat(&place.folder, &place.name, mode).map(|()| note_made(call, place))
}

/// Holds a file or link that comes to a protected name, which must be free.
fn hold_new(
    call: &Call,
    place: &Place,
    kind: pinfold_policy::change::Kind,
    content: Content,
) -> Result<()> {
    call.locks.store()?;
    match explain::obstacle(call, place, Need::New) {
        Some(Errno::EXIST) if held::removals::take(call, &place.path) => {}
        Some(errno) => return Err(errno),
        None if place.has_slash() => return Err(Errno::NOENT),
        None => {}
    }
    held::put(call, &place.path, kind, content)
}

pub fn make_node(call: &Call, at: At) -> Result<Answer> {
    let kind = match FileType::from_raw_mode(call.argument(at.1 + 1) as u32) {
        _ if call.argument(at.1 + 1) as u32 & libc::S_IFMT == 0 => FileType::RegularFile,
        kind @ (FileType::RegularFile | FileType::Fifo | FileType::Socket) => kind,
        // No tool may make a device, and the kernel says so.
        _ => return Ok(Answer::Continue),
    };
    with_new_name(call, Named::read(call, at), |place| {
        let action = if kind == FileType::RegularFile {
            Action::Create
        } else {
            Action::CreateSpecial
        };
        let (allowed, umask) = (
            judge::change(call, place, Node::File, action, Need::New)?,
            call.tool.take_umask()?,
        );
        let mode = mode_at(call, at.1 + 1);
        match allowed {
            Allowed::Hold(kind) => {
                hold_new(call, place, kind, Content::Bytes(Vec::new(), mode - umask))
            }
            _ => rustix::fs::mknodat(&place.folder, &place.name, kind, mode, 0)
                .map(|()| note_made(call, place)),
        }
    })
}

pub fn symlink(call: &Call, at: At) -> Result<Answer> {
    let target = match call.tool.string(call.argument(0)) {
        Ok(target) if target.is_empty() => return Err(Errno::NOENT),
        Ok(target) => target,
        Err(errno) => return lost(call, errno),
    };
    with_new_name(call, Named::read(call, at), |place| {
        let make = |name: &OsString| {
            rustix::fs::symlinkat(OsStr::from_bytes(&target), &place.folder, name)
        };
        match judge::change(call, place, Node::Link, Action::Create, Need::New)? {
            Allowed::Hold(kind) => hold_new(call, place, kind, Content::Link(target.clone())),
            _ if held::removals::take(call, &place.path) => {
                replace(&place.folder, &place.name, make)
            }
            _ => make(&place.name).map(|()| note_made(call, place)),
        }
    })
}

pub fn link(call: &Call, from: At, to: At, flags: i32) -> Result<Answer> {
    if flags & !(libc::AT_SYMLINK_FOLLOW | libc::AT_EMPTY_PATH) != 0 {
        return Err(Errno::INVAL);
    }
    let source = match Named::read(call, from) {
        Ok(source) => source,
        Err(errno) => return lost(call, errno),
    };
    let locate = || match source.text.is_empty() && flags & libc::AT_EMPTY_PATH != 0 {
        true => Place::of_open(&call.tool, call.tool.folder(source.from)?),
        false => Ok(source
            .locate(call, Last::following(flags & libc::AT_SYMLINK_FOLLOW != 0))?
            .0),
    };
    // The kernel looks for the source first. It is found again once the locks are final.
    if let Err(errno) = locate().and_then(|source| source.handle()) {
        return lost(call, errno);
    }
    with_new_name(call, Named::read(call, to), |place| {
        let link = |handle| {
            let (folder, name) = call.broker.processes.link_to(handle);
            rustix::fs::linkat(
                folder,
                name,
                &place.folder,
                &place.name,
                AtFlags::SYMLINK_FOLLOW,
            )
        };
        let source = locate()?;
        let handle = source.handle()?;
        let found = stat_of(&handle)?;
        let node = node_of(found.kind);
        if node == Node::Folder || !source.is_nameless() && !judge::is_brokered(call, &source) {
            let is_apart = found.mount != stat_of(&place.folder)?.mount;
            return Err(match explain::obstacle(call, place, Need::New) {
                None | Some(Errno::ACCESS) if is_apart => Errno::XDEV,
                // The kernel would refuse a folder, and it says how.
                _ if node == Node::Folder => link(&handle).err().unwrap_or(Errno::PERM),
                obstacle => obstacle.unwrap_or(Errno::XDEV),
            });
        }
        // With this error, programs copy instead.
        judge::change(call, &source, node, Action::Alias, Need::Metadata)
            .map_err(|_| Errno::XDEV)?;
        match judge::change(call, place, node, Action::Replace, Need::New)? {
            Allowed::Hold(kind) => hold_new(call, place, kind, Content::of_handle(call, &handle)?),
            _ => link(&handle),
        }
    })
}

pub fn bind(call: &Call) -> Result<Answer> {
    let Ok(address) = sockets::address_of(call) else {
        return Ok(Answer::Continue);
    };
    let Some(text) = sockets::unix_path(&address) else {
        return Ok(Answer::Continue);
    };
    let named = Named {
        from: libc::AT_FDCWD,
        text,
        limits: ResolveFlags::empty(),
    };
    if named
        .locate(call, Last::Name)
        .is_ok_and(|(place, _)| judge::is_brokered(call, &place))
    {
        judge::lock_exclusively(call)?;
    }
    let path = PathBuf::from(OsStr::from_bytes(&named.text));
    let bound = with_new_name(call, Ok(named), |place| {
        judge::change(call, place, Node::File, Action::CreateSpecial, Need::New)?;
        let (socket, start) = (
            call.tool.descriptor(call.argument(0) as i32)?,
            call.tool.folder(libc::AT_FDCWD)?,
        );
        // A socket keeps the path that it was bound by. The tool's own is used if it goes straight
        // down to the folder, as no tool can then lead it elsewhere.
        let parent = Path::new(".").join(path.parent().unwrap_or(&path));
        let folder = rustix::fs::openat2(
            &start,
            parent,
            HANDLE,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        )
        .and_then(stat_of);
        let is_direct = call.locks.is_exclusive()
            && !path.iter().any(|part| part == "..")
            && folder == Ok(stat_of(&place.folder)?);
        call.tool.take_umask()?;
        rustix::process::fchdir(if is_direct { &start } else { &place.folder })?;
        let own = [&address[..2], place.name.as_bytes()].concat();
        bind_raw(socket, if is_direct { &address } else { &own }).map(|()| note_made(call, place))
    });
    bound.map_err(|errno| {
        if errno == Errno::EXIST {
            Errno::ADDRINUSE
        } else {
            errno
        }
    })
}

pub fn remove(call: &Call, at: At, flags: i32) -> Result<Answer> {
    if flags & !libc::AT_REMOVEDIR != 0 {
        return Err(Errno::INVAL);
    }
    let need = if flags == 0 {
        Need::Removal
    } else {
        Need::FolderRemoval
    };
    let place = match Named::read(call, at).and_then(|named| named.locate(call, Last::Name)) {
        Ok((place, _)) => place,
        Err(errno) => return lost(call, errno),
    };
    if !judge::is_brokered(call, &place) {
        explain::by_mounts(call, &place, need);
        return Ok(Answer::Continue);
    }
    if need == Need::FolderRemoval {
        remove_folder(call, &place)
    } else {
        remove_file(call, &place)
    }
    .map(|()| Answer::DONE)
}

fn unlink(call: &Call, place: &Place, flags: AtFlags, counted: Option<Found>) -> Result<()> {
    let unlink = || rustix::fs::unlinkat(&place.folder, &place.name, flags);
    match unlink() {
        // The host has moved a file here that had a held copy on it.
        Err(Errno::BUSY) if held::views::hide_at(call, &place.path) => unlink()?,
        done => done?,
    }
    counted
        .into_iter()
        .for_each(|found| deletion::note_removed(call, found));
    Ok(())
}

/// What has the name, where removals are denied. What comes after this look is the host's, and so is not removed.
fn counted(call: &Call, place: &Place) -> Result<Option<Found>> {
    if !deletion::applies(call, &place.path) {
        return Ok(None);
    }
    call.locks.names([&place.path])?;
    place.found()?.ok_or(Errno::NOENT).map(Some)
}

pub fn remove_folder(call: &Call, place: &Place) -> Result<()> {
    let counted = counted(call, place)?;
    if !place.is_dots() {
        held::removals::finish(call, |removal| removal.path.starts_with(&place.path));
        if call
            .posture()
            .mounts
            .iter()
            .any(|mount| *mount.path == *place.path)
        {
            return Err(judge::refuse(
                call,
                place,
                Need::FolderRemoval,
                Rule::ProtectedPath,
            ));
        }
        judge::change(
            call,
            place,
            Node::Folder,
            Action::RemoveFolder,
            Need::FolderRemoval,
        )?;
    }
    unlink(call, place, AtFlags::REMOVEDIR, counted)
        .map(|()| held::removals::note_folder_removed(call, &place.path))
}

fn remove_file(call: &Call, place: &Place) -> Result<()> {
    let counted = counted(call, place)?;
    // Whatever protects a file protects a link too, so the usual case needs no look at which it is.
    let is_plain = call.status(&place.path, Node::Link) == Status::Ordinary;
    let node = match is_plain {
        true => Node::File,
        false => node_of(place.found()?.ok_or(Errno::NOENT)?.kind),
    };
    if place.is_dots() || node == Node::Folder {
        return Err(Errno::ISDIR);
    }
    let status = if is_plain {
        Status::Ordinary
    } else {
        call.status(&place.path, node)
    };
    let allowed = judge::change_of(call, place, status, Action::Remove, Need::Removal)?;
    if allowed == Allowed::Make && status == Status::Ordinary {
        return unlink(call, place, AtFlags::empty(), counted);
    }
    explain::obstacle(call, place, Need::Removal).map_or(Ok(()), Err)?;
    match allowed {
        Allowed::Defer(rule) => held::removals::defer(call, &place.path, rule),
        _ => held::removals::remove(call, &place.path, call.tool.origin()),
    }
}
