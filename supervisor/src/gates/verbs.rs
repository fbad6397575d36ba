//! The verbs of the modes. Arguments are checked before anything is stored.

use pinfold_policy::Mode;
use pinfold_policy::harness::{
    self, Builtin, Confirm, ExitPlanMode, FieldError, Finalize, Finding, Orchestration, Plan,
    Question,
};
use pinfold_protocol::api::{ApprovalKind, ApprovalStatus, Code, Error};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::Supervisor;
use crate::store::{Opening, StoredSpace, now_ms};

/// An agent's proposals this close together are meant to be one.
const PROPOSAL_GAP_MS: i64 = 120_000;

/// One agent in one space.
pub struct Agent<'a> {
    pub supervisor: &'a Supervisor,
    pub space: &'a StoredSpace,
    pub name: &'a str,
    /// It runs under the space's present posture, which no change of mode can lift.
    pub in_cell: bool,
}

fn invalid(error: FieldError) -> Error {
    Code::INVALID_PARAMS.because(error)
}

fn parse<T: DeserializeOwned>(arguments: Value) -> Result<T, Error> {
    harness::arguments(arguments).map_err(invalid)
}

impl Agent<'_> {
    /// The caller has checked that the verb is on the space's surface.
    pub async fn call(&self, verb: Builtin, arguments: Value) -> Result<Value, Error> {
        if arguments.to_string().len() > harness::MAX_ARGUMENTS {
            return Err(Code::TOO_LARGE.because("arguments: a verb takes at most 1 MiB"));
        }
        let (store, space) = (&self.supervisor.store, self.space.id);
        match verb {
            Builtin::SubmitPlan => self.submit_plan(parse(arguments)?),
            Builtin::ExitPlanMode => self.exit_plan_mode(parse(arguments)?).await,
            Builtin::ProposeOrchestration => self.propose(parse(arguments)?),
            Builtin::AskUser => self.ask_user(parse(arguments)?).await,
            Builtin::AddReviewNode => {
                let finding: Finding = parse(arguments)?;
                finding.check().map_err(invalid)?;
                Ok(json!({ "node_id": store.add_finding(space, self.name, &finding)? }))
            }
            Builtin::ConfirmReviewNode => {
                let Confirm { node_id } = parse(arguments)?;
                store.confirm_finding(space, node_id, self.name)?;
                Ok(json!({ "node_id": node_id, "status": "consensusReady" }))
            }
            Builtin::FinalizeReview => {
                let (Finalize { axes }, nodes) = (parse(arguments)?, store.findings(space)?);
                Ok(
                    json!({ "verdict": harness::verdict(nodes.iter().map(|node| &node.finding), &axes), "findings": nodes.len() }),
                )
            }
            _ => Err(Code::INVALID_PARAMS.because(format_args!(
                "{verb} is a tool that runs in the cell, not a verb"
            ))),
        }
    }

    fn opening(
        &self,
        kind: ApprovalKind,
        request: impl Serialize,
        result: impl Serialize,
    ) -> Opening<'_> {
        Opening {
            space: self.space,
            agent: self.name,
            kind,
            request: json!(request),
            result: json!(result),
            deadline: None,
        }
    }

    fn submit_plan(&self, plan: Plan) -> Result<Value, Error> {
        let work = plan.compile().map_err(invalid)?;
        let approval = self.supervisor.store.attempt(|change| {
            for earlier in change.approvals(self.space.id, ApprovalKind::Plan, None)? {
                if earlier.agent == self.name && earlier.status == ApprovalStatus::Pending {
                    change.set_status(earlier.id, ApprovalStatus::Expired, None)?;
                }
            }
            change.settle_turn(self.space.id, self.name)?;
            change.open_approval(self.opening(ApprovalKind::Plan, &plan, &work))
        })?;
        Ok(json!({ "status": "pending", "approval_id": approval.id }))
    }

    fn propose(&self, proposal: Orchestration) -> Result<Value, Error> {
        let work = proposal.compile().map_err(invalid)?;
        let approval = self.supervisor.store.attempt(|change| {
            let earlier = change.approvals(self.space.id, ApprovalKind::Orchestration, None)?;
            if let Some(last) = earlier.iter().find(|last| last.agent == self.name && now_ms() - last.opened_ms < PROPOSAL_GAP_MS) {
                let advice = format!("you proposed orchestration {} less than two minutes ago; merge the two into one proposal, and send that later", last.id);
                return Err(Code::CONFLICT.because(advice).into());
            }
            change.settle_turn(self.space.id, self.name)?;
            change.open_approval(self.opening(ApprovalKind::Orchestration, &proposal, &work))
        })?;
        Ok(json!({ "status": "pending", "approval_id": approval.id }))
    }

    async fn exit_plan_mode(&self, exit: ExitPlanMode) -> Result<Value, Error> {
        let (approval, last) = self.supervisor.store.attempt(|change| {
            let last = change.approvals(self.space.id, ApprovalKind::PlanExit, None)?;
            let last = last
                .first()
                .map(|last| change.approval(last.id))
                .transpose()?;
            let status = last.as_ref().map(|last| last.status);
            let approval = match last {
                Some(last) if last.status == ApprovalStatus::Pending => last,
                Some(last) if last.status == ApprovalStatus::Approved => {
                    let used = change.set_status(last.id, ApprovalStatus::Used, None)?;
                    let actor = last.decided_by.unwrap_or(last.owner);
                    change.change_space(self.space.id, "set-mode", actor, |space| {
                        space.terms.mode = Mode::AFTER_PLANNING
                    })?;
                    used
                }
                _ => change.open_approval(self.opening(ApprovalKind::PlanExit, &exit, ()))?,
            };
            Ok((approval, status))
        })?;
        if approval.status == ApprovalStatus::Pending {
            let mut answer = json!({ "status": "pending", "approval_id": approval.id });
            if last == Some(ApprovalStatus::Rejected) {
                answer["note"] =
                    "The operator rejected the last request. This is a new one.".into();
            }
            return Ok(answer);
        }
        self.supervisor.changed(self.space.id).await;
        let mut answer = json!({ "status": "approved", "approval_id": approval.id, "mode": Mode::AFTER_PLANNING });
        if self.in_cell {
            answer["note"] = "This process keeps the posture that it started with. Ask the operator to restart it.".into();
        }
        Ok(answer)
    }

    /// Asking the same again, as after a restart, takes up the question that is already open.
    async fn ask_user(&self, question: Question) -> Result<Value, Error> {
        question.check().map_err(invalid)?;
        let opening = self.opening(ApprovalKind::Question, &question, ());
        let approval = self.supervisor.store.attempt(|change| {
            let same = change.approvals(self.space.id, opening.kind, Some(&opening.request))?;
            match same.iter().find(|earlier| earlier.agent == self.name) {
                Some(earlier) => Ok(change.approval(earlier.id)?),
                None => change.open_approval(opening),
            }
        })?;
        let approval = self.supervisor.outcome(approval.id).await?;
        self.supervisor.use_grant(approval.id)?;
        Ok(
            json!({ "status": if approval.result.is_null() { "declined" } else { "answered" }, "answer": approval.result }),
        )
    }
}
