//! A cell's warden: the thread that answers its trapped system calls and keeps its guards in place.
//!
//! It lives in the cell's mount namespace with the caller's rights over files, so a path means to
//! it what it means to the tool. Its one effective capability lets it read the tool's memory.
//!
//! What it reads there can be raced, so that only ever explains, records or refuses. Where the
//! outcome depends on the arguments, it makes the call itself, on its own copy of them.

mod locks;
mod mounts;
mod opening;
mod outlook;
mod paths;
mod peers;
mod programs;
mod quarantine;
mod removal;
mod sentry;
mod sockets;
mod tool;
mod truncation;
mod writes;

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns, unshare};
use parking_lot::Mutex;
use pinfold_policy::posture::{CELL_FILES, Guard, Network};
use pinfold_policy::{Denial, EffectClass, Posture, Rule};
use pinfold_protocol::syscalls::{self, Row, Trap};
use pinfold_shim::Pins;
use pinfold_shim::guards::open_exact;
pub use removal::Made;
use rustix::event::{EventfdFlags, PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::process::Pid;
use rustix::thread::CapabilitySet;
use tokio::sync::oneshot;

use crate::accounts;
use crate::gateway::Gateway;
use crate::ledger::Ledger;
use crate::survey::FileId;
use crate::sys::{Answer, Listener, Trapped};
use sentry::Sentry;
use tool::Tool;

enum Job {
    Adopt(Arc<Posture>),
    Guard(Vec<Guard>),
    Settle,
}

type Jobs = (Job, oneshot::Sender<Result<()>>);

struct Shared {
    wake: OwnedFd,
    /// The sentry has something to settle before a run may return.
    unsettled: AtomicBool,
}

/// The runtime's way to reach a warden.
pub struct Handle {
    jobs: mpsc::Sender<Jobs>,
    shared: Arc<Shared>,
}

/// What a warden is given before its cell exists.
pub struct Charge {
    posture: Arc<Posture>,
    ledger: Arc<Ledger>,
    gateway: Option<Arc<Gateway>>,
    made: Arc<Mutex<Made>>,
    jobs: mpsc::Receiver<Jobs>,
    shared: Arc<Shared>,
}

pub fn charge(
    posture: Arc<Posture>,
    ledger: Arc<Ledger>,
    gateway: Option<Arc<Gateway>>,
    made: Arc<Mutex<Made>>,
) -> Result<(Handle, Charge)> {
    let shared = Arc::new(Shared {
        wake: rustix::event::eventfd(0, EventfdFlags::CLOEXEC)?,
        unsettled: false.into(),
    });
    let (sender, jobs) = mpsc::channel();
    Ok((
        Handle {
            jobs: sender,
            shared: shared.clone(),
        },
        Charge {
            posture,
            ledger,
            gateway,
            made,
            jobs,
            shared,
        },
    ))
}

impl Handle {
    fn give(&self, job: Job) -> oneshot::Receiver<Result<()>> {
        let (reply, replied) = oneshot::channel();
        _ = self.jobs.send((job, reply));
        _ = rustix::io::write(&self.shared.wake, &1u64.to_ne_bytes());
        replied
    }

    async fn ask(&self, job: Job) -> Result<()> {
        self.give(job).await.context("the cell has ended")?
    }

    pub fn add_guards(&self, guards: Vec<Guard>) {
        drop(self.give(Job::Guard(guards)));
    }

    pub async fn adopt(&self, posture: Arc<Posture>) -> Result<()> {
        self.ask(Job::Adopt(posture)).await
    }

    /// Returns once whatever a run planted is in quarantine.
    pub async fn settle(&self) {
        if self.shared.unsettled.load(SeqCst) {
            // A warden that has ended settled first.
            _ = self.ask(Job::Settle).await;
        }
    }
}

pub struct Warden {
    posture: Arc<Posture>,
    ledger: Arc<Ledger>,
    gateway: Option<Arc<Gateway>>,
    made: Arc<Mutex<Made>>,
    jobs: mpsc::Receiver<Jobs>,
    shared: Arc<Shared>,
    listener: Arc<Listener>,
    table: Vec<Row>,
    shim: (Pid, Arc<OwnedFd>),
    /// The host's `/proc`, where trapped threads have the ids that the listener gives. It is
    /// also this thread's working directory.
    host_proc: Arc<OwnedFd>,
    host_root: OwnedFd,
    host_network: Option<peers::Diagnostics>,
    mount_table: File,
    /// The device of the tmpfs behind all the cell's own folders.
    scratch: u64,
    sentry: Sentry,
    pins: Pins,
    placed: Vec<mounts::Placed>,
    /// The lock files of git that were made for tools.
    locks: HashMap<PathBuf, FileId>,
}

impl Warden {
    pub fn enter(
        charge: Charge,
        pid: Pid,
        shim: Arc<OwnedFd>,
        listener: OwnedFd,
        pins: Pins,
    ) -> Result<Self> {
        let Charge {
            posture,
            ledger,
            gateway,
            made,
            jobs,
            shared,
        } = charge;
        let (host_proc, host_root) = (open_exact("/proc")?, open_exact("/")?);
        let mount_table = File::open(format!("/proc/{}/mountinfo", pid.as_raw_nonzero()))?;
        let is_isolated = posture.network != Network::Host;
        let host_network = is_isolated
            .then(peers::Diagnostics::open)
            .and_then(Result::ok);
        unshare(CloneFlags::CLONE_FS)?;
        let network = if is_isolated {
            CloneFlags::CLONE_NEWNET
        } else {
            CloneFlags::empty()
        };
        setns(&shim, CloneFlags::CLONE_NEWNS | network)?;
        rustix::process::fchdir(&host_proc)?;
        accounts::assume(&posture.user, CapabilitySet::SYS_PTRACE)?;
        let warden = Self {
            // The shim's keys are unknown here. Any will do that no tool's call has.
            table: syscalls::table(posture.seccomp, syscalls::Keys::random()?),
            scratch: rustix::fs::stat(CELL_FILES)?.st_dev,
            sentry: Sentry::new(&posture),
            listener: Arc::new(Listener::new(listener)),
            host_proc: Arc::new(host_proc),
            shim: (pid, shim),
            posture,
            ledger,
            gateway,
            made,
            jobs,
            shared,
            host_root,
            host_network,
            mount_table,
            pins,
            placed: Vec::new(),
            locks: HashMap::new(),
        };
        Ok(warden)
    }

    /// Serves until the shim has ended. After an error the caller ends it.
    pub fn serve(mut self) -> Result<()> {
        let served = self.answer_calls();
        _ = rustix::process::pidfd_send_signal(&self.shim.1, rustix::process::Signal::KILL);
        _ = poll(&mut [PollFd::new(&self.shim.1, PollFlags::IN)], None);
        served.and(self.settle())
    }

    fn answer_calls(&mut self) -> Result<()> {
        // The host may have replaced a file between the shim's mounting and the table's opening.
        self.restore_guards()?;
        loop {
            let mut fds = [
                PollFd::new(&self.mount_table, PollFlags::PRI),
                PollFd::new(&self.shared.wake, PollFlags::IN),
                PollFd::new(&self.shim.1, PollFlags::IN),
                PollFd::new(&self.listener, PollFlags::IN),
            ];
            let patience = self.sentry.patience().map(TryInto::try_into).transpose()?;
            rustix::io::retry_on_intr(|| poll(&mut fds, patience.as_ref()))?;
            let [mounts, jobs, shim, calls] = fds.map(|fd| fd.revents());
            if !shim.is_empty() || calls.contains(PollFlags::HUP) {
                return Ok(());
            }
            // First, so that no write is let through to a file whose guard has come off.
            if !mounts.is_empty() {
                self.restore_guards()?;
            }
            if !jobs.is_empty() {
                self.do_jobs()?;
            }
            self.patrol()?;
            if calls.contains(PollFlags::IN)
                && let Some(call) = self.listener.receive()?
                && let Some(answer) = self.judge(&call)?
            {
                self.shared.unsettled.store(self.is_unsettled(), SeqCst);
                self.listener.answer(&call, answer);
            }
        }
    }

    fn is_unsettled(&self) -> bool {
        self.sentry.is_unsettled() || !self.posture.landlock.removal
    }

    fn do_jobs(&mut self) -> Result<()> {
        rustix::io::read(&self.shared.wake, &mut [0; 8])?;
        while let Ok((job, reply)) = self.jobs.try_recv() {
            let done = match job {
                Job::Guard(guards) => {
                    self.sentry.add_guards(guards);
                    self.restore_guards()?;
                    continue;
                }
                Job::Settle => Ok(self.settle()?),
                Job::Adopt(posture) => {
                    self.settle()?;
                    self.sentry.adopt(&posture);
                    self.posture = posture;
                    self.restore_guards().and_then(|()| self.release_strays())
                }
            };
            self.shared
                .unsettled
                .store(self.sentry.is_unsettled(), SeqCst);
            _ = reply.send(done);
        }
        Ok(())
    }

    /// `None` if another thread will answer.
    fn judge(&mut self, call: &Trapped) -> Result<Option<Answer>> {
        let tool = Tool::new(self.host_proc.clone(), call);
        self.review_claims(Some(call.thread));
        let row = call.number.and_then(|number| {
            self.table
                .iter()
                .find(|row| row.matches(number, &call.args))
        });
        let Some((name, trap)) = row.map(|row| (row.name, row.trap)) else {
            let advice = "Only this machine's native system calls are offered. Use a 64-bit build of the program.";
            self.deny(
                &tool,
                self.posture
                    .denial_with(Rule::SystemCall, "foreign ABI", tool.program(), advice),
            );
            return Ok(Some(Answer::Return(Err(Errno::NOSYS))));
        };
        let refusal = match trap {
            Trap::Spawn => {
                self.posture
                    .denial(EffectClass::ProcessSpawn.into(), name, tool.program())
            }
            Trap::Hypervisor if self.posture.denies(EffectClass::EnclosureControl) => self
                .posture
                .denial(EffectClass::EnclosureControl.into(), name, "vsock"),
            Trap::Hypervisor => self.posture.denial(Rule::SystemCall, name, "vsock"),
            Trap::Refuse(advice) => {
                self.posture
                    .denial_with(Rule::SystemCall, name, tool.program(), advice)
            }
            Trap::Exec(at) => {
                self.note_program(&tool, at);
                return Ok(Some(Answer::Continue));
            }
            Trap::Connect => return Ok(self.connect(&tool)),
            _ => return self.change(&tool, name, trap).map(Some),
        };
        self.deny(&tool, refusal);
        Ok(Some(Answer::Return(Err(Errno::PERM))))
    }

    fn deny(&self, tool: &Tool, denial: Denial) {
        self.ledger.deny(tool.tag(), denial);
    }
}
