//! Where presets keep their programs' state.

use super::{ProjectionError, Site, places};
use crate::host::Resolved;
use crate::preset::State;
use crate::{EffectClass, OsText};

pub(super) struct StateFolder {
    pub variable: String,
    pub folder: Resolved,
    /// If not, it is in scratch.
    pub lasts: bool,
    seed: Vec<OsText>,
}

impl StateFolder {
    pub fn seeds(&self) -> (OsText, Vec<OsText>) {
        ((&self.folder.path).into(), self.seed.clone())
    }
}

pub(super) fn folders(site: &Site) -> Result<Vec<StateFolder>, ProjectionError> {
    let terms = site.terms;
    let folder = |name: &String, state: &State| {
        // An agent can write hooks into its own settings, so they must never run under laxer terms.
        let decisions: Vec<_> = EffectClass::ALL
            .iter()
            .map(|class| terms.decision(*class).0)
            .collect();
        let presets: Vec<_> = terms.presets.keys().collect();
        let key = serde_json::json!([
            name,
            OsText::from(&site.worktree.path),
            site.writable,
            decisions,
            presets
        ]);
        let key = &crate::digest(key.to_string().as_bytes())[..16];

        let lasts = !terms.firm.contains(EffectClass::FileWriteOutsideWorktree);
        let parent = if lasts {
            site.in_home(places::PRESET_STATES)
        } else {
            Some("/var/tmp".into())
        };
        let folder = parent
            .map(|parent| site.resolve(parent.join(key)))
            .filter(|folder| !(lasts && folder.path.starts_with(&site.worktree.path)))
            .ok_or_else(|| ProjectionError::NoPlaceForState(name.clone()))?;
        let seed = state
            .seed
            .iter()
            .filter_map(|path| site.expand(path))
            .map(Into::into)
            .collect();
        Ok(StateFolder {
            variable: state.variable.clone(),
            folder,
            lasts,
            seed,
        })
    };
    terms
        .presets
        .iter()
        .filter_map(|(name, preset)| Some(folder(name, preset.state.as_ref()?)))
        .collect()
}
