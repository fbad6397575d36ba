//! Keeps signals from failing calls that they would not fail outside.
//!
//! Until the broker has taken a trapped call, a signal interrupts it, and a handler without
//! `SA_RESTART` turns that into `EINTR`. So a process with such a handler is traced until its next
//! `exec`. It stops only at signals, where the tracer has the interrupted call start again.

use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use nix::sys::pthread::{pthread_kill, pthread_self};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use parking_lot::{Condvar, Mutex};
use pinfold_protocol::syscalls::Row;
use rustix::event::{EventfdFlags, PollFd, PollFlags, poll};
use rustix::io::{Errno, Result};

use crate::sys::ptrace::{self, restart};
use crate::sys::{self, Answer, Listener, Trapped, errno_of};
use crate::tool::{Processes, Tool};

/// How often a call that blocks in the broker looks for the tool's signals, which wake nothing.
const ROUND: Duration = Duration::from_millis(5);

#[derive(Default)]
struct Traced {
    /// It is let go at its next stop.
    is_leaving: bool,
    /// Its latest call that can block outside too, and so may be interrupted.
    blocking: Option<(i64, [u64; 6])>,
}

enum Job {
    /// Every thread of the process that this one belongs to.
    Follow(i32),
    /// Has a thread stop on its way out of the kernel.
    Interrupt { thread: i32, is_leaving: bool },
}

struct Shared {
    processes: Arc<Processes>,
    table: Arc<[Row]>,
    traced: Mutex<HashMap<i32, Traced>>,
    has_left: Condvar,
}

/// A job goes with the way to say whether it worked.
type Jobs = mpsc::Sender<(Job, mpsc::Sender<bool>)>;

pub struct Tracer {
    shared: Arc<Shared>,
    /// Only the thread that seized a process can trace it. It starts when it is first needed.
    thread: OnceLock<Option<(Jobs, Arc<OwnedFd>)>>,
}

impl Tracer {
    pub fn new(processes: Arc<Processes>, table: Arc<[Row]>) -> Self {
        let shared = Shared {
            processes,
            table,
            traced: Mutex::default(),
            has_left: Condvar::new(),
        };
        Self {
            shared: Arc::new(shared),
            thread: OnceLock::new(),
        }
    }

    fn give(&self, job: Job) -> bool {
        let start = || {
            let wake = Arc::new(
                rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok()?,
            );
            let stops = SignalFd::with_flags(
                &SigSet::from(Signal::SIGCHLD),
                SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK,
            )
            .ok()?;
            let ((sender, jobs), shared, woken) =
                (mpsc::channel(), self.shared.clone(), wake.clone());
            std::thread::Builder::new()
                .name("tracer".into())
                .spawn(move || shared.serve(&jobs, &woken, &stops))
                .ok()?;
            Some((sender, wake))
        };
        let (Some((jobs, wake)), (reply, replied)) =
            (self.thread.get_or_init(start), mpsc::channel())
        else {
            return false;
        };
        _ = jobs.send((job, reply));
        _ = rustix::io::write(wake, &1u64.to_ne_bytes());
        replied.recv().unwrap_or(false)
    }

    pub fn is_traced(&self, thread: i32) -> bool {
        self.shared.traced.lock().contains_key(&thread)
    }

    /// For `rt_sigaction`.
    pub fn on_handler(&self, tool: &Tool) {
        const SIG_IGN: u64 = 1;
        let is_hazard =
            |[handler, flags]: [u64; 2]| handler > SIG_IGN && flags & libc::SA_RESTART as u64 == 0;
        if !self.is_traced(tool.call.thread) && tool.words(tool.call.args[1]).is_ok_and(is_hazard) {
            self.give(Job::Follow(tool.call.thread));
        }
    }

    /// For `ptrace`: lets go of the thread that a debugger wants.
    pub fn on_debugger(&self, tool: &Tool, listener: &Listener) -> Result<Answer> {
        let (own, [request, target, ..]) = (tool.call.thread, tool.call.args);
        if request == libc::PTRACE_TRACEME as u64 {
            // It cannot stop while it waits for this answer. It asks again once it has been let go.
            let is_let_go = self.is_traced(own)
                && self.give(Job::Interrupt {
                    thread: own,
                    is_leaving: true,
                });
            return if is_let_go {
                Err(Errno::from_raw_os_error(restart::ALWAYS))
            } else {
                Ok(Answer::Continue)
            };
        }
        let threads: Vec<i32> = self
            .shared
            .traced
            .lock()
            .keys()
            .copied()
            .filter(|thread| *thread != own)
            .collect();
        let is_target = |thread: &i32| {
            self.shared.processes.status(*thread).number("NSpid:") == Some(target as i32)
        };
        if let Some(thread) = threads.into_iter().find(is_target)
            && self.give(Job::Interrupt {
                thread,
                is_leaving: true,
            })
        {
            let mut traced = self.shared.traced.lock();
            while traced.contains_key(&thread) && listener.is_waiting(&tool.call) {
                self.shared.has_left.wait_for(&mut traced, ROUND);
            }
        }
        Ok(Answer::Continue)
    }

    /// Says that a signal may interrupt this call, as it does outside.
    pub fn may_block(&self, call: &Trapped) {
        if let Some(traced) = self.shared.traced.lock().get_mut(&call.thread) {
            traced.blocking = call.number.map(|number| (number, call.args));
        }
    }

    /// Makes a call that can block for good, and gives up on it when a signal would have interrupted the tool's own.
    pub fn interruptibly<T: Send>(
        &self,
        tool: &Tool,
        listener: &Listener,
        work: impl FnOnce() -> Result<T> + Send,
    ) -> Result<T> {
        const CANCEL: Signal = Signal::SIGUSR1;
        let ((finish, finished), id) = (mpsc::channel(), OnceLock::new());
        let done = std::thread::scope(|scope| {
            let work = || {
                _ = id.set(pthread_self());
                _ = finish.send(sys::make_interruptible(CANCEL).and_then(|()| work()));
            };
            let _joined_after_the_last_signal = std::thread::Builder::new()
                .spawn_scoped(scope, work)
                .map_err(errno_of)?;
            loop {
                if let Ok(done) = finished.recv_timeout(ROUND) {
                    return done;
                }
                if let Some(id) = id
                    .get()
                    .filter(|_| !listener.is_waiting(&tool.call) || tool.has_signal())
                {
                    _ = pthread_kill(*id, CANCEL);
                }
            }
        });
        if !matches!(done, Err(Errno::INTR)) {
            return done;
        }
        // Another thread may have taken the signal. The stop makes sure that the kernel sees to the restart.
        let thread = tool.call.thread;
        self.may_block(&tool.call);
        match self.give(Job::Interrupt {
            thread,
            is_leaving: !self.is_traced(thread),
        }) {
            true => Err(Errno::from_raw_os_error(restart::IF_ASKED)),
            false => done,
        }
    }
}

impl Shared {
    fn serve(
        &self,
        jobs: &mpsc::Receiver<(Job, mpsc::Sender<bool>)>,
        wake: &OwnedFd,
        stops: &SignalFd,
    ) {
        // A child can stop, and even end, before its parent reports the fork.
        let mut early = HashSet::new();
        loop {
            let mut fds = [
                PollFd::new(stops, PollFlags::IN),
                PollFd::new(wake, PollFlags::IN),
            ];
            _ = poll(&mut fds, None);
            if !fds[0].revents().is_empty() {
                _ = stops.read_signal();
                while let Some((thread, status)) = ptrace::next_change() {
                    // It fails only if the thread has been killed, and that is reported next.
                    _ = self.on_change(thread, status, &mut early);
                }
            }
            if !fds[1].revents().is_empty() {
                _ = rustix::io::read(wake, &mut [0; 8]);
                jobs.try_iter()
                    .for_each(|(job, reply)| _ = reply.send(self.obey(job)));
            }
        }
    }

    fn seize(&self, thread: i32) -> bool {
        let mut traced = self.traced.lock();
        !traced.contains_key(&thread)
            && ptrace::seize(thread).is_ok()
            && traced.insert(thread, Traced::default()).is_none()
    }

    fn obey(&self, job: Job) -> bool {
        match job {
            Job::Follow(thread) => {
                // A thread that is not yet traced can make another meanwhile.
                while self
                    .processes
                    .threads(thread)
                    .into_iter()
                    .filter(|thread| self.seize(*thread))
                    .count()
                    > 0
                {}
                true
            }
            Job::Interrupt { thread, is_leaving } => {
                self.seize(thread);
                self.traced.lock().get_mut(&thread).is_some_and(|traced| {
                    traced.is_leaving |= is_leaving;
                    ptrace::interrupt(thread).is_ok()
                })
            }
        }
    }

    fn forget(&self, thread: i32) {
        self.traced.lock().remove(&thread);
        self.has_left.notify_all();
    }

    fn on_change(&self, thread: i32, status: i32, early: &mut HashSet<i32>) -> Result<()> {
        if !self.traced.lock().contains_key(&thread) {
            early.insert(thread);
        }
        if !libc::WIFSTOPPED(status) {
            self.forget(thread);
            return Ok(());
        }
        let is_leaving = self.traced.lock().entry(thread).or_default().is_leaving;
        let (signal, event) = (libc::WSTOPSIG(status), status >> 16);
        match event {
            0 => self.on_signal(thread, signal)?,
            libc::PTRACE_EVENT_EXEC => self.traced.lock().retain({
                let former = ptrace::event_thread(thread)?;
                move |id, _| *id == thread || *id != former
            }),
            libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_CLONE => {
                let child = ptrace::event_thread(thread)?;
                if !early.remove(&child) {
                    self.traced.lock().entry(child).or_default();
                }
            }
            _ => {}
        }
        let passed = if event == 0 { signal } else { 0 };
        if is_leaving || event == libc::PTRACE_EVENT_EXEC {
            // The thread must not make its next call while it still counts as traced.
            let mut traced = self.traced.lock();
            traced.remove(&thread);
            self.has_left.notify_all();
            ptrace::detach(thread, passed)
        } else if event == libc::PTRACE_EVENT_STOP && signal != libc::SIGTRAP {
            ptrace::listen(thread)
        } else {
            ptrace::resume(thread, passed)
        }
    }

    fn on_signal(&self, thread: i32, signal: i32) -> Result<()> {
        ptrace::change_error(thread, |number, args, error| match error {
            restart::IF_ASKED => {
                let may_block = self.traced.lock().get(&thread)?.blocking == Some((number, args));
                (!may_block && self.table.iter().any(|row| row.matches(number, &args)))
                    .then_some(restart::ALWAYS)
            }
            // A signal that is ignored reaches only a thread that is traced.
            libc::EINTR
                if self.processes.status(thread).mask("SigCgt:") & 1 << (signal - 1) == 0 =>
            {
                Some(restart::UNLESS_HANDLED)
            }
            _ => None,
        })
    }
}
