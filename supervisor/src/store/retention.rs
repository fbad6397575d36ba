//! Drops old events, and the postures that only they named.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use pinfold_protocol::api::EventKind;
use rusqlite::{Connection, OptionalExtension};
use serde_json::{Map, Value, json};

use super::event::{Head, timestamp};
use super::read::Filter;
use super::upkeep::{BLOCK, slice};
use super::{Change, Event, Reader, Store, Subject, now_ms};

/// One step of pruning. It is worked out on a reader, where no run waits for it.
struct Step {
    base: Head,
    /// The last event that the reader saw.
    seen: i64,
    /// The postures that no later event named.
    postures: HashSet<String>,
    /// A copy of the latest `policy` event, if that is among those that go.
    policy: Option<Event>,
}

impl Store {
    /// Drops events older than `keep`, a few thousand at a time, and signs where the chain now begins.
    pub fn prune(&self, keep: Duration) -> Result<()> {
        let cutoff = now_ms().saturating_sub(keep.as_millis().try_into().unwrap_or(i64::MAX));
        while let Some(base) = self.read(|db| prunable(db, cutoff))? {
            let mut step = self.reader(None)?.plan(base)?;
            if self.may_share_with_state_1()? {
                step.postures.clear();
            }
            let signature = self.sign(&step.base, true)?;
            self.write(|change| change.prune(step, signature))?;
        }
        Ok(())
    }
}

/// The end of the run of old events at the start of the trail.
fn prunable(db: &Connection, cutoff: i64) -> rusqlite::Result<Option<Head>> {
    let first = db.query_row(
        "SELECT seq, time FROM events ORDER BY seq LIMIT 1",
        [],
        |row| Ok((row.get::<_, i64>(0)?, row.get::<_, i64>(1)?)),
    );
    let Some((first, _)) = first.optional()?.filter(|(_, time)| *time < cutoff) else {
        return Ok(None);
    };
    let select = "SELECT seq, hash FROM events WHERE seq < coalesce((SELECT min(seq) FROM events WHERE seq < ?1 AND time >= ?2), ?1) ORDER BY seq DESC LIMIT 1";
    db.query_row(select, (first + 4 * BLOCK, cutoff), Head::read)
        .optional()
}

/// Takes out of `postures` those that an event after `after` names.
fn spare_named(
    db: &Connection,
    after: i64,
    postures: &mut HashSet<String>,
) -> rusqlite::Result<()> {
    let mut named =
        db.prepare("SELECT posture FROM events WHERE seq > ? AND posture IS NOT NULL")?;
    let mut named = named.query([after])?;
    while !postures.is_empty()
        && let Some(row) = named.next()?
    {
        postures.remove(row.get_ref(0)?.as_str()?);
    }
    Ok(())
}

impl Reader<'_> {
    fn plan(&self, base: Head) -> Result<Step> {
        // Signing a base over damage would hide it for good.
        ensure!(
            self.is_sound_up_to(base.seq)?,
            "not pruning a trail that fails `pinfold audit verify`"
        );
        let named = "SELECT DISTINCT posture FROM events WHERE seq <= ? AND posture IS NOT NULL";
        let mut postures = self
            .db
            .prepare(named)?
            .query_map([base.seq], |row| row.get(0))?
            .collect::<Result<_, _>>()?;
        spare_named(&self.db, base.seq, &mut postures)?;
        Ok(Step {
            policy: self.restated_policy(base.seq)?,
            seen: self.last,
            postures,
            base,
        })
    }

    /// The latest `policy` event anew, if its number is at most `through`. `since` keeps its time.
    fn restated_policy(&self, through: i64) -> Result<Option<Event>> {
        let (mut filter, mut copy) = (Filter::default(), None);
        filter.equal("kind", Some(EventKind::Policy.to_string()));
        self.search(&filter, 0, true, |row| {
            if row.seq <= through {
                let mut detail: Map<String, Value> = serde_json::from_str(row.detail)?;
                let since = timestamp(row.time).to_string();
                detail.entry("since").or_insert(since.into());
                let subject = Subject {
                    uid: row.uid as u32,
                    ..Subject::default()
                };
                copy = Some(Event::new(EventKind::Policy, &subject, &detail));
            }
            Ok(false)
        })?;
        Ok(copy)
    }
}

impl Change<'_> {
    /// Other supervisors may have written or pruned since the step was worked out.
    fn prune(&mut self, mut step: Step, signature: [u8; 64]) -> rusqlite::Result<()> {
        let (db, base) = (self.db, step.base);
        let old = "SELECT count(*) FROM events WHERE seq <= ?";
        let count: i64 = db.query_row(old, [base.seq], |row| row.get(0))?;
        if count == 0 {
            return Ok(());
        }
        let newer = "SELECT 1 FROM events WHERE seq > ? AND kind = 'policy'";
        if let Some(policy) = &step.policy
            && !db.prepare(newer)?.exists([step.seen])?
        {
            self.record(policy)?;
        }
        let detail = json!({ "through": base.seq, "events": count });
        self.record(&Event::new(EventKind::Pruned, &Subject::own(), &detail))?;

        spare_named(db, step.seen, &mut step.postures)?;
        for digest in &step.postures {
            db.execute("DELETE FROM postures WHERE digest = ?", [digest])?;
        }
        db.execute("DELETE FROM events WHERE seq <= ?", [base.seq])?;
        db.execute("DELETE FROM checkpoints WHERE seq <= ?", [base.seq])?;
        db.execute(
            "INSERT INTO checkpoints VALUES (?, 1, ?, ?)",
            (base.seq, base.hash, signature),
        )?;
        let block = (base.seq + 1) / BLOCK;
        db.execute("DELETE FROM slices WHERE block < ?", [block])?;
        if db.execute("DELETE FROM slices WHERE block = ?", [block])? > 0 {
            slice(db, block)?;
        }
        Ok(())
    }
}
