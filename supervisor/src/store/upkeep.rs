//! What keeps the trail durable, signed, searchable and bounded, away from any run's path.

use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use pinfold_protocol::api::EventKind;
use rusqlite::{Connection, OptionalExtension};

use super::event::{self, Head};
use super::{Event, Store, Subject, connect, now_ms};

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
        let flushed = self.flush();
        if self.unsynced.load(Relaxed) {
            self.slice_full_blocks()?;
            self.sync_log(lifetime)?;
        }
        Ok(flushed?)
    }

    fn sync_log(&self, lifetime: Lifetime) -> Result<()> {
        self.unsynced.store(false, Relaxed);
        // SQLite takes no lock on this file, so closing it here releases none.
        let log = File::open(self.folder.join("pinfold.db-wal"))?;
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
            let db = &self.writer.lock().db;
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

    /// Signs the head, if it has moved, and returns it as `NUMBER:HASH`.
    pub fn checkpoint(&self, lifetime: Lifetime) -> Result<Option<String>> {
        self.flush()?;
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

    /// Drops events older than `keep`, a few thousand at a time, and signs where the chain now begins.
    pub fn prune(&self, keep: Duration) -> Result<()> {
        let cutoff = now_ms().saturating_sub(keep.as_millis().try_into().unwrap_or(i64::MAX));
        while let Some((base, count)) = self.read(|db| prunable(db, cutoff))? {
            // Signing a base over damage would hide it for good.
            anyhow::ensure!(
                self.reader(None)?.is_sound_up_to(base.seq)?,
                "not pruning a trail that fails `pinfold audit verify`"
            );
            let signature = self.sign(&base, true)?;
            let own = Subject {
                uid: rustix::process::getuid().as_raw(),
                ..Subject::default()
            };
            self.write(|change| {
                change.record(&Event::new(
                    EventKind::Pruned,
                    &own,
                    &serde_json::json!({ "through": base.seq, "events": count }),
                ))?;
                change
                    .db
                    .execute("DELETE FROM events WHERE seq <= ?", [base.seq])?;
                change
                    .db
                    .execute("DELETE FROM checkpoints WHERE seq <= ?", [base.seq])?;
                change.db.execute(
                    "INSERT INTO checkpoints VALUES (?, 1, ?, ?)",
                    (base.seq, base.hash, signature),
                )?;
                let block = (base.seq + 1) / BLOCK;
                change
                    .db
                    .execute("DELETE FROM slices WHERE block < ?", [block])?;
                if change
                    .db
                    .execute("DELETE FROM slices WHERE block = ?", [block])?
                    > 0
                {
                    slice(change.db, block)?;
                }
                Ok(())
            })?;
        }
        Ok(())
    }
}

fn slice(db: &Connection, block: i64) -> rusqlite::Result<usize> {
    db.execute(
        &format!("INSERT OR IGNORE INTO slices {SLICES_OF_BLOCK}"),
        [block],
    )
}

/// The end of the run of old events at the start of the trail, and its length.
fn prunable(db: &Connection, cutoff: i64) -> rusqlite::Result<Option<(Head, i64)>> {
    let first = db.query_row(
        "SELECT seq, time FROM events ORDER BY seq LIMIT 1",
        [],
        |row| Ok((row.get::<_, i64>(0)?, row.get::<_, i64>(1)?)),
    );
    let Some((first, _)) = first.optional()?.filter(|(_, time)| *time < cutoff) else {
        return Ok(None);
    };
    let select = "SELECT seq, hash FROM events WHERE seq < coalesce((SELECT min(seq) FROM events WHERE seq < ?1 AND time >= ?2), ?1) ORDER BY seq DESC LIMIT 1";
    let base = db.query_row(select, (first + 4 * BLOCK, cutoff), Head::read)?;
    let count = base.seq - first + 1;
    Ok(Some((base, count)))
}
