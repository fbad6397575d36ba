//! Stored spaces, and the files that their runs made.

use std::sync::Arc;

use pinfold_policy::host::Identity;
use pinfold_policy::{OsText, Pattern, SpaceTerms, UnknownName};
use pinfold_protocol::api::{Code, Error, EventKind};
use pinfold_protocol::broker::FileId;
use rusqlite::OptionalExtension;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Change, Event, Store, Subject, json_column};

#[derive(Debug, Clone)]
pub struct StoredSpace {
    pub id: i64,
    pub name: Arc<str>,
    pub definition: Definition,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Definition {
    pub worktree: OsText,
    pub terms: SpaceTerms,
    /// What its runs protect, beside what the policy does.
    pub protect: Vec<Pattern>,
    /// The owner as they were when they made it, which the administrator's runs use.
    pub owner: Identity,
    /// Goes up each time its cells must end, which tells the other supervisors on this state.
    pub stops: u64,
}

impl StoredSpace {
    fn read(row: &rusqlite::Row) -> rusqlite::Result<Self> {
        Ok(Self {
            id: row.get(0)?,
            name: row.get(1)?,
            definition: json_column(row, 2)?,
        })
    }

    pub fn subject(&self) -> Subject {
        Subject {
            uid: self.definition.owner.uid,
            space: Some(self.name.clone()),
            mode: Some(self.definition.terms.mode),
        }
    }

    fn json(&self) -> String {
        serde_json::to_string(&self.definition).expect("a definition is plain data")
    }
}

impl Change<'_> {
    fn record_space(
        &mut self,
        space: &StoredSpace,
        action: &str,
        actor: u32,
        before: Option<SpaceTerms>,
    ) -> rusqlite::Result<()> {
        let Definition {
            worktree,
            terms,
            protect,
            ..
        } = &space.definition;
        let detail = json!({ "action": action, "actor": actor, "worktree": worktree, "terms": terms, "protect": protect, "before": before });
        self.record(&Event::new(EventKind::Space, &space.subject(), &detail))
            .map(drop)
    }

    /// Changes a space's terms as they are now stored, and records who did it.
    pub fn change_space(
        &mut self,
        id: i64,
        action: &str,
        actor: u32,
        change: impl FnOnce(&mut Definition),
    ) -> rusqlite::Result<StoredSpace> {
        let mut space = self.db.query_row(
            "SELECT id, name, definition FROM spaces WHERE id = ?",
            [id],
            StoredSpace::read,
        )?;
        let before = space.definition.terms;
        change(&mut space.definition);
        if space.definition.terms.mode != before.mode {
            self.leave_mode(id)?;
        }
        self.db.execute(
            "UPDATE spaces SET definition = ? WHERE id = ?",
            (space.json(), id),
        )?;
        self.record_space(&space, action, actor, Some(before))?;
        Ok(space)
    }
}

impl Store {
    pub(crate) fn space(&self, owner: u32, name: &str) -> Result<StoredSpace, Error> {
        let select = "SELECT id, name, definition FROM spaces WHERE owner = ? AND name = ?";
        if let Some(space) = self.read(|db| {
            db.prepare_cached(select)?
                .query_row((owner, name), StoredSpace::read)
                .optional()
        })? {
            return Ok(space);
        }
        let others = self.spaces(Some(owner))?;
        Err(Code::NOT_FOUND.because(UnknownName::new(
            "space",
            name,
            others.iter().map(|space| &*space.name),
        )))
    }

    pub(crate) fn space_by_id(&self, id: i64) -> Result<StoredSpace, Error> {
        let select = "SELECT id, name, definition FROM spaces WHERE id = ?";
        self.read(|db| {
            db.prepare_cached(select)?
                .query_row([id], StoredSpace::read)
                .optional()
        })?
        .ok_or_else(|| Code::NOT_FOUND.because("the space was deleted"))
    }

    pub(crate) fn spaces(&self, owner: Option<u32>) -> Result<Vec<StoredSpace>, Error> {
        let select = "SELECT id, name, definition FROM spaces WHERE ?1 IS NULL OR owner = ?1 ORDER BY owner, name";
        self.read(|db| {
            db.prepare(select)?
                .query_map([owner], StoredSpace::read)?
                .collect()
        })
    }

    pub(crate) fn create_space(
        &self,
        name: &str,
        definition: Definition,
        most: usize,
    ) -> Result<StoredSpace, Error> {
        let owner = definition.owner.uid;
        let mut space = StoredSpace {
            id: 0,
            name: name.into(),
            definition,
        };
        self.attempt(|change| {
            let held: i64 = change.db.query_row(
                "SELECT count(*) FROM spaces WHERE owner = ?",
                [owner],
                |row| row.get(0),
            )?;
            if held as usize >= most {
                return Err(crate::quota::over_quota(most, "spaces").into());
            }
            if change.db.execute(
                "INSERT OR IGNORE INTO spaces (owner, name, definition) VALUES (?, ?, ?)",
                (owner, name, space.json()),
            )? == 0
            {
                return Err(Code::CONFLICT
                    .because(format_args!("you already have a space {name:?}"))
                    .into());
            }
            space.id = change.db.last_insert_rowid();
            change.record_space(&space, "create", owner, None)?;
            Ok(space)
        })
    }

    pub(crate) fn delete_space(&self, space: &StoredSpace, actor: u32) -> Result<(), Error> {
        self.write(|change| {
            change
                .db
                .execute("DELETE FROM spaces WHERE id = ?", [space.id])?;
            for table in ["made", "approvals", "findings", "settled_turns"] {
                change
                    .db
                    .execute(&format!("DELETE FROM {table} WHERE space = ?"), [space.id])?;
            }
            change.record_space(space, "delete", actor, None)
        })
    }

    pub(crate) fn is_made(&self, space: i64, (device, inode, born): FileId) -> Result<bool, Error> {
        let select = "SELECT 1 FROM made WHERE (space, device, inode, born) = (?, ?, ?, ?)";
        self.read(|db| {
            db.prepare_cached(select)?
                .exists((space, device as i64, inode as i64, born))
        })
    }

    /// Each change is a file, and whether it now counts as made.
    pub(crate) fn update_made(
        &self,
        space: i64,
        changes: impl Iterator<Item = (FileId, bool)>,
    ) -> Result<(), Error> {
        self.write(|change| {
            let mut add = change
                .db
                .prepare_cached("INSERT OR IGNORE INTO made VALUES (?, ?, ?, ?)")?;
            let mut remove = change.db.prepare_cached(
                "DELETE FROM made WHERE (space, device, inode, born) = (?, ?, ?, ?)",
            )?;
            for ((device, inode, born), made) in changes {
                if made { &mut add } else { &mut remove }.execute((
                    space,
                    device as i64,
                    inode as i64,
                    born,
                ))?;
            }
            Ok(())
        })
    }
}
