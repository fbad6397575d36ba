//! Sockets, limits, leases and signals.

use std::os::fd::{AsFd, AsRawFd};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use rustix::io::{Errno, Result};

use super::{checked, errno_of};

type AddressCall =
    unsafe extern "C" fn(libc::c_int, *const libc::sockaddr, libc::socklen_t) -> libc::c_int;

/// Connects to an address of any family, given as the kernel takes it.
pub fn connect_raw(socket: impl AsFd, address: &[u8]) -> Result<()> {
    with_address(libc::connect, socket, address)
}

pub fn bind_raw(socket: impl AsFd, address: &[u8]) -> Result<()> {
    with_address(libc::bind, socket, address)
}

fn with_address(call: AddressCall, socket: impl AsFd, address: &[u8]) -> Result<()> {
    // SAFETY: for both calls the kernel copies `address.len()` bytes, and needs no alignment for that.
    checked(unsafe {
        call(
            socket.as_fd().as_raw_fd(),
            address.as_ptr().cast(),
            address.len() as _,
        )
    })
    .map(drop)
}

/// Another process's limits on a resource.
pub fn hard_and_soft_limit(thread: i32, resource: u32) -> Result<(u64, u64)> {
    let mut limit = libc::rlimit64 {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: the kernel writes one `rlimit64`.
    checked(unsafe {
        libc::syscall(
            libc::SYS_prlimit64,
            thread,
            resource,
            0usize,
            &raw mut limit,
        )
    })?;
    Ok((limit.rlim_max, limit.rlim_cur))
}

/// Whether a file of this user's is open for writing anywhere: the kernel then refuses a lease on it.
pub fn has_writer(reading: impl AsFd) -> bool {
    let lease = |kind: i32| {
        // SAFETY: the call takes no pointer.
        checked(unsafe { libc::fcntl(reading.as_fd().as_raw_fd(), libc::F_SETLEASE, kind) })
    };
    lease(libc::F_RDLCK).and_then(|_| lease(libc::F_UNLCK)) == Err(Errno::AGAIN)
}

/// Makes `FS_IOC_SETFLAGS` or `FS_IOC_FSSETXATTR`.
pub fn set_inode_flags(file: impl AsFd, request: u32, argument: &[u8]) -> Result<()> {
    let mut buffer = [0u8; 64];
    buffer
        .get_mut(..argument.len())
        .ok_or(Errno::INVAL)?
        .copy_from_slice(argument);
    // SAFETY: both requests read less than the buffer holds, and follow no pointer in it.
    checked(unsafe { libc::ioctl(file.as_fd().as_raw_fd(), request as _, buffer.as_mut_ptr()) })
        .map(drop)
}

/// Has `signal` make this thread's blocking call fail with `EINTR`, and do nothing else.
pub fn make_interruptible(signal: Signal) -> Result<()> {
    extern "C" fn ignore(_: libc::c_int) {}
    let action = SigAction::new(
        SigHandler::Handler(ignore),
        SaFlags::empty(),
        SigSet::empty(),
    );
    // SAFETY: the handler does nothing.
    unsafe { sigaction(signal, &action) }.map_err(errno_of)?;
    SigSet::from(signal).thread_unblock().map_err(errno_of)
}
