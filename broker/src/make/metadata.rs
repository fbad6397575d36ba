//! Changing a file's mode, owner, times and attributes. Landlock governs none of these.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;

use pinfold_policy::change::{Action, Node};
use pinfold_protocol::syscalls::{Attribute, Subject};
use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::{Errno, Result};

use crate::call::Call;
use crate::explain::{self, Need};
use crate::held;
use crate::host::node_of;
use crate::judge::{self, Allowed, Named};
use crate::place::{Found, Last, Place, stat_of};
use crate::sys::{self, Answer};

const LARGEST_XATTR: usize = 64 << 10;
const LONGEST_XATTR_NAME: usize = 255;

/// The new value, copied from the tool.
enum Change {
    Mode(Mode),
    Owner(Option<Uid>, Option<Gid>),
    Times(Timestamps),
    SetXattr(Vec<u8>, Vec<u8>, XattrFlags),
    RemoveXattr(Vec<u8>),
    InodeFlags(u32, Vec<u8>),
}

impl Change {
    fn read(call: &Call, attribute: Attribute, first: usize) -> Result<Self> {
        let (tool, argument) = (&call.tool, |offset: usize| call.argument(first + offset));
        let name = || match tool.string(argument(0)) {
            Ok(name) if (1..=LONGEST_XATTR_NAME).contains(&name.len()) => Ok(name),
            Ok(_) | Err(Errno::NAMETOOLONG) => Err(Errno::RANGE),
            Err(errno) => Err(errno),
        };
        let xattr = |value: u64, size: u64, flags: u32| {
            let flags = Some(flags)
                .filter(|flags| *flags <= 3)
                .map(XattrFlags::from_bits_retain)
                .ok_or(Errno::INVAL)?;
            let (name, size) = (
                name()?,
                Some(size as usize).filter(|size| *size <= LARGEST_XATTR),
            );
            Ok(Self::SetXattr(
                name,
                tool.bytes(value, size.ok_or(Errno::TOOBIG)?)?,
                flags,
            ))
        };
        let id = |offset| Some(argument(offset) as u32).filter(|id| *id != u32::MAX);
        match attribute {
            Attribute::Mode => Ok(Self::Mode(Mode::from_raw_mode(argument(0) as u32 & 0o7777))),
            Attribute::Owner => Ok(Self::Owner(
                id(0).map(Uid::from_raw),
                id(1).map(Gid::from_raw),
            )),
            Attribute::Times(unit) => read_times(call, argument(0), unit).map(Self::Times),
            Attribute::SetXattr => xattr(argument(1), argument(2), argument(3) as u32),
            Attribute::SetXattrArgs => {
                let [value, size_and_flags] = tool.extensible(argument(1), argument(2))?;
                xattr(
                    value,
                    size_and_flags & u64::from(u32::MAX),
                    (size_and_flags >> 32) as u32,
                )
            }
            Attribute::RemoveXattr => name().map(Self::RemoveXattr),
            Attribute::InodeFlags(size) => Ok(Self::InodeFlags(
                call.argument(1) as u32,
                tool.bytes(argument(0), size)?,
            )),
        }
    }

    /// Whether it leaves who may change or run the file, and whether its owner may read it, as it is. Such a change needs no copy.
    fn is_inert(&self, found: Found) -> bool {
        match self {
            Self::Times(_) => true,
            Self::Mode(mode) => {
                (mode.bits() ^ found.mode) & 0o7511 == 0 && mode.bits() & !found.mode & 0o022 == 0
            }
            _ => false,
        }
    }

    /// By the descriptor itself, as the tool's call was.
    fn make_by_descriptor(&self, file: &OwnedFd) -> Result<()> {
        match self {
            Self::Mode(mode) => rustix::fs::fchmod(file, *mode),
            Self::Owner(user, group) => rustix::fs::fchown(file, *user, *group).map_err(as_outside),
            Self::Times(times) => rustix::fs::futimens(file, times),
            Self::SetXattr(name, value, flags) => {
                rustix::fs::fsetxattr(file, OsStr::from_bytes(name), value, *flags)
            }
            Self::RemoveXattr(name) => rustix::fs::fremovexattr(file, OsStr::from_bytes(name)),
            Self::InodeFlags(request, argument) => sys::set_inode_flags(file, *request, argument),
        }
    }

    /// Through the handle's link in `/proc`, which leads to a symbolic link itself and no further.
    fn make_by_handle(&self, call: &Call, handle: &OwnedFd) -> Result<()> {
        let (folder, link) = call.broker.processes.link_to(handle);
        let enter = || rustix::process::fchdir(folder);
        match self {
            Self::Mode(_) if stat_of(handle)?.kind == FileType::Symlink => Err(Errno::OPNOTSUPP),
            Self::Mode(mode) => rustix::fs::chmodat(folder, &link, *mode, AtFlags::empty()),
            Self::Owner(user, group) => {
                rustix::fs::chownat(handle, "", *user, *group, AtFlags::EMPTY_PATH)
                    .map_err(as_outside)
            }
            Self::Times(times) => rustix::fs::utimensat(folder, &link, times, AtFlags::empty()),
            Self::SetXattr(name, value, flags) => enter()
                .and_then(|()| rustix::fs::setxattr(&link, OsStr::from_bytes(name), value, *flags)),
            Self::RemoveXattr(name) => {
                enter().and_then(|()| rustix::fs::removexattr(&link, OsStr::from_bytes(name)))
            }
            Self::InodeFlags(..) => self.make_by_descriptor(&rustix::fs::openat(
                folder,
                &link,
                OFlags::CLOEXEC,
                Mode::empty(),
            )?),
        }
    }
}

/// For `chown`. An ordinary user's cell knows no id but the user's own, and calls any other invalid.
fn as_outside(errno: Errno) -> Errno {
    if errno == Errno::INVAL {
        Errno::PERM
    } else {
        errno
    }
}

fn read_times(call: &Call, address: u64, unit: i64) -> Result<Timestamps> {
    let now = rustix::fs::UTIME_NOW as u64;
    let [access, access_part, change, change_part] = match unit {
        _ if address == 0 => [0, now, 0, now],
        0 => call
            .tool
            .words(address)
            .map(|[access, change]| [access, 0, change, 0])?,
        _ => call.tool.words(address)?,
    };
    let time = |seconds: u64, part: u64| match unit {
        2.. if address != 0 && part >= 1_000_000_000 / unit as u64 => Err(Errno::INVAL),
        2.. if address != 0 => Ok(Timespec {
            tv_sec: seconds as i64,
            tv_nsec: part as i64 * unit,
        }),
        _ => Ok(Timespec {
            tv_sec: seconds as i64,
            tv_nsec: part as i64,
        }),
    };
    Ok(Timestamps {
        last_access: time(access, access_part)?,
        last_modification: time(change, change_part)?,
    })
}

fn locate(call: &Call, subject: Subject) -> Result<Place> {
    let Subject::Path(at, flags) = subject else {
        let file = call.tool.descriptor(call.argument(0) as i32)?;
        return match rustix::fs::fcntl_getfl(&file)? {
            flags if flags.contains(OFlags::PATH) => Err(Errno::BADF),
            // The usual case, as an archive is unpacked. No path matters, so no lock is needed.
            flags if flags.intersects(OFlags::WRONLY | OFlags::RDWR) => Ok(Place::nameless(file)),
            _ => judge::lock(call).and_then(|()| Place::of_open(&call.tool, file)),
        };
    };
    let flags = flags.of(&call.tool.call.args);
    if flags & !(libc::AT_SYMLINK_NOFOLLOW | libc::AT_EMPTY_PATH) != 0 {
        return Err(Errno::INVAL);
    }
    let named = Named::read(call, at)?;
    match named.text.is_empty() && flags & libc::AT_EMPTY_PATH != 0 {
        true => judge::lock(call)
            .and_then(|()| Place::of_open(&call.tool, call.tool.folder(named.from)?)),
        false => Ok(named
            .locate(
                call,
                Last::following(flags & libc::AT_SYMLINK_NOFOLLOW == 0),
            )?
            .0),
    }
}

pub fn alter(call: &Call, subject: Subject, attribute: Attribute, value: usize) -> Result<Answer> {
    if !call.posture().seccomp.brokered {
        _ = locate(call, subject).map(|place| explain::by_mounts(call, &place, Need::Metadata));
        return Ok(Answer::Continue);
    }
    let (change, place) = (
        Change::read(call, attribute, value)?,
        locate(call, subject)?,
    );
    let is_by_descriptor = matches!(subject, Subject::Descriptor);
    if is_by_descriptor && place.is_nameless() {
        return change
            .make_by_descriptor(&place.folder)
            .map(|()| Answer::DONE);
    }
    let handle = place.handle()?;
    let found = stat_of(&handle)?;
    let node = node_of(found.kind);
    let action = if node == Node::Folder {
        Action::WriteFolder
    } else {
        Action::Write
    };
    match judge::change(call, &place, node, action, Need::Metadata)? {
        Allowed::Hold(kind) if !change.is_inert(found) || !held::is_hosts(call, &place.path)? => {
            change.make_by_handle(call, &held::edit(call, &place, kind)?)
        }
        _ if is_by_descriptor => change.make_by_descriptor(&handle),
        _ => change.make_by_handle(call, &handle),
    }
    .map(|()| Answer::DONE)
}
