//! Judges what a call needs of one name, and reports the denial if Pinfold stands in its way.

use std::path::Path;

use anyhow::Result;
use pinfold_policy::{Change, Rule};
use rustix::fs::FileType;
use rustix::io::Errno;

use super::Warden;
use super::locks::LOCKED;
use super::paths::{Lost, Place};
use super::tool::Tool;

/// How a call on one name would fare.
pub(super) enum Outlook {
    Open(Place),
    /// The kernel will refuse it, and that has been reported.
    Refused,
    /// The warden refuses it, as the kernel might not.
    Stopped(Errno),
    /// It fails with this, whatever the cell allows.
    Fails(Errno),
    /// The warden cannot tell, and leaves it to the kernel.
    Unknown(Errno),
}

impl Outlook {
    /// For a call that the warden makes itself.
    pub fn place(self) -> Result<Place, Errno> {
        match self {
            Self::Open(place) => Ok(place),
            Self::Refused => Err(Errno::ROFS),
            Self::Stopped(errno) | Self::Fails(errno) | Self::Unknown(errno) => Err(errno),
        }
    }
}

/// What a call needs of a name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Need {
    /// It is made, and must not exist.
    New,
    /// It is written, or made if it is missing.
    Any,
    Existing,
    Metadata,
    Removal,
    /// It is replaced, or made if it is missing.
    Replacement,
}

impl Warden {
    /// The rule behind the mount that refuses a change.
    pub(super) fn rule_for(&self, path: &Path, change: Change) -> Option<Rule> {
        self.posture
            .refuses(path, change)
            .or_else(|| self.sentry.guarded(path))
    }

    /// The rule that keeps a file as it is, or the file that it is the lock of.
    pub(super) fn guard_of(&self, path: &Path) -> Option<Rule> {
        self.rule_for(path, Change::Write)
            .or_else(|| Some(self.locked_by(path)?.1))
    }

    /// Blames Pinfold only for what would have worked without it.
    pub(super) fn outlook(
        &mut self,
        tool: &Tool,
        operation: &str,
        place: Result<Place, Lost>,
        need: Need,
    ) -> Result<Outlook> {
        let place = match place {
            Ok(place) => place,
            Err(Lost {
                errno,
                heading: None,
            }) => return Ok(Outlook::Unknown(errno)),
            Err(Lost {
                errno,
                heading: Some(path),
            }) => {
                if matches!(need, Need::New | Need::Any)
                    && self.posture.refuses(&path, Change::Write) == Some(Rule::HiddenPath)
                {
                    self.deny(
                        tool,
                        self.posture.denial_at(Rule::HiddenPath, operation, &path),
                    );
                }
                return Ok(Outlook::Fails(errno));
            }
        };
        let is_watched = self.is_watched(&place.path);
        if is_watched {
            self.look()?;
        }
        let exists = place.found.is_some();
        match (need, place.kind()) {
            (Need::New, Some(_)) => return Ok(Outlook::Fails(Errno::EXIST)),
            (Need::Existing | Need::Metadata | Need::Removal, None) => {
                // The host may be about to make it, as git does a lock.
                let is_guarded = self.is_on_writable_mount(&place.path)
                    && (is_watched || self.guard_of(&place.path).is_some());
                return Ok(if is_guarded {
                    Outlook::Stopped
                } else {
                    Outlook::Fails
                }(Errno::NOENT));
            }
            (
                Need::Any | Need::Existing,
                Some(FileType::CharacterDevice | FileType::Directory | FileType::Socket),
            ) => return Ok(Outlook::Open(place)),
            _ => {}
        }
        let change = if exists && matches!(need, Need::Removal | Need::Replacement) {
            Change::Remove
        } else {
            Change::Write
        };
        let by_mount = self.rule_for(&place.path, change);
        let by_warden = || {
            let kept = || {
                self.posture
                    .keeps(&place.path)
                    .filter(|_| need == Need::Removal)
            };
            self.posture
                .fences(&place.path)
                .or_else(kept)
                .or_else(|| self.foreign_lock(&place))
        };
        let Some(rule) = by_mount.or_else(by_warden) else {
            return Ok(Outlook::Open(place));
        };

        let is_masked =
            place.found.is_some_and(|stat| stat.id.0 == self.scratch) || rule == Rule::HiddenPath;
        let is_owner = place
            .found
            .is_some_and(|stat| stat.owner == self.posture.user.uid);
        let would_work = match need {
            Need::Metadata => is_owner || place.may_write(),
            Need::Any | Need::Existing if exists => place.may_write(),
            _ => place.may_write_folder(),
        };
        if (is_masked || would_work) && !is_incidental(tool, &place) {
            let denial = match self.foreign_lock(&place) {
                Some(_) => self
                    .posture
                    .denial_with(rule, operation, place.path.display(), LOCKED),
                None => self.posture.denial_at(rule, operation, &place.path),
            };
            self.deny(tool, denial);
        }
        // In a writable worktree the host may be detaching the guard in this very moment.
        let is_certain = by_mount.is_some() && !self.is_watching();
        Ok(if is_certain {
            Outlook::Refused
        } else {
            Outlook::Stopped(Errno::ROFS)
        })
    }
}

/// Writes that a program tries on the side and does as well without. They are refused like any other.
fn is_incidental(tool: &Tool, place: &Place) -> bool {
    let refreshes_index = || {
        let arguments = tool.arguments();
        let mut words = arguments.iter().skip(1).map(Vec::as_slice);
        while let Some(word) = words.next() {
            match word {
                b"-C" | b"-c" | b"--git-dir" | b"--work-tree" => _ = words.next(),
                [b'-', ..] => {}
                command => return matches!(command, b"diff" | b"status" | b"describe"),
            }
        }
        false
    };
    place.path.iter().any(|part| part == "__pycache__")
        || [".cargo/.package-cache", ".cargo/.global-cache"]
            .iter()
            .any(|lock| place.path.ends_with(lock))
        || (place.name == "index.lock" && refreshes_index())
}
