//! The classifier's answer, and how partial answers add up.

use crate::{ClassSet, EffectClass};

/// What a request does.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Verdict {
    /// Every class that the request is or might be. Empty for a read.
    pub classes: ClassSet,
    /// A short phrase for a report. It holds nothing from the request.
    pub operation: &'static str,
    /// The first refs of a push.
    pub refs: Vec<String>,
    pub shape: Shape,
}

/// How well a request was understood.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Known,
    /// An unsafe method of no known shape. Its only class is `vendorSyncWrite`.
    UnknownWrite,
    /// A write of a known family that cannot be parsed or told apart.
    Unreadable,
}

impl Verdict {
    /// Adds another thing that the same request does. The broadest one names the operation.
    pub(super) fn merge(&mut self, other: impl Into<Self>) {
        let other = other.into();
        let weight = |it: &Self| (it.shape != Shape::UnknownWrite, it.classes.iter().count());
        if self.classes.is_empty() {
            (self.operation, self.shape) = (other.operation, other.shape);
        } else if !other.classes.is_empty() {
            if weight(&other) > weight(self) {
                self.operation = other.operation;
            }
            self.shape = match (self.shape, other.shape) {
                (Shape::Unreadable, _) | (_, Shape::Unreadable) => Shape::Unreadable,
                (Shape::UnknownWrite, Shape::UnknownWrite) => Shape::UnknownWrite,
                _ => Shape::Known,
            };
        }
        self.classes = self.classes.union(other.classes);
        self.refs.extend(other.refs);
    }
}

/// A verdict that can stand in a table.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Effect {
    classes: ClassSet,
    operation: &'static str,
    shape: Shape,
}

impl Effect {
    pub const fn known(classes: ClassSet, operation: &'static str) -> Self {
        Self {
            classes,
            operation,
            shape: Shape::Known,
        }
    }

    pub const fn unreadable(classes: ClassSet, operation: &'static str) -> Self {
        Self {
            classes,
            operation,
            shape: Shape::Unreadable,
        }
    }

    pub const fn read(operation: &'static str) -> Self {
        Self::known(ClassSet::NONE, operation)
    }
}

impl From<Effect> for Verdict {
    fn from(
        Effect {
            classes,
            operation,
            shape,
        }: Effect,
    ) -> Self {
        Self {
            classes,
            operation,
            refs: Vec::new(),
            shape,
        }
    }
}

pub(super) const PUSH: ClassSet = ClassSet::of(&[EffectClass::GitPush]);
pub(super) const PR_CREATE: ClassSet = ClassSet::of(&[EffectClass::PrCreate]);
pub(super) const PR_PUBLISH: ClassSet = ClassSet::of(&[EffectClass::PrPublish]);
pub(super) const VENDOR: ClassSet = ClassSet::of(&[EffectClass::VendorSyncWrite]);
pub(super) const INSTALL: ClassSet = ClassSet::of(&[EffectClass::PackageInstall]);
pub(super) const ANY_WRITE: ClassSet = PUSH.union(PR_CREATE).union(PR_PUBLISH).union(VENDOR);

pub(super) const READ: Effect = Effect::read("read");
pub(super) const UNKNOWN_WRITE: Effect = Effect {
    classes: VENDOR,
    operation: "HTTP write",
    shape: Shape::UnknownWrite,
};

pub(super) const WRITE_CONTENTS: Effect = Effect::known(PUSH, "write repository contents");
pub(super) const CHANGE_REF: Effect = Effect::known(PUSH, "change a branch or tag");
pub(super) const OPEN_PR: Effect = Effect::known(PR_CREATE, "open a pull request");
pub(super) const OPEN_PR_AND_BRANCH: Effect =
    Effect::known(PR_CREATE.union(PUSH), "open a pull request on a new branch");
pub(super) const EDIT_PR: Effect = Effect::known(PR_PUBLISH, "review or edit a pull request");
pub(super) const MERGE_PR: Effect = Effect::known(PR_PUBLISH.union(PUSH), "merge a pull request");
pub(super) const UPDATE_PR_BRANCH: Effect =
    Effect::known(PR_PUBLISH.union(PUSH), "update a pull request's branch");
pub(super) const WRITE_ISSUE: Effect = Effect::known(VENDOR, "file or edit an issue");
pub(super) const ISSUE_OR_PR: Effect = Effect::unreadable(
    PR_PUBLISH.union(VENDOR),
    "comment on or edit an issue or pull request",
);
/// Publishing a release makes its tag if there is none.
pub(super) const RELEASE: Effect = Effect::known(PUSH.union(VENDOR), "publish a release");
