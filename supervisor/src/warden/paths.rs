//! Finds the name that a trapped call is about.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

use pinfold_protocol::syscalls::At;
use rustix::fs::{Access, AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::io::Errno;

use super::tool::Tool;
use crate::survey::{FileId, file_id};

/// A name in an open folder.
pub struct Place {
    pub folder: OwnedFd,
    /// As the tool wrote it, with any slashes after it.
    pub name: OsString,
    /// With no link in it.
    pub path: PathBuf,
    pub found: Option<Found>,
}

/// What has a name.
#[derive(Clone, Copy)]
pub struct Found {
    pub id: FileId,
    pub mode: u16,
    pub owner: u32,
    pub links: u32,
}

/// Why there is no such place.
pub struct Lost {
    pub errno: Errno,
    /// Where the tool was heading, if no link was on the way. The tool would then get `errno` too.
    pub heading: Option<PathBuf>,
}

impl From<Errno> for Lost {
    fn from(errno: Errno) -> Self {
        Self {
            errno,
            heading: None,
        }
    }
}

pub fn stat_in(folder: impl AsFd, name: &OsStr) -> Result<Found, Errno> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
    let stat = rustix::fs::statx(
        folder,
        name,
        flags,
        StatxFlags::BASIC_STATS | StatxFlags::BTIME,
    )?;
    Ok(Found {
        id: file_id(&stat),
        mode: stat.stx_mode,
        owner: stat.stx_uid,
        links: stat.stx_nlink,
    })
}

/// The warden's working directory is the host's `/proc`, where this leads to what `fd` holds.
pub fn own_descriptor(fd: impl AsFd) -> String {
    format!("thread-self/fd/{}", fd.as_fd().as_raw_fd())
}

fn tidy(path: &Path) -> PathBuf {
    let mut tidy = PathBuf::with_capacity(path.as_os_str().len());
    path.components().for_each(|part| {
        if part == Component::ParentDir {
            _ = tidy.pop()
        } else {
            tidy.push(part)
        }
    });
    tidy
}

impl Tool {
    pub fn place(&self, At(folder, path): At, follow: bool) -> Result<Place, Lost> {
        let folder = folder.map_or(libc::AT_FDCWD, |index| self.call.args[index] as i32);
        self.place_of(folder, self.string(self.call.args[path])?, follow)
    }

    /// The path of a name that has no folder in it, and so no link to follow.
    pub fn bare_name(&self, At(folder, path): At) -> Option<PathBuf> {
        let name = self
            .string(self.call.args[path])
            .ok()
            .filter(|name| !name.contains(&b'/'))?;
        let folder = folder.map_or(libc::AT_FDCWD, |index| self.call.args[index] as i32);
        Some(self.folder(folder).ok()?.join(OsStr::from_bytes(&name)))
    }

    /// A folder that was removed has no path, whatever now has the name that the kernel shows for it.
    fn folder(&self, descriptor: i32) -> Result<PathBuf, Errno> {
        let path = match descriptor {
            libc::AT_FDCWD => self.link(format_args!("cwd"))?,
            fd => self.link(format_args!("fd/{fd}"))?,
        };
        if path.as_os_str().as_bytes().ends_with(b" (deleted)") {
            Err(Errno::NOENT)
        } else {
            Ok(path)
        }
    }

    pub fn place_of(&self, folder: i32, path: Vec<u8>, follow: bool) -> Result<Place, Lost> {
        let path = PathBuf::from(OsString::from_vec(path));
        let mut path = match folder {
            _ if path.is_absolute() => path,
            _ if path.as_os_str().is_empty() => return Err(Errno::NOENT.into()),
            _ => self.folder(folder)?.join(path),
        };
        for _ in 0..40 {
            // Some programs name a file through the descriptor of its folder.
            if let Ok(rest) = path.strip_prefix("/proc/self/fd")
                && let mut parts = rest.components()
                && let (Some(Component::Normal(fd)), false) =
                    (parts.next(), parts.as_path().as_os_str().is_empty())
            {
                path = self
                    .link(format_args!("fd/{}", fd.display()))?
                    .join(parts.as_path());
            }
            let place = Place::at(&path)?;
            if !follow || place.kind() != Some(FileType::Symlink) {
                return Ok(place);
            }
            let target = rustix::fs::readlinkat(&place.folder, &place.name, Vec::new())?;
            let is_path =
                target.as_bytes().starts_with(b"/") && !target.as_bytes().ends_with(b" (deleted)");
            // A descriptor's link there can lead to what has no name, such as a pipe.
            if place.path.starts_with("/proc") && !is_path {
                return Err(Errno::NOENT.into());
            }
            path = place
                .path
                .with_file_name(OsStr::from_bytes(target.as_bytes()));
        }
        Err(Errno::LOOP.into())
    }
}

impl Place {
    /// The last component is not followed.
    pub fn at(path: &Path) -> Result<Self, Lost> {
        let bytes = path.as_os_str().as_bytes();
        let end = bytes
            .iter()
            .rposition(|byte| *byte != b'/')
            .ok_or(Errno::BUSY)?;
        // A descriptor of a pipe or socket leads to no path.
        let slash = bytes[..end]
            .iter()
            .rposition(|byte| *byte == b'/')
            .filter(|_| path.is_absolute())
            .ok_or(Errno::NOTDIR)?;
        let (parent, name) = (
            Path::new(OsStr::from_bytes(&bytes[..=slash])),
            OsStr::from_bytes(&bytes[slash + 1..]),
        );
        let open = |resolve| {
            rustix::fs::openat2(
                CWD,
                parent,
                OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
                Mode::empty(),
                resolve,
            )
        };
        let (folder, path) = match open(ResolveFlags::NO_SYMLINKS) {
            Ok(folder) => (folder, tidy(path)),
            Err(Errno::LOOP) => {
                let folder = open(ResolveFlags::NO_MAGICLINKS)?;
                let real = rustix::fs::readlink(own_descriptor(&folder), Vec::new())?;
                (
                    folder,
                    tidy(&Path::new(OsStr::from_bytes(real.as_bytes())).join(name)),
                )
            }
            Err(errno @ (Errno::NOENT | Errno::NOTDIR)) => {
                return Err(Lost {
                    errno,
                    heading: Some(tidy(path)),
                });
            }
            Err(errno) => return Err(errno.into()),
        };
        let found = match stat_in(&folder, OsStr::from_bytes(&bytes[slash + 1..=end])) {
            Err(Errno::NOENT) => None,
            found => Some(found?),
        };
        Ok(Self {
            folder,
            name: name.into(),
            path,
            found,
        })
    }

    /// Without the slashes after it.
    pub fn bare_name(&self) -> &OsStr {
        Path::new(&self.name)
            .components()
            .next()
            .map_or(&self.name, Component::as_os_str)
    }

    pub fn kind(&self) -> Option<FileType> {
        self.found
            .map(|found| FileType::from_raw_mode(found.mode.into()))
    }

    /// Whether its own permissions would let the caller write it. They are checked before the mount's.
    pub fn may_write(&self) -> bool {
        rustix::fs::accessat(&self.folder, &self.name, Access::WRITE_OK, AtFlags::EACCESS)
            != Err(Errno::ACCESS)
    }

    pub fn may_write_folder(&self) -> bool {
        rustix::fs::accessat(&self.folder, ".", Access::WRITE_OK, AtFlags::EACCESS)
            != Err(Errno::ACCESS)
    }

    /// Why `unlinkat` with these flags would fail in any case.
    pub fn resists_removal(&self, flags: i32) -> Option<Errno> {
        let has_entries =
            || std::fs::read_dir(&self.path).is_ok_and(|mut entries| entries.next().is_some());
        match (
            self.kind()? == FileType::Directory,
            flags & libc::AT_REMOVEDIR != 0,
        ) {
            (true, false) => Some(Errno::ISDIR),
            (false, true) => Some(Errno::NOTDIR),
            (true, true) if has_entries() => Some(Errno::NOTEMPTY),
            _ => None,
        }
    }

    /// The whole of a regular file, if it is shorter than `limit`.
    pub fn content(&self, limit: usize) -> Option<Vec<u8>> {
        (self.kind()? == FileType::RegularFile).then_some(())?;
        let file = std::fs::File::from(self.open(OFlags::RDONLY | OFlags::NONBLOCK).ok()?);
        let mut bytes = Vec::new();
        (file.take(limit as u64).read_to_end(&mut bytes).ok()? < limit).then_some(bytes)
    }

    /// Opens the very file that was found.
    pub fn open(&self, flags: OFlags) -> Result<OwnedFd, Errno> {
        rustix::fs::openat(
            &self.folder,
            &self.name,
            flags | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        )
    }
}
