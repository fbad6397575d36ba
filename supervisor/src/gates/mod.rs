//! Where an agent waits for its operator: verbs, approvals and the gateway's asks.

mod ask;
pub mod verbs;

pub use ask::{Asker, Question};
use pinfold_policy::Mode;
use pinfold_policy::harness::Ruling;
use pinfold_protocol::api::{Approval, ApprovalKind, ApprovalStatus, Code, Error};

use crate::Supervisor;

/// What an operator does with an approval.
pub enum Reply {
    Ruling(Ruling),
    Answer(String),
}

impl Supervisor {
    /// The caller has checked that `actor` is the approval's operator.
    pub(crate) async fn decide(
        &self,
        approval: &Approval,
        reply: Reply,
        actor: u32,
    ) -> Result<Approval, Error> {
        let (id, is_question) = (approval.id, approval.kind == ApprovalKind::Question);
        let status = match (&reply, is_question) {
            (Reply::Ruling(Ruling::Reject), _) => ApprovalStatus::Rejected,
            (Reply::Ruling(_), true) => {
                return Err(Code::INVALID_PARAMS.because(format_args!(
                    "{id} is a question; use `pinfold approvals answer {id} TEXT`"
                )));
            }
            (Reply::Answer(_), false) => {
                return Err(Code::INVALID_PARAMS
                    .because(format_args!("{id} is not a question; approve or reject it")));
            }
            _ => ApprovalStatus::Approved,
        };
        let space = self.store.space(approval.owner, &approval.space)?;
        let decided = self.store.attempt(|change| {
            let now = change.approval(id)?.status;
            if now != ApprovalStatus::Pending {
                return Err(Code::CONFLICT
                    .because(format_args!("approval {id} is already {now}"))
                    .into());
            }
            if let Reply::Answer(text) = &reply {
                change.set_result(id, &text.as_str().into())?;
            }
            let decided = change.set_status(id, status, Some(actor))?;
            if (decided.kind, status) == (ApprovalKind::Plan, ApprovalStatus::Approved) {
                change.change_space(space.id, "set-mode", actor, |space| {
                    space.terms.mode = Mode::AFTER_PLANNING
                })?;
            }
            Ok(decided)
        })?;
        self.changed(space.id).await;
        Ok(decided)
    }

    /// Waits until an approval is no longer pending.
    pub(crate) async fn outcome(&self, id: i64) -> Result<Approval, Error> {
        self.until(|| {
            Ok(Some(self.store.approval(id, None)?)
                .filter(|approval| approval.status != ApprovalStatus::Pending))
        })
        .await
    }

    /// Uses a grant up. False if it is no longer there to use.
    fn use_grant(&self, id: i64) -> Result<bool, Error> {
        self.store
            .write(|change| match change.approval(id)?.status {
                ApprovalStatus::Approved => change
                    .set_status(id, ApprovalStatus::Used, None)
                    .map(|_| true),
                _ => Ok(false),
            })
    }
}
