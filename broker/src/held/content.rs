//! One version of a protected file.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use pinfold_policy::host::LONGEST_READ;
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::call::Session;
use crate::place::{stat_in, stat_of};
use crate::sys::{self, errno_of};

pub enum Content {
    File(File, Mode),
    Bytes(Vec<u8>, Mode),
    Link(Vec<u8>),
}

/// Two versions with the same one do the same when they are run or read.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    /// SHA-256 of the content, or of a link's target.
    pub digest: String,
    pub is_link: bool,
    pub is_executable: bool,
}

/// A FIFO that has just taken the name must not hold the broker up.
const READING: OFlags = OFlags::NONBLOCK
    .union(OFlags::NOCTTY)
    .union(OFlags::CLOEXEC);

impl Content {
    fn of_open(file: OwnedFd) -> Result<Self> {
        match stat_of(&file)? {
            found if found.kind == FileType::RegularFile => {
                Ok(Self::File(file.into(), Mode::from_raw_mode(found.mode)))
            }
            _ => Err(Errno::ACCESS),
        }
    }

    /// What has a name, if anything does.
    pub fn at(folder: impl AsFd, name: impl AsRef<OsStr>) -> Result<Option<Self>> {
        let name = name.as_ref();
        let content = match stat_in(&folder, name)?.map(|found| found.kind) {
            None => return Ok(None),
            Some(FileType::Symlink) => rustix::fs::readlinkat(folder, name, Vec::new())
                .map(|target| Self::Link(target.into_bytes())),
            Some(FileType::RegularFile) => {
                rustix::fs::openat(folder, name, READING | OFlags::NOFOLLOW, Mode::empty())
                    .and_then(Self::of_open)
            }
            Some(FileType::Directory) => Err(Errno::ISDIR),
            Some(_) => Err(Errno::ACCESS),
        };
        content.map(Some)
    }

    pub fn of_handle(session: &Session, handle: &OwnedFd) -> Result<Self> {
        if stat_of(handle)?.kind == FileType::Symlink {
            return Ok(Self::Link(
                rustix::fs::readlinkat(handle, "", Vec::new())?.into_bytes(),
            ));
        }
        let (folder, name) = session.broker.processes.link_to(handle);
        Self::of_open(rustix::fs::openat(folder, name, READING, Mode::empty())?)
    }

    pub fn mode(&self) -> Mode {
        match self {
            Self::File(_, mode) | Self::Bytes(_, mode) => *mode,
            Self::Link(_) => Mode::empty(),
        }
    }

    pub fn is_link(&self) -> bool {
        matches!(self, Self::Link(_))
    }

    pub fn has_writer(&self) -> bool {
        matches!(self, Self::File(file, _) if sys::has_writer(file))
    }

    /// A tool that keeps writing cannot make this last: it ends at the length that it began with.
    pub fn reader(&self) -> Result<(Box<dyn Read + '_>, u64)> {
        match self {
            Self::File(file, _) => {
                let (mut file, size) = (file, stat_of(file)?.size);
                file.rewind().map_err(errno_of)?;
                Ok((Box::new(file.take(size)), size))
            }
            Self::Bytes(bytes, _) | Self::Link(bytes) => {
                Ok((Box::new(&bytes[..]), bytes.len() as u64))
            }
        }
    }

    /// A snapshot that no tool can change, unless it is too large to judge.
    pub fn bytes(&self) -> Result<Option<Vec<u8>>> {
        let ((mut reader, size), mut bytes) = (self.reader()?, Vec::new());
        if size >= LONGEST_READ as u64 {
            return Ok(None);
        }
        reader
            .read_to_end(&mut bytes)
            .map(|_| Some(bytes))
            .map_err(errno_of)
    }

    pub fn hash_into<D: Digest>(&self, mut hasher: D) -> Result<String> {
        let ((mut reader, _), mut buffer) = (self.reader()?, [0; 16 << 10]);
        loop {
            match reader.read(&mut buffer).map_err(errno_of)? {
                0 => return Ok(hex::encode(hasher.finalize())),
                count => hasher.update(&buffer[..count]),
            }
        }
    }

    pub fn fingerprint(&self) -> Result<Fingerprint> {
        let is_executable = self.mode().intersects(Mode::XUSR | Mode::XGRP | Mode::XOTH);
        Ok(Fingerprint {
            digest: self.hash_into(Sha256::new())?,
            is_link: self.is_link(),
            is_executable,
        })
    }

    /// Makes a fresh copy, under a name that must be free.
    pub fn write_new(&self, folder: impl AsFd, name: impl AsRef<OsStr>) -> Result<()> {
        let (folder, name) = (folder.as_fd(), name.as_ref());
        if let Self::Link(target) = self {
            return rustix::fs::symlinkat(OsStr::from_bytes(target), folder, name);
        }
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut copy = File::from(rustix::fs::openat(
            folder,
            name,
            flags,
            self.mode() & Mode::RWXU,
        )?);
        let mut fill = || match self {
            Self::File(file, _) => {
                let (mut file, stat) = (file, file.metadata()?);
                file.rewind()?;
                io::copy(&mut file.take(stat.len()), &mut copy)?;
                copy.set_modified(stat.modified()?)
            }
            Self::Bytes(bytes, _) | Self::Link(bytes) => copy.write_all(bytes),
        };
        let filled = fill()
            .map_err(errno_of)
            .and_then(|()| rustix::fs::fchmod(&copy, self.mode() - Mode::SUID - Mode::SGID));
        filled.inspect_err(|_| _ = rustix::fs::unlinkat(folder, name, rustix::fs::AtFlags::empty()))
    }
}
