//! The methods on spaces.

use std::sync::Arc;

use pinfold_policy::{Autonomy, Mode, SpaceTerms};
use pinfold_protocol::api::*;

use super::Session;
use crate::run;
use crate::store::{Definition, StoredSpace};

/// For the names of spaces and agents.
pub(super) fn check_name(what: &str, name: &str) -> Result<(), Error> {
    let is_plain = name
        .chars()
        .all(|c| c.is_alphanumeric() || "._-".contains(c));
    if is_plain && name.len() <= 128 && name.starts_with(char::is_alphanumeric) {
        return Ok(());
    }
    Err(Code::INVALID_PARAMS.because(format_args!("the name of {what} is up to 128 letters, digits, dots, dashes and underscores, and begins with a letter or digit")))
}

impl Session {
    fn describe(&self, space: StoredSpace) -> Space {
        let Definition {
            worktree,
            terms,
            protect,
            owner,
            ..
        } = space.definition;
        Space {
            name: space.name.to_string(),
            owner: owner.uid,
            worktree,
            terms,
            protect,
            cells: self.supervisor.pool.count(space.id),
        }
    }

    pub(super) async fn create_space(&self, call: CreateSpace) -> Result<Space, Error> {
        check_name("a space", &call.name)?;
        let terms = SpaceTerms {
            mode: call.mode.unwrap_or(Mode::DEFAULT),
            deny: call.deny,
            ask: call.ask,
            autonomy: Autonomy::ActWithApproval,
        };
        terms
            .check()
            .map_err(|error| Code::INVALID_PARAMS.because(error))?;
        // The resolved path is stored, so that no link can later lead the space elsewhere.
        let trial = Run {
            worktree: Some(call.worktree),
            mode: Some(terms.mode),
            deny: terms.deny,
            protect: call.protect.clone(),
            ..Run::default()
        };
        let worktree = run::posture(self, trial).await?.posture.worktree;
        let definition = Definition {
            worktree,
            terms,
            protect: call.protect,
            owner: self.user.clone(),
            stops: 0,
        };
        let most = self.supervisor.settings().policy.per_user.spaces;
        Ok(self.describe(
            self.supervisor
                .store
                .create_space(&call.name, definition, most)?,
        ))
    }

    pub(super) fn list_spaces(&self, _: ListSpaces) -> Result<Spaces, Error> {
        let spaces = self.supervisor.store.spaces(self.as_operator())?;
        Ok(Spaces {
            spaces: spaces
                .into_iter()
                .map(|space| self.describe(space))
                .collect(),
        })
    }

    pub(super) fn show_space(&self, call: ShowSpace) -> Result<Space, Error> {
        Ok(self.describe(self.space(&call.name)?))
    }

    async fn change_space(
        &self,
        name: &str,
        action: &str,
        edit: impl FnOnce(&mut Definition),
    ) -> Result<Space, Error> {
        let id = self.space(name)?.id;
        let space = self
            .supervisor
            .store
            .write(|change| change.change_space(id, action, self.user.uid, edit))?;
        self.supervisor.changed(id).await;
        Ok(self.describe(space))
    }

    pub(super) async fn set_mode(&self, call: SetMode) -> Result<Space, Error> {
        self.change_space(&call.name, "set-mode", |space| space.terms.mode = call.mode)
            .await
    }

    pub(super) async fn set_autonomy(&self, call: SetAutonomy) -> Result<Space, Error> {
        self.change_space(&call.name, "set-autonomy", |space| {
            space.terms.autonomy = call.autonomy
        })
        .await
    }

    pub(super) async fn stop_space(&self, call: StopSpace) -> Result<Space, Error> {
        self.change_space(&call.name, "stop", |space| space.stops += 1)
            .await
    }

    pub(super) async fn delete_space(&self, call: DeleteSpace) -> Result<Done, Error> {
        let space = self.space(&call.name)?;
        self.supervisor.store.delete_space(&space, self.user.uid)?;
        self.supervisor.changed(space.id).await;
        Ok(Done {})
    }

    pub(super) async fn await_change(self: Arc<Self>, call: AwaitChange) -> Result<Space, Error> {
        let changed = || {
            Ok(self
                .space_in_view(Some(&call.name))?
                .filter(|space| call.terms != Some(space.definition.terms)))
        };
        Ok(self.describe(self.supervisor.until(changed).await?))
    }
}
