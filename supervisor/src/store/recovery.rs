//! Gives a `run.end` to each run whose supervisor went without recording one.

use std::collections::BTreeSet;

use pinfold_protocol::api::{Error, EventKind};
use rusqlite::{Connection, OptionalExtension};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::event::Row;
use super::upkeep::BLOCK;
use super::{Change, Event, Store, Subject, failed};

/// The tally is stored once it is this many events ahead, so most commands do not write it.
const MOST_UNTALLIED: i64 = 256;

/// The runs that have a start and no end, among the events up to a number. It spares a search of
/// the whole trail.
#[derive(Default, Serialize, Deserialize)]
struct Tally {
    through: i64,
    open: BTreeSet<i64>,
}

impl Tally {
    fn load(db: &Connection) -> rusqlite::Result<Self> {
        let select = "SELECT value FROM meta WHERE key = 'open_runs'";
        let text: Option<String> = db.query_row(select, [], |row| row.get(0)).optional()?;
        Ok(text
            .and_then(|text| serde_json::from_str(&text).ok())
            .unwrap_or_default())
    }

    fn save(&self, db: &Connection) -> rusqlite::Result<()> {
        let insert = "INSERT OR REPLACE INTO meta VALUES ('open_runs', ?)";
        db.execute(insert, [json!(self).to_string()]).map(drop)
    }

    /// Takes in a block of events, and says whether that was the last.
    fn advance(&mut self, db: &Connection) -> rusqlite::Result<bool> {
        let select = "SELECT seq, kind = 'run.start', kind = 'run.end', run FROM events WHERE seq > ? ORDER BY seq LIMIT ?";
        let mut events = db.prepare_cached(select)?;
        let mut events = events.query((self.through, BLOCK))?;
        let mut count = 0;
        while let Some(event) = events.next()? {
            self.through = event.get(0)?;
            if event.get(1)? {
                self.open.insert(self.through);
            } else if let (true, Ok(run)) = (event.get(2)?, event.get(3)) {
                self.open.remove(&run);
            }
            count += 1;
        }
        Ok(count < BLOCK)
    }
}

impl Store {
    pub(super) fn end_cut_off_runs(&self) -> Result<(), Error> {
        let state_1_has_gone = !self.may_share_with_state_1()?;
        let mut tally = self.read(Tally::load)?;
        let stored = tally.through;
        // A block at a time, as runs wait for this connection.
        while !self.read(|db| tally.advance(db))? {}
        let cut_off = self.orphans(&tally, state_1_has_gone)?;
        if cut_off.is_empty() {
            if tally.through - stored >= MOST_UNTALLIED {
                self.write(|change| tally.save(change.db))?;
            }
            return Ok(());
        }
        // In a trail that has been changed the true end may be what is missing.
        if self.head_to_sign().map_err(failed)?.is_none() {
            return Ok(());
        }
        self.write(|change| {
            // A supervisor may have recorded an end just before it went.
            while !tally.advance(change.db)? {}
            for run in cut_off {
                if tally.open.remove(&run) {
                    change.end_cut_off(run)?;
                }
            }
            tally.save(change.db)
        })
    }

    /// The open runs whose supervisor has gone, or whose start has been pruned.
    fn orphans(&self, tally: &Tally, state_1_has_gone: bool) -> Result<Vec<i64>, Error> {
        let select = "SELECT CASE WHEN json_valid(detail) THEN detail ->> 'supervisor' END FROM events WHERE seq = ?";
        let mut orphans = Vec::new();
        for &run in &tally.open {
            let start: Option<Option<String>> = self.read(|db| {
                db.prepare_cached(select)?
                    .query_row([run], |row| row.get(0))
                    .optional()
            })?;
            let is_orphan = match start {
                Some(Some(supervisor)) => self.lease.has_gone(&supervisor).map_err(failed)?,
                Some(None) => state_1_has_gone,
                None => true,
            };
            if is_orphan {
                orphans.push(run);
            }
        }
        Ok(orphans)
    }
}

impl Change<'_> {
    /// A run whose start has been pruned gets no end, as nothing says whose it was.
    fn end_cut_off(&mut self, run: i64) -> rusqlite::Result<()> {
        let subject = |row: &rusqlite::Row| {
            let start = Row::read(row)?;
            Ok(Subject {
                uid: start.uid as u32,
                space: start.space.map(Into::into),
                mode: start.mode.and_then(|mode| mode.parse().ok()),
            })
        };
        let select = "SELECT * FROM events WHERE seq = ?";
        let Some(subject) = self.db.query_row(select, [run], subject).optional()? else {
            return Ok(());
        };
        let detail = json!({
            "cut_off": true,
            "error": "cut off: its supervisor was killed, or stopped before it could record the end",
            "exit_code": null,
            "signal": null,
            "timed_out": false,
            "cancelled": false,
            "duration_us": 0,
            "cpu_us": 0,
            "peak_memory_bytes": 0,
            "denials": [],
        });
        self.record(&Event::new(EventKind::RunEnd, &subject, &detail).of_run(Some(run)))
            .map(drop)
    }
}
