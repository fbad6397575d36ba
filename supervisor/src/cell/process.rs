//! Starting Pinfold's own processes, and a cell's first before its plan is known.
//!
//! Each cell has one thread, which starts that process and then stays on as the cell's monitor. The
//! parent-death signals of the broker and the shim are tied to that thread, so no cell outlives it.

use std::ffi::CStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result};
use nix::sys::signal::SigSet;
use parking_lot::Mutex;
use pinfold_shim::sys::{Exec, Group, Program, Reach, set_mount_flags};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::mount::{MountAttrFlags, OpenTreeFlags};
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};

use crate::accounts;

/// This program, on a read-only mount of its own. A tool can execute `/proc/self/exe`, and would
/// otherwise hold the host's copy on the host's writable mount.
pub struct Image(OwnedFd);

/// Killed and reaped when dropped.
pub struct Child {
    pub pid: Pid,
    pub handle: Arc<OwnedFd>,
}

/// With the socket on which it waits for its plan.
pub type Started = (Child, UnixStream);

type Task = Box<dyn FnOnce(Result<Started>) + Send>;

/// A process that belongs to no cell yet, and its thread. Dropping it ends both.
pub struct Blank {
    /// It has left the host's network, and cannot go back.
    isolated: bool,
    task: mpsc::Sender<Task>,
}

/// One that is started ahead of need, as that is a third of making a cell.
#[derive(Default)]
pub struct Spare {
    blank: Mutex<Option<Blank>>,
    isolated: AtomicBool,
}

impl Image {
    pub fn open() -> Result<Self> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let mount = rustix::mount::open_tree(rustix::fs::CWD, std::env::current_exe()?, flags)
            .context("this process may not make mounts: it lacks CAP_SYS_ADMIN, as in most containers, or a security module forbids it; see `pinfold doctor`")?;
        set_mount_flags(
            &mount,
            MountAttrFlags::MOUNT_ATTR_RDONLY,
            MountAttrFlags::empty(),
            Reach::One,
        )?;
        Ok(Self(mount))
    }

    /// Its standard streams are a socket, whose other end is returned.
    pub fn start(&self, argv: &[&CStr]) -> Result<Started> {
        let (control, theirs) = UnixStream::pair()?;
        let exec = Exec {
            program: Program::Open(self.0.as_fd()),
            argv: &argv.iter().map(|word| (*word).into()).collect::<Vec<_>>(),
            env: &[],
            stdio: [theirs.as_fd(); 3],
            cwd: c"/",
            umask: 0,
            group: Group::Session,
            tag: None,
            ruleset: None,
            keys: Default::default(),
        };
        let pid = exec
            .spawn()
            .map_err(|(_, error)| error)
            .context("starting a process")?;
        Ok((Child::adopt(pid.as_raw())?, control))
    }

    fn start_cell(&self, isolated: bool) -> Result<Started> {
        if !accounts::is_root() {
            accounts::pass_on_capabilities()?;
        }
        self.start(&[pinfold_shim::BROKER, pinfold_shim::ISOLATED][..1 + usize::from(isolated)])
    }
}

impl Child {
    /// Any other process than a child of this one's is refused.
    pub fn adopt(pid: i32) -> Result<Self> {
        let pid = Pid::from_raw(pid.max(0)).context("the process has no id")?;
        let handle = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
        let just_look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        rustix::process::waitid(WaitId::PidFd(handle.as_fd()), just_look)
            .context("the process is not a child")?;
        Ok(Self {
            pid,
            handle: Arc::new(handle),
        })
    }

    pub fn is_alive(&self) -> bool {
        poll(
            &mut [PollFd::new(&self.handle, PollFlags::IN)],
            Some(&Default::default()),
        ) == Ok(0)
    }

    pub fn kill(&self) {
        _ = rustix::process::pidfd_send_signal(&self.handle, Signal::KILL);
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
        _ = rustix::io::retry_on_intr(|| {
            rustix::process::waitid(WaitId::PidFd(self.handle.as_fd()), WaitIdOptions::EXITED)
        });
    }
}

impl Blank {
    fn start(image: &Arc<Image>, isolated: bool) -> std::io::Result<Self> {
        let (image, (task, tasks)) = (image.clone(), mpsc::channel::<Task>());
        std::thread::Builder::new()
            .name("monitor".into())
            .spawn(move || {
                _ = SigSet::all().thread_block();
                let early = image.start_cell(isolated);
                if let Ok(task) = tasks.recv() {
                    task(
                        early
                            .ok()
                            .filter(|(child, _)| child.is_alive())
                            .map_or_else(|| image.start_cell(isolated), Ok),
                    );
                }
            })?;
        Ok(Self { isolated, task })
    }

    /// Has its thread go on with `task`.
    pub fn fill(self, task: impl FnOnce(Result<Started>) + Send + 'static) {
        _ = self.task.send(Box::new(task));
    }
}

impl Spare {
    /// Says what the next cell is likely to need.
    pub fn expect(&self, isolated: bool) {
        self.isolated.store(isolated, Relaxed);
    }

    /// A failure shows when a cell is needed.
    pub fn restock(&self, image: &Arc<Image>) {
        let mut blank = self.blank.lock();
        if blank.is_none() {
            *blank = Blank::start(image, self.isolated.load(Relaxed)).ok();
        }
    }

    pub fn take(&self, image: &Arc<Image>, isolated: bool) -> std::io::Result<Blank> {
        self.expect(isolated);
        let spare = self
            .blank
            .lock()
            .take()
            .filter(|blank| blank.isolated <= isolated);
        spare.map_or_else(|| Blank::start(image, isolated), Ok)
    }
}
