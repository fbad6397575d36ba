//! Sums the trail up for `audit report`, in one pass and bounded memory.

mod page;

use std::collections::{BTreeMap, HashMap, VecDeque};

use anyhow::Result;
use pinfold_policy::posture;
use pinfold_protocol::api::{Error, EventKind, MakeReport, Page};
use rusqlite::OptionalExtension;
use serde::Deserialize;
use serde_json::Value;

use super::event::Row;
use super::{Reader, failed, json_column};

const HOUR_MS: i64 = 3_600_000;
/// Of each list on the page.
const MOST_LISTED: usize = 40;
const MOST_POSTURES: usize = 10_000;

#[derive(Default)]
struct Summary {
    span: Option<(i64, i64)>,
    runs: u64,
    folded: u64,
    by_rule: BTreeMap<String, u64>,
    by_hour: BTreeMap<i64, u64>,
    /// The most used first, each with its digest and its number of runs.
    postures: Vec<(String, u64, posture::Summary)>,
    postures_in_all: usize,
    /// The latest last.
    notable: VecDeque<Notable>,
    changes: VecDeque<Notable>,
}

struct Notable {
    time: i64,
    uid: i64,
    space: Option<String>,
    mode: Option<String>,
    run: Option<i64>,
    kind: String,
    detail: Value,
}

#[derive(Deserialize)]
struct Outcome {
    #[serde(default)]
    cut_off: bool,
    signal: Option<i32>,
    denials: Vec<serde::de::IgnoredAny>,
}

fn keep_latest(list: &mut VecDeque<Notable>, row: &Row) -> Result<()> {
    if list.len() == MOST_LISTED {
        list.pop_front();
    }
    let (space, mode) = (row.space.map(Into::into), row.mode.map(Into::into));
    list.push_back(Notable {
        time: row.time,
        uid: row.uid,
        space,
        mode,
        run: row.run,
        kind: row.kind.into(),
        detail: serde_json::from_str(row.detail)?,
    });
    Ok(())
}

impl Reader<'_> {
    pub fn report(&self, query: &MakeReport) -> Result<Page, Error> {
        let summary = self.summarise(query.since_ms).map_err(failed)?;
        Ok(Page {
            html: page::render(&summary, self).into_string(),
        })
    }

    fn summarise(&self, since: Option<i64>) -> Result<Summary> {
        let (mut summary, mut postures) = (Summary::default(), HashMap::<String, u64>::new());
        let mut filter = self.filter();
        filter.add("time >= ?", "latest >= ?", since);
        self.search(&filter, 0, false, |row| {
            summary.span = Some(summary.span.map_or((row.time, row.time), |(first, last)| {
                (first.min(row.time), last.max(row.time))
            }));
            match row.kind.parse()? {
                EventKind::RunStart => {
                    summary.runs += 1;
                    let digest = row.posture.unwrap_or_default();
                    if postures.len() < MOST_POSTURES || postures.contains_key(digest) {
                        *postures.entry(digest.into()).or_default() += 1;
                    }
                }
                EventKind::Denial => {
                    *summary
                        .by_rule
                        .entry(row.rule.unwrap_or_default().into())
                        .or_default() += 1;
                    *summary.by_hour.entry(row.time / HOUR_MS).or_default() += 1;
                }
                EventKind::RunEnd => {
                    let outcome: Outcome = serde_json::from_str(row.detail)?;
                    if outcome.cut_off || outcome.signal.is_some() || !outcome.denials.is_empty() {
                        keep_latest(&mut summary.notable, row)?;
                    }
                }
                EventKind::RunRefused => keep_latest(&mut summary.notable, row)?,
                EventKind::Space | EventKind::Policy | EventKind::Approval | EventKind::Held => {
                    keep_latest(&mut summary.changes, row)?
                }
                EventKind::Folded => summary.folded += 1,
                _ => {}
            }
            Ok(true)
        })?;
        for notable in &mut summary.notable {
            let start = self.db.query_row(
                "SELECT detail FROM events WHERE seq = ?",
                [notable.run],
                |row| json_column::<Value>(row, 0),
            );
            if let Some(mut start) = start.optional()? {
                notable.detail["argv"] = start["argv"].take();
            }
        }
        summary.postures_in_all = postures.len();
        let mut postures: Vec<_> = postures.into_iter().collect();
        postures.sort_by(|a, b| (b.1, &a.0).cmp(&(a.1, &b.0)));
        for (digest, runs) in postures.into_iter().take(MOST_LISTED) {
            let posture = serde_json::from_str(&self.posture(&digest)?.unwrap_or_default())?;
            summary.postures.push((digest, runs, posture));
        }
        Ok(summary)
    }
}
