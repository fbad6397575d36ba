//! Gathers the facts of a change, and asks the policy what is to happen.

use std::path::Path;

use pinfold_policy::change::{Action, Assuming, Decision, Facts, Kind, Node, Status, decide};
use pinfold_policy::host::{Entry, Files};
use pinfold_policy::{EffectClass, Rule};
use rustix::fs::ResolveFlags;
use rustix::io::{Errno, Result};

use crate::call::Call;
use crate::explain::{self, Need};
use crate::locks::Scope;
use crate::place::{Found, Last, Place, Walk};
use crate::{deletion, held, staged};

/// A decision that lets the call go on in some way.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Allowed {
    Make,
    Hold(Kind),
    Defer(Option<Rule>),
}

/// A path that a call names, copied from the tool once.
pub struct Named {
    pub from: i32,
    pub text: Vec<u8>,
    pub limits: ResolveFlags,
}

impl Named {
    pub fn read(call: &Call, at: pinfold_protocol::syscalls::At) -> Result<Self> {
        let from =
            at.0.map_or(libc::AT_FDCWD, |index| call.argument(index) as i32);
        Ok(Self {
            from,
            text: call.tool.string(call.argument(at.1))?,
            limits: ResolveFlags::empty(),
        })
    }

    /// Finds the place. Until the call's locks are released, no tool can make its path untrue.
    pub fn locate(&self, call: &Call, last: Last) -> Result<(Place, Option<Found>)> {
        lock(call)?;
        Walk::new(&call.tool, self.limits).resolve(self.from, &self.text, last)
    }

    /// As [`Self::locate`], for a call that may make the name.
    pub fn locate_new(&self, call: &Call, last: Last) -> Result<(Place, Option<Found>)> {
        let located = self.locate(call, last);
        match &located {
            Ok((place, _))
                if call.rules.is_sign_of_git_dir(&place.path) && !call.locks.is_exclusive() =>
            {
                lock_exclusively(call)?;
                return self.locate(call, last);
            }
            Err(Errno::NOENT) => explain::missing_folder(call, self.from, &self.text),
            _ => {}
        }
        located
    }
}

pub fn lock(call: &Call) -> Result<()> {
    if call.posture().seccomp.brokered {
        call.locks.tree(Scope::Shared)
    } else {
        Ok(())
    }
}

/// What was found before this has to be found again.
pub fn lock_exclusively(call: &Call) -> Result<()> {
    call.locks.release();
    call.locks.tree(Scope::Exclusive)
}

pub fn is_brokered(call: &Call, place: &Place) -> bool {
    call.posture().is_brokered(&place.path)
}

/// Reports the refusal, and returns the call's error.
pub fn refuse(call: &Call, place: &Place, need: Need, rule: Rule) -> Errno {
    let errno = if rule == EffectClass::FileDelete.into() {
        Errno::ACCESS
    } else {
        Errno::ROFS
    };
    explain::refusal(call, place, need, rule).unwrap_or(errno)
}

/// Whether git is putting a commit's files in place. These commands of its only remove or move.
fn is_checkout(call: &Call, path: &Path) -> bool {
    !call.rules.is_beneath_git_dir(path)
        && call
            .tool
            .git_command()
            .is_some_and(|command| !matches!(&command[..], b"clean" | b"rm" | b"mv" | b"worktree"))
}

/// `node` is what is to have the name, or for a removal what has it.
pub fn change(
    call: &Call,
    place: &Place,
    node: Node,
    action: Action,
    need: Need,
) -> Result<Allowed> {
    if place.is_nameless() {
        return Ok(Allowed::Make);
    }
    change_of(call, place, call.status(&place.path, node), action, need)
}

/// As [`change`], for a place whose status is known.
pub fn change_of(
    call: &Call,
    place: &Place,
    status: Status,
    action: Action,
    need: Need,
) -> Result<Allowed> {
    let path = &*place.path;
    let must_stay = matches!(action, Action::Remove | Action::RemoveFolder)
        && deletion::must_stay(call, place, status)?;
    let facts = Facts {
        must_stay,
        // The source of a rename is not put back.
        is_checkout: (status != Status::Ordinary || must_stay)
            && need != Need::Source
            && is_checkout(call, path),
        is_hosts: status == Status::Held(Kind::Lock) && held::is_hosts(call, path)?,
        has_fixed_workspace: call.posture().denies(EffectClass::WorkspaceMutation),
    };
    match decide(status, action, facts) {
        Decision::Refuse(rule) => Err(refuse(call, place, need, rule)),
        Decision::Hold(kind) => Ok(Allowed::Hold(kind)),
        Decision::Defer(rule) => Ok(Allowed::Defer(rule)),
        Decision::Make => {
            if call.rules.is_sign_of_git_dir(path) {
                change_of_sign(call, place, need)?;
            }
            staged::before_change(call, path);
            Ok(Allowed::Make)
        }
    }
}

/// A folder that becomes a git directory brings along what tools put there while it was none.
fn change_of_sign(call: &Call, place: &Place, need: Need) -> Result<()> {
    let (host, sign) = (&call.broker.host, &*place.path);
    let folder = sign.parent().ok_or(Errno::INVAL)?;
    if call.rules.is_git_dir(folder, host) {
        // Should it cease to be one, and then be one again, its config is judged against this.
        return match need {
            Need::Removal | Need::FolderRemoval | Need::Source => {
                held::remember(call, &folder.join("config"))
            }
            _ => Ok(()),
        };
    }
    let after = Assuming {
        files: host,
        path: sign,
        source: Path::new("/"),
    };
    if !matches!(need, Need::New | Need::Any | Need::Replacement)
        || host.entry(sign) != Entry::Absent
        || !call.rules.is_git_dir(folder, &after)
    {
        return Ok(());
    }
    host.walk(folder, |inner, node| {
        let path = folder.join(inner);
        let is_acceptable = match call.rules.status(&path, node, &after) {
            status if node == Node::Folder || inner == "HEAD" || status == call.status(&path, node) => true,
            Status::Held(Kind::Config) => held::adopt_config(call, &path)?,
            _ => false,
        };
        is_acceptable.then_some(()).ok_or_else(|| {
            let advice = format!(
                "With this, git would take the folder for a repository and act on its {}. Make repositories with `git init` or `git clone`.",
                pinfold_policy::OsText::from(inner)
            );
            call.deny(call.posture().denial_with(Rule::ProtectedPath, "create", pinfold_policy::OsText::from(sign), &advice));
            Errno::ROFS
        })
    })
}
