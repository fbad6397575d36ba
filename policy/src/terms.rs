//! Merges mode, policy, space and request. The strictest wins.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    ClassSet, Decision, EffectClass, Limits, Mode, Pattern, Policy, Preset, UnknownName, named_enum,
};

named_enum! {
    /// Where a decision came from.
    Source, "source" {
        Default = "default",
        Request = "request",
        Space = "space",
        Mode = "mode",
        Policy = "policy",
    }
}

named_enum! {
    /// What a space does with an `ask`.
    Autonomy, "autonomy level" {
        ProposeOnly = "proposeOnly",
        ActWithApproval = "actWithApproval",
        ActFreely = "actFreely",
    }
}

/// What a space adds to its runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SpaceTerms {
    pub mode: Mode,
    pub deny: ClassSet,
    pub ask: ClassSet,
    pub autonomy: Autonomy,
}

impl SpaceTerms {
    pub fn check(&self) -> Result<(), TermsError> {
        self.ask
            .without(ClassSet::GATEWAY)
            .iter()
            .next()
            .map_or(Ok(()), |class| Err(TermsError::CannotAsk(class)))
    }
}

/// What one request adds. It can only tighten, or pick presets.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Request {
    pub mode: Option<Mode>,
    pub deny: ClassSet,
    pub presets: Vec<String>,
    /// The space's list and the request's. A `!` takes nothing out of another list.
    pub protect: [Vec<Pattern>; 2],
    pub limits: Limits,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum TermsError {
    #[error(
        "the space is in {space} mode, and a run may only tighten that; {asked} would loosen it. Change it with `pinfold space set-mode`"
    )]
    Loosens { space: Mode, asked: Mode },
    #[error("{0} cannot be \"ask\": only these can wait for an answer: {classes}", classes = ClassSet::GATEWAY)]
    CannotAsk(EffectClass),
    #[error(transparent)]
    Unknown(#[from] UnknownName),
}

/// Everything that is decided before the host is looked at.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Terms {
    pub mode: Mode,
    decisions: [(Decision, Source); EffectClass::ALL.len()],
    /// Denied by name, rather than through the mode. No preset softens these.
    pub(crate) firm: ClassSet,
    pub(crate) presets: BTreeMap<String, Preset>,
    pub(crate) protect: [Vec<Pattern>; 2],
    pub(crate) limits: Limits,
    pub(crate) in_space: bool,
}

impl Terms {
    pub fn settle(
        policy: &Policy,
        space: Option<&SpaceTerms>,
        request: &Request,
    ) -> Result<Self, TermsError> {
        let mode = request
            .mode
            .or(space.map(|space| space.mode))
            .unwrap_or(Mode::DEFAULT);
        if let Some(space) = space.filter(|space| !mode.profile().within(&space.mode.profile())) {
            return Err(TermsError::Loosens {
                space: space.mode,
                asked: mode,
            });
        }
        let autonomy = space.map_or(Autonomy::ActWithApproval, |space| space.autonomy);
        let space_deny = space.map_or(ClassSet::NONE, |space| space.deny);
        let space_ask = space
            .filter(|_| autonomy != Autonomy::ActFreely)
            .map_or(ClassSet::NONE, |space| space.ask);
        let decide = |class| {
            let if_in = |set: ClassSet, decision| {
                if set.contains(class) {
                    decision
                } else {
                    Decision::Allow
                }
            };
            let strictest = [
                (policy.effects.get(class), Source::Policy),
                (if_in(mode.profile().denied, Decision::Deny), Source::Mode),
                (
                    if_in(space_deny, Decision::Deny).max(if_in(space_ask, Decision::Ask)),
                    Source::Space,
                ),
                (if_in(request.deny, Decision::Deny), Source::Request),
            ]
            .into_iter()
            .filter(|(decision, _)| *decision != Decision::Allow)
            .max();
            match strictest {
                Some((Decision::Ask, _)) if autonomy == Autonomy::ProposeOnly => {
                    (Decision::Deny, Source::Space)
                }
                other => other.unwrap_or((Decision::Allow, Source::Default)),
            }
        };
        let by_policy = ClassSet::ALL
            .iter()
            .filter(|class| policy.effects.get(*class) == Decision::Deny)
            .collect();
        let presets = request
            .presets
            .iter()
            .map(|name| Ok((name.clone(), policy.preset(name)?.clone())));
        Ok(Self {
            mode,
            decisions: std::array::from_fn(|index| decide(EffectClass::ALL[index])),
            firm: request.deny.union(space_deny).union(by_policy),
            presets: presets.collect::<Result<_, UnknownName>>()?,
            protect: request.protect.clone(),
            limits: policy.limits.least(request.limits),
            in_space: space.is_some(),
        })
    }

    pub fn decision(&self, class: EffectClass) -> (Decision, Source) {
        self.decisions[class as usize]
    }

    pub fn denies(&self, class: EffectClass) -> bool {
        self.decision(class).0 == Decision::Deny
    }

    pub fn allows(&self, class: EffectClass) -> bool {
        self.decision(class).0 == Decision::Allow
    }

    /// One kind of exception from every picked preset, unless `class` is denied by name.
    pub(crate) fn excepted<'a, T: 'a>(
        &'a self,
        class: EffectClass,
        field: fn(&Preset) -> &Vec<T>,
    ) -> impl Iterator<Item = &'a T> {
        self.presets
            .values()
            .filter(move |_| !self.firm.contains(class))
            .flat_map(field)
    }
}
