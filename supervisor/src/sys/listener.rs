//! A seccomp listener: trapped calls come out, answers go in.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use pinfold_shim::sys::checked;
use rustix::io::Errno;

pub struct Listener(OwnedFd);

#[derive(Debug, Clone, Copy)]
pub struct Trapped {
    id: u64,
    pub thread: i32,
    /// `None` for a call made through another architecture's ABI.
    pub number: Option<libc::c_long>,
    pub args: [u64; 6],
}

#[derive(Debug)]
pub enum Answer {
    /// The kernel runs the call, with whatever its arguments point to by then.
    Continue,
    /// The call does not run, and returns this.
    Return(Result<(), Errno>),
    /// The call does not run, and returns a copy of this descriptor.
    Descriptor { fd: OwnedFd, close_on_exec: bool },
}

const NATIVE: u32 = if cfg!(target_arch = "x86_64") {
    0xc000_003e
} else {
    0xc000_00b7
};

impl Listener {
    pub fn new(fd: OwnedFd) -> Self {
        const SYNC_WAKE_UP: libc::c_ulong = 1;
        // Hands the CPU straight over, which makes a trap five times cheaper. Before Linux 6.6 it fails.
        // SAFETY: this request takes its argument by value.
        unsafe {
            libc::ioctl(
                fd.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS,
                SYNC_WAKE_UP,
            )
        };
        Self(fd)
    }

    /// # Safety
    ///
    /// `T` must be the type that `request` reads or writes.
    unsafe fn request<T>(&self, request: libc::Ioctl, argument: &mut T) -> io::Result<()> {
        // SAFETY: the caller matches the type to the request.
        checked(unsafe { libc::ioctl(self.0.as_raw_fd(), request, std::ptr::from_mut(argument)) })
            .map(drop)
    }

    /// `None` if the call was interrupted before it could be taken.
    pub fn receive(&self) -> io::Result<Option<Trapped>> {
        let data = libc::seccomp_data {
            nr: 0,
            arch: 0,
            instruction_pointer: 0,
            args: [0; 6],
        };
        let mut call = libc::seccomp_notif {
            id: 0,
            pid: 0,
            flags: 0,
            data,
        };
        // SAFETY: the request fills a `seccomp_notif`.
        match unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) } {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EINTR)) => {
                return Ok(None);
            }
            received => received?,
        }
        let number = (call.data.arch == NATIVE).then_some(call.data.nr.into());
        Ok(Some(Trapped {
            id: call.id,
            thread: call.pid as i32,
            number,
            args: call.data.args,
        }))
    }

    /// Whether the call still waits, so that what was read under its thread's id was that thread's.
    pub fn is_waiting(&self, call: &Trapped) -> bool {
        // SAFETY: the request reads a 64-bit id.
        unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut { call.id }) }.is_ok()
    }

    /// A caller that has died meanwhile needs no answer, so failure is not reported.
    pub fn answer(&self, call: &Trapped, answer: Answer) {
        let (error, flags) = match answer {
            Answer::Continue => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Answer::Return(result) => (result.map_or_else(Errno::raw_os_error, |()| 0), 0),
            Answer::Descriptor { fd, close_on_exec } => {
                let mut add = libc::seccomp_notif_addfd {
                    id: call.id,
                    flags: libc::SECCOMP_ADDFD_FLAG_SEND as u32,
                    srcfd: fd.as_raw_fd() as u32,
                    newfd: 0,
                    newfd_flags: if close_on_exec {
                        libc::O_CLOEXEC as u32
                    } else {
                        0
                    },
                };
                // SAFETY: the request reads a `seccomp_notif_addfd`.
                match unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut add) } {
                    Ok(()) => return,
                    Err(error) => (error.raw_os_error().unwrap_or(libc::EIO), 0),
                }
            }
        };
        let mut response = libc::seccomp_notif_resp {
            id: call.id,
            val: 0,
            error: -error,
            flags,
        };
        // SAFETY: the request reads a `seccomp_notif_resp`.
        _ = unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response) };
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
