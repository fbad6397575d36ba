//! Finds the name that a trapped call is about, as the kernel would for the tool.

mod walk;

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
pub use walk::Walk;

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
