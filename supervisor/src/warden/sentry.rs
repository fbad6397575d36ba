//! Watches the protected names that do not exist yet, and decides who made one that appears.
//!
//! The path read from a tool's memory can be raced, but the number of its calls cannot. So each
//! call that can make a name files a claim, which is settled when that very name appears. A call
//! whose claim is never met, or that names a protected path, is in doubt. A protected name that
//! appears while a call is in doubt is the tool's, and is quarantined. Otherwise it is the user's,
//! and is guarded.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use pinfold_policy::posture::{Guard, GuardKind, Watched};
use pinfold_policy::{OsText, Posture, Rule};
use pinfold_protocol::shim::Tag;
use rustix::fs::FileType;
use rustix::io::Errno;

use super::paths::{Place, stat_in};
use super::tool::{Tool, read_proc};
use super::{Warden, quarantine};
use crate::survey::FileId;

/// How soon a call in doubt is followed up. The user's own file is at risk only in this time.
const DOUBT: Duration = Duration::from_millis(2);
/// How old the last look may be when a call is answered.
const ROUND: Duration = Duration::from_millis(50);
/// How long a tool's protected folder stays, so that what it puts there is kept with it.
const GRACE: Duration = Duration::from_millis(250);
/// In hundredths of a second on a CPU: far more than the longest path takes to resolve.
const LONGEST_CALL: u64 = 20;
/// Where a thread sleeps that has found a FIFO, and waits for its other end.
const FIFO_WAITS: [&str; 2] = ["wait_for_partner", "fifo_open"];

/// A call that is expected to make one name.
struct Claim {
    thread: i32,
    number: Option<i64>,
    folder: OwnedFd,
    name: OsString,
    /// The file that will have the name, if it is not a new one.
    moved: Option<FileId>,
    on_host: bool,
}

/// What a tool made at a protected name.
struct Planted {
    watched: Watched,
    tag: Option<Tag>,
    since: Instant,
}

pub struct Sentry {
    watched: Vec<Watched>,
    claims: Vec<Claim>,
    /// Calls in doubt that may still be running, by thread: the call's number and its run.
    doubts: HashMap<i32, (Option<i64>, Option<Tag>)>,
    /// The CPU time of each such thread, when it was first seen running.
    running: HashMap<i32, u64>,
    /// A call in doubt has ended since the last look.
    lapsed: Option<Option<Tag>>,
    planted: Vec<Planted>,
    /// `.git` folders that a tool made. They may stay, for as long as they are harmless.
    repositories: Vec<Planted>,
    /// For what the user made while the cell lived.
    guards: Vec<Guard>,
    looked: Instant,
}

impl Sentry {
    pub fn new(posture: &Posture) -> Self {
        Self {
            watched: posture.watched.clone(),
            claims: Vec::new(),
            doubts: HashMap::new(),
            running: HashMap::new(),
            lapsed: None,
            planted: Vec::new(),
            repositories: Vec::new(),
            guards: Vec::new(),
            looked: Instant::now(),
        }
    }

    pub fn adopt(&mut self, posture: &Posture) {
        self.watched.clone_from(&posture.watched);
        self.repositories
            .retain(|repository| posture.watched.contains(&repository.watched));
        self.guards.clear();
    }

    /// Takes on guards whose file the host has removed.
    pub fn watch<'a>(&mut self, vanished: impl Iterator<Item = &'a Guard>) {
        for guard in vanished
            .filter(|guard| guard.kind == GuardKind::ReadOnly || guard.path.ends_with(".git"))
        {
            if !self
                .watched
                .iter()
                .any(|watched| watched.path == guard.path)
            {
                self.watched.push(Watched {
                    path: guard.path.clone(),
                    rule: guard.rule,
                });
            }
        }
        self.guards.retain(|guard| {
            !self
                .watched
                .iter()
                .any(|watched| watched.path == guard.path)
        });
    }

    pub fn add_guards(&mut self, guards: Vec<Guard>) {
        self.guards.retain(|guard| !guards.contains(guard));
        self.guards.extend(guards);
    }

    pub fn guards(&self) -> &[Guard] {
        &self.guards
    }

    pub fn guarded(&self, path: &Path) -> Option<Rule> {
        self.guards
            .iter()
            .find(|guard| guard.kind == GuardKind::ReadOnly && path.starts_with(&guard.path))
            .map(|guard| guard.rule)
    }

    fn has_doubts(&self) -> bool {
        !self.doubts.is_empty() || self.lapsed.is_some()
    }

    pub fn is_unsettled(&self) -> bool {
        self.patience().is_some() || !self.repositories.is_empty()
    }

    /// How long the warden may sleep.
    pub fn patience(&self) -> Option<Duration> {
        match self.has_doubts() {
            true => Some(DOUBT),
            false => (!self.claims.is_empty() || !self.planted.is_empty()).then_some(ROUND),
        }
    }
}

/// User and system time, from a thread's `stat`.
fn cpu_ticks(stat: &str) -> Option<u64> {
    let after_name = stat.rsplit_once(')')?.1.split_whitespace();
    after_name
        .skip(11)
        .take(2)
        .map(|ticks| ticks.parse::<u64>().ok())
        .sum()
}

/// What has turned up at a watched path. A link on the way counts, wherever it leads.
fn appeared(path: &Path) -> Option<PathBuf> {
    match pinfold_shim::guards::open_exact(path).map_err(|error| Errno::from_io_error(&error)) {
        Err(Some(Errno::NOENT | Errno::NOTDIR)) => None,
        Err(Some(Errno::LOOP)) => path
            .ancestors()
            .filter(|step| step.is_symlink())
            .last()
            .map(Into::into),
        Err(_) if quarantine::open_up(path) => appeared(path),
        _ => Some(path.into()),
    }
}

impl Warden {
    pub(super) fn is_watching(&self) -> bool {
        self.posture.worktree_writable
    }

    /// Whether making `path` could bring a watched name into being, or it lies in one.
    pub(super) fn is_watched(&self, path: &Path) -> bool {
        let own = OsText::from(path);
        self.sentry
            .watched
            .iter()
            .any(|watched| watched.path.holds(path) || own.holds(&watched.path))
    }

    /// Another call is about to make this name, so its appearing will show nothing about the calls that
    /// have claimed it. They are put in doubt. Says whether there were any.
    pub(super) fn void_claims(&mut self, place: &Place) -> bool {
        let folder_of = |folder: &OwnedFd| stat_in(folder, OsStr::new("")).map(|stat| stat.id).ok();
        let is_rival = |claim: &mut Claim| {
            claim.name == place.bare_name() && folder_of(&claim.folder) == folder_of(&place.folder)
        };
        let Sentry { claims, doubts, .. } = &mut self.sentry;
        claims
            .extract_if(.., is_rival)
            .map(|claim| doubts.insert(claim.thread, (claim.number, None)))
            .count()
            > 0
    }

    pub(super) fn claim(&mut self, tool: &Tool, place: Place, moved: Option<FileId>) -> Result<()> {
        if self.void_claims(&place) || self.is_watched(&place.path) {
            self.doubt(tool)?;
        }
        let (thread, number, on_host) = (
            tool.call.thread,
            tool.call.number,
            self.is_hosts(&place.path),
        );
        let name = place.bare_name().into();
        self.sentry.claims.push(Claim {
            thread,
            number,
            folder: place.folder,
            name,
            moved,
            on_host,
        });
        Ok(())
    }

    pub(super) fn doubt(&mut self, tool: &Tool) -> Result<()> {
        // What the user made before this call must not be laid at its door.
        if !self.sentry.has_doubts() {
            self.look()?;
        }
        self.sentry
            .doubts
            .insert(tool.call.thread, (tool.call.number, tool.tag()));
        Ok(())
    }

    /// Settles the claims that have been met. The last call of `thread` is known to have ended.
    pub(super) fn review_claims(&mut self, thread: Option<i32>) {
        let Self {
            sentry,
            made,
            posture,
            ..
        } = self;
        thread.and_then(|thread| sentry.running.remove(&thread));
        if let Some((_, tag)) = thread.and_then(|thread| sentry.doubts.remove(&thread)) {
            sentry.lapsed = Some(tag);
        }
        sentry.claims.retain(|claim| {
            match stat_in(&claim.folder, &claim.name) {
                Ok(file) if claim.moved.is_none_or(|moved| moved == file.id) => {
                    // A file with a second name may be an old one, linked here by a call that was raced.
                    let is_new = claim.moved.is_none()
                        && (file.links == 1 || FileType::from_raw_mode(file.mode.into()).is_dir());
                    if is_new && claim.on_host && !posture.landlock.removal {
                        made.lock().set(file.id, true);
                    }
                    false
                }
                _ if Some(claim.thread) == thread => {
                    sentry.lapsed.get_or_insert(None);
                    false
                }
                _ => true,
            }
        });
    }

    /// Whether a thread can still make a name, by the call that it was last trapped in.
    fn may_be_in(&mut self, thread: i32, number: Option<i64>) -> bool {
        let read = |name: &str| {
            let bytes = read_proc(&self.host_proc, thread, &format!("task/{thread}/{name}"))?;
            Ok(String::from_utf8_lossy(&bytes).into_owned())
        };
        let state = match read("syscall") {
            Ok(state) => state,
            Err(errno) => return ![Errno::NOENT, Errno::SRCH].contains(&errno),
        };
        if let Some(Ok(now)) = state.split(' ').next().map(str::parse) {
            self.sentry.running.remove(&thread);
            return Some(now) == number
                && !read("wchan").is_ok_and(|at| FIFO_WAITS.contains(&&*at));
        }
        // The kernel does not say where a running thread is, but no call computes for long.
        read("stat")
            .ok()
            .and_then(|stat| cpu_ticks(&stat))
            .is_none_or(|ticks| {
                ticks < *self.sentry.running.entry(thread).or_insert(ticks) + LONGEST_CALL
            })
    }

    pub(super) fn patrol(&mut self) -> Result<()> {
        let due = self.sentry.patience().unwrap_or(ROUND);
        if self.is_watching() && self.sentry.looked.elapsed() >= due {
            self.look()
        } else {
            Ok(())
        }
    }

    pub(super) fn look(&mut self) -> Result<()> {
        self.review_claims(None);
        let claimed = self
            .sentry
            .claims
            .iter()
            .map(|claim| (claim.thread, claim.number));
        let doubted = self
            .sentry
            .doubts
            .iter()
            .map(|(thread, (number, _))| (*thread, *number));
        for (thread, number) in claimed.chain(doubted).collect::<Vec<_>>() {
            if !self.may_be_in(thread, number) {
                self.review_claims(Some(thread));
            }
        }
        self.follow_renames()?;

        let new: Vec<(Watched, PathBuf)> = self
            .sentry
            .watched
            .iter()
            .filter_map(|watched| Some((watched.clone(), appeared(&watched.path)?)))
            .collect();
        self.review_claims(None);
        let sentry = &mut self.sentry;
        let in_doubt = sentry
            .doubts
            .values()
            .map(|(_, tag)| *tag)
            .chain(sentry.lapsed.take());
        let culprit = in_doubt.chain(sentry.claims.iter().map(|_| None)).max();
        sentry.looked = Instant::now();
        for (watched, path) in new {
            self.sentry.watched.retain(|other| *other != watched);
            let is_repository = path.ends_with(".git")
                && Place::at(&path).is_ok_and(|place| place.kind() == Some(FileType::Directory));
            match culprit {
                Some(tag) if is_repository => self.sentry.repositories.push(Planted {
                    watched,
                    tag,
                    since: Instant::now(),
                }),
                Some(tag) => self.sentry.planted.push(Planted {
                    watched,
                    tag,
                    since: Instant::now(),
                }),
                None => self.guard_users(&watched, &path, is_repository)?,
            }
        }
        self.clear_planted(GRACE)
    }

    fn guard_users(&mut self, watched: &Watched, path: &Path, is_repository: bool) -> Result<()> {
        let guard = |path: &Path, kind| Guard {
            path: path.into(),
            kind,
            rule: watched.rule,
        };
        let root = self.posture.mount_of(path).map(|mount| &*mount.path);
        let above = path
            .ancestors()
            .skip(1)
            .take_while(|folder| root.is_some_and(|root| *folder != root));
        let mut guards: Vec<Guard> = above
            .map(|folder| guard(folder, GuardKind::Pinned))
            .collect();
        guards.reverse();
        if is_repository {
            guards.push(guard(path, GuardKind::Pinned));
            guards.extend(
                quarantine::IN_REPOSITORY.map(|name| guard(&path.join(name), GuardKind::ReadOnly)),
            );
        } else {
            guards.push(guard(path, GuardKind::ReadOnly));
        }
        self.sentry.add_guards(guards);
        self.restore_guards()
    }

    /// Quarantines what was planted, but for folders that are younger than `grace`.
    fn clear_planted(&mut self, grace: Duration) -> Result<()> {
        for planted in std::mem::take(&mut self.sentry.planted) {
            match appeared(&planted.watched.path) {
                Some(path)
                    if planted.since.elapsed() < grace && path.is_dir() && !path.is_symlink() =>
                {
                    self.sentry.planted.push(planted)
                }
                found => {
                    found.map_or(Ok(()), |path| {
                        self.quarantine(&path, planted.watched.rule, planted.tag)
                    })?;
                    self.sentry.watched.push(planted.watched);
                }
            }
        }
        for repository in std::mem::take(&mut self.sentry.repositories) {
            match self.vet_repository(&repository.watched, repository.tag, grace.is_zero())? {
                // What the run left in the background must not change it unseen.
                true if grace.is_zero() => {
                    self.guard_users(&repository.watched, &repository.watched.path, true)?
                }
                true => self.sentry.repositories.push(repository),
                false => self.sentry.watched.push(repository.watched),
            }
        }
        Ok(())
    }

    /// Leaves nothing planted, and nothing unsaved.
    pub(super) fn settle(&mut self) -> Result<()> {
        if self.is_watching() {
            self.look()?;
            self.clear_planted(Duration::ZERO)?;
            self.made.lock().save(&self.ledger.store);
        }
        Ok(())
    }
}
