//! What a space gathers within one mode: a review's findings, and the state of each agent's turn.

use pinfold_policy::harness::Finding;
use pinfold_protocol::api::{Code, Error, NodeStatus, ReviewNode};
use rusqlite::OptionalExtension;

use super::{Change, Store, json_column};

const MOST_FINDINGS: i64 = 1000;
const LONGEST_FINDING: usize = 32 << 10;

impl Store {
    pub(crate) fn add_finding(
        &self,
        space: i64,
        author: &str,
        finding: &Finding,
    ) -> Result<i64, Error> {
        let json = serde_json::json!(finding).to_string();
        if json.len() > LONGEST_FINDING {
            return Err(Code::TOO_LARGE.because("content: a finding holds at most 32 KiB"));
        }
        let insert = "INSERT INTO findings SELECT NULL, ?1, ?2, ?3, NULL WHERE (SELECT count(*) FROM findings WHERE space = ?1) < ?4 RETURNING id";
        self.write(|change| {
            change
                .db
                .query_row(insert, (space, author, json, MOST_FINDINGS), |row| {
                    row.get(0)
                })
                .optional()
        })?
        .ok_or_else(|| {
            Code::OVER_QUOTA.because(format_args!(
                "a review holds at most {MOST_FINDINGS} findings"
            ))
        })
    }

    pub(crate) fn confirm_finding(&self, space: i64, id: i64, agent: &str) -> Result<(), Error> {
        let author = self.read(|db| {
            db.query_row(
                "SELECT author FROM findings WHERE space = ? AND id = ?",
                (space, id),
                |row| row.get::<_, String>(0),
            )
            .optional()
        })?;
        match author {
            None => {
                Err(Code::NOT_FOUND
                    .because(format_args!("node_id: this review has no finding {id}")))
            }
            Some(author) if author == agent => Err(Code::FORBIDDEN
                .because("node_id: a finding is confirmed by another agent, never by its author")),
            Some(_) => self.write(|change| {
                change
                    .db
                    .execute(
                        "UPDATE findings SET confirmed_by = coalesce(confirmed_by, ?) WHERE id = ?",
                        (agent, id),
                    )
                    .map(drop)
            }),
        }
    }

    pub(crate) fn findings(&self, space: i64) -> Result<Vec<ReviewNode>, Error> {
        let node = |row: &rusqlite::Row| {
            let confirmed_by: Option<String> = row.get(3)?;
            let status = if confirmed_by.is_some() {
                NodeStatus::ConsensusReady
            } else {
                NodeStatus::Open
            };
            Ok(ReviewNode {
                node_id: row.get(0)?,
                author: row.get(1)?,
                finding: json_column(row, 2)?,
                status,
                confirmed_by,
            })
        };
        let select =
            "SELECT id, author, finding, confirmed_by FROM findings WHERE space = ? ORDER BY id";
        self.read(|db| db.prepare(select)?.query_map([space], node)?.collect())
    }

    /// Whether the agent is due its nudge. If so, its turn goes on until this is called again.
    pub(crate) fn end_turn(&self, space: i64, agent: &str) -> Result<bool, Error> {
        self.write(|change| {
            let is_due = change.db.execute(
                "DELETE FROM settled_turns WHERE space = ? AND agent = ?",
                (space, agent),
            )? == 0;
            if is_due {
                change.settle_turn(space, agent)?;
            }
            Ok(is_due)
        })
    }
}

impl Change<'_> {
    pub fn settle_turn(&self, space: i64, agent: &str) -> rusqlite::Result<()> {
        self.db
            .execute(
                "INSERT OR IGNORE INTO settled_turns VALUES (?, ?)",
                (space, agent),
            )
            .map(drop)
    }
}
