//! A seccomp listener: trapped calls come out, answers go in.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, Result};

use super::checked;

pub struct Listener(OwnedFd);

#[derive(Debug, Clone, Copy)]
pub struct Trapped {
    id: u64,
    pub thread: i32,
    /// `None` for a call made through another architecture's ABI.
    pub number: Option<libc::c_long>,
    pub args: [u64; 6],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    /// The kernel runs the call, with whatever its arguments point to by then.
    Continue,
    /// The call does not run, and returns this.
    Return(i32),
}

impl Answer {
    pub const DONE: Self = Self::Return(0);
}

const NATIVE: u32 = if cfg!(target_arch = "x86_64") {
    0xc000_003e
} else {
    0xc000_00b7
};

impl Listener {
    pub fn new(fd: OwnedFd) -> Self {
        Self(fd)
    }

    /// Has caller and answerer hand one processor back and forth, which makes a trap five times
    /// cheaper. Before Linux 6.6 it has no effect.
    pub fn set_sync_wake_up(&self, is_on: bool) {
        // SAFETY: this request takes its argument by value.
        unsafe {
            libc::ioctl(
                self.0.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS,
                libc::c_ulong::from(is_on),
            )
        };
    }

    /// # Safety
    ///
    /// `T` must be the type that `request` reads or writes.
    unsafe fn request<T>(&self, request: libc::Ioctl, argument: &mut T) -> Result<i32> {
        // SAFETY: the caller matches the type to the request.
        checked(unsafe { libc::ioctl(self.0.as_raw_fd(), request, std::ptr::from_mut(argument)) })
    }

    fn events(&self) -> PollFlags {
        let mut fds = [PollFd::new(&self.0, PollFlags::IN)];
        _ = poll(&mut fds, Some(&Default::default()));
        fds[0].revents()
    }

    /// Whether a call waits that no thread has taken.
    pub fn has_queue(&self) -> bool {
        self.events().contains(PollFlags::IN)
    }

    /// Waits for a call. `None` once the cell has no process left.
    pub fn receive(&self) -> Result<Option<Trapped>> {
        loop {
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
                Err(Errno::NOENT) if self.events().contains(PollFlags::HUP) => return Ok(None),
                // The call was interrupted before it could be taken.
                Err(Errno::NOENT | Errno::INTR) => continue,
                received => received?,
            };
            let number = (call.data.arch == NATIVE).then_some(call.data.nr.into());
            return Ok(Some(Trapped {
                id: call.id,
                thread: call.pid as i32,
                number,
                args: call.data.args,
            }));
        }
    }

    /// Whether the call still waits. Only a fatal signal ends that.
    pub fn is_waiting(&self, call: &Trapped) -> bool {
        // SAFETY: the request reads a 64-bit id.
        unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut { call.id }) }.is_ok()
    }

    /// Gives the caller a copy of a descriptor, and returns its number. The call waits on, so that the
    /// broker can close its own first: while that is open, the file cannot be run and its locks stay.
    ///
    /// `SECCOMP_ADDFD_FLAG_SEND` would be quicker, but if a stop or a suspend interrupts that request,
    /// the kernel counts the call as answered, and the tool's `open` returns 0.
    pub fn add_descriptor(
        &self,
        call: &Trapped,
        fd: BorrowedFd,
        close_on_exec: bool,
    ) -> Result<i32> {
        let newfd_flags = if close_on_exec {
            libc::O_CLOEXEC as u32
        } else {
            0
        };
        let mut add = libc::seccomp_notif_addfd {
            id: call.id,
            flags: 0,
            srcfd: fd.as_raw_fd() as u32,
            newfd: 0,
            newfd_flags,
        };
        // SAFETY: the request reads a `seccomp_notif_addfd`.
        rustix::io::retry_on_intr(|| unsafe {
            self.request(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut add)
        })
    }

    /// A caller that has died meanwhile needs no answer, so failure is not reported.
    pub fn answer(&self, call: &Trapped, answer: Result<Answer>) {
        let (val, error, flags) = match answer {
            Ok(Answer::Continue) => (0, 0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Ok(Answer::Return(value)) => (value.into(), 0, 0),
            Err(errno) => (0, -errno.raw_os_error(), 0),
        };
        let mut response = libc::seccomp_notif_resp {
            id: call.id,
            val,
            error,
            flags,
        };
        // SAFETY: the request reads a `seccomp_notif_resp`.
        _ = rustix::io::retry_on_intr(|| unsafe {
            self.request(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response)
        });
    }
}
