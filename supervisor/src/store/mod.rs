//! `pinfold.db`: spaces and the trail. Several supervisors may share one.

mod allowance;
mod approvals;
mod event;
mod lease;
mod ocsf;
mod place;
mod read;
mod recovery;
mod report;
mod retention;
mod reviews;
mod signer;
mod spaces;
mod upgrade;
mod upkeep;
mod verify;

use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use allowance::Allowance;
use anyhow::{Context, Result};
pub use approvals::Opening;
pub use event::{Event, Subject, now_ms};
use lease::Lease;
use parking_lot::Mutex;
use pinfold_protocol::api::{Code, Error, EventKind};
use place::Place;
pub use read::Reader;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags};
use rusqlite_migration::{M, Migrations};
pub use spaces::{Definition, StoredSpace};
pub use upkeep::Lifetime;

const DATABASE: &str = "pinfold.db";
const LOG: &str = "pinfold.db-wal";

const SCHEMA: &[M] = &[
    M::up(include_str!("schema-1.sql")),
    M::up(include_str!("schema-2.sql")),
];

/// With the disk full, events wait in memory up to here, and the trail later says what was lost.
const MOST_QUEUED: usize = 50_000;

pub struct Store {
    folder: PathBuf,
    /// Begins every run's id, so that ids from many hosts do not collide.
    trail: String,
    database: Place,
    log: Place,
    writer: Mutex<Connection>,
    /// After `writer`, so that it is dropped later.
    sharing: upgrade::Sharing,
    lease: Lease,
    allowance: Mutex<Allowance>,
    /// Upkeep has found the write-ahead log gone, which the warm path does not look for.
    has_lost_log: AtomicBool,
    queue: Mutex<Queue>,
    /// Something was written that is not yet on the disk, or not yet signed.
    unsynced: AtomicBool,
    unsigned: AtomicBool,
}

#[derive(Default)]
struct Queue {
    events: Vec<Event>,
    lost: u64,
}

/// The error that a caller sees when the database fails.
pub fn failed(cause: impl std::fmt::Display) -> Error {
    Code::STORAGE.because(format_args!(
        "Pinfold's state cannot be read or written: {cause:#}"
    ))
}

fn json_column<T: serde::de::DeserializeOwned>(
    row: &rusqlite::Row,
    index: usize,
) -> rusqlite::Result<T> {
    Ok(serde_json::from_str(row.get_ref(index)?.as_str()?)
        .map_err(|error| rusqlite::types::FromSqlError::Other(error.into()))?)
}

fn connect(folder: &Path) -> rusqlite::Result<Connection> {
    let db = Connection::open_with_flags(
        folder.join(DATABASE),
        OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX,
    )?;
    db.busy_timeout(Duration::from_secs(30))?;
    // Syncing and checkpointing are upkeep's, away from a run's path.
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    db.execute_batch("PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0")?;
    db.set_prepared_statement_cache_capacity(32);
    Ok(db)
}

impl Store {
    pub fn open(folder: &Path) -> Result<Self> {
        Self::open_in(folder).with_context(|| {
            format!(
                "cannot open the state in {}",
                pinfold_policy::OsText::from(folder)
            )
        })
    }

    fn open_in(folder: &Path) -> Result<Self> {
        let version = |db: &Connection| {
            db.pragma_query_value(None, "user_version", |row| row.get::<_, i64>(0))
        };
        // A connection that is not kept must be closed before `set_up`: closing any descriptor for
        // the database, as that does, drops every lock that this process has on it.
        let current = Self::find(folder)
            .ok()
            .filter(|(_, db)| version(db) == Ok(SCHEMA.len() as i64));
        let (database, db) = current.map_or_else(|| Self::set_up(folder), Ok)?;
        let trail = db.query_row("SELECT value FROM meta WHERE key = 'trail'", [], |row| {
            row.get(0)
        })?;
        let disk = rustix::fs::statvfs(folder)?;
        Ok(Self {
            folder: folder.into(),
            trail,
            database,
            log: Place::of(folder.join(LOG))?,
            writer: Mutex::new(db),
            sharing: Default::default(),
            lease: Lease::new(folder)?,
            allowance: Mutex::new(Allowance::for_disk(
                disk.f_blocks.saturating_mul(disk.f_frsize),
            )),
            has_lost_log: AtomicBool::new(false),
            queue: Mutex::default(),
            unsynced: AtomicBool::new(false),
            unsigned: AtomicBool::new(false),
        })
    }

    /// The place is noted first, so that a replacement in between shows as one.
    fn find(folder: &Path) -> Result<(Place, Connection)> {
        Ok((Place::of(folder.join(DATABASE))?, connect(folder)?))
    }

    fn set_up(folder: &Path) -> Result<(Place, Connection)> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)?;
        // SQLite does not wait its turn to switch to WAL, so first callers queue here.
        let turn = File::open(folder)?;
        turn.lock()?;
        File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .open(folder.join(DATABASE))?;
        let (place, mut db) = Self::find(folder)?;
        signer::make_key(folder)?;
        db.pragma_update(None, "journal_mode", "WAL")?;
        Migrations::from_slice(SCHEMA)
            .to_latest(&mut db)
            .context("it may be from a newer Pinfold")?;
        Ok((place, db))
    }

    /// Fails if what is written now could not be found again.
    pub fn check_place(&self) -> Result<(), Error> {
        self.database.check()?;
        if self.has_lost_log.load(Ordering::Relaxed) {
            self.log.check()?;
        }
        Ok(())
    }

    pub fn run_id(&self, seq: i64) -> String {
        format!("{}-{seq}", self.trail)
    }

    /// Records an event with the next write, or within a second.
    pub fn queue(&self, event: Event) {
        if !self.allowance.lock().admit(&event) {
            return;
        }
        let mut queue = self.queue.lock();
        if queue.events.len() < MOST_QUEUED {
            queue.events.push(event)
        } else {
            queue.lost += 1
        }
    }

    /// Records an event now, and returns its number.
    pub fn record(&self, event: &Event) -> Result<i64, Error> {
        if event.kind == EventKind::RunEnd {
            self.record_end(event)
        } else {
            self.write(|change| change.record(event))
        }
    }

    /// Records the start of a run, with its posture. The event's number is the run's.
    pub fn record_start(&self, event: &Event, digest: &str, posture: &str) -> Result<i64, Error> {
        let event = event.with_supervisor(&self.lease.id);
        self.attempt(|change| {
            change.check_allowance(event.subject.uid)?;
            self.lease.take().map_err(failed)?;
            // Another supervisor may have pruned it since the last run.
            let stored = "SELECT 1 FROM postures WHERE digest = ?";
            if !change.db.prepare_cached(stored)?.exists([digest])? {
                let insert = "INSERT INTO postures VALUES (?, ?)";
                change.db.execute(insert, (digest, posture))?;
            }
            Ok(change.record(&event)?)
        })
    }

    /// An end that cannot be written now waits in the queue, however long that is.
    fn record_end(&self, event: &Event) -> Result<i64, Error> {
        let uid = event.subject.uid;
        let folded = self.allowance.lock().take_folded_of(uid, event.run);
        self.queue.lock().events.extend(folded);
        // The place is not checked again: an end belongs with its start, wherever that has gone.
        self.transact(|change| Ok(change.record(event)?))
            .inspect_err(|error| self.queue.lock().events.push(event.delayed_by(error)))
    }

    /// One transaction, which first takes in the queued events.
    pub(crate) fn write<T>(
        &self,
        work: impl FnOnce(&mut Change) -> rusqlite::Result<T>,
    ) -> Result<T, Error> {
        self.attempt(|change| Ok(work(change)?))
    }

    /// As [`Self::write`], for work that may refuse. Then nothing of it is stored.
    pub(crate) fn attempt<T>(
        &self,
        work: impl FnOnce(&mut Change) -> Result<T, Abort>,
    ) -> Result<T, Error> {
        self.check_place()?;
        self.transact(work)
    }

    fn transact<T>(&self, work: impl FnOnce(&mut Change) -> Result<T, Abort>) -> Result<T, Error> {
        let db = &*self.writer.lock();
        let mut queued = std::mem::take(&mut *self.queue.lock());
        let attempt = || {
            db.prepare_cached("BEGIN IMMEDIATE")?.execute([])?;
            let mut change = Change {
                db,
                store: self,
                head: event::head(db)?,
                charges: Vec::new(),
            };
            for event in queued.events.iter().chain(&Event::lost(queued.lost)) {
                change.append(event)?;
            }
            let done = work(&mut change)?;
            change.commit()?;
            Ok::<_, Abort>(done)
        };
        let done = attempt();
        if done.is_ok() {
            self.unsynced.store(true, Ordering::Relaxed);
            self.unsigned.store(true, Ordering::Relaxed);
        } else {
            _ = db.execute_batch("ROLLBACK");
            let mut queue = self.queue.lock();
            queued.events.append(&mut queue.events);
            *queue = Queue {
                events: queued.events,
                lost: queued.lost + queue.lost,
            };
        }
        done.map_err(|Abort(error)| error)
    }

    /// A quick read on the writer's connection.
    pub(crate) fn read<T>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T, Error> {
        work(&self.writer.lock()).map_err(failed)
    }

    /// A number that changes when another supervisor has written.
    pub fn others_version(&self) -> Result<i64, Error> {
        self.read(|db| {
            db.prepare_cached("PRAGMA data_version")?
                .query_row([], |row| row.get(0))
        })
    }

    /// Writes the queued events, if there are any.
    pub fn flush(&self) -> Result<(), Error> {
        if self.queue.lock().events.is_empty() {
            Ok(())
        } else {
            self.write(|_| Ok(()))
        }
    }

    /// Records the policy in force, unless it is the one that was recorded last.
    pub fn record_policy(&self, digest: &str, event: impl FnOnce() -> Event) -> Result<(), Error> {
        let last = "SELECT coalesce((SELECT value FROM meta WHERE key = 'policy'), '')";
        if self.read(|db| db.query_row(last, [], |row| row.get::<_, String>(0)))? == digest {
            return Ok(());
        }
        self.write(|change| {
            change
                .db
                .execute("INSERT OR REPLACE INTO meta VALUES ('policy', ?)", [digest])?;
            change.record(&event()).map(drop)
        })
    }
}

/// Why a transaction is given up.
pub(crate) struct Abort(Error);

impl From<rusqlite::Error> for Abort {
    fn from(error: rusqlite::Error) -> Self {
        Self(failed(error))
    }
}

impl From<Error> for Abort {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

/// A transaction in progress.
pub(crate) struct Change<'a> {
    pub db: &'a Connection,
    store: &'a Store,
    head: event::Head,
    /// Users, and the bytes that count against their allowance once this is committed.
    charges: Vec<(u32, u64)>,
}

impl Change<'_> {
    pub fn record(&mut self, event: &Event) -> rusqlite::Result<i64> {
        self.charges.push((event.subject.uid, event.size()));
        self.append(event)
    }

    /// Refuses a user who has added too much to the trail.
    pub fn check_allowance(&self, uid: u32) -> Result<(), Error> {
        self.store.allowance.lock().check(uid)
    }

    fn append(&mut self, event: &Event) -> rusqlite::Result<i64> {
        self.head = event.append(self.db, &self.store.trail, &self.head)?;
        Ok(self.head.seq)
    }

    fn commit(self) -> rusqlite::Result<()> {
        self.db.prepare_cached("COMMIT")?.execute([])?;
        for (uid, bytes) in self.charges {
            self.store.allowance.lock().charge(uid, bytes);
        }
        Ok(())
    }
}
