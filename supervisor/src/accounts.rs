//! Who a caller is, and acting with a caller's rights.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{self, Group, User};
use parking_lot::Mutex;
use pinfold_policy::host::Identity;
use rustix::process::{Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::sys;

#[derive(Debug)]
pub struct Account {
    pub name: String,
    pub home: PathBuf,
}

/// An entry that is not in `/etc`, such as one from a directory service.
fn getent(database: &str, key: &str) -> Option<Vec<String>> {
    let output = Command::new("/usr/bin/getent")
        .env_clear()
        .args(["--", database, key])
        .output()
        .ok()?;
    let fields: Vec<String> = String::from_utf8(output.stdout)
        .ok()?
        .trim_end()
        .split(':')
        .map(String::from)
        .collect();
    (fields.len() >= 4).then_some(fields)
}

pub fn account(uid: u32) -> Option<Arc<Account>> {
    type Known = HashMap<u32, (Instant, Option<Arc<Account>>)>;
    static KNOWN: LazyLock<Mutex<Known>> = LazyLock::new(Mutex::default);
    if let Some((_, account)) = KNOWN
        .lock()
        .get(&uid)
        .filter(|(since, _)| since.elapsed() < Duration::from_secs(60))
    {
        return account.clone();
    }
    sys::use_built_in_name_services();
    let account = match User::from_uid(uid.into()) {
        Ok(Some(user)) => Some(Account {
            name: user.name,
            home: user.dir,
        }),
        _ => getent("passwd", &uid.to_string()).and_then(|fields| {
            Some(Account {
                home: fields.get(5)?.into(),
                name: fields[0].clone(),
            })
        }),
    };
    let account = account.map(Arc::new);
    KNOWN.lock().insert(uid, (Instant::now(), account.clone()));
    account
}

/// A user's name, or the uid if there is none.
pub fn user_name(uid: u32) -> String {
    account(uid).map_or_else(|| uid.to_string(), |account| account.name.clone())
}

/// Takes a name or a number.
pub fn uid_of(user: &str) -> Option<u32> {
    sys::use_built_in_name_services();
    let local = || Some(User::from_name(user).ok()??.uid.as_raw());
    user.parse()
        .ok()
        .or_else(local)
        .or_else(|| getent("passwd", user)?[2].parse().ok())
}

pub fn gid_of(group: &str) -> Option<u32> {
    sys::use_built_in_name_services();
    let local = || Some(Group::from_name(group).ok()??.gid.as_raw());
    group
        .parse()
        .ok()
        .or_else(local)
        .or_else(|| getent("group", group)?[2].parse().ok())
}

pub fn is_root() -> bool {
    rustix::process::getuid().is_root()
}

pub fn own_identity() -> io::Result<Identity> {
    let groups = unistd::getgroups()?
        .into_iter()
        .map(unistd::Gid::as_raw)
        .collect();
    Ok(Identity {
        uid: unistd::geteuid().as_raw(),
        gid: unistd::getegid().as_raw(),
        groups,
    })
}

/// The identity and process id that the kernel recorded when the peer connected.
pub fn peer(socket: impl AsFd) -> io::Result<(Identity, i32)> {
    let peer = nix::sys::socket::getsockopt(&socket, nix::sys::socket::sockopt::PeerCredentials)?;
    Ok((
        Identity {
            uid: peer.uid(),
            gid: peer.gid(),
            groups: sys::peer_groups(&socket)?,
        },
        peer.pid(),
    ))
}

/// Gives a supervisor that is not root the capabilities to build cells, over its own user alone.
/// The process must still have one thread.
pub fn enter_user_namespace(user: &Identity) -> Result<()> {
    let enter = || -> io::Result<()> {
        unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS)?;
        std::fs::write("/proc/self/setgroups", "deny")?;
        std::fs::write("/proc/self/uid_map", format!("{0} {0} 1", user.uid))?;
        std::fs::write("/proc/self/gid_map", format!("{0} {0} 1", user.gid))
    };
    enter().context("this host does not let your user make a user namespace; use the system daemon, or see `pinfold doctor`")
}

/// Lets this thread's capabilities survive the `exec` of a cell's builder, which only root's do unasked.
pub fn pass_on_capabilities() -> io::Result<()> {
    use CapabilitySet as Caps;
    let sets = thread::capabilities(None)?;
    let needed = Caps::SYS_ADMIN
        | Caps::NET_ADMIN
        | Caps::NET_BIND_SERVICE
        | Caps::SETPCAP
        | Caps::DAC_OVERRIDE
        | Caps::CHOWN
        | Caps::FOWNER
        | Caps::SYS_PTRACE;
    thread::set_capabilities(
        None,
        CapabilitySets {
            inheritable: needed,
            ..sets
        },
    )?;
    Ok(needed
        .iter()
        .try_for_each(|capability| thread::configure_capability_in_ambient_set(capability, true))?)
}

/// Sets this thread's effective capabilities. The others stay, to be raised again.
pub fn use_capabilities(wanted: CapabilitySet) -> io::Result<()> {
    let sets = thread::capabilities(None)?;
    Ok(thread::set_capabilities(
        None,
        CapabilitySets {
            effective: sets.permitted & wanted,
            ..sets
        },
    )?)
}

/// Gives this thread alone a user's rights over files. The real and saved ids stay root's, so the
/// user cannot signal it.
pub fn assume(user: &Identity, capabilities: CapabilitySet) -> io::Result<()> {
    if is_root() {
        thread::set_thread_res_uid(None, Uid::ROOT, None)?;
        use_capabilities(CapabilitySet::all())?;
        // The root of a user namespace may not be allowed to set groups at all.
        let groups: Vec<Gid> = user.groups.iter().copied().map(Gid::from_raw).collect();
        if rustix::process::getgroups()? != groups {
            thread::set_thread_groups(&groups)?;
        }
        thread::set_thread_res_gid(None, Gid::from_raw(user.gid), None)?;
        thread::set_thread_res_uid(None, Uid::from_raw(user.uid), None)?;
    }
    use_capabilities(capabilities)
}

pub fn as_user<T>(user: &Identity, work: impl FnOnce() -> T) -> io::Result<T> {
    let own = own_identity()?;
    let done = assume(user, CapabilitySet::empty()).map(|()| work());
    assume(&own, CapabilitySet::all())
        .expect("the supervisor can always take its own identity back");
    done
}
