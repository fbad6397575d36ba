//! Looking into the thread whose call is trapped.

use std::cell::{Cell, RefCell};
use std::ffi::OsString;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{IoSliceMut, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use parking_lot::Mutex;
use pinfold_policy::OsText;
use pinfold_protocol::shim::{TAG_RESOURCE, Tag};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Dir, Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};

use crate::sys::{self, Trapped, errno_of};

const PAGE: usize = 4096;
const START: usize = 48;
/// Threads that a worker remembers.
const MOST_CACHED: usize = 8;
const PIDFD_THREAD: PidfdFlags = PidfdFlags::from_bits_retain(libc::O_EXCL as u32);
pub const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// The host's `/proc`, where threads have the ids that the listener gives.
pub struct Processes {
    pub proc: OwnedFd,
    own_descriptors: OwnedFd,
    umask_calls: AtomicU64,
    /// The `umask` calls that were let continue, and may not have taken effect yet.
    new_umasks: Mutex<Vec<(i32, Mode)>>,
    /// Hashes of threads, each with the last file that it made. Threads share a slot.
    last_made: [AtomicU64; 64],
    hasher: RandomState,
}

/// A thread's `status` file. It is empty if the thread is gone.
pub struct Status(String);

impl Status {
    /// The last word of a line. Of an id, that is the one that the cell knows.
    fn word(&self, label: &str) -> Option<&str> {
        self.0
            .lines()
            .find_map(|line| line.strip_prefix(label))?
            .split_whitespace()
            .next_back()
    }

    pub fn number(&self, label: &str) -> Option<i32> {
        self.word(label)?.parse().ok()
    }

    pub fn mask(&self, label: &str) -> u64 {
        self.word(label)
            .and_then(|word| u64::from_str_radix(word, 16).ok())
            .unwrap_or(0)
    }

    fn umask(&self) -> Option<Mode> {
        u32::from_str_radix(self.word("Umask:")?, 8)
            .ok()
            .map(Mode::from_raw_mode)
    }
}

impl Processes {
    pub fn new(proc: OwnedFd) -> Result<Self> {
        let own_descriptors = rustix::fs::openat(&proc, "self/fd", HANDLE, Mode::empty())?;
        Ok(Self {
            proc,
            own_descriptors,
            umask_calls: 0.into(),
            new_umasks: Mutex::default(),
            last_made: [const { AtomicU64::new(0) }; _],
            hasher: RandomState::new(),
        })
    }

    /// A folder, and the name in it of a link to what `fd` holds.
    pub fn link_to(&self, fd: impl AsFd) -> (BorrowedFd<'_>, String) {
        (
            self.own_descriptors.as_fd(),
            fd.as_fd().as_raw_fd().to_string(),
        )
    }

    fn read(&self, thread: i32, name: &str) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(PAGE);
        if let Ok(file) = rustix::fs::openat(
            &self.proc,
            format!("{thread}/{name}"),
            OFlags::CLOEXEC,
            Mode::empty(),
        ) {
            _ = File::from(file)
                .take(16 * PAGE as u64)
                .read_to_end(&mut bytes);
        }
        bytes
    }

    pub fn status(&self, thread: i32) -> Status {
        Status(String::from_utf8_lossy(&self.read(thread, "status")).into_owned())
    }

    pub fn threads(&self, of: i32) -> Vec<i32> {
        let folder = rustix::fs::openat(
            &self.proc,
            format!("{of}/task"),
            OFlags::CLOEXEC,
            Mode::empty(),
        );
        let entries = folder
            .and_then(Dir::new)
            .into_iter()
            .flatten()
            .map_while(Result::ok);
        entries
            .filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok())
            .collect()
    }

    /// For `umask`.
    pub fn on_umask(&self, call: &Trapped) {
        let mut new = self.new_umasks.lock();
        new.retain(|(thread, _)| *thread != call.thread && is_alive(*thread));
        new.push((
            call.thread,
            Mode::from_raw_mode(call.args[0] as u32 & 0o777),
        ));
        self.umask_calls.fetch_add(1, SeqCst);
    }

    /// Whether every `umask` call so far has taken effect. That of the thread that is trapped again has.
    fn are_umasks_settled(&self, trapped: i32) -> bool {
        let mut new = self.new_umasks.lock();
        new.retain(|(thread, mask)| {
            *thread != trapped && self.status(*thread).umask().is_some_and(|now| now != *mask)
        });
        new.is_empty()
    }
}

pub fn is_alive(thread: i32) -> bool {
    sys::hard_and_soft_limit(thread, TAG_RESOURCE).is_ok()
}

/// Whose doing something is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Origin {
    pub tag: Option<Tag>,
    pub thread: i32,
}

impl Origin {
    pub fn is_gone(self) -> bool {
        !is_alive(self.thread)
    }
}

#[derive(Debug, Clone, Copy)]
pub enum Ended {
    Run(Tag),
    Cell,
}

impl Ended {
    /// What an earlier run's background process left is settled with the next run that ends after it.
    pub fn covers(self, origin: Origin) -> bool {
        match self {
            Self::Run(tag) => origin.tag == Some(tag) || origin.tag < Some(tag) && origin.is_gone(),
            Self::Cell => true,
        }
    }
}

struct Known {
    thread: i32,
    handle: OwnedFd,
    /// With the count of `umask` calls when it was read.
    umask: Option<(u64, Mode)>,
}

/// What a worker remembers between calls.
#[derive(Default)]
pub struct Cache {
    threads: RefCell<Vec<Known>>,
    own_umask: Cell<Option<Mode>>,
}

pub struct Tool<'a> {
    pub processes: &'a Processes,
    cache: &'a Cache,
    pub call: Trapped,
}

impl<'a> Tool<'a> {
    pub fn new(processes: &'a Processes, cache: &'a Cache, call: Trapped) -> Self {
        Self {
            processes,
            cache,
            call,
        }
    }

    /// Fills as much of `buffer` as the tool has mapped.
    pub fn memory(&self, address: u64, buffer: &mut [u8]) -> Result<usize> {
        self.gather(
            &[RemoteIoVec {
                base: address as usize,
                len: buffer.len(),
            }],
            buffer,
        )
    }

    fn gather(&self, remote: &[RemoteIoVec], buffer: &mut [u8]) -> Result<usize> {
        process_vm_readv(
            nix::unistd::Pid::from_raw(self.call.thread),
            &mut [IoSliceMut::new(buffer)],
            remote,
        )
        .map_err(errno_of)
    }

    pub fn bytes(&self, address: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        (self.memory(address, &mut bytes)? == length)
            .then_some(bytes)
            .ok_or(Errno::FAULT)
    }

    pub fn words<const N: usize>(&self, address: u64) -> Result<[u64; N]> {
        let bytes = self.bytes(address, 8 * N)?;
        Ok(std::array::from_fn(|index| {
            u64::from_ne_bytes(bytes.as_chunks().0[index])
        }))
    }

    /// The words of a structure that later kernels may extend, as the kernel reads one.
    pub fn extensible<const N: usize>(&self, address: u64, size: u64) -> Result<[u64; N]> {
        let more = (size as usize).checked_sub(8 * N).ok_or(Errno::INVAL)?;
        if size > PAGE as u64
            || self
                .bytes(address.wrapping_add(8 * N as u64), more)?
                .iter()
                .any(|byte| *byte != 0)
        {
            return Err(Errno::TOOBIG);
        }
        self.words(address)
    }

    /// What lies at each address, in one call. It ends early at one that is not wholly mapped.
    pub fn starts(&self, addresses: &[u64]) -> Vec<[u8; START]> {
        let mut starts = vec![[0; START]; addresses.len()];
        let remote = addresses.iter().map(|at| RemoteIoVec {
            base: *at as usize,
            len: START,
        });
        let read = self.gather(&remote.collect::<Vec<_>>(), starts.as_flattened_mut());
        starts.truncate(read.unwrap_or(0) / START);
        starts
    }

    /// A C string that is no longer than a path can be.
    pub fn string(&self, address: u64) -> Result<Vec<u8>> {
        let (text, is_whole) = self.start_of_string(address)?;
        is_whole.then_some(text).ok_or(Errno::NAMETOOLONG)
    }

    /// Up to that length of any C string, and whether that is all of it.
    pub fn start_of_string(&self, address: u64) -> Result<(Vec<u8>, bool)> {
        let mut text = Vec::new();
        while text.len() < PAGE {
            let (start, at) = (text.len(), address.wrapping_add(text.len() as u64));
            // Most paths are short, and the next page may not be mapped.
            text.resize(
                start
                    + (PAGE - at as usize % PAGE).min(if start == 0 { 256 } else { PAGE - start }),
                0,
            );
            self.memory(at, &mut text[start..])?;
            if let Some(end) = text[start..].iter().position(|byte| *byte == 0) {
                text.truncate(start + end);
                return Ok((text, true));
            }
        }
        Ok((text, false))
    }

    /// Where one of the thread's links in `/proc` leads, in the cell's terms.
    pub fn link(&self, name: std::fmt::Arguments) -> Result<PathBuf> {
        let target = rustix::fs::readlinkat(
            &self.processes.proc,
            format!("{}/{name}", self.call.thread),
            Vec::new(),
        )?;
        Ok(OsString::from_vec(target.into_bytes()).into())
    }

    pub fn program(&self) -> OsText {
        self.link(format_args!("exe")).unwrap_or_default().into()
    }

    /// The command that the thread runs, if it is git's.
    pub fn git_command(&self) -> Option<Vec<u8>> {
        self.program().ends_with("git").then_some(())?;
        let arguments = self.processes.read(self.call.thread, "cmdline");
        pinfold_policy::git::subcommand(arguments.split(|byte| *byte == 0)).map(Vec::from)
    }

    fn slot_and_hash(&self, path: &Path) -> (&AtomicU64, u64) {
        let (
            Processes {
                last_made, hasher, ..
            },
            thread,
        ) = (self.processes, self.call.thread);
        (
            &last_made[thread as usize % last_made.len()],
            hasher.hash_one((thread, path.as_os_str())),
        )
    }

    pub fn note_made(&self, path: &Path) {
        let (slot, hash) = self.slot_and_hash(path);
        slot.store(hash, SeqCst);
    }

    /// Whether the last file that the thread made is this one, as when it saves through a temporary file.
    pub fn has_just_made(&self, path: &Path) -> bool {
        let (slot, hash) = self.slot_and_hash(path);
        slot.load(SeqCst) == hash
    }

    /// The run that the thread belongs to.
    pub fn tag(&self) -> Option<Tag> {
        Some(
            sys::hard_and_soft_limit(self.call.thread, TAG_RESOURCE)
                .ok()?
                .0,
        )
    }

    pub fn origin(&self) -> Origin {
        Origin {
            tag: self.tag(),
            thread: self.call.thread,
        }
    }

    pub fn status(&self) -> Status {
        self.processes.status(self.call.thread)
    }

    pub fn has_signal(&self) -> bool {
        let status = self.status();
        (status.mask("SigPnd:") | status.mask("ShdPnd:")) & !status.mask("SigBlk:") != 0
    }

    /// From the parent up, as far as the shim.
    pub fn ancestors(&self, shim: i32) -> impl Iterator<Item = i32> {
        let parent = move |of: &i32| {
            self.processes
                .status(*of)
                .number("PPid:")
                .filter(|pid| *pid != shim && *pid > 1)
        };
        std::iter::successors(parent(&self.call.thread), parent).take(32)
    }

    /// Does `work` with what is remembered of the thread. That may be of a dead one with the same
    /// id, which `work` must answer with `ESRCH`.
    fn with_known<T>(&self, work: impl Fn(&mut Known) -> Result<T>) -> Result<T> {
        let (thread, mut threads) = (self.call.thread, self.cache.threads.borrow_mut());
        if let Some(index) = threads.iter().position(|known| known.thread == thread) {
            match work(&mut threads[index]) {
                Err(Errno::SRCH) => threads.remove(index),
                done => return done,
            };
        }
        let open = |id: i32, flags| {
            rustix::process::pidfd_open(Pid::from_raw(id).ok_or(Errno::SRCH)?, flags)
        };
        // Before Linux 6.9 only a process has a handle, and that outlives its other threads.
        let Ok(handle) = open(thread, PIDFD_THREAD).or_else(|_| open(thread, PidfdFlags::empty()))
        else {
            let handle = open(
                self.status().number("Tgid:").ok_or(Errno::SRCH)?,
                PidfdFlags::empty(),
            )?;
            return work(&mut Known {
                thread,
                handle,
                umask: None,
            });
        };
        threads.truncate(MOST_CACHED - 1);
        threads.insert(
            0,
            Known {
                thread,
                handle,
                umask: None,
            },
        );
        work(&mut threads[0])
    }

    /// Gives the calling thread the tool's umask, and returns that.
    pub fn take_umask(&self) -> Result<Mode> {
        let calls = self.processes.umask_calls.load(SeqCst);
        let mask = self.with_known(|known| match known.umask {
            Some((then, mask)) if then == calls => {
                let has_ended = poll(
                    &mut [PollFd::new(&known.handle, PollFlags::IN)],
                    Some(&Default::default()),
                )? > 0;
                if has_ended {
                    Err(Errno::SRCH)
                } else {
                    Ok(mask)
                }
            }
            _ => {
                let is_settled = self.processes.are_umasks_settled(self.call.thread);
                let mask = self.status().umask().ok_or(Errno::SRCH)?;
                known.umask = is_settled.then_some((calls, mask));
                Ok(mask)
            }
        })?;
        if self.cache.own_umask.replace(Some(mask)) != Some(mask) {
            rustix::process::umask(mask);
        }
        Ok(mask)
    }

    /// A copy of one of the tool's descriptors.
    pub fn descriptor(&self, number: i32) -> Result<OwnedFd> {
        self.with_known(|known| {
            rustix::process::pidfd_getfd(&known.handle, number, PidfdGetfdFlags::empty())
        })
    }

    /// What a relative path starts from.
    pub fn folder(&self, number: i32) -> Result<OwnedFd> {
        match number {
            libc::AT_FDCWD => rustix::fs::openat(
                &self.processes.proc,
                format!("{}/cwd", self.call.thread),
                HANDLE,
                Mode::empty(),
            ),
            _ => self.descriptor(number),
        }
    }

    pub fn signal(&self, signal: rustix::process::Signal) -> Result<()> {
        self.with_known(|known| rustix::process::pidfd_send_signal(&known.handle, signal))
    }
}
