//! The methods on held copies.

use std::sync::Arc;

use pinfold_policy::OsText;
use pinfold_protocol::api::{Code, Error, EventKind, HeldChoice, HeldCopies};
use pinfold_protocol::held::{Action, Outcome, Task};
use serde_json::json;

use super::Session;
use crate::store::{Event, Subject};
use crate::{accounts, blocking, held};

impl Session {
    pub(super) async fn on_held(
        self: Arc<Self>,
        action: Action,
        choice: HeldChoice,
    ) -> Result<HeldCopies, Error> {
        let is_change = matches!(action, Action::Accept | Action::Drop);
        if choice.all != choice.paths.is_empty() && (is_change || choice.all) {
            return Err(Code::INVALID_PARAMS.because("give either paths or all"));
        }
        if choice.paths.iter().any(|path| path.as_bytes().is_empty()) {
            return Err(Code::INVALID_PARAMS.because("a path is empty"));
        }
        let space = self.space_or_worktree(choice.space.as_deref(), choice.worktree.as_ref())?;
        let user = self.identity_in(space.as_ref()).clone();
        let subject = space.as_ref().map_or(
            Subject {
                uid: user.uid,
                ..Subject::default()
            },
            |space| space.subject(),
        );
        let named = space
            .map(|space| space.definition.worktree)
            .or(choice.worktree)
            .unwrap_or_default();
        let _share = self
            .supervisor
            .readers
            .take(self.user.uid, crate::MOST_READERS, "readers")?;
        blocking(move || {
            let supervisor = &self.supervisor;
            let worktree: OsText = accounts::as_user(&user, || named.canonicalize())?
                .map_err(|error| Code::NOT_FOUND.because(format_args!("cannot find the worktree {named}: {error}")))?
                .into();
            let task = Task { user, worktree, action, paths: choice.paths };
            let carried_out = supervisor.image().and_then(|image| held::carry_out(&image, &supervisor.home.state, &task));
            let Outcome { mut done, error } = carried_out.map_err(|error| Code::INTERNAL.because(error))?;
            for copy in &mut done.held {
                copy.run = copy.run.take().and_then(|tag| Some(supervisor.store.run_id(tag.parse().ok()?)));
            }
            if is_change {
                supervisor.store.write(|change| {
                    done.held.iter().try_for_each(|copy| {
                        let path = task.worktree.join(&copy.path);
                        let detail = json!({ "action": action, "actor": self.user.uid, "path": path.to_string_lossy(), "digest": copy.digest, "written_by": copy.run });
                        change.record(&Event::new(EventKind::Held, &subject, &detail)).map(drop)
                    })
                })?;
            }
            error.map_or(Ok(done), Err)
        })
        .await
    }
}
