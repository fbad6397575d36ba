//! Holds one request of a tool until its operator has decided.

use std::sync::{Arc, Weak};

use pinfold_policy::ClassSet;
use pinfold_protocol::api::{ApprovalKind, ApprovalStatus, DEFAULT_AGENT, Error};
use serde::Serialize;
use serde_json::Value;

use crate::Supervisor;
use crate::store::{Opening, StoredSpace, now_ms};

/// What the operator is shown.
#[derive(Serialize)]
pub struct Question<'a> {
    pub classes: ClassSet,
    pub operation: &'a str,
    pub target: &'a str,
    pub refs: &'a [String],
    pub run: Option<String>,
}

pub struct Asker {
    supervisor: Weak<Supervisor>,
    space: Option<StoredSpace>,
}

/// Withdraws an approval whose request has gone away, so that no grant is left lying about.
struct Open<'a>(&'a Supervisor, i64);

impl Drop for Open<'_> {
    fn drop(&mut self) {
        _ = self
            .0
            .store
            .write(|change| match change.approval(self.1)?.status {
                ApprovalStatus::Used | ApprovalStatus::Rejected => Ok(()),
                _ => change
                    .set_status(self.1, ApprovalStatus::Expired, None)
                    .map(drop),
            });
    }
}

impl Asker {
    pub fn new(supervisor: &Arc<Supervisor>, space: Option<&StoredSpace>) -> Self {
        Self {
            supervisor: Arc::downgrade(supervisor),
            space: space.cloned(),
        }
    }

    /// Calls `waiting` with the approval's id. An error is the advice for the denial.
    pub async fn ask(
        &self,
        question: &Question<'_>,
        waiting: impl FnOnce(i64),
    ) -> Result<(), String> {
        let (Some(supervisor), Some(space)) = (self.supervisor.upgrade(), &self.space) else {
            return Err("This needs the operator's approval, and a run outside a space has nobody to ask. Run it with --space.".into());
        };
        let patience = supervisor.settings().policy.approvals.timeout.0;
        let decided = async {
            let deadline =
                now_ms().saturating_add(patience.as_millis().try_into().unwrap_or(i64::MAX));
            let request = serde_json::json!(question);
            let opening = Opening {
                space,
                agent: DEFAULT_AGENT,
                kind: ApprovalKind::Effect,
                request,
                result: Value::Null,
                deadline: Some(deadline),
            };
            let open = Open(
                &supervisor,
                supervisor
                    .store
                    .attempt(|change| change.open_approval(opening))?
                    .id,
            );
            waiting(open.1);
            let status = supervisor.outcome(open.1).await?.status;
            Ok::<_, Error>((status, supervisor.use_grant(open.1)?))
        };
        match decided.await {
            Ok((_, true)) => Ok(()),
            Ok((ApprovalStatus::Rejected, _)) => Err("The operator rejected it.".into()),
            Ok(_) => Err(format!(
                "This needs the operator's approval, and none came within {}. Tell the operator, then try again.",
                humantime::format_duration(patience)
            )),
            Err(error) => Err(format!("The operator could not be asked: {error}.")),
        }
    }
}
