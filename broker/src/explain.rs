//! Says why a change is refused, where it would have worked without Pinfold.
//!
//! Nothing here answers a call or changes a file, so nothing here can permit anything.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use pinfold_policy::Rule;
use rustix::fs::FileType;
use rustix::io::Errno;

use crate::call::Call;
use crate::place::Place;

/// What a call needs of a name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// It is made, and must not exist.
    New,
    /// It is written, or made if it is missing.
    Any,
    Existing,
    Metadata,
    Removal,
    FolderRemoval,
    /// It is given another name.
    Source,
    /// It is replaced, or made if it is missing.
    Replacement,
}

/// Why the call would fail whatever the cell allows.
pub fn obstacle(call: &Call, place: &Place, need: Need) -> Option<Errno> {
    let found = match place.found() {
        Ok(found) => found,
        Err(errno) => return Some(errno),
    };
    // What covers a hidden path has permissions of its own.
    let is_covered = call
        .posture()
        .guards
        .iter()
        .any(|guard| guard.path.holds(&place.path));
    let unless = |is_allowed: bool| (!is_allowed && !is_covered).then_some(Errno::ACCESS);
    let Some(found) = found else {
        return match need {
            Need::New | Need::Any | Need::Replacement => unless(place.may_write_folder()),
            _ => Some(Errno::NOENT),
        };
    };
    match (need, found.kind == FileType::Directory) {
        (Need::New, _) => Some(Errno::EXIST),
        (Need::Any | Need::Existing | Need::Removal, true) => Some(Errno::ISDIR),
        (Need::FolderRemoval, false) => Some(Errno::NOTDIR),
        (_, false) if place.has_slash() => Some(Errno::NOTDIR),
        (Need::FolderRemoval, true) if place.has_entries() => Some(Errno::NOTEMPTY),
        (Need::Any | Need::Existing, false) => unless(place.may_write()),
        (Need::Metadata, _) => unless(found.owner == call.posture().user.uid || place.may_write()),
        _ => unless(place.may_write_folder()),
    }
}

/// Reports a refusal under `rule`. If the call would have failed anyway, it returns that error instead.
pub fn refusal(call: &Call, place: &Place, need: Need, rule: Rule) -> Option<Errno> {
    let obstacle = obstacle(call, place, need);
    if obstacle.is_none() && !is_incidental(call, place, need) {
        let operation = match (call.operation, need) {
            ("open", Need::Any | Need::Existing)
                if place.found().is_ok_and(|found| found.is_some()) =>
            {
                "write"
            }
            ("open", _) => "create",
            (operation, _) => operation,
        };
        call.deny(call.posture().denial_at(rule, operation, &place.path));
    }
    obstacle
}

/// Reports what the cell's mounts will refuse. Says whether they will.
pub fn by_mounts(call: &Call, place: &Place, need: Need) -> bool {
    let rule = call
        .posture()
        .refuses(&place.path)
        .filter(|_| !place.is_nameless());
    rule.inspect(|rule| _ = refusal(call, place, need, *rule))
        .is_some()
}

/// Reports a name that cannot be made because the folder above it is hidden, and so seems to be missing.
pub fn missing_folder(call: &Call, from: i32, text: &[u8]) {
    let start = match from {
        _ if text.starts_with(b"/") => Ok(PathBuf::new()),
        libc::AT_FDCWD => call.tool.link(format_args!("cwd")),
        number => call.tool.link(format_args!("fd/{number}")),
    };
    let Ok(mut path) = start else { return };
    for part in Path::new(OsStr::from_bytes(text)).components() {
        if part == Component::ParentDir {
            _ = path.pop()
        } else {
            path.push(part)
        }
    }
    if call.posture().refuses(&path) == Some(Rule::HiddenPath) {
        let operation = if call.operation == "open" {
            "create"
        } else {
            call.operation
        };
        call.deny(call.posture().denial_at(Rule::HiddenPath, operation, &path));
    }
}

/// Writes that a program tries on the side and does as well without. They are refused like any other.
fn is_incidental(call: &Call, place: &Place, need: Need) -> bool {
    let is_git = |commands: &[&str]| {
        call.tool
            .git_command()
            .is_some_and(|it| commands.iter().any(|name| name.as_bytes() == it))
    };
    place.path.iter().any(|part| part == "__pycache__")
        || [".cargo/.package-cache", ".cargo/.global-cache"].iter().any(|lock| place.path.ends_with(lock))
        || place.name == "index.lock" && is_git(&["diff", "status", "describe"])
        // A debugger falls back to `ptrace`.
        || place.name == "mem" && place.path.starts_with("/proc")
        // git tidies away empty folders as it goes, and does not mind failing.
        || need == Need::FolderRemoval && call.tool.git_command().is_some() && !is_git(&["clean", "worktree"])
}
