//! `pinfold.db`: spaces and the trail. Several supervisors may share one.

mod approvals;
mod event;
mod ocsf;
mod read;
mod report;
mod reviews;
mod signer;
mod spaces;
mod upkeep;
mod verify;

use std::collections::HashSet;
use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
pub use approvals::Opening;
pub use event::{Event, Subject, now_ms};
use parking_lot::Mutex;
use pinfold_protocol::api::{Code, Error};
pub use read::Reader;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags};
use rusqlite_migration::{M, Migrations};
pub use spaces::{Definition, StoredSpace};
pub use upkeep::Lifetime;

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
    writer: Mutex<Writer>,
    queue: Mutex<Queue>,
    /// Something was written that is not yet on the disk, or not yet signed.
    unsynced: AtomicBool,
    unsigned: AtomicBool,
}

struct Writer {
    db: Connection,
    stored_postures: HashSet<String>,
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
        folder.join("pinfold.db"),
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
        let current = connect(folder)
            .ok()
            .filter(|db| version(db) == Ok(SCHEMA.len() as i64));
        let db = current.map_or_else(|| Self::set_up(folder), Ok)?;
        let trail = db.query_row("SELECT value FROM meta WHERE key = 'trail'", [], |row| {
            row.get(0)
        })?;
        Ok(Self {
            folder: folder.into(),
            trail,
            writer: Mutex::new(Writer {
                db,
                stored_postures: HashSet::new(),
            }),
            queue: Mutex::default(),
            unsynced: AtomicBool::new(false),
            unsigned: AtomicBool::new(false),
        })
    }

    fn set_up(folder: &Path) -> Result<Connection> {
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
            .open(folder.join("pinfold.db"))?;
        let mut db = connect(folder)?;
        signer::make_key(folder)?;
        db.pragma_update(None, "journal_mode", "WAL")?;
        Migrations::from_slice(SCHEMA)
            .to_latest(&mut db)
            .context("it may be from a newer Pinfold")?;
        Ok(db)
    }

    pub fn run_id(&self, seq: i64) -> String {
        format!("{}-{seq}", self.trail)
    }

    /// Records an event with the next write, or within a second.
    pub fn queue(&self, event: Event) {
        let mut queue = self.queue.lock();
        if queue.events.len() < MOST_QUEUED {
            queue.events.push(event)
        } else {
            queue.lost += 1
        }
    }

    /// Records an event now, and returns its number.
    pub fn record(&self, event: &Event) -> Result<i64, Error> {
        self.write(|change| change.record(event))
    }

    /// Records the start of a run, with its posture. The event's number is the run's.
    pub fn record_start(&self, event: &Event, digest: &str, posture: &str) -> Result<i64, Error> {
        let known = self.writer.lock().stored_postures.contains(digest);
        let seq = self.write(|change| {
            if !known {
                change
                    .db
                    .prepare_cached("INSERT OR IGNORE INTO postures VALUES (?, ?)")?
                    .execute((digest, posture))?;
            }
            change.record(event)
        })?;
        if !known {
            let stored = &mut self.writer.lock().stored_postures;
            if stored.len() >= 4096 {
                stored.clear();
            }
            stored.insert(digest.into());
        }
        Ok(seq)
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
        let writer = self.writer.lock();
        let db = &writer.db;
        let mut queued = std::mem::take(&mut *self.queue.lock());
        let attempt = || {
            db.prepare_cached("BEGIN IMMEDIATE")?.execute([])?;
            let mut change = Change {
                db,
                trail: &self.trail,
                head: event::head(db)?,
            };
            for event in queued.events.iter().chain(&Event::lost(queued.lost)) {
                change.record(event)?;
            }
            let done = work(&mut change)?;
            db.prepare_cached("COMMIT")?.execute([])?;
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
        work(&self.writer.lock().db).map_err(failed)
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
    trail: &'a str,
    head: event::Head,
}

impl Change<'_> {
    pub fn record(&mut self, event: &Event) -> rusqlite::Result<i64> {
        self.head = event.append(self.db, self.trail, &self.head)?;
        Ok(self.head.seq)
    }
}
