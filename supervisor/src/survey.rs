//! Looks at the host for the projection, and knows cheaply when to look again.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::ffi::{CString, OsString};
use std::fs::DirBuilder;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use parking_lot::Mutex;
use pinfold_client::protocol::{Code, Error};
use pinfold_policy::host::{Entry, Files, Host};
use pinfold_policy::posture::{Mount, MountKind};
use pinfold_policy::{Posture, Request, SpaceTerms, Terms, project};
use rustix::fs::{AtFlags, CWD, FileType, StatxFlags};
use rustix::io::Errno;

use crate::settings::Settings;
use crate::{Lifetime, accounts};

/// A file's clock is coarse: a change this soon after the last could leave the same time.
const CLOCK_GRAIN: Duration = Duration::from_millis(20);
const MOST_KEPT: usize = 1024;

/// All that a posture depends on, apart from the files.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Question {
    pub policy: Option<String>,
    pub space: Option<SpaceTerms>,
    pub request: Request,
    pub host: Host,
    pub worktree: PathBuf,
}

pub struct Survey {
    pub posture: Arc<Posture>,
    pub json: String,
    pub digest: String,
    /// The same for all surveys that one cell can serve.
    pub cell_key: String,
    witnesses: Vec<Witness>,
}

/// A path whose stamp stays the same for as long as what was seen there holds.
struct Witness {
    path: CString,
    stamp: Option<Stamp>,
    /// Whether its content was relied on, and not just its being there.
    whole: bool,
}

/// Which file this is. The birth time tells it from a later one with the same inode number.
pub type FileId = (u64, u64, i64);

pub fn file_id(stat: &rustix::fs::Statx) -> FileId {
    let device = rustix::fs::makedev(stat.stx_dev_major, stat.stx_dev_minor);
    (
        device,
        stat.stx_ino,
        stat.stx_btime
            .tv_sec
            .wrapping_mul(1_000_000_000)
            .wrapping_add(stat.stx_btime.tv_nsec.into()),
    )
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
    Ok(Stamp { id: file_id(&stat), mode: stat.stx_mode, changed })
}

impl Witness {
    fn holds(&self) -> bool {
        match (self.stamp, stamp(&self.path)) {
            (Some(then), Ok(now)) => {
                (then.id, then.mode) == (now.id, now.mode)
                    && (!self.whole || then.changed == now.changed)
            }
            _ => false,
        }
    }
}

#[derive(Default)]
pub struct Surveys(Mutex<HashMap<Question, Arc<Survey>>>);

impl Surveys {
    pub fn forget(&self) {
        self.0.lock().clear();
    }

    pub async fn answer(
        &self,
        question: Question,
        settings: Arc<Settings>,
        lifetime: Lifetime,
    ) -> Result<Arc<Survey>, Error> {
        if lifetime != Lifetime::Daemon {
            return Survey::take(&question, &settings).map(Arc::new);
        }
        let known = self.0.lock().get(&question).cloned();
        if let Some(survey) = known.filter(|survey| survey.witnesses.iter().all(Witness::holds)) {
            return Ok(survey);
        }
        // A caller's file system may be slow, and must hold up no one else.
        let asked = question.clone();
        let survey = Arc::new(crate::blocking(move || Survey::take(&asked, &settings)).await?);
        let mut kept = self.0.lock();
        if kept.len() >= MOST_KEPT {
            kept.clear();
        }
        kept.insert(question, survey.clone());
        Ok(survey)
    }
}

impl Survey {
    fn take(question: &Question, settings: &Settings) -> Result<Self, Error> {
        let policy = settings.policy_for(&question.host.user);
        let terms = Terms::settle(&policy, question.space.as_ref(), &question.request)
            .map_err(|error| Code::INVALID_PARAMS.because(error))?;
        let began = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let look = || {
            let files = RealFiles::default();
            let posture = project(&policy, &terms, &question.host, &question.worktree, &files)?;
            anyhow::Ok((posture, files))
        };
        let surveyed = accounts::as_user(&question.host.user, || {
            let first = look()?;
            if make_state_folders(&first.0)? { look() } else { Ok(first) }
        })?;
        let (posture, files) = surveyed.map_err(|error| Code::CANNOT_CONFINE.because(error))?;

        // A mount and a Landlock rule hold on to the file, whatever has its name later.
        let bound =
            posture.mounts.iter().filter(|mount| mount.kind.shows_host()).map(|mount| &mount.path);
        let anchors: Vec<_> = bound
            .chain(&posture.landlock.sockets)
            .map(|path| files.stamp_of(path).map(|stamp| stamp.id))
            .collect();
        let (json, digest) = posture.seal();
        let cell_key = format!("{} {anchors:?}", posture.cell_digest());
        Ok(Self {
            witnesses: files.witnesses(began),
            posture: Arc::new(posture),
            json,
            digest,
            cell_key,
        })
    }
}

/// Says whether any was missing.
fn make_state_folders(posture: &Posture) -> anyhow::Result<bool> {
    let is_missing = |mount: &&Mount| mount.kind == MountKind::State && !mount.path.exists();
    posture.mounts.iter().filter(is_missing).try_fold(false, |_, Mount { path, .. }| {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
        made.map(|()| true).with_context(|| format!("cannot make the preset's state folder {path}"))
    })
}

/// The file system of the calling thread. It remembers what it was asked.
#[derive(Default)]
pub struct RealFiles {
    seen: RefCell<HashMap<OsString, (Entry, Option<Stamp>)>>,
    relied_on: RefCell<BTreeSet<PathBuf>>,
}

impl RealFiles {
    fn stamp_of(&self, path: &Path) -> Option<Stamp> {
        self.entry(path);
        self.seen.borrow()[path.as_os_str()].1
    }

    fn rely_on(&self, path: &Path) {
        if !self.relied_on.borrow().contains(path) {
            self.relied_on.borrow_mut().insert(path.into());
            self.entry(path);
        }
    }

    fn witnesses(self, began: Duration) -> Vec<Witness> {
        let (seen, relied_on) = (self.seen.into_inner(), self.relied_on.into_inner());
        let present =
            || seen.iter().filter_map(|(path, (_, stamp))| Some((Path::new(path), (*stamp)?)));
        let on_the_way: BTreeSet<&Path> = present().filter_map(|(path, _)| path.parent()).collect();
        let witness = |(path, stamp): (&Path, Stamp)| {
            let whole = relied_on.contains(path);
            let vouched_for = on_the_way.contains(path)
                || path.parent().is_some_and(|parent| relied_on.contains(parent));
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
        self.seen.borrow_mut().insert(path.into(), (entry.clone(), found.ok()));
        if let (Err(_), Some(parent)) = (found, path.parent()) {
            self.rely_on(parent);
        }
        entry
    }

    fn list(&self, folder: &Path, most: usize) -> Option<Vec<OsString>> {
        (self.entry(folder) == Entry::Folder).then(|| self.rely_on(folder))?;
        let names =
            std::fs::read_dir(folder).ok()?.take(most).map(|entry| Some(entry.ok()?.file_name()));
        let mut names: Vec<OsString> = names.collect::<Option<_>>()?;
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
        file.take(1 << 20).read_to_end(&mut bytes).ok()?;
        Some(bytes)
    }
}
