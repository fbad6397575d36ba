//! Looks at the host for the projection, and knows cheaply when to look again.

mod files;
mod quiet;

use std::collections::HashMap;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Context;
use files::{RealFiles, Witness};
use parking_lot::Mutex;
use pinfold_policy::host::Host;
use pinfold_policy::posture::{Mount, MountKind};
use pinfold_policy::{Posture, Request, SpaceTerms, Terms, project};
use pinfold_protocol::api::{Code, Error};
use quiet::Quiet;

use crate::settings::Settings;
use crate::{Lifetime, accounts};

const MOST_KEPT: usize = 1024;

/// All that a posture depends on, apart from the files.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Question {
    pub policy: Option<String>,
    pub space: Option<SpaceTerms>,
    pub request: Request,
    pub host: Host,
    pub worktree: PathBuf,
}

pub struct Survey {
    pub posture: Arc<Posture>,
    pub json: String,
    pub digest: String,
    /// The same for all surveys that one cell can serve.
    pub cell_key: String,
    witnesses: Vec<Witness>,
    question: Question,
    settings: Arc<Settings>,
}

#[derive(Default)]
pub struct Surveys(Mutex<Kept>);

#[derive(Default)]
struct Kept {
    by_question: HashMap<Question, Known>,
    quiet: Option<Quiet>,
}

struct Known {
    survey: Arc<Survey>,
    /// Whether any change to its witnesses ends a quiet spell.
    is_watched: bool,
    /// The quiet spell in which they were last found to hold.
    held_in: Option<u64>,
}

impl Kept {
    fn still_good(&mut self, question: &Question) -> Option<Arc<Survey>> {
        let known = self.by_question.get_mut(question)?;
        let spell = self
            .quiet
            .as_mut()
            .filter(|_| known.is_watched)
            .map(Quiet::spell);
        let holds = (spell.is_some() && spell == known.held_in)
            || known.survey.witnesses.iter().all(Witness::holds);
        known.held_in = spell.filter(|_| holds);
        holds.then(|| known.survey.clone())
    }

    fn keep(&mut self, question: Question, survey: Arc<Survey>) {
        if self.by_question.len() >= MOST_KEPT || self.quiet.as_ref().is_some_and(Quiet::is_full) {
            self.by_question.clear();
            // Closing it waits on the kernel.
            _ = self
                .quiet
                .take()
                .map(|old| tokio::task::spawn_blocking(|| drop(old)));
        }
        self.quiet = self.quiet.take().or_else(|| Quiet::new().ok());
        let is_watched = self
            .quiet
            .as_mut()
            .is_some_and(|quiet| quiet.watch(&survey.witnesses));
        self.by_question.insert(
            question,
            Known {
                survey,
                is_watched,
                held_in: None,
            },
        );
    }
}

impl Surveys {
    pub fn forget(&self) {
        self.0.lock().by_question.clear();
    }

    pub async fn answer(
        &self,
        question: Question,
        settings: Arc<Settings>,
        lifetime: Lifetime,
    ) -> Result<Arc<Survey>, Error> {
        if lifetime != Lifetime::Daemon {
            return Survey::take(&question, &settings).map(Arc::new);
        }
        if let Some(survey) = self.0.lock().still_good(&question) {
            return Ok(survey);
        }
        // A caller's file system may be slow, and must hold up no one else.
        let asked = question.clone();
        let survey = Arc::new(crate::blocking(move || Survey::take(&asked, &settings)).await?);
        self.0.lock().keep(question, survey.clone());
        Ok(survey)
    }
}

impl Survey {
    /// A new survey under the same policy, if the host has changed.
    pub fn again(&self) -> Result<Option<Self>, Error> {
        let is_due = !self.witnesses.iter().all(Witness::holds);
        is_due
            .then(|| Self::take(&self.question, &self.settings))
            .transpose()
    }

    fn take(question: &Question, settings: &Arc<Settings>) -> Result<Self, Error> {
        let policy = settings.policy_for(&question.host.user);
        let terms = Terms::settle(&policy, question.space.as_ref(), &question.request)
            .map_err(|error| Code::INVALID_PARAMS.because(error))?;
        let began = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let look = || {
            let files = RealFiles::default();
            let posture = project(&policy, &terms, &question.host, &question.worktree, &files)?;
            anyhow::Ok((posture, files))
        };
        let surveyed = accounts::as_user(&question.host.user, || {
            let first = look()?;
            if make_state_folders(&first.0)? {
                look()
            } else {
                Ok(first)
            }
        })?;
        let (posture, files) = surveyed.map_err(|error| Code::CANNOT_CONFINE.because(error))?;

        // A mount and a Landlock rule hold on to the file, whatever has its name later.
        let bound = posture
            .mounts
            .iter()
            .filter(|mount| mount.kind.shows_host())
            .map(|mount| &mount.path);
        let anchors: Vec<_> = bound
            .chain(&posture.landlock.sockets)
            .map(|path| files.id_of(path))
            .collect();
        let (json, digest) = posture.seal();
        let cell_key = format!("{} {anchors:?}", posture.cell_digest());
        Ok(Self {
            question: question.clone(),
            settings: settings.clone(),
            witnesses: files.witnesses(began),
            posture: Arc::new(posture),
            json,
            digest,
            cell_key,
        })
    }
}

/// Says whether any was missing.
fn make_state_folders(posture: &Posture) -> anyhow::Result<bool> {
    let is_missing = |mount: &&Mount| mount.kind == MountKind::State && !mount.path.exists();
    posture
        .mounts
        .iter()
        .filter(is_missing)
        .try_fold(false, |_, Mount { path, .. }| {
            let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
            made.map(|()| true)
                .with_context(|| format!("cannot make the preset's state folder {path}"))
        })
}
