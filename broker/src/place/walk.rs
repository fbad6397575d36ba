//! Follows a tool's path.
//!
//! The kernel does the walking wherever no link is on the way. Links are followed here, because
//! `/proc/self` has to mean the tool.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{CWD, FileType, Mode, ResolveFlags};
use rustix::io::{Errno, Result};

use super::{FOLDER, Found, Last, Place, os, stat_in, stat_of, unprivileged, without_slashes};
use crate::tool::{HANDLE, Tool};

const MOST_LINKS: u32 = 40;

/// The folders, and the last name with the slashes after it.
fn split(text: &[u8]) -> (&[u8], &[u8]) {
    match without_slashes(text) {
        [] => (text, b"."),
        bare => text.split_at(
            bare.iter()
                .rposition(|byte| *byte == b'/')
                .map_or(0, |slash| slash + 1),
        ),
    }
}

/// The descriptor of the tool's own that a path begins with, and the rest of the path.
fn own_descriptor(text: &[u8]) -> Option<(i32, &[u8])> {
    let prefixes = [
        &b"/proc/self/fd/"[..],
        b"/proc/thread-self/fd/",
        b"/dev/fd/",
    ];
    let rest = prefixes
        .iter()
        .find_map(|prefix| text.strip_prefix(*prefix))?;
    let (digits, rest) = rest.split_at(
        rest.iter()
            .position(|byte| *byte == b'/')
            .unwrap_or(rest.len()),
    );
    let number: u32 = str::from_utf8(digits).ok()?.parse().ok()?;
    Some((number.try_into().ok()?, rest)).filter(|_| number.to_string().as_bytes() == digits)
}

enum Target {
    Text(Vec<u8>),
    /// A link in `/proc` leads to an open file, whatever its text says.
    Open(OwnedFd),
}

/// One path's resolution.
pub struct Walk<'a> {
    tool: &'a Tool<'a>,
    /// The limits that `openat2` set.
    limits: ResolveFlags,
    links: u32,
}

impl<'a> Walk<'a> {
    pub fn new(tool: &'a Tool<'a>, limits: ResolveFlags) -> Self {
        Self {
            tool,
            limits,
            links: 0,
        }
    }

    /// Whether limits tie the walk to where it began. Only the kernel can keep to those.
    fn is_tied(&self) -> bool {
        self.limits
            .intersects(ResolveFlags::BENEATH | ResolveFlags::IN_ROOT | ResolveFlags::NO_XDEV)
    }

    fn follow(&mut self, folder: BorrowedFd, name: &[u8]) -> Result<Target> {
        self.links += 1;
        if self.links > MOST_LINKS || self.limits.contains(ResolveFlags::NO_SYMLINKS) {
            return Err(Errno::LOOP);
        }
        let text = || {
            Ok(Target::Text(
                rustix::fs::readlinkat(folder, os(name), Vec::new())?.into_bytes(),
            ))
        };
        if rustix::fs::fstatfs(folder)?.f_type != rustix::fs::PROC_SUPER_MAGIC {
            return text();
        }
        let (stat, top) = (rustix::fs::fstat(folder)?, rustix::fs::stat("/proc")?);
        // In any other `/proc`, `self` would be the broker.
        if stat.st_dev != top.st_dev {
            return Err(Errno::ACCESS);
        }
        let id = |label| self.tool.status().number(label).ok_or(Errno::SRCH);
        match name {
            _ if stat.st_ino != top.st_ino && self.limits.contains(ResolveFlags::NO_MAGICLINKS) => {
                Err(Errno::LOOP)
            }
            _ if stat.st_ino != top.st_ino && self.is_tied() => Err(Errno::XDEV),
            _ if stat.st_ino != top.st_ino => {
                unprivileged(|| rustix::fs::openat(folder, os(name), HANDLE, Mode::empty()))
                    .map(Target::Open)
            }
            b"self" => Ok(Target::Text(id("NStgid:")?.to_string().into())),
            b"thread-self" => Ok(Target::Text(
                format!("{}/task/{}", id("NStgid:")?, id("NSpid:")?).into(),
            )),
            _ => text(),
        }
    }

    fn open_folder(&mut self, start: BorrowedFd, text: &[u8]) -> Result<OwnedFd> {
        // A rename anywhere makes the kernel give up on a limited walk through `..`, and the tool has to expect that.
        let open =
            |more| rustix::fs::openat2(start, os(text), FOLDER, Mode::empty(), self.limits | more);
        match open(ResolveFlags::NO_SYMLINKS) {
            Err(Errno::LOOP) if self.is_tied() => return open(ResolveFlags::NO_MAGICLINKS),
            Err(Errno::LOOP) => {}
            opened => return opened,
        }
        let steps = |text: &[u8]| {
            let names = text
                .split(|byte| *byte == b'/')
                .filter(|name| !name.is_empty())
                .map(Vec::from);
            text.starts_with(b"/")
                .then(|| b"/".to_vec())
                .into_iter()
                .chain(names)
                .rev()
                .collect::<Vec<_>>()
        };
        let (mut current, mut left) = (None::<OwnedFd>, steps(text));
        while let Some(name) = left.pop() {
            let folder = current.as_ref().map_or(start, AsFd::as_fd);
            match rustix::fs::openat2(
                folder,
                os(&name),
                FOLDER,
                Mode::empty(),
                ResolveFlags::NO_SYMLINKS,
            ) {
                Err(Errno::LOOP) => match self.follow(folder, &name)? {
                    Target::Text(target) => left.extend(steps(&target)),
                    Target::Open(file) => current = Some(file),
                },
                opened => current = Some(opened?),
            }
        }
        current.map_or_else(|| rustix::fs::openat(start, ".", FOLDER, Mode::empty()), Ok)
    }

    /// `from` is a descriptor of the tool's, or `AT_FDCWD`. What is there comes too, unless `last` is [`Last::Name`].
    pub fn resolve(mut self, from: i32, text: &[u8], last: Last) -> Result<(Place, Option<Found>)> {
        if text.is_empty() {
            return Err(Errno::NOENT);
        }
        let is_relative = !text.starts_with(b"/") || self.limits.contains(ResolveFlags::IN_ROOT);
        let (mut start, mut text) = (
            is_relative.then(|| self.tool.folder(from)).transpose()?,
            text.to_vec(),
        );
        loop {
            let follows = last == Last::Follow || last == Last::NoFollow && text.ends_with(b"/");
            if let Some((number, rest)) = own_descriptor(&text).filter(|_| self.limits.is_empty())
                && (follows || !without_slashes(rest).is_empty())
            {
                let file = self.tool.descriptor(number).map_err(|errno| {
                    if errno == Errno::BADF {
                        Errno::NOENT
                    } else {
                        errno
                    }
                })?;
                if rest.is_empty() {
                    return Place::of_open(self.tool, file).and_then(Place::with_found);
                }
                (start, text) = (Some(file), [b".", rest].concat());
            }
            let (parent, name) = match split(&text) {
                // Limits apply to this step too.
                (_, name) if last != Last::Name && without_slashes(name) == b".." => {
                    (&text[..], &b"."[..])
                }
                parts => parts,
            };
            let folder = match start.take_if(|_| parent.is_empty() && !self.is_tied()) {
                Some(folder) => folder,
                None => self.open_folder(
                    start.as_ref().map_or(CWD, AsFd::as_fd),
                    if parent.is_empty() { b"." } else { parent },
                )?,
            };
            let bare = without_slashes(name);
            let found = if last == Last::Name {
                None
            } else {
                stat_in(&folder, os(bare))?
            };
            if !(follows && found.is_some_and(|found| found.kind == FileType::Symlink)) {
                if self.limits.contains(ResolveFlags::NO_XDEV)
                    && found.is_some_and(|found| {
                        stat_of(&folder).is_ok_and(|it| it.mount != found.mount)
                    })
                {
                    return Err(Errno::XDEV);
                }
                return Ok((Place::named(folder, name)?, found));
            }
            let slashes = &name[bare.len()..];
            (start, text) = match self.follow(folder.as_fd(), bare) {
                // The link has just been replaced.
                Err(Errno::INVAL) => (start.or(Some(folder)), text.clone()),
                Err(errno) => return Err(errno),
                Ok(Target::Open(file)) if slashes.is_empty() => {
                    return Place::of_open(self.tool, file).and_then(Place::with_found);
                }
                Ok(Target::Open(file)) => (Some(file), b"./".to_vec()),
                Ok(Target::Text(target)) if target.starts_with(b"/") => {
                    (start, [&target, slashes].concat())
                }
                Ok(Target::Text(target)) if self.is_tied() => {
                    (start, [parent, &target, slashes].concat())
                }
                Ok(Target::Text(target)) => (Some(folder), [&target, slashes].concat()),
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_splits_where_the_kernel_splits_it() {
        for (text, parent, name) in [
            ("a", "", "a"),
            ("a/b//", "a/", "b//"),
            ("/a", "/", "a"),
            ("//", "//", "."),
            ("a/..", "a/", ".."),
        ] {
            assert_eq!(split(text.as_bytes()), (parent.as_bytes(), name.as_bytes()));
        }
    }

    #[test]
    fn only_a_plain_number_names_a_descriptor() {
        assert_eq!(own_descriptor(b"/dev/fd/3/x"), Some((3, &b"/x"[..])));
        for text in [
            "/dev/fd/03",
            "/dev/fd/+3",
            "/dev/fd/",
            "/dev/fd/4294967295",
            "dev/fd/3",
        ] {
            assert_eq!(own_descriptor(text.as_bytes()), None, "{text}");
        }
    }
}
