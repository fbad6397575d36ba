//! The identity and the capabilities of a cell's own processes.

use anyhow::Result;
use nix::unistd::{self, Gid, Uid};
use pinfold_policy::host::Identity;
use rustix::thread::{self, CapabilitySet as Caps, CapabilitySets};

/// Enough to build a cell. None of them gets past a file's permissions.
const BUILDING: Caps = Caps::SYS_ADMIN
    .union(Caps::NET_ADMIN)
    .union(Caps::NET_BIND_SERVICE)
    .union(Caps::SETPCAP);

/// An overlay keeps its mounter's rights for copying files up. It checks the tool's own first.
const COPYING_UP: Caps = Caps::DAC_OVERRIDE.union(Caps::CHOWN).union(Caps::FOWNER);

fn use_only(wanted: Caps) -> Result<()> {
    let mut sets = thread::capabilities(None)?;
    sets.effective = sets.permitted & wanted;
    Ok(thread::set_capabilities(None, sets)?)
}

pub fn become_caller(user: &Identity) -> Result<()> {
    // A supervisor that is not root serves only its own user, and cannot change groups.
    if Uid::effective().is_root() {
        let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
        let groups: Vec<Gid> = user.groups.iter().copied().map(Gid::from_raw).collect();
        if unistd::getgroups()? != groups {
            unistd::setgroups(&groups)?;
        }
        unistd::setresgid(gid, gid, gid)?;
        thread::set_keep_capabilities(true)?;
        unistd::setresuid(uid, uid, uid)?;
    }
    anyhow::ensure!(
        Uid::current().as_raw() == user.uid,
        "only root can run tools for another user"
    );
    use_only(BUILDING)
}

pub(crate) fn as_overlay_mounter<T>(mount: impl FnOnce() -> T) -> Result<T> {
    use_only(BUILDING | COPYING_UP)?;
    let mounted = mount();
    use_only(BUILDING)?;
    Ok(mounted)
}

/// With the bounding set empty, even a tool with uid 0 gains nothing from `exec`.
pub(crate) fn seal() -> Result<()> {
    // By number, so that capabilities newer than any library's list go too.
    for number in 0..u64::BITS {
        match thread::remove_capability_from_bounding_set(Caps::from_bits_retain(1 << number)) {
            Err(rustix::io::Errno::INVAL) => break,
            dropped => dropped?,
        }
    }
    Ok(thread::set_no_new_privs(true)?)
}

/// Gives up every other capability for good. With none inheritable, none is ambient either.
pub fn keep_only(kept: Caps) -> Result<()> {
    let kept = thread::capabilities(None)?.permitted & kept;
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        inheritable: Caps::empty(),
    };
    Ok(thread::set_capabilities(None, sets)?)
}

/// Leaves a process outside any cell with a user's rights alone.
pub fn become_user(user: &Identity) -> Result<()> {
    become_caller(user)?;
    keep_only(Caps::empty())
}
