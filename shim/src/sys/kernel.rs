//! Mounts, seccomp, Landlock and the loopback.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use libc::{c_char, syscall};
use rustix::mount::MountAttrFlags;

use super::checked;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    One,
    /// The mount and all beneath it.
    Tree,
}

pub fn set_mount_flags(
    mount: impl AsFd,
    set: MountAttrFlags,
    clear: MountAttrFlags,
    reach: Reach,
) -> io::Result<()> {
    let change = libc::mount_attr {
        attr_set: set.bits().into(),
        attr_clr: clear.bits().into(),
        propagation: 0,
        userns_fd: 0,
    };
    let flags = libc::AT_EMPTY_PATH
        | if reach == Reach::Tree {
            libc::AT_RECURSIVE
        } else {
            0
        };
    let fd = mount.as_fd().as_raw_fd();
    // SAFETY: the kernel only reads the empty path and `change`, whose size is passed with it.
    checked(unsafe {
        syscall(
            libc::SYS_mount_setattr,
            fd,
            c"".as_ptr(),
            flags,
            &raw const change,
            size_of_val(&change),
        )
    })
    .map(drop)
}

/// Returns the listener. Once the supervisor has taken a call, only a fatal signal interrupts it.
pub fn install_filter(program: &[libc::sock_filter]) -> io::Result<OwnedFd> {
    let len = program.len().try_into().map_err(io::Error::other)?;
    let program = libc::sock_fprog {
        len,
        filter: program.as_ptr().cast_mut(),
    };
    let flags =
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    // SAFETY: the kernel copies `len` instructions from the slice and writes nothing.
    let fd = checked(unsafe {
        syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            flags,
            &raw const program,
        )
    })?;
    // SAFETY: the call returned a new descriptor that nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as _) })
}

/// 0 if Landlock is missing or turned off.
pub fn landlock_version() -> u8 {
    const ASK_VERSION: u32 = 1;
    // SAFETY: with this flag the kernel takes no pointer.
    unsafe {
        syscall(
            libc::SYS_landlock_create_ruleset,
            0usize,
            0usize,
            ASK_VERSION,
        )
    }
    .try_into()
    .unwrap_or(0)
}

fn configure(
    socket: &OwnedFd,
    interface: &str,
    request: libc::c_ulong,
    value: libc::__c_anonymous_ifr_ifru,
) -> io::Result<()> {
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name
        .iter_mut()
        .zip(interface.bytes().take(libc::IFNAMSIZ - 1))
        .for_each(|(slot, byte)| *slot = byte as c_char);
    let change = libc::ifreq {
        ifr_name,
        ifr_ifru: value,
    };
    // SAFETY: both callers' requests read one `ifreq`, and only the union's field that they set.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), request as _, &raw const change) }).map(drop)
}

pub fn loopback_up(socket: &OwnedFd) -> io::Result<()> {
    configure(
        socket,
        "lo",
        libc::SIOCSIFFLAGS,
        libc::__c_anonymous_ifr_ifru {
            ifru_flags: libc::IFF_UP as _,
        },
    )
}

pub fn add_loopback_address(socket: &OwnedFd, alias: usize, address: Ipv4Addr) -> io::Result<()> {
    let mut sa_data = [0; 14];
    // As in a `sockaddr_in`, the address follows two bytes of port.
    sa_data[2..6].copy_from_slice(&address.octets().map(|byte| byte as c_char));
    let ifru_addr = libc::sockaddr {
        sa_family: libc::AF_INET as _,
        sa_data,
    };
    configure(
        socket,
        &format!("lo:{alias}"),
        libc::SIOCSIFADDR,
        libc::__c_anonymous_ifr_ifru { ifru_addr },
    )
}
