//! Looking into the thread whose call is trapped.

use std::ffi::OsString;
use std::io::{IoSliceMut, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::Arc;

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use pinfold_policy::OsText;
use pinfold_protocol::shim::Tag;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};

use crate::sys::Trapped;

const PAGE: usize = 4096;
const START: usize = 48;

pub struct Tool {
    proc: Arc<OwnedFd>,
    pub call: Trapped,
}

/// One small file about a thread. `proc` is a `/proc` folder.
pub fn read_proc(proc: impl AsFd, thread: i32, name: &str) -> Result<Vec<u8>, Errno> {
    let file = rustix::fs::openat(
        proc,
        format!("{thread}/{name}"),
        OFlags::RDONLY | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    let mut bytes = vec![0; PAGE];
    let length = std::fs::File::from(file)
        .read(&mut bytes)
        .map_err(|_| Errno::SRCH)?;
    bytes.truncate(length);
    Ok(bytes)
}

/// The first word after `label` at the start of a line.
fn field<T: std::str::FromStr>(text: &[u8], label: &str) -> Option<T> {
    let line = text
        .split(|byte| *byte == b'\n')
        .find_map(|line| line.strip_prefix(label.as_bytes()))?;
    str::from_utf8(line)
        .ok()?
        .split_whitespace()
        .next_back()?
        .parse()
        .ok()
}

impl Tool {
    pub fn new(proc: Arc<OwnedFd>, call: &Trapped) -> Self {
        Self { proc, call: *call }
    }

    /// Fills as much of `buffer` as the tool has mapped.
    pub fn memory(&self, address: u64, buffer: &mut [u8]) -> Result<usize, Errno> {
        self.gather(
            &[RemoteIoVec {
                base: address as usize,
                len: buffer.len(),
            }],
            buffer,
        )
    }

    fn gather(&self, remote: &[RemoteIoVec], buffer: &mut [u8]) -> Result<usize, Errno> {
        let read = process_vm_readv(
            nix::unistd::Pid::from_raw(self.call.thread),
            &mut [IoSliceMut::new(buffer)],
            remote,
        );
        read.map_err(|errno| Errno::from_raw_os_error(errno as i32))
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

    /// A C string, cut short at the longest that a path can be.
    pub fn string(&self, address: u64) -> Result<Vec<u8>, Errno> {
        let mut text = Vec::new();
        while text.len() < PAGE {
            let (start, at) = (text.len(), address.wrapping_add(text.len() as u64));
            // Most paths are short, and the next page may not be mapped.
            text.resize(
                start + (PAGE - at as usize % PAGE).min(if start == 0 { 256 } else { PAGE }),
                0,
            );
            self.memory(at, &mut text[start..])?;
            if let Some(end) = text[start..].iter().position(|byte| *byte == 0) {
                text.truncate(start + end);
                break;
            }
        }
        Ok(text)
    }

    /// Where one of the thread's links in `/proc` leads, in the cell's terms.
    pub fn link(&self, name: std::fmt::Arguments) -> Result<PathBuf, Errno> {
        let target = rustix::fs::readlinkat(
            &self.proc,
            format!("{}/{name}", self.call.thread),
            Vec::with_capacity(256),
        )?;
        Ok(OsString::from_vec(target.into_bytes()).into())
    }

    pub fn program(&self) -> OsText {
        self.link(format_args!("exe")).unwrap_or_default().into()
    }

    pub fn arguments(&self) -> Vec<Vec<u8>> {
        read_proc(&self.proc, self.call.thread, "cmdline")
            .unwrap_or_default()
            .split(|byte| *byte == 0)
            .map(Vec::from)
            .collect()
    }

    /// The run that the thread belongs to.
    pub fn tag(&self) -> Option<Tag> {
        let limits =
            String::from_utf8(read_proc(&self.proc, self.call.thread, "limits").ok()?).ok()?;
        limits
            .lines()
            .find_map(|line| line.strip_prefix("Max file locks"))?
            .split_whitespace()
            .nth(1)?
            .parse()
            .ok()
    }

    fn status(&self, thread: i32, label: &str) -> Option<i32> {
        field(&read_proc(&self.proc, thread, "status").ok()?, label)
    }

    pub fn umask(&self) -> Option<Mode> {
        let octal: String = field(
            &read_proc(&self.proc, self.call.thread, "status").ok()?,
            "Umask:",
        )?;
        u32::from_str_radix(&octal, 8).ok().map(Mode::from_raw_mode)
    }

    pub fn process(&self) -> i32 {
        self.status(self.call.thread, "Tgid:")
            .unwrap_or(self.call.thread)
    }

    /// From the parent up, as far as the shim.
    pub fn ancestors(&self, shim: Pid) -> impl Iterator<Item = i32> {
        let parent = move |of: &i32| {
            self.status(*of, "PPid:")
                .filter(|pid| *pid != shim.as_raw_nonzero().get() && *pid > 1)
        };
        std::iter::successors(parent(&self.call.thread), parent).take(32)
    }

    /// A copy of the descriptor in one of the call's arguments.
    pub fn descriptor(&self, argument: usize) -> Result<OwnedFd, Errno> {
        self.copy_of(self.call.args[argument] as i32)
    }

    pub fn copy_of(&self, descriptor: i32) -> Result<OwnedFd, Errno> {
        let open = |id: i32| {
            rustix::process::pidfd_open(Pid::from_raw(id).ok_or(Errno::SRCH)?, PidfdFlags::empty())
        };
        let process = open(self.call.thread).or_else(|_| open(self.process()))?;
        rustix::process::pidfd_getfd(process, descriptor, PidfdGetfdFlags::empty())
    }
}
