//! The host's own files, with none of the cell's mounts in front of them.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use pinfold_policy::change::Node;
use pinfold_policy::host::{Entry, Files, LONGEST_READ};
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};

use crate::tool::HANDLE;

pub struct Host {
    root: OwnedFd,
}

/// The names in an open folder, each with its type if the file system tells it.
pub fn entries(folder: OwnedFd) -> Result<Vec<(OsString, FileType)>> {
    let mut found = Vec::new();
    for entry in Dir::new(folder)? {
        let entry = entry?;
        if !matches!(entry.file_name().to_bytes(), b"." | b"..") {
            found.push((
                OsStr::from_bytes(entry.file_name().to_bytes()).into(),
                entry.file_type(),
            ));
        }
    }
    Ok(found)
}

pub fn node_of(kind: FileType) -> Node {
    match kind {
        FileType::Directory => Node::Folder,
        FileType::Symlink => Node::Link,
        _ => Node::File,
    }
}

impl Host {
    pub fn new(root: OwnedFd) -> Self {
        Self { root }
    }

    /// Follows links, as a program on the host would.
    pub fn find(&self, path: &Path) -> Result<OwnedFd> {
        rustix::fs::openat2(
            &self.root,
            path,
            HANDLE,
            Mode::empty(),
            ResolveFlags::IN_ROOT,
        )
    }

    /// A link that a tool has left on the way is an error.
    fn open(&self, path: &Path, flags: OFlags) -> Result<OwnedFd> {
        let inner = Some(path.strip_prefix("/").map_err(|_| Errno::INVAL)?)
            .filter(|it| !it.as_os_str().is_empty());
        rustix::fs::openat2(
            &self.root,
            inner.unwrap_or(Path::new(".")),
            flags | OFlags::CLOEXEC,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        )
    }

    pub fn folder(&self, path: &Path) -> Result<OwnedFd> {
        self.open(path, OFlags::PATH | OFlags::DIRECTORY)
    }

    pub fn locate<'a>(&self, path: &'a Path) -> Result<(OwnedFd, &'a OsStr)> {
        let (folder, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        Ok((self.folder(folder)?, name))
    }

    pub fn children(&self, folder: &Path) -> Result<Vec<(OsString, Node)>> {
        let with_node = |(name, kind): (OsString, FileType)| {
            let node = match kind {
                FileType::Unknown => match self.entry(&folder.join(&name)) {
                    Entry::Folder => Node::Folder,
                    Entry::Link(_) => Node::Link,
                    Entry::Denied => return Err(Errno::ACCESS),
                    _ => Node::File,
                },
                kind => node_of(kind),
            };
            Ok((name, node))
        };
        entries(self.open(folder, OFlags::DIRECTORY)?)?
            .into_iter()
            .map(with_node)
            .collect()
    }

    /// Visits all that is beneath a folder, by its path from there.
    pub fn walk(&self, top: &Path, mut visit: impl FnMut(&Path, Node) -> Result<()>) -> Result<()> {
        let mut folders = vec![PathBuf::new()];
        while let Some(folder) = folders.pop() {
            for (name, node) in self.children(&top.join(&folder))? {
                let inner = folder.join(name);
                visit(&inner, node)?;
                folders.extend((node == Node::Folder).then_some(inner));
            }
        }
        Ok(())
    }
}

impl Files for Host {
    fn entry(&self, path: &Path) -> Entry {
        let inner = Path::new(".").join(path.strip_prefix("/").unwrap_or(path));
        let stat = rustix::fs::statat(&self.root, &inner, AtFlags::SYMLINK_NOFOLLOW);
        match stat.map(|stat| FileType::from_raw_mode(stat.st_mode)) {
            Err(Errno::NOENT | Errno::NOTDIR) => Entry::Absent,
            Err(_) => Entry::Denied,
            Ok(FileType::Directory) => Entry::Folder,
            Ok(FileType::Socket) => Entry::Socket,
            Ok(FileType::CharacterDevice | FileType::BlockDevice) => Entry::Device,
            Ok(FileType::Symlink) => rustix::fs::readlinkat(&self.root, &inner, Vec::new())
                .map_or(Entry::Denied, |target| {
                    Entry::Link(OsStr::from_bytes(target.as_bytes()).into())
                }),
            Ok(_) => Entry::File,
        }
    }

    fn list(&self, folder: &Path, most: usize) -> Option<Vec<OsString>> {
        let mut names: Vec<_> = self
            .children(folder)
            .ok()?
            .into_iter()
            .map(|(name, _)| name)
            .take(most)
            .collect();
        names.sort();
        Some(names)
    }

    fn read(&self, file: &Path) -> Option<Vec<u8>> {
        (self.entry(file) == Entry::File).then_some(())?;
        // A tool may have left a FIFO there.
        let (file, mut bytes) = (
            File::from(self.open(file, OFlags::NONBLOCK | OFlags::NOCTTY).ok()?),
            Vec::new(),
        );
        file.take(LONGEST_READ as u64)
            .read_to_end(&mut bytes)
            .ok()?;
        Some(bytes)
    }
}
