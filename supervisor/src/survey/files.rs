//! The host's files as the projection sees them, and witnesses to what it saw.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::ffi::{CString, OsStr, OsString};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pinfold_policy::host::{Entry, Files, LONGEST_READ};
use pinfold_protocol::broker::{FileId, file_id};
use rustix::fs::{AtFlags, CWD, FileType, StatxFlags};
use rustix::io::Errno;

/// A file's clock is coarse: a change this soon after the last could leave the same time.
const CLOCK_GRAIN: Duration = Duration::from_millis(20);

/// A path whose stamp stays the same for as long as what was seen there holds.
pub struct Witness {
    path: CString,
    stamp: Option<Stamp>,
    /// Whether its content was relied on, and not just its being there.
    pub whole: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Stamp {
    id: FileId,
    mode: u16,
    changed: Duration,
}

fn stamp(path: impl rustix::path::Arg) -> Result<Stamp, Errno> {
    let stat = rustix::fs::statx(
        CWD,
        path,
        AtFlags::SYMLINK_NOFOLLOW,
        StatxFlags::BASIC_STATS | StatxFlags::BTIME,
    )?;
    let changed = Duration::new(stat.stx_ctime.tv_sec.max(0) as u64, stat.stx_ctime.tv_nsec);
    Ok(Stamp {
        id: file_id(&stat),
        mode: stat.stx_mode,
        changed,
    })
}

impl Witness {
    pub fn path(&self) -> &Path {
        OsStr::from_bytes(self.path.as_bytes()).as_ref()
    }

    pub fn holds(&self) -> bool {
        match (self.stamp, stamp(&self.path)) {
            (Some(then), Ok(now)) => {
                (then.id, then.mode) == (now.id, now.mode)
                    && (!self.whole || then.changed == now.changed)
            }
            _ => false,
        }
    }
}

/// The file system of the calling thread. It remembers what it was asked.
#[derive(Default)]
pub struct RealFiles {
    seen: RefCell<HashMap<OsString, (Entry, Option<Stamp>)>>,
    relied_on: RefCell<BTreeSet<PathBuf>>,
}

impl RealFiles {
    pub fn id_of(&self, path: &Path) -> Option<FileId> {
        self.entry(path);
        self.seen.borrow()[path.as_os_str()].1.map(|stamp| stamp.id)
    }

    fn rely_on(&self, path: &Path) {
        if !self.relied_on.borrow().contains(path) {
            self.relied_on.borrow_mut().insert(path.into());
            self.entry(path);
        }
    }

    fn entries(&self, folder: &Path) -> Option<std::fs::ReadDir> {
        (self.entry(folder) == Entry::Folder).then(|| self.rely_on(folder))?;
        std::fs::read_dir(folder).ok()
    }

    pub fn witnesses(self, began: Duration) -> Vec<Witness> {
        let (seen, relied_on) = (self.seen.into_inner(), self.relied_on.into_inner());
        let present = || {
            seen.iter()
                .filter_map(|(path, (_, stamp))| Some((Path::new(path), (*stamp)?)))
        };
        let on_the_way: BTreeSet<&Path> = present().filter_map(|(path, _)| path.parent()).collect();
        let witness = |(path, stamp): (&Path, Stamp)| {
            let whole = relied_on.contains(path);
            let vouched_for = on_the_way.contains(path)
                || path
                    .parent()
                    .is_some_and(|parent| relied_on.contains(parent));
            let settled = !whole || stamp.changed + CLOCK_GRAIN < began;
            let path = CString::new(path.as_os_str().as_bytes()).ok()?;
            (whole || !vouched_for).then_some(Witness {
                path,
                stamp: settled.then_some(stamp),
                whole,
            })
        };
        present().filter_map(witness).collect()
    }
}

impl Files for RealFiles {
    fn entry(&self, path: &Path) -> Entry {
        if let Some((entry, _)) = self.seen.borrow().get(path.as_os_str()) {
            return entry.clone();
        }
        let found = stamp(path);
        let entry = match found.map(|stamp| FileType::from_raw_mode(stamp.mode.into())) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::NAMETOOLONG | Errno::INVAL) => Entry::Absent,
            Err(_) => Entry::Denied,
            Ok(FileType::Directory) => Entry::Folder,
            Ok(FileType::Socket) => Entry::Socket,
            Ok(FileType::CharacterDevice | FileType::BlockDevice) => Entry::Device,
            Ok(FileType::Symlink) => std::fs::read_link(path).map_or(Entry::Denied, Entry::Link),
            Ok(_) => Entry::File,
        };
        self.seen
            .borrow_mut()
            .insert(path.into(), (entry.clone(), found.ok()));
        if let (Err(_), Some(parent)) = (found, path.parent()) {
            self.rely_on(parent);
        }
        entry
    }

    fn list(&self, folder: &Path, most: usize) -> Option<Vec<OsString>> {
        let names = self
            .entries(folder)?
            .take(most)
            .map(|entry| Some(entry.ok()?.file_name()));
        let mut names: Vec<OsString> = names.collect::<Option<_>>()?;
        names.sort();
        Some(names)
    }

    fn links(&self, folder: &Path) -> Option<Vec<OsString>> {
        let entries = self.entries(folder)?.map_while(Result::ok);
        let links = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink()));
        let mut names: Vec<OsString> = links.map(|link| link.file_name()).collect();
        names.sort();
        Some(names)
    }

    fn read(&self, file: &Path) -> Option<Vec<u8>> {
        (self.entry(file) == Entry::File).then(|| self.rely_on(file))?;
        // A tool may have left a FIFO there.
        let file = std::fs::File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW | libc::O_NOCTTY)
            .open(file)
            .ok()?;
        let mut bytes = Vec::new();
        file.take(LONGEST_READ as u64)
            .read_to_end(&mut bytes)
            .ok()?;
        Some(bytes)
    }
}
