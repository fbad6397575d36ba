//! Making, waiting for and tagging processes.

use std::convert::Infallible;
use std::ffi::{CStr, CString};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::null;

use libc::{c_char, c_int, c_void, syscall};
use nix::sys::signal::SigSet;
use nix::unistd::Pid;

use super::checked;
use pinfold_protocol::shim::{Exit, TAG_RESOURCE, Tag};
use pinfold_protocol::syscalls::Keys;

#[derive(Clone, Copy)]
pub enum Program<'a> {
    Path(&'a CStr),
    Open(BorrowedFd<'a>),
}

#[derive(Clone, Copy)]
pub enum Group<'a> {
    /// A session of its own, with no terminal.
    Session,
    /// The foreground group of this terminal. The parent must have `SIGTTOU` blocked.
    Foreground(BorrowedFd<'a>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Folder,
    Exec,
    Other,
}

/// A process to start. None of the descriptors may be 0, 1 or 2.
pub struct Exec<'a> {
    pub program: Program<'a>,
    pub argv: &'a [CString],
    pub env: &'a [CString],
    pub stdio: [BorrowedFd<'a>; 3],
    pub cwd: &'a CStr,
    pub umask: u32,
    pub group: Group<'a>,
    pub tag: Option<Tag>,
    /// A Landlock layer to add.
    pub ruleset: Option<BorrowedFd<'a>>,
    pub keys: Keys,
}

impl Exec<'_> {
    /// As `posix_spawn` does it: the child borrows this memory, and this thread waits for its `exec`.
    pub fn spawn(&self) -> Result<Pid, (Step, io::Error)> {
        // The slot in front is for `sh`, should the program be a script with no `#!` line.
        let mut argv: Vec<_> = [null()]
            .into_iter()
            .chain(self.argv.iter().map(|word| word.as_ptr()))
            .chain([null(); 2])
            .collect();
        let env: Vec<_> = self
            .env
            .iter()
            .map(|entry| entry.as_ptr())
            .chain([null()])
            .collect();
        let mut failure = None;

        let mut child = || {
            let Err(error) = self.become_program(&mut argv, &env);
            failure = Some(error);
            127
        };
        // SAFETY: this thread is suspended while the child uses its memory, and `become_program`
        // only makes system calls: it takes no lock and does not allocate.
        let pid = unsafe {
            clone::<{ 32 << 10 }>(libc::CLONE_VM | libc::CLONE_VFORK, self.keys, &mut child)
        };
        let pid = pid.map_err(|error| (Step::Other, error))?;
        failure.map_or(Ok(pid), |failure| {
            _ = nix::sys::wait::waitpid(pid, None);
            Err(failure)
        })
    }

    fn become_program(
        &self,
        argv: &mut [*const c_char],
        env: &[*const c_char],
    ) -> Result<Infallible, (Step, io::Error)> {
        self.prepare().map_err(|error| (Step::Other, error))?;
        rustix::process::chdir(self.cwd).map_err(|error| (Step::Folder, error.into()))?;
        let execute = |path: &CStr, argv: &[*const c_char]| {
            // SAFETY: both lists end in a null pointer, and point at strings that `self` keeps alive.
            unsafe {
                syscall(
                    libc::SYS_execve,
                    path.as_ptr(),
                    argv.as_ptr(),
                    env.as_ptr(),
                    0usize,
                    0usize,
                    self.keys.exec,
                )
            };
            io::Error::last_os_error()
        };
        let error = match self.program {
            Program::Open(fd) => {
                // SAFETY: as for `execute`.
                unsafe {
                    syscall(
                        libc::SYS_execveat,
                        fd.as_raw_fd(),
                        c"".as_ptr(),
                        argv[1..].as_ptr(),
                        env.as_ptr(),
                        libc::AT_EMPTY_PATH,
                    )
                };
                io::Error::last_os_error()
            }
            Program::Path(path) => match execute(path, &argv[1..]) {
                error if error.raw_os_error() == Some(libc::ENOEXEC) => {
                    (argv[0], argv[1]) = (c"sh".as_ptr(), path.as_ptr());
                    execute(c"/bin/sh", argv);
                    error
                }
                error => error,
            },
        };
        Err((Step::Exec, error))
    }

    fn prepare(&self) -> io::Result<()> {
        use rustix::{process, stdio};
        set_tag(self.keys, self.tag)?;
        match self.group {
            Group::Session => _ = process::setsid()?,
            Group::Foreground(terminal) => {
                process::setpgid(None, None)?;
                rustix::termios::tcsetpgrp(terminal, process::getpid())?;
            }
        }
        stdio::dup2_stdin(self.stdio[0])?;
        stdio::dup2_stdout(self.stdio[1])?;
        stdio::dup2_stderr(self.stdio[2])?;
        // SAFETY: the call takes no pointer, and cannot fail.
        unsafe {
            syscall(
                libc::SYS_umask,
                self.umask,
                0usize,
                0usize,
                0usize,
                0usize,
                self.keys.launch,
            )
        };
        if let Some(ruleset) = self.ruleset {
            // SAFETY: the call takes no pointer.
            checked(unsafe { syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) })?;
        }
        Ok(SigSet::empty().thread_set_mask()?)
    }
}

/// Forks process 1 of a new namespace, as a child of this process's parent. Returns its id, or in
/// the child nothing. The process must have one thread.
pub fn fork_namespace() -> io::Result<Option<i32>> {
    let flags = libc::CLONE_NEWPID | libc::CLONE_PARENT | libc::SIGCHLD;
    // SAFETY: with no stack given this is a fork, and no other thread can be holding a lock.
    let pid = checked(unsafe {
        syscall(
            libc::SYS_clone,
            flags as libc::c_ulong,
            0usize,
            0usize,
            0usize,
            0usize,
        )
    })?;
    Ok((pid != 0).then_some(pid as i32))
}

/// Changes what `ps` shows. The name must be no longer than this process's `argv[0]`.
pub fn rename_process(name: &CStr) -> io::Result<()> {
    unsafe extern "C" {
        static program_invocation_name: *mut c_char;
    }
    // SAFETY: libc points this at `argv[0]`, which is writable, and to which no reference is held.
    let old = unsafe {
        std::slice::from_raw_parts_mut(
            program_invocation_name.cast::<u8>(),
            libc::strlen(program_invocation_name),
        )
    };
    old.iter_mut()
        .zip(name.to_bytes().iter().chain(std::iter::repeat(&0)))
        .for_each(|(slot, byte)| *slot = *byte);
    Ok(rustix::thread::set_name(name)?)
}

/// Runs `child` in a copy of the shim, tagged, and exits with what it returns.
pub fn fork(keys: Keys, tag: Option<Tag>, child: &mut dyn FnMut() -> c_int) -> io::Result<Pid> {
    // SAFETY: the child gets its own copy of memory, and the shim has no other thread that could
    // be holding a lock in it.
    unsafe {
        clone::<{ 256 << 10 }>(0, keys, &mut || {
            set_tag(keys, tag).map_or(125, |()| child())
        })
    }
}

/// # Safety
///
/// `child` must be sound in a process made with `flags`, on a stack of `STACK` bytes.
unsafe fn clone<const STACK: usize>(
    flags: c_int,
    keys: Keys,
    mut child: &mut dyn FnMut() -> c_int,
) -> io::Result<Pid> {
    extern "C" fn enter(child: *mut c_void) -> c_int {
        // SAFETY: this is the pointer to `child` that is passed below, and that frame is alive.
        unsafe { (*child.cast::<&mut dyn FnMut() -> c_int>())() }
    }
    let mut stack = Box::<[u128]>::new_uninit_slice(STACK / size_of::<u128>());
    let top = stack.as_mut_ptr_range().end.cast();
    // SAFETY: the stack is aligned and outlives the child's use of it. The key rides in the
    // argument for the parent's thread id, which the kernel ignores under these flags.
    checked(unsafe {
        libc::clone(
            enter,
            top,
            flags | libc::SIGCHLD,
            (&raw mut child).cast(),
            keys.launch,
        )
    })
    .map(Pid::from_raw)
}

fn set_tag(keys: Keys, tag: Option<Tag>) -> io::Result<()> {
    let Some(tag) = tag else { return Ok(()) };
    let limit = libc::rlimit64 {
        rlim_cur: tag,
        rlim_max: tag,
    };
    // SAFETY: the kernel reads `limit` and writes nothing.
    checked(unsafe {
        syscall(
            libc::SYS_prlimit64,
            0,
            TAG_RESOURCE,
            &raw const limit,
            0usize,
            0usize,
            keys.launch,
        )
    })
    .map(drop)
}

pub fn tag_of(pid: Pid) -> Option<Tag> {
    let mut limit = libc::rlimit64 {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: the kernel writes one `rlimit64`.
    let asked = unsafe {
        syscall(
            libc::SYS_prlimit64,
            pid.as_raw(),
            TAG_RESOURCE,
            0usize,
            &raw mut limit,
        )
    };
    (asked == 0).then_some(limit.rlim_max)
}

pub enum Waited {
    Ended(Pid, Exit),
    Stopped(Pid),
    Nothing { no_children: bool },
}

/// Collects one child's news, without blocking.
pub fn wait_any() -> io::Result<Waited> {
    let (mut status, mut usage) = (0, MaybeUninit::<libc::rusage>::zeroed());
    let flags = libc::WNOHANG | libc::WUNTRACED | libc::__WALL;
    // SAFETY: the kernel writes one status and one `rusage`.
    let pid = match checked(unsafe { libc::wait4(-1, &mut status, flags, usage.as_mut_ptr()) }) {
        Ok(0) => return Ok(Waited::Nothing { no_children: false }),
        Err(error) if error.raw_os_error() == Some(libc::ECHILD) => {
            return Ok(Waited::Nothing { no_children: true });
        }
        waited => Pid::from_raw(waited?),
    };
    if libc::WIFSTOPPED(status) {
        return Ok(Waited::Stopped(pid));
    }
    // SAFETY: `rusage` holds only integers, and was zeroed.
    let usage = unsafe { usage.assume_init() };
    let micros = |time: libc::timeval| (time.tv_sec * 1_000_000 + time.tv_usec) as u64;
    let exit = Exit {
        code: libc::WIFEXITED(status).then(|| libc::WEXITSTATUS(status)),
        signal: libc::WIFSIGNALED(status).then(|| libc::WTERMSIG(status)),
        cpu_us: micros(usage.ru_utime) + micros(usage.ru_stime),
        peak_bytes: usage.ru_maxrss as u64 * 1024,
        cell_empty: false,
    };
    Ok(Waited::Ended(pid, exit))
}

/// For a process that uses none of its descriptors from `first` up again.
pub fn close_from(first: u32) -> io::Result<()> {
    // SAFETY: the two callers are the shim before it has opened anything, and a terminal's leader,
    // which exits without dropping or using what it inherited.
    checked(unsafe { syscall(libc::SYS_close_range, first, u32::MAX, 0) }).map(drop)
}

/// Ignored signals would be inherited by tools, and process 1 receives only those that it handles.
pub fn default_signals() {
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: the default action runs no code of ours.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}
