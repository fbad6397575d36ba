//! Stored approvals. Each change of one is an event in the trail.

use std::str::FromStr;

use pinfold_policy::UnknownName;
use pinfold_protocol::api::{Approval, ApprovalKind, ApprovalStatus, Code, Error, EventKind};
use rusqlite::types::FromSqlError;
use rusqlite::{Connection, OptionalExtension};
use serde_json::{Value, json};

use super::{Abort, Change, Event, Store, StoredSpace, Subject, json_column, now_ms};

/// Bounds what an agent can pile up in front of its operator, and on the disk.
const MOST_PENDING: i64 = 64;
const MOST_KEPT: i64 = 256;

/// One whose deadline has passed is expired, even if its supervisor died before it could say so.
const SELECT: &str = "SELECT * FROM (SELECT approvals.id, kind,
    iif(status IN ('pending', 'approved') AND deadline < unixepoch('subsec') * 1000, 'expired', status) AS state,
    owner, name, agent, opened, request, result, decided_by, space FROM approvals JOIN spaces ON spaces.id = space)";

pub struct Opening<'a> {
    pub space: &'a StoredSpace,
    pub agent: &'a str,
    pub kind: ApprovalKind,
    pub request: Value,
    /// What approving it will yield.
    pub result: Value,
    pub deadline: Option<i64>,
}

/// An approval without its request and result, which can be large.
pub struct Brief {
    pub id: i64,
    pub status: ApprovalStatus,
    pub agent: String,
    pub opened_ms: i64,
}

fn named<T: FromStr<Err = UnknownName>>(row: &rusqlite::Row, index: usize) -> rusqlite::Result<T> {
    Ok(row
        .get_ref(index)?
        .as_str()?
        .parse()
        .map_err(|error| FromSqlError::Other(Box::new(error)))?)
}

fn read(row: &rusqlite::Row) -> rusqlite::Result<Approval> {
    let status = named(row, 2)?;
    let is_granted = matches!(status, ApprovalStatus::Approved | ApprovalStatus::Used);
    Ok(Approval {
        id: row.get(0)?,
        kind: named(row, 1)?,
        status,
        owner: row.get(3)?,
        space: row.get(4)?,
        agent: row.get(5)?,
        opened_ms: row.get(6)?,
        request: json_column(row, 7)?,
        result: if is_granted {
            json_column(row, 8)?
        } else {
            Value::Null
        },
        decided_by: row.get(9)?,
    })
}

fn by_id(db: &Connection, id: i64) -> rusqlite::Result<Approval> {
    db.prepare_cached(&format!("{SELECT} WHERE id = ?"))?
        .query_row([id], read)
}

impl Change<'_> {
    /// A plan's or question's text may hold anything, so the trail has only its digest.
    fn record_approval(&mut self, id: i64, actor: Option<u32>) -> rusqlite::Result<Approval> {
        let approval = by_id(self.db, id)?;
        let subject = Subject {
            uid: approval.owner,
            space: Some(approval.space.as_str().into()),
            mode: None,
        };
        let request = match approval.kind {
            ApprovalKind::Effect => approval.request.clone(),
            _ => {
                json!({ "digest": pinfold_policy::digest(approval.request.to_string().as_bytes()) })
            }
        };
        let detail = json!({ "approval": id, "type": approval.kind, "status": approval.status, "agent": approval.agent, "actor": actor, "request": request });
        self.record(&Event::new(EventKind::Approval, &subject, &detail))?;
        Ok(approval)
    }

    pub fn open_approval(&mut self, opening: Opening) -> Result<Approval, Abort> {
        let Opening {
            space,
            agent,
            kind,
            request,
            result,
            deadline,
        } = opening;
        self.check_allowance(space.subject().uid)?;
        let pending =
            format!("SELECT count(*) FROM ({SELECT}) WHERE space = ? AND state = 'pending'");
        if self
            .db
            .query_row(&pending, [space.id], |row| row.get::<_, i64>(0))?
            >= MOST_PENDING
        {
            return Err(Code::OVER_QUOTA
                .because(format_args!(
                    "{MOST_PENDING} approvals already wait in this space"
                ))
                .into());
        }
        let old = "DELETE FROM approvals WHERE id IN (SELECT id FROM approvals WHERE space = ? AND (status != 'pending' OR deadline < ?) ORDER BY id DESC LIMIT -1 OFFSET ?)";
        self.db.execute(old, (space.id, now_ms(), MOST_KEPT))?;
        let values = (
            space.id,
            agent,
            kind.name(),
            now_ms(),
            deadline,
            request.to_string(),
            result.to_string(),
        );
        self.db.execute(
            "INSERT INTO approvals VALUES (NULL, ?, ?, ?, 'pending', ?, ?, ?, ?, NULL)",
            values,
        )?;
        Ok(self.record_approval(self.db.last_insert_rowid(), None)?)
    }

    pub fn approval(&self, id: i64) -> rusqlite::Result<Approval> {
        by_id(self.db, id)
    }

    /// A space's approvals of one kind, newest first. With `request`, only open ones that ask just that.
    pub fn approvals(
        &self,
        space: i64,
        kind: ApprovalKind,
        request: Option<&Value>,
    ) -> rusqlite::Result<Vec<Brief>> {
        let select = format!(
            "SELECT id, state, agent, opened FROM ({SELECT}) WHERE space = ?1 AND kind = ?2 AND (?3 IS NULL OR state IN ('pending', 'approved') AND request = ?3) ORDER BY id DESC"
        );
        let brief = |row: &rusqlite::Row| {
            Ok(Brief {
                id: row.get(0)?,
                status: named(row, 1)?,
                agent: row.get(2)?,
                opened_ms: row.get(3)?,
            })
        };
        let values = (space, kind.name(), request.map(Value::to_string));
        self.db
            .prepare(&select)?
            .query_map(values, brief)?
            .collect()
    }

    pub fn set_status(
        &mut self,
        id: i64,
        status: ApprovalStatus,
        actor: Option<u32>,
    ) -> rusqlite::Result<Approval> {
        self.db.execute(
            "UPDATE approvals SET status = ?, decided_by = coalesce(?, decided_by) WHERE id = ?",
            (status.name(), actor, id),
        )?;
        self.record_approval(id, actor)
    }

    pub fn set_result(&self, id: i64, result: &Value) -> rusqlite::Result<()> {
        self.db
            .execute(
                "UPDATE approvals SET result = ? WHERE id = ?",
                (result.to_string(), id),
            )
            .map(drop)
    }

    /// What was asked or found in one mode has no say in the next.
    pub(super) fn leave_mode(&mut self, space: i64) -> rusqlite::Result<()> {
        let open = "SELECT id FROM approvals WHERE space = ? AND (kind, status) IN (VALUES ('plan', 'pending'), ('plan_exit', 'pending'), ('plan_exit', 'approved'))";
        let open: Vec<i64> = self
            .db
            .prepare(open)?
            .query_map([space], |row| row.get(0))?
            .collect::<Result<_, _>>()?;
        for id in open {
            self.set_status(id, ApprovalStatus::Expired, None)?;
        }
        self.db
            .execute("DELETE FROM findings WHERE space = ?", [space])?;
        self.db
            .execute("DELETE FROM settled_turns WHERE space = ?", [space])
            .map(drop)
    }
}

impl Store {
    /// `owner` is `None` for the administrator.
    pub(crate) fn approval(&self, id: i64, owner: Option<u32>) -> Result<Approval, Error> {
        let found = self.read(|db| by_id(db, id).optional())?;
        found
            .filter(|approval| owner.is_none_or(|owner| owner == approval.owner))
            .ok_or_else(|| {
                Code::NOT_FOUND.because(format_args!(
                    "you have no approval {id}; `pinfold approvals list` shows those that wait"
                ))
            })
    }

    pub(crate) fn approvals(
        &self,
        owner: Option<u32>,
        space: Option<i64>,
        all: bool,
    ) -> Result<Vec<Approval>, Error> {
        let select = format!(
            "{SELECT} WHERE (?1 IS NULL OR owner = ?1) AND (?2 IS NULL OR space = ?2) AND (?3 OR state = 'pending') ORDER BY id DESC LIMIT 200"
        );
        let mut newest: Vec<Approval> = self.read(|db| {
            db.prepare(&select)?
                .query_map((owner, space, all), read)?
                .collect()
        })?;
        newest.reverse();
        Ok(newest)
    }
}
