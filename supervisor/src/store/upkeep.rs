//! What keeps the trail durable, signed and searchable, away from any run's path.

use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use rusqlite::Connection;

use super::{LOG, Store, connect, event, failed};

/// Events to a block of slices.
pub(super) const BLOCK: i64 = 2048;

/// What the slices of the block `?1` must be.
pub(super) const SLICES_OF_BLOCK: &str = "SELECT ?1, min(seq), max(seq), min(time), max(time), min(run), max(run), kind, uid, space, mode, rule
    FROM events WHERE seq BETWEEN ?1 * 2048 AND ?1 * 2048 + 2047 GROUP BY kind, uid, space, mode, rule";

/// How long the supervisor lives, which decides how large the write-ahead log may grow.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lifetime {
    Daemon,
    /// Each start reads the whole log, so it is kept short.
    OneCall,
    /// One call that is known to need a cell, with a network of its own if `isolated`.
    OneRun {
        isolated: bool,
    },
}

impl Store {
    /// Puts all that was recorded on the disk. The supervisor calls it twice a second.
    pub fn sync(&self, lifetime: Lifetime) -> Result<()> {
        self.check_files()?;
        self.lease.renew()?;
        let flushed = self.flush();
        if self.unsynced.load(Relaxed) {
            self.slice_full_blocks()?;
            self.sync_log(lifetime)?;
        }
        Ok(flushed?)
    }

    /// What a removed log holds is moved into the database, where the next supervisor finds it.
    fn check_files(&self) -> Result<()> {
        self.database.check()?;
        let found = self.log.check();
        self.has_lost_log.store(found.is_err(), Relaxed);
        // If there is a new log, the database is another supervisor's by now.
        if found.is_err() && !self.folder.join(LOG).try_exists()? {
            self.read(|db| db.execute_batch("PRAGMA wal_checkpoint(PASSIVE)"))?;
        }
        Ok(found?)
    }

    fn sync_log(&self, lifetime: Lifetime) -> Result<()> {
        self.unsynced.store(false, Relaxed);
        // SQLite takes no lock on this file, so closing it here releases none.
        let log = File::open(self.folder.join(LOG))?;
        log.sync_data()
            .inspect_err(|_| self.unsynced.store(true, Relaxed))?;
        if log.metadata()?.len()
            > if lifetime == Lifetime::Daemon {
                32 << 20
            } else {
                256 << 10
            }
        {
            if lifetime == Lifetime::Daemon {
                // Most of the copying, while runs go on.
                connect(&self.folder)?.execute_batch("PRAGMA wal_checkpoint(PASSIVE)")?;
            }
            // With a reader in the way this gives up at once, and is tried again later.
            let db = self.writer.lock();
            db.busy_timeout(Duration::ZERO)?;
            let emptied = db.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)");
            db.busy_timeout(Duration::from_secs(30)).and(emptied)?;
        }
        Ok(())
    }

    fn slice_full_blocks(&self) -> Result<()> {
        let next = "SELECT coalesce((SELECT max(block) + 1 FROM slices), (SELECT min(seq) FROM events) / 2048, 0)";
        loop {
            let (block, last) = self.read(|db| {
                Ok((
                    db.prepare_cached(next)?
                        .query_row([], |row| row.get::<_, i64>(0))?,
                    event::head(db)?.seq,
                ))
            })?;
            if (block + 1) * BLOCK > last {
                return Ok(());
            }
            // Only a damaged trail has an empty block. What follows it is searched unsliced.
            if self.write(|change| slice(change.db, block))? == 0 {
                return Ok(());
            }
        }
    }

    /// Call it last. From then on, other supervisors take this one's open runs to be cut off.
    pub fn close(&self) {
        self.lease.release();
    }

    /// Signs the head, if it has moved, and returns it as `NUMBER:HASH`.
    pub fn checkpoint(&self, lifetime: Lifetime) -> Result<Option<String>> {
        self.check_files()?;
        let folded: Vec<_> = self.allowance.lock().take_folded().collect();
        self.queue.lock().events.extend(folded);
        self.flush()?;
        // Another supervisor's leavings must not keep this one's events from being signed.
        let recovered = self.end_cut_off_runs();
        if let Err(error) = recovered.and_then(|()| self.lease.clear_others().map_err(failed)) {
            tracing::error!(%error, "cannot end the runs that were cut off");
        }
        if !self.unsigned.load(Relaxed) {
            return Ok(None);
        }
        // A kept head that the chain no longer passes through is evidence, and is not replaced.
        let Some(head) = self.head_to_sign()? else {
            tracing::error!(
                "not signing a trail that has been changed; run `pinfold audit verify`"
            );
            self.unsigned.store(false, Relaxed);
            return self.sync(lifetime).map(|()| None);
        };
        let values = (head.seq, head.hash, self.sign(&head, false)?);
        // Another supervisor may have pruned it meanwhile.
        let insert =
            "INSERT OR IGNORE INTO checkpoints SELECT seq, 0, ?2, ?3 FROM events WHERE seq = ?1";
        self.write(|change| change.db.execute(insert, values))?;
        self.sync(lifetime)?;
        self.unsigned
            .store(self.read(event::head)? != head, Relaxed);
        // Only once the database is on the disk, or a power cut would look like a cut tail.
        self.keep_head(&head)?;
        Ok(Some(head.to_string()))
    }
}

pub(super) fn slice(db: &Connection, block: i64) -> rusqlite::Result<usize> {
    db.execute(
        &format!("INSERT OR IGNORE INTO slices {SLICES_OF_BLOCK}"),
        [block],
    )
}
