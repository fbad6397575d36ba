//! Searching and exporting the trail, on a connection of its own so that no run waits.

use anyhow::Result;
use pinfold_protocol::api::{
    Code, Error, Events, Export, ExportFormat, ListEvents, MAX_PAGE, RunRecord,
};
use rusqlite::types::Value;
use rusqlite::{Connection, OptionalExtension, params_from_iter};
use serde_json::value::RawValue;

use super::event::{self, Row};
use super::upkeep::BLOCK;
use super::{Store, connect, failed, ocsf};
use crate::accounts;

/// One answer holds about this much at most, however large its events are.
const PAGE_BYTES: usize = 2 << 20;

/// One consistent view of the trail.
pub struct Reader<'a> {
    pub(super) store: &'a Store,
    pub(super) db: Connection,
    /// Whose events may be seen. `None` for an auditor.
    pub(super) only: Option<u32>,
    pub(super) last: i64,
}

/// Conditions that hold for an event, and the same as they hold for a slice that may contain it.
#[derive(Default)]
pub(super) struct Filter {
    on_events: String,
    on_slices: String,
    values: Vec<Value>,
}

impl Filter {
    /// In both conditions, `?` stands for the value.
    pub fn add(&mut self, on_events: &str, on_slices: &str, value: Option<impl Into<Value>>) {
        let Some(value) = value else { return };
        self.values.push(value.into());
        // The first two parameters are the range of numbers.
        let parameter = format!("?{}", self.values.len() + 2);
        self.on_events += &format!(" AND {}", on_events.replace('?', &parameter));
        self.on_slices += &format!(" AND {}", on_slices.replace('?', &parameter));
    }

    pub fn equal(&mut self, column: &str, value: Option<impl Into<Value>>) {
        let condition = format!("{column} = ?");
        self.add(&condition, &condition, value);
    }

    fn with(&self, first: i64, last: i64) -> impl rusqlite::Params {
        params_from_iter(
            [first.into(), last.into()]
                .into_iter()
                .chain(self.values.clone()),
        )
    }
}

impl Store {
    pub fn reader(&self, only: Option<u32>) -> Result<Reader<'_>, Error> {
        self.database.check()?;
        self.log.check()?;
        // With the disk full, what is stored can still be read.
        _ = self.flush();
        _ = self.end_cut_off_runs();
        let db = connect(&self.folder).map_err(failed)?;
        let last = db
            .execute_batch("BEGIN")
            .and_then(|()| event::head(&db))
            .map_err(failed)?
            .seq;
        Ok(Reader {
            store: self,
            db,
            only,
            last,
        })
    }
}

impl Reader<'_> {
    pub(super) fn filter(&self) -> Filter {
        let mut filter = Filter::default();
        filter.equal("uid", self.only);
        filter
    }

    /// Visits the matches after `after`, until `visit` returns false.
    pub(super) fn search(
        &self,
        filter: &Filter,
        after: i64,
        newest_first: bool,
        mut visit: impl FnMut(&Row) -> Result<bool>,
    ) -> Result<()> {
        let order = if newest_first { "DESC" } else { "ASC" };
        let mut events = self.db.prepare(&format!(
            "SELECT * FROM events WHERE seq BETWEEN ?1 AND ?2{} ORDER BY seq {order}",
            filter.on_events
        ))?;
        let mut scan = |first: i64, last: i64| -> Result<bool> {
            let mut rows = events.query(filter.with(first.max(after.saturating_add(1)), last))?;
            while let Some(row) = rows.next()? {
                if !visit(&Row::read(row)?)? {
                    return Ok(false);
                }
            }
            Ok(true)
        };
        let unsliced: i64 = self.db.query_row(
            "SELECT coalesce(max(block) + 1, 0) FROM slices",
            [],
            |row| row.get(0),
        )?;
        if newest_first && !scan(unsliced * BLOCK, self.last)? {
            return Ok(());
        }
        let select = format!(
            "SELECT min(first), max(last) FROM slices WHERE block BETWEEN ?1 AND ?2{} GROUP BY block ORDER BY block {order}",
            filter.on_slices
        );
        let mut slices = self.db.prepare(&select)?;
        let mut ranges = slices.query(filter.with(after / BLOCK, unsliced))?;
        while let Some(range) = ranges.next()? {
            if !scan(range.get(0)?, range.get(1)?)? {
                return Ok(());
            }
        }
        if !newest_first {
            scan(unsliced * BLOCK, self.last)?;
        }
        Ok(())
    }

    /// The first `limit` matches after a cursor, or without one the newest.
    fn page(
        &self,
        filter: &Filter,
        after: Option<i64>,
        limit: usize,
        render: impl Fn(&Row) -> Result<String>,
    ) -> Result<Events, Error> {
        let (mut page, mut bytes) = (
            Events {
                events: Vec::new(),
                cursor: self.last,
                last: self.last,
            },
            0,
        );
        let visit = |row: &Row| {
            let line = render(row)?;
            bytes += line.len();
            page.events.push(RawValue::from_string(line).map_err(|_| {
                anyhow::anyhow!("event {} is damaged; run `pinfold audit verify`", row.seq)
            })?);
            let is_full = page.events.len() >= limit.min(MAX_PAGE)
                || (after.is_some() && bytes >= PAGE_BYTES);
            if is_full && after.is_some() {
                page.cursor = row.seq;
            }
            Ok(!is_full)
        };
        self.search(filter, after.unwrap_or(0), after.is_none(), visit)
            .map_err(failed)?;
        if after.is_none() {
            page.events.reverse();
        }
        Ok(page)
    }

    pub fn list(&self, query: &ListEvents) -> Result<Events, Error> {
        let limit = query.limit.unwrap_or(50);
        if !(1..=MAX_PAGE).contains(&limit) {
            return Err(Code::INVALID_PARAMS.because(format_args!(
                "limit must be from 1 to {MAX_PAGE}; `audit export` gives everything"
            )));
        }
        let uid = |user: &String| {
            accounts::uid_of(user)
                .ok_or_else(|| Code::NOT_FOUND.because(format_args!("there is no user {user:?}")))
        };
        let mut filter = self.filter();
        filter.equal("uid", query.user.as_ref().map(uid).transpose()?);
        filter.equal("space", query.space.clone());
        filter.equal("mode", query.mode.map(|mode| mode.to_string()));
        filter.equal("rule", query.class.map(|rule| rule.to_string()));
        filter.add("time >= ?", "latest >= ?", query.since_ms);
        filter.add("time <= ?", "earliest <= ?", query.until_ms);
        let among = "kind IN (SELECT value FROM json_each(?))";
        filter.add(
            among,
            among,
            (!query.kinds.is_empty()).then(|| serde_json::json!(query.kinds).to_string()),
        );
        self.page(&filter, query.after, limit, |row| {
            Ok(row.line(&self.store.trail))
        })
    }

    pub fn export(&self, query: &Export) -> Result<Events, Error> {
        if query.after > self.last {
            return Err(Code::NOT_FOUND.because(format_args!(
                "the cursor {} is past this trail's last event, {}",
                query.after, self.last
            )));
        }
        let origin = ocsf::Origin::new(&self.store.trail);
        self.page(
            &self.filter(),
            Some(query.after),
            MAX_PAGE,
            |row| match query.format {
                ExportFormat::Jsonl => Ok(row.line(&self.store.trail)),
                ExportFormat::Ocsf => origin.render(row),
            },
        )
    }

    /// Takes a run's id, or its number alone.
    pub fn show(&self, id: &str) -> Result<RunRecord, Error> {
        let unknown = || {
            Code::NOT_FOUND.because(format_args!(
                "there is no run {id:?} that you may see; `pinfold audit list` shows the latest"
            ))
        };
        let number = id
            .strip_prefix(&self.store.trail)
            .and_then(|rest| rest.strip_prefix('-'))
            .unwrap_or(id);
        let run: i64 = number
            .parse()
            .ok()
            .filter(|run| *run > 0)
            .ok_or_else(unknown)?;
        let mut filter = self.filter();
        filter.add("run = ?", "? BETWEEN first_run AND last_run", Some(run));
        let (mut events, mut digest) = (Vec::new(), None);
        let visit = |row: &Row| {
            digest = digest.take().or(row.posture.map(String::from));
            events.push(RawValue::from_string(row.line(&self.store.trail))?);
            Ok(events.len() < 10 * MAX_PAGE)
        };
        self.search(&filter, run - 1, false, visit)
            .map_err(failed)?;
        if events.is_empty() {
            return Err(unknown());
        }
        let posture = digest
            .map(|digest| self.posture(&digest))
            .transpose()
            .map_err(failed)?
            .flatten();
        Ok(RunRecord {
            events,
            posture: posture
                .map(RawValue::from_string)
                .transpose()
                .map_err(failed)?,
        })
    }

    pub(super) fn posture(&self, digest: &str) -> rusqlite::Result<Option<String>> {
        self.db
            .prepare_cached("SELECT json FROM postures WHERE digest = ?")?
            .query_row([digest], |row| row.get(0))
            .optional()
    }
}
