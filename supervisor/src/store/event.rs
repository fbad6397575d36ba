//! Events and their chain.
//!
//! An event's hash is SHA-256 of the previous hash and the event's exported line without its
//! `hash` member, so an export can be checked with no more than a hash function.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use pinfold_policy::{Mode, Rule};
use pinfold_protocol::api::{Error, EventKind};
use rusqlite::{Connection, OptionalExtension};
use serde::Serialize;
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

/// Whose event it is.
#[derive(Debug, Clone, Default)]
pub struct Subject {
    pub uid: u32,
    pub space: Option<Arc<str>>,
    pub mode: Option<Mode>,
}

impl Subject {
    /// For the supervisor's own events.
    pub(super) fn own() -> Self {
        Self {
            uid: rustix::process::getuid().as_raw(),
            ..Self::default()
        }
    }
}

#[derive(Debug, Clone)]
pub struct Event {
    pub time: i64,
    pub kind: EventKind,
    pub subject: Subject,
    pub run: Option<i64>,
    pub rule: Option<Rule>,
    pub posture: Option<String>,
    /// A JSON object, whose members join the event's own.
    detail: String,
}

pub fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .map_or(0, |since| since.as_millis() as i64)
}

pub(super) fn timestamp(ms: i64) -> impl std::fmt::Display {
    const LAST_MS: i64 = 253_402_300_799_999;
    humantime::format_rfc3339_millis(
        SystemTime::UNIX_EPOCH + Duration::from_millis(ms.clamp(0, LAST_MS) as u64),
    )
}

impl Event {
    pub fn new(kind: EventKind, subject: &Subject, detail: &impl Serialize) -> Self {
        let detail = serde_json::to_string(detail).expect("an event's detail is plain data");
        Self {
            time: now_ms(),
            kind,
            subject: subject.clone(),
            run: None,
            rule: None,
            posture: None,
            detail,
        }
    }

    pub fn of_run(self, run: Option<i64>) -> Self {
        Self { run, ..self }
    }

    pub fn under(self, rule: Option<Rule>) -> Self {
        Self { rule, ..self }
    }

    pub fn with_posture(self, digest: &str) -> Self {
        Self {
            posture: Some(digest.into()),
            ..self
        }
    }

    /// A `run.start` that names the supervisor which owes it an end.
    pub(super) fn with_supervisor(&self, id: &str) -> Self {
        let members = self.detail.strip_suffix('}').unwrap_or("{");
        let comma = if members == "{" { "" } else { "," };
        Self {
            detail: format!(r#"{members}{comma}"supervisor":"{id}"}}"#),
            subject: self.subject.clone(),
            posture: self.posture.clone(),
            ..*self
        }
    }

    /// About how many bytes it takes in the database.
    pub(super) fn size(&self) -> u64 {
        const COLUMNS: usize = 80;
        (COLUMNS + self.posture.as_ref().map_or(0, String::len) + self.detail.len()) as u64
    }

    /// A `run.end` whose `error` says that it could not be written when the run ended.
    pub(super) fn delayed_by(&self, cause: &Error) -> Self {
        let mut detail: Map<String, Value> = serde_json::from_str(&self.detail).unwrap_or_default();
        let late = format!("its end was recorded late, and its caller got this error: {cause}");
        let error = match detail.get("error").and_then(Value::as_str) {
            Some(earlier) => format!("{earlier}; {late}"),
            None => late,
        };
        detail.insert("error".into(), error.into());
        Self {
            detail: Value::from(detail).to_string(),
            ..self.clone()
        }
    }

    pub(super) fn lost(count: u64) -> Option<Self> {
        (count > 0).then(|| {
            Self::new(
                EventKind::Folded,
                &Subject::own(),
                &serde_json::json!({ "events": count, "why": "the trail could not keep up" }),
            )
        })
    }

    pub(super) fn append(
        &self,
        db: &Connection,
        trail: &str,
        previous: &Head,
    ) -> rusqlite::Result<Head> {
        let seq = previous.seq + 1;
        let row = Row {
            seq,
            time: self.time,
            kind: self.kind.name(),
            run: if self.kind == EventKind::RunStart {
                Some(seq)
            } else {
                self.run
            },
            uid: self.subject.uid.into(),
            space: self.subject.space.as_deref(),
            mode: self.subject.mode.map(Mode::name),
            rule: self.rule.map(Rule::name),
            posture: self.posture.as_deref(),
            detail: &self.detail,
            hash: &[],
        };
        let hash = row.chain(trail, &previous.hash, &mut Vec::with_capacity(512));
        let values = (
            seq,
            row.time,
            row.kind,
            row.run,
            row.uid,
            row.space,
            row.mode,
            row.rule,
            row.posture,
            row.detail,
            hash,
        );
        db.prepare_cached("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")?
            .execute(values)?;
        Ok(Head { seq, hash })
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Head {
    pub seq: i64,
    pub hash: [u8; 32],
}

impl std::fmt::Display for Head {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.seq, hex::encode(self.hash))
    }
}

impl Head {
    pub fn parse(text: &str) -> Option<Self> {
        let (seq, hash) = text.trim().split_once(':')?;
        Some(Self {
            seq: seq.parse().ok()?,
            hash: hex::FromHex::from_hex(hash).ok()?,
        })
    }

    /// From a row that begins with a number and a hash. A mangled hash is left for `verify` to name.
    pub fn read(row: &rusqlite::Row) -> rusqlite::Result<Self> {
        Ok(Self {
            seq: row.get(0)?,
            hash: row.get(1).unwrap_or_default(),
        })
    }
}

pub(super) fn head(db: &Connection) -> rusqlite::Result<Head> {
    let last = db
        .prepare_cached("SELECT seq, hash FROM events ORDER BY seq DESC LIMIT 1")?
        .query_row([], Head::read);
    Ok(last.optional()?.unwrap_or_default())
}

/// Whether the members of a JSON object begin with the one called `name`.
fn is_first(name: &str, members: &str) -> bool {
    members.split('"').nth(1) == Some(name)
}

/// A stored event, borrowed from `SELECT * FROM events`.
pub(super) struct Row<'a> {
    pub seq: i64,
    pub time: i64,
    pub kind: &'a str,
    pub run: Option<i64>,
    pub uid: i64,
    pub space: Option<&'a str>,
    pub mode: Option<&'a str>,
    pub rule: Option<&'a str>,
    pub posture: Option<&'a str>,
    pub detail: &'a str,
    pub hash: &'a [u8],
}

impl<'a> Row<'a> {
    pub fn read(row: &'a rusqlite::Row) -> rusqlite::Result<Self> {
        let optional =
            |index: usize| Ok::<_, rusqlite::Error>(row.get_ref(index)?.as_str_or_null()?);
        Ok(Self {
            seq: row.get(0)?,
            time: row.get(1)?,
            kind: row.get_ref(2)?.as_str()?,
            run: row.get(3)?,
            uid: row.get(4)?,
            space: optional(5)?,
            mode: optional(6)?,
            rule: optional(7)?,
            posture: optional(8)?,
            detail: row.get_ref(9)?.as_str()?,
            hash: row.get_ref(10)?.as_blob()?,
        })
    }

    /// The line up to, but without, its closing brace.
    fn open_line(&self, trail: &str, line: &mut Vec<u8>) -> std::io::Result<()> {
        line.clear();
        write!(
            line,
            r#"{{"seq":{},"time":"{}","uid":{},"run":"#,
            self.seq,
            timestamp(self.time),
            self.uid
        )?;
        match self.run {
            Some(run) => write!(line, r#""{trail}-{run}""#)?,
            None => line.extend(b"null"),
        }
        let members = [
            ("kind", Some(self.kind)),
            ("space", self.space),
            ("mode", self.mode),
            ("rule", self.rule),
            ("posture", self.posture),
        ];
        for (name, value) in members {
            if let Some(value) = value {
                write!(line, r#","{name}":"#)?;
                serde_json::to_writer(&mut *line, value)?;
            }
        }
        match self
            .detail
            .strip_prefix('{')
            .and_then(|rest| rest.strip_suffix('}'))
        {
            Some("") => Ok(()),
            // A column that was moved into the detail would give the same line, and hide from searches.
            Some(rest) if !members.iter().any(|(name, _)| is_first(name, rest)) => {
                write!(line, ",{rest}")
            }
            _ => write!(line, r#","mangled":{}"#, Value::from(self.detail)),
        }
    }

    /// The hash that this event must have. `line` is scratch space.
    pub fn chain(&self, trail: &str, previous: &[u8; 32], line: &mut Vec<u8>) -> [u8; 32] {
        self.open_line(trail, line)
            .expect("writing to memory cannot fail");
        Sha256::new()
            .chain_update(previous)
            .chain_update(line)
            .chain_update("}")
            .finalize()
            .into()
    }

    pub fn line(&self, trail: &str) -> String {
        let mut line = Vec::with_capacity(self.detail.len() + 320);
        self.open_line(trail, &mut line)
            .expect("writing to memory cannot fail");
        let mut hash = [b'0'; 64];
        // A hash of another length is left for `verify` to name.
        _ = hex::encode_to_slice(self.hash, &mut hash);
        [br#","hash":""#, &hash[..], br#""}"#]
            .iter()
            .for_each(|part| line.extend_from_slice(part));
        String::from_utf8(line).expect("the line was made of text")
    }
}
