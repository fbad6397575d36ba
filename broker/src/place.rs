//! Finds the name that a trapped call is about, as the kernel would for the tool.
//!
//! The kernel does the walking wherever no link is on the way. Links are followed here, because
//! `/proc/self` has to mean the tool.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use pinfold_protocol::broker::{FileId, file_id};
use rustix::fs::{Access, AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::io::{Errno, Result};
use rustix::thread::{CapabilitySet, CapabilitySets};

use crate::host;
use crate::tool::{HANDLE, Tool};

const MOST_LINKS: u32 = 40;
const FOLDER: OFlags = HANDLE.union(OFlags::DIRECTORY);

/// What a call does with a link at the end of its path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Last {
    /// It works on the name, as removing does.
    Name,
    /// It works on the link, unless a slash follows it.
    NoFollow,
    Follow,
}

impl Last {
    pub fn following(follows: bool) -> Self {
        if follows {
            Self::Follow
        } else {
            Self::NoFollow
        }
    }
}

/// A name in an open folder. Or, with an empty name, a file that was reached through a descriptor.
pub struct Place {
    pub folder: OwnedFd,
    /// As the tool wrote it, with any slashes after it.
    pub name: OsString,
    /// With no link in it. It is empty where no rule can apply: for what has no name, and for
    /// what the tool has open for writing already.
    pub path: PathBuf,
}

/// What has a name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Found {
    pub id: FileId,
    pub kind: FileType,
    pub mode: u32,
    pub owner: u32,
    pub links: u32,
    pub size: u64,
    pub mount: u64,
    /// In nanoseconds since 1970.
    pub changed: i64,
}

/// A link is not followed, and an empty name is the descriptor itself.
pub fn stat_in(folder: impl AsFd, name: impl AsRef<OsStr>) -> Result<Option<Found>> {
    let (flags, wanted) = (
        AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH,
        StatxFlags::BASIC_STATS | StatxFlags::BTIME | StatxFlags::MNT_ID,
    );
    let stat = match rustix::fs::statx(folder, name.as_ref(), flags, wanted) {
        Err(Errno::NOENT) => return Ok(None),
        stat => stat?,
    };
    Ok(Some(Found {
        id: file_id(&stat),
        kind: FileType::from_raw_mode(stat.stx_mode.into()),
        mode: u32::from(stat.stx_mode) & 0o7777,
        owner: stat.stx_uid,
        links: stat.stx_nlink,
        size: stat.stx_size,
        mount: stat.stx_mnt_id,
        changed: stat
            .stx_ctime
            .tv_sec
            .wrapping_mul(1_000_000_000)
            .wrapping_add(stat.stx_ctime.tv_nsec.into()),
    }))
}

pub fn stat_of(file: impl AsFd) -> Result<Found> {
    stat_in(file, "")?.ok_or(Errno::NOENT)
}

fn os(bytes: &[u8]) -> &OsStr {
    OsStr::from_bytes(bytes)
}

fn without_slashes(name: &[u8]) -> &[u8] {
    &name[..name
        .iter()
        .rposition(|byte| *byte != b'/')
        .map_or(0, |last| last + 1)]
}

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

/// Does `work` with no more power over other processes than a tool has.
pub fn unprivileged<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let sets = rustix::thread::capabilities(None)?;
    rustix::thread::set_capabilities(
        None,
        CapabilitySets {
            effective: CapabilitySet::empty(),
            ..sets
        },
    )?;
    let done = work();
    rustix::thread::set_capabilities(None, sets)?;
    done
}

/// Where a folder is now, or nothing if it was removed or is out of the cell's sight. It becomes
/// this thread's working directory, as that is the quickest way to ask.
fn path_of(folder: BorrowedFd) -> Result<PathBuf> {
    let (mut above, mut below) = (None::<OwnedFd>, Vec::new());
    loop {
        let current = above.as_ref().map_or(folder, AsFd::as_fd);
        rustix::process::fchdir(current)?;
        match rustix::process::getcwd(Vec::with_capacity(256)) {
            Ok(path) if path.as_bytes().starts_with(b"/") => {
                let mut path = PathBuf::from(OsString::from_vec(path.into_bytes()));
                path.extend(below.iter().rev());
                return Ok(path);
            }
            Ok(_) => return Err(Errno::ACCESS),
            Err(Errno::NOENT) => return Ok(PathBuf::new()),
            // The kernel tells no path that is longer than a call could take.
            Err(Errno::NAMETOOLONG) => {}
            Err(errno) => return Err(errno),
        }
        let (id, parent) = (
            stat_of(current)?.id,
            rustix::fs::openat(current, "..", OFlags::CLOEXEC, Mode::empty())?,
        );
        let mut names = host::entries(rustix::io::fcntl_dupfd_cloexec(&parent, 0)?)?
            .into_iter()
            .map(|(name, _)| name);
        below.push(
            names
                .find(|name| {
                    stat_in(&parent, name).is_ok_and(|it| it.is_some_and(|it| it.id == id))
                })
                .ok_or(Errno::NOENT)?,
        );
        above = Some(parent);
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

impl Place {
    fn named(folder: OwnedFd, name: &[u8]) -> Result<Self> {
        let mut path = path_of(folder.as_fd())?;
        match without_slashes(name) {
            b"." => {}
            b".." => _ = path.pop(),
            bare if !path.as_os_str().is_empty() => path.push(os(bare)),
            _ => {}
        }
        Ok(Self {
            folder,
            name: os(name).into(),
            path,
        })
    }

    /// The cell's view of a path that has no link on the way.
    pub fn at(path: &Path) -> Result<Self> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        let folder = rustix::fs::openat2(
            CWD,
            parent,
            FOLDER,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        )?;
        Ok(Self {
            folder,
            name: name.into(),
            path: path.into(),
        })
    }

    pub fn nameless(file: OwnedFd) -> Self {
        Self {
            folder: file,
            name: OsString::new(),
            path: PathBuf::new(),
        }
    }

    pub fn of_open(tool: &Tool, file: OwnedFd) -> Result<Self> {
        // No tool is ever given a protected file to write, and no file comes to a protected name.
        let is_written = rustix::fs::fcntl_getfl(&file)?.intersects(OFlags::WRONLY | OFlags::RDWR);
        let path = if is_written {
            PathBuf::new()
        } else {
            Self::path_of_open(tool, &file)?
        };
        Ok(Self {
            path,
            ..Self::nameless(file)
        })
    }

    fn path_of_open(tool: &Tool, file: &OwnedFd) -> Result<PathBuf> {
        let (folder, name) = tool.processes.link_to(file);
        // In this order: a file that loses its last name in between has none.
        let (text, found) = (
            rustix::fs::readlinkat(folder, name, Vec::new()),
            stat_of(file)?,
        );
        let text = match text {
            Err(Errno::NAMETOOLONG) if found.kind == FileType::Directory => {
                return path_of(file.as_fd());
            }
            text => text?.into_bytes(),
        };
        let is_its_name =
            || stat_in(CWD, os(&text)).is_ok_and(|it| it.is_some_and(|it| it.id == found.id));
        Ok(match text.strip_suffix(b" (deleted)") {
            _ if found.links == 0 || !text.starts_with(b"/") => PathBuf::new(),
            Some(former) if !is_its_name() => os(former).into(),
            _ => os(&text).into(),
        })
    }

    pub fn with_found(self) -> Result<(Self, Option<Found>)> {
        self.found().map(|found| (self, found))
    }

    pub fn is_nameless(&self) -> bool {
        self.path.as_os_str().is_empty()
    }

    /// Without the slashes after it.
    pub fn bare_name(&self) -> &OsStr {
        os(without_slashes(self.name.as_bytes()))
    }

    pub fn has_slash(&self) -> bool {
        self.name.as_bytes().ends_with(b"/")
    }

    /// `.` and `..` name a folder, but nothing can be made or removed under them.
    pub fn is_dots(&self) -> bool {
        matches!(self.bare_name().as_bytes(), b"." | b"..")
    }

    pub fn found(&self) -> Result<Option<Found>> {
        stat_in(&self.folder, self.bare_name())
    }

    /// A handle on the very file that has the name now. A link is not followed.
    pub fn handle(&self) -> Result<OwnedFd> {
        if self.name.is_empty() {
            return rustix::io::fcntl_dupfd_cloexec(&self.folder, 0);
        }
        let flags = HANDLE | OFlags::NOFOLLOW;
        rustix::fs::openat2(
            &self.folder,
            &self.name,
            flags,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        )
    }

    /// Whether its own permissions would let the caller write it. They are checked before the mount's.
    pub fn may_write(&self) -> bool {
        let (folder, name) = if self.name.is_empty() {
            (CWD, self.path.as_os_str())
        } else {
            (self.folder.as_fd(), &*self.name)
        };
        rustix::fs::accessat(folder, name, Access::WRITE_OK, AtFlags::EACCESS) != Err(Errno::ACCESS)
    }

    pub fn may_write_folder(&self) -> bool {
        rustix::fs::accessat(&self.folder, ".", Access::WRITE_OK, AtFlags::EACCESS)
            != Err(Errno::ACCESS)
    }

    pub fn has_entries(&self) -> bool {
        let folder = rustix::fs::openat(
            &self.folder,
            &self.name,
            OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        );
        // Beside `.` and `..`.
        folder
            .and_then(rustix::fs::Dir::new)
            .is_ok_and(|mut entries| entries.nth(2).is_some())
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
