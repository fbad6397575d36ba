//! The few requests of `ptrace` that the tracer makes. Libraries' signal types lack the real-time signals.

use rustix::io::Result;

use super::checked;

/// What a call returns to the kernel when a signal interrupts it. The caller never sees these.
pub mod restart {
    /// It fails with `EINTR`, unless the handler has `SA_RESTART`.
    pub const IF_ASKED: i32 = 512;
    pub const ALWAYS: i32 = 513;
    /// It fails with `EINTR` if any handler runs.
    pub const UNLESS_HANDLED: i32 = 514;
}

fn request(request: libc::c_uint, thread: i32, data: usize) -> Result<()> {
    // SAFETY: this is only given requests whose data is a number.
    checked(unsafe { libc::syscall(libc::SYS_ptrace, request, thread, 0usize, data) }).map(drop)
}

/// Its new threads and forks are traced too. A child of `vfork` does no more than start a program.
pub fn seize(thread: i32) -> Result<()> {
    let options = libc::PTRACE_O_TRACEFORK | libc::PTRACE_O_TRACECLONE | libc::PTRACE_O_TRACEEXEC;
    request(libc::PTRACE_SEIZE as _, thread, options as usize)
}

pub fn interrupt(thread: i32) -> Result<()> {
    request(libc::PTRACE_INTERRUPT as _, thread, 0)
}

pub fn resume(thread: i32, signal: i32) -> Result<()> {
    request(libc::PTRACE_CONT as _, thread, signal as usize)
}

/// Leaves a thread stopped by job control, until `SIGCONT`.
pub fn listen(thread: i32) -> Result<()> {
    request(libc::PTRACE_LISTEN as _, thread, 0)
}

pub fn detach(thread: i32, signal: i32) -> Result<()> {
    request(libc::PTRACE_DETACH as _, thread, signal as usize)
}

/// The id that came with an event: a new child's, or the one that a thread had before its `exec`.
pub fn event_thread(thread: i32) -> Result<i32> {
    let mut message: libc::c_ulong = 0;
    // SAFETY: the kernel writes one `unsigned long`.
    checked(unsafe {
        libc::syscall(
            libc::SYS_ptrace,
            libc::PTRACE_GETEVENTMSG,
            thread,
            0usize,
            &raw mut message,
        )
    })?;
    Ok(message as i32)
}

/// The next change in a thread that the calling thread traces, and its wait status.
pub fn next_change() -> Option<(i32, i32)> {
    let mut status = 0;
    // SAFETY: the kernel writes one status.
    let thread = unsafe {
        libc::waitpid(
            -1,
            &mut status,
            libc::WNOHANG | libc::__WALL | libc::__WNOTHREAD,
        )
    };
    (thread > 0).then_some((thread, status))
}

/// Lets `change` replace the error of the call that a signal has interrupted. It gets the call's
/// number, its arguments and the error.
#[cfg(target_arch = "x86_64")]
pub fn change_error(
    thread: i32,
    change: impl FnOnce(i64, [u64; 6], i32) -> Option<i32>,
) -> Result<()> {
    let mut found = std::mem::MaybeUninit::<libc::user_regs_struct>::zeroed();
    // SAFETY: the kernel writes one `user_regs_struct`.
    checked(unsafe {
        libc::syscall(
            libc::SYS_ptrace,
            libc::PTRACE_GETREGS,
            thread,
            0usize,
            found.as_mut_ptr(),
        )
    })?;
    // SAFETY: it holds only integers, and was zeroed.
    let mut found = unsafe { found.assume_init() };
    let (number, args) = (
        found.orig_rax as i64,
        [
            found.rdi, found.rsi, found.rdx, found.r10, found.r8, found.r9,
        ],
    );
    let error = i32::try_from((found.rax as i64).wrapping_neg())
        .ok()
        .filter(|_| number >= 0);
    let Some(error) = error.and_then(|error| change(number, args, error)) else {
        return Ok(());
    };
    found.rax = -i64::from(error) as u64;
    // SAFETY: the kernel reads one `user_regs_struct`.
    checked(unsafe {
        libc::syscall(
            libc::SYS_ptrace,
            libc::PTRACE_SETREGS,
            thread,
            0usize,
            &raw const found,
        )
    })
    .map(drop)
}

/// Other architectures keep the interrupted call's error where no tracer can change it.
#[cfg(not(target_arch = "x86_64"))]
pub fn change_error(_: i32, _: impl FnOnce(i64, [u64; 6], i32) -> Option<i32>) -> Result<()> {
    Ok(())
}
