//! The tool surface and the preamble, from the same terms as the posture.

use serde::{Deserialize, Serialize};

use super::Builtin;
use crate::{ClassSet, Mode, Profile, Terms, Tier};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tool {
    pub name: String,
    pub tier: Tier,
    #[serde(default)]
    pub effects: ClassSet,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
}

pub struct Surface {
    pub mode: Mode,
    pub profile: Profile,
    /// By the mode, the policy or the space.
    pub denied: ClassSet,
}

impl Surface {
    pub fn new(terms: &Terms) -> Self {
        let denied = ClassSet::ALL
            .iter()
            .filter(|class| terms.denies(*class))
            .collect();
        Self {
            mode: terms.mode,
            profile: terms.mode.profile(),
            denied,
        }
    }

    /// Why a tool is not on the surface, if it is not.
    pub fn refusal(&self, tool: &Tool) -> Option<String> {
        let (name, mode, profile) = (&tool.name, self.mode, &self.profile);
        let among = |list: &[Builtin]| list.iter().any(|listed| listed.name() == name);
        let effects = tool.effects.intersection(self.denied);
        if among(profile.pinned) {
            None
        } else if among(profile.denied_tools) {
            Some(format!("{name} is not offered in {mode} mode"))
        } else if tool.tier > profile.highest_tier {
            Some(format!(
                "{name} is of the {} tier, and {mode} mode goes no higher than {}",
                tool.tier, profile.highest_tier
            ))
        } else if !effects.is_empty() {
            Some(format!("{name} needs {effects}, which is denied"))
        } else if tool.tier > Tier::Read && profile.allowed_tools.is_some_and(|list| !among(list)) {
            Some(format!(
                "{name} is not among the tools that may write in {mode} mode"
            ))
        } else {
            None
        }
    }

    /// Those of `tools`, or of Pinfold's own, that are on the surface. The mode's verbs are added.
    pub fn tools(&self, tools: Option<Vec<Tool>>) -> Vec<Tool> {
        let own = Builtin::ALL
            .iter()
            .filter(|own| own.is_verb() || tools.is_none());
        let own: Vec<Tool> = own.map(|own| own.tool()).collect();
        let theirs = tools.into_iter().flatten();
        let mut all: Vec<Tool> = theirs
            .filter(|tool| own.iter().all(|own| own.name != tool.name))
            .collect();
        all.extend(own);
        all.retain(|tool| self.refusal(tool).is_none());
        all
    }

    /// For the top of the model's prompt. `tools` is the surface.
    pub fn preamble(&self, tools: &[Tool]) -> String {
        let Profile {
            label,
            worktree_writable,
            guidance,
            must_deliver,
            ..
        } = &self.profile;
        let worktree = if *worktree_writable {
            "writable, and the rest of the host is read-only"
        } else {
            "read-only"
        };
        let mut text = format!(
            "You are in {label} mode ({}). The worktree is {worktree}.\n\n{guidance}\n",
            self.mode
        );
        if !self.denied.is_empty() {
            text += &format!(
                "\nThese effects are denied, whichever program causes them: {}.\n",
                self.denied
            );
        }
        text += "\nYour tools:\n";
        for tool in tools {
            let about = tool
                .description
                .as_deref()
                .and_then(|about| about.lines().next());
            text += &format!(
                "- {}{}\n",
                crate::printable(&tool.name),
                about.map(|about| format!(": {about}")).unwrap_or_default()
            );
        }
        if let Some(verb) = must_deliver {
            text += &format!("\nYour turn is complete only after a successful call of {verb}.\n");
        }
        text
    }

    /// What to tell an agent whose turn ended without the mode's output verb.
    pub fn nudge(&self) -> Option<String> {
        self.profile.must_deliver.map(|verb| {
            format!("Nothing is delivered yet: this turn ended without a successful call of {verb}. Call it now. If no plan is needed here, say so; that is an honest way out.")
        })
    }
}
