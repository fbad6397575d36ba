//! The methods for harnesses: surfaces, turns, verbs and approvals.

use std::sync::Arc;

use pinfold_policy::harness::Surface;
use pinfold_policy::{Mode, Request, Terms};
use pinfold_protocol::api::*;
use serde_json::Value;

use super::Session;
use super::spaces::check_name;
use crate::gates::Reply;
use crate::gates::verbs::Agent;
use crate::store::StoredSpace;

impl Session {
    fn surface(&self, space: Option<&StoredSpace>, mode: Option<Mode>) -> Result<Surface, Error> {
        let policy = self
            .supervisor
            .settings()
            .policy_for(self.identity_in(space));
        let terms = Terms::settle(
            &policy,
            space.map(|space| &space.definition.terms),
            &Request {
                mode,
                ..Request::default()
            },
        );
        Ok(Surface::new(
            &terms.map_err(|error| Code::INVALID_PARAMS.because(error))?,
        ))
    }

    fn agent<'a>(&self, named: Option<&'a str>) -> Result<&'a str, Error> {
        match named {
            Some(_) if self.bound.is_some() => {
                Err(Code::FORBIDDEN.because("agent: only the harness names agents"))
            }
            Some(name) => check_name("an agent", name).map(|()| name),
            None => Ok(DEFAULT_AGENT),
        }
    }

    pub(super) fn profile(&self, call: GetProfile) -> Result<ModeProfile, Error> {
        let surface = self.surface(
            self.space_in_view(call.space.as_deref())?.as_ref(),
            call.mode,
        )?;
        Ok(ModeProfile::new(&surface, call.tools))
    }

    pub(super) fn check_tool(&self, call: CheckTool) -> Result<Permission, Error> {
        let reason = self
            .surface(
                self.space_in_view(call.space.as_deref())?.as_ref(),
                call.mode,
            )?
            .refusal(&call.tool);
        Ok(Permission {
            allowed: reason.is_none(),
            reason,
        })
    }

    pub(super) fn end_turn(&self, call: EndTurn) -> Result<Turn, Error> {
        let (space, agent) = (self.space(&call.space)?, self.agent(call.agent.as_deref())?);
        let nudge = self.surface(Some(&space), None)?.nudge();
        let is_due = nudge.is_some() && self.supervisor.store.end_turn(space.id, agent)?;
        Ok(Turn {
            nudge: nudge.filter(|_| is_due),
        })
    }

    pub(super) async fn call_verb(self: Arc<Self>, call: CallVerb) -> Result<Value, Error> {
        let space = self
            .space_in_view(call.space.as_deref())?
            .ok_or_else(|| Code::INVALID_PARAMS.because("space: a verb needs one"))?;
        if let Some(reason) = self.surface(Some(&space), None)?.refusal(&call.name.tool()) {
            return Err(Code::FORBIDDEN.because(reason));
        }
        let agent = Agent {
            supervisor: &self.supervisor,
            space: &space,
            name: self.agent(call.agent.as_deref())?,
            in_cell: self.bound.is_some(),
        };
        agent.call(call.name, call.arguments.into()).await
    }

    pub(super) fn list_findings(&self, call: ListFindings) -> Result<Findings, Error> {
        Ok(Findings {
            nodes: self
                .supervisor
                .store
                .findings(self.space(&call.space)?.id)?,
        })
    }

    pub(super) fn list_approvals(&self, call: ListApprovals) -> Result<Approvals, Error> {
        let space = self
            .space_in_view(call.space.as_deref())?
            .map(|space| space.id);
        Ok(Approvals {
            approvals: self
                .supervisor
                .store
                .approvals(self.as_operator(), space, call.all)?,
        })
    }

    fn approval(&self, id: i64) -> Result<Approval, Error> {
        self.supervisor.store.approval(id, self.as_operator())
    }

    pub(super) async fn show_approval(
        self: Arc<Self>,
        call: ShowApproval,
    ) -> Result<Approval, Error> {
        let approval = self.approval(call.id)?;
        if call.wait {
            self.supervisor.outcome(call.id).await
        } else {
            Ok(approval)
        }
    }

    pub(super) async fn decide(&self, call: Decide) -> Result<Approval, Error> {
        self.supervisor
            .decide(
                &self.approval(call.id)?,
                Reply::Ruling(call.decision),
                self.user.uid,
            )
            .await
    }

    pub(super) async fn answer_question(&self, call: AnswerQuestion) -> Result<Approval, Error> {
        self.supervisor
            .decide(
                &self.approval(call.id)?,
                Reply::Answer(call.text),
                self.user.uid,
            )
            .await
    }
}
