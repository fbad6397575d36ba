//! Makes a tool's calls for it, on the broker's own copy of the arguments.
//!
//! Where Landlock lets the tool write by itself, or a mount refuses in any case, a call continues
//! instead. Those that Landlock does not govern never continue in a cell with a brokered mount.

pub mod metadata;
pub mod names;
pub mod open;
pub mod rename;

use std::ffi::OsString;
use std::os::fd::AsFd;

use pinfold_policy::change::TEMPORARY;
use rustix::fs::AtFlags;
use rustix::io::{Errno, Result};

use crate::call::Call;
use crate::sys::Answer;

/// Has `make` put a new file under a name that no tool can use, and renames that to `name`.
pub fn replace<T>(
    folder: impl AsFd,
    name: &std::ffi::OsStr,
    make: impl FnOnce(&OsString) -> Result<T>,
) -> Result<T> {
    let temporary = OsString::from(format!(
        ".{}{TEMPORARY}",
        rustix::thread::gettid().as_raw_nonzero()
    ));
    let remove = || rustix::fs::unlinkat(&folder, &temporary, AtFlags::empty());
    // A broker that was killed may have left it.
    _ = remove();
    let made = make(&temporary)
        .and_then(|made| rustix::fs::renameat(&folder, &temporary, &folder, name).map(|()| made));
    made.inspect_err(|_| _ = remove())
}

/// The answer to a call whose path leads nowhere. Where the broker makes changes, the kernel would
/// refuse the call if the path came to exist meanwhile, so this error stands.
fn lost(call: &Call, errno: Errno) -> Result<Answer> {
    if call.posture().seccomp.brokered {
        Err(errno)
    } else {
        Ok(Answer::Continue)
    }
}
