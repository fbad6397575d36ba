//! A cell's monitor: the thread that hears its broker, and does the few things for it that need privileges.
//!
//! It lives in the cell's mount namespace with the caller's rights over files. It shows held copies
//! there, given only descriptors, and puts back the guards that the host detaches.

use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use nix::sched::{CloneFlags, setns, unshare};
use parking_lot::Mutex;
use pinfold_policy::Posture;
use pinfold_policy::posture::Guard;
use pinfold_protocol::api::EventKind;
use pinfold_protocol::broker::{MAX_REPORT, Order, Reply, Report, Request};
use pinfold_protocol::shim::Tag;
use pinfold_protocol::wire::{self, Inbox};
use pinfold_shim::guards::{self, attach, clone_tree, open_exact};
use pinfold_shim::sys::{Reach, set_mount_flags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, poll};
use rustix::mount::{MountAttrFlags, UnmountFlags};
use rustix::thread::CapabilitySet;
use serde_json::json;
use tokio::sync::oneshot;

use super::process::Child;
use crate::accounts;
use crate::gateway::Gateway;
use crate::ledger::Ledger;
use crate::store::Store;

/// How long a broker has to report what the cell left, once that is being ended.
const LAST_REPORT: Duration = Duration::from_secs(2);

enum Job {
    Order(Order, oneshot::Sender<Result<()>>),
    Guard(Vec<Guard>),
}

struct Shared {
    wake: OwnedFd,
    reports: UnixStream,
    /// Held from reading reports until they are in the ledger.
    reading: Mutex<()>,
    is_broker_busy: AtomicBool,
    is_ending: AtomicBool,
}

/// The runtime's way to reach a monitor.
pub struct Handle {
    jobs: mpsc::Sender<Job>,
    shared: Arc<Shared>,
}

/// What a monitor is given before its cell exists.
pub struct Setup {
    pub posture: Arc<Posture>,
    pub ledger: Arc<Ledger>,
    pub gateway: Option<Arc<Gateway>>,
    pub space: Option<i64>,
}

pub struct Monitor {
    setup: Setup,
    runtime: tokio::runtime::Handle,
    jobs: mpsc::Receiver<Job>,
    shared: Arc<Shared>,
    orders: UnixStream,
    inbox: Inbox,
    /// The first has been sent, and the others wait for the broker to be done with it.
    queue: VecDeque<(Order, oneshot::Sender<Result<()>>)>,
    /// Credential stores that have appeared since the posture was made.
    added_guards: Vec<Guard>,
}

impl Handle {
    fn wake(&self) {
        _ = rustix::io::write(&self.shared.wake, &1u64.to_ne_bytes());
    }

    /// Whether all that the broker has said is in the ledger, and it has nothing left to do. This
    /// spares most runs an exchange with it.
    pub fn is_quiet(&self) -> bool {
        let shared = &self.shared;
        let is_empty = || {
            poll(
                &mut [PollFd::new(&shared.reports, PollFlags::IN)],
                Some(&Default::default()),
            ) == Ok(0)
        };
        shared
            .reading
            .try_lock()
            .is_some_and(|_reading| is_empty() && !shared.is_broker_busy.load(SeqCst))
    }

    async fn order(&self, order: Order) -> Result<()> {
        let (done, is_done) = oneshot::channel();
        _ = self.jobs.send(Job::Order(order, done));
        self.wake();
        is_done.await.ok().context("the cell has ended")?
    }

    /// Has the cell show the held copies as they are now, and take on a new posture.
    pub async fn prepare(&self, posture: Option<Arc<Posture>>) -> Result<()> {
        self.order(Order::Prepare(posture)).await
    }

    /// Returns once all that a run has left is judged, and in the ledger.
    pub async fn settle(&self, tag: Tag) {
        if !self.is_quiet() {
            // A broker that has ended has settled first, if it could.
            _ = self.order(Order::Settle(tag)).await;
        }
    }

    pub fn add_guards(&self, guards: Vec<Guard>) {
        _ = self.jobs.send(Job::Guard(guards));
        self.wake();
    }

    /// Says that the shim has been killed.
    pub fn end(&self) {
        self.shared.is_ending.store(true, SeqCst);
        self.wake();
    }
}

fn as_mounter<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    accounts::use_capabilities(CapabilitySet::SYS_ADMIN)?;
    let done = work();
    accounts::use_capabilities(CapabilitySet::empty())?;
    done
}

impl Monitor {
    /// Also returns the broker's ends of the sockets for orders and for reports.
    pub fn new(setup: Setup) -> Result<(Handle, Self, [UnixStream; 2])> {
        let ((orders, their_orders), (reports, their_reports)) =
            (UnixStream::pair()?, UnixStream::pair()?);
        // A broker that does not read must not keep this thread from ending its cell.
        for socket in [&orders, &reports] {
            socket.set_write_timeout(Some(Duration::from_secs(30)))?;
        }
        let wake = rustix::event::eventfd(0, EventfdFlags::CLOEXEC)?;
        let shared = Arc::new(Shared {
            wake,
            reports,
            reading: Mutex::new(()),
            is_broker_busy: false.into(),
            is_ending: false.into(),
        });
        let (sender, jobs) = mpsc::channel();
        let monitor = Self {
            runtime: tokio::runtime::Handle::current(),
            shared: shared.clone(),
            inbox: Inbox::new(MAX_REPORT),
            queue: VecDeque::new(),
            added_guards: Vec::new(),
            setup,
            jobs,
            orders,
        };
        Ok((
            Handle {
                jobs: sender,
                shared,
            },
            monitor,
            [their_orders, their_reports],
        ))
    }

    /// Waits for the broker to fork the shim. Nothing, if it ended first.
    pub fn shim(&mut self) -> Result<Option<Child>> {
        match self.inbox.receive(&self.shared.reports) {
            Ok(Report::Forked(pid)) => Child::adopt(pid).map(Some),
            _ => Ok(None),
        }
    }

    /// Joins the cell's mount namespace, and puts its `/proc` in place. Returns its table of mounts.
    pub fn enter(&self, shim: &Child, proc: OwnedFd) -> Result<File> {
        let host_proc = open_exact("/proc")?;
        let mount_table = File::open(format!("/proc/{}/mountinfo", shim.pid.as_raw_nonzero()))?;
        unshare(CloneFlags::CLONE_FS)?;
        setns(&shim.handle, CloneFlags::CLONE_NEWNS)?;
        rustix::process::fchdir(&host_proc)?;
        attach(proc, open_exact("/proc")?).context("mounting /proc")?;
        accounts::assume(&self.setup.posture.user, CapabilitySet::empty())?;
        Ok(mount_table)
    }

    /// Serves until the broker has ended. The caller then ends both processes.
    pub fn serve(mut self, shim: &Child, mount_table: &File) -> Result<()> {
        let (shared, mut deadline) = (self.shared.clone(), None::<Instant>);
        loop {
            let mut fds = [
                PollFd::new(mount_table, PollFlags::PRI),
                PollFd::new(&shared.wake, PollFlags::IN),
                PollFd::new(&shared.reports, PollFlags::IN),
            ];
            let left = deadline.map(|it| it.saturating_duration_since(Instant::now()));
            if left.is_some_and(|left| left.is_zero()) {
                return Ok(());
            }
            let patience = left.map(TryInto::try_into).transpose()?;
            rustix::io::retry_on_intr(|| poll(&mut fds, patience.as_ref()))?;
            let [mounts, jobs, reports] = fds.map(|fd| !fd.revents().is_empty());
            if mounts && deadline.is_none() {
                self.restore_guards()?;
            }
            if jobs {
                self.take_jobs()?;
                deadline = deadline.or(shared
                    .is_ending
                    .load(SeqCst)
                    .then(|| Instant::now() + LAST_REPORT));
            }
            if reports && !self.read_reports()? {
                anyhow::ensure!(
                    shared.is_ending.load(SeqCst) || !shim.is_alive(),
                    "its broker was killed"
                );
                return Ok(());
            }
        }
    }

    fn restore_guards(&self) -> Result<()> {
        let wanted = [&self.setup.posture.guards[..], &self.added_guards].concat();
        as_mounter(|| guards::apply(&wanted).map(drop))
    }

    fn take_jobs(&mut self) -> Result<()> {
        rustix::io::read(&self.shared.wake, &mut [0; 8])?;
        while let Ok(job) = self.jobs.try_recv() {
            match job {
                Job::Guard(guards) => {
                    self.added_guards = guards;
                    self.restore_guards()?;
                }
                Job::Order(order, done) => {
                    self.queue.push_back((order, done));
                    if self.queue.len() == 1 {
                        self.send_order();
                    }
                }
            }
        }
        Ok(())
    }

    /// A broker that has gone is noticed on the other socket.
    fn send_order(&self) {
        if let Some((order, _)) = self.queue.front()
            && wire::send(&self.orders, order, &[]).is_err()
        {
            _ = self.orders.shutdown(std::net::Shutdown::Both);
        }
    }

    /// False at the end of the stream.
    fn read_reports(&mut self) -> Result<bool> {
        let shared = self.shared.clone();
        let _reading = shared.reading.lock();
        let has_more = match self.inbox.fill(&shared.reports) {
            // It was killed with a reply unread.
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionReset => false,
            filled => filled?.0 > 0,
        };
        while let Some(report) = self
            .inbox
            .message()
            .context("reading the broker's report")?
        {
            self.take_in(report)?;
        }
        Ok(has_more)
    }

    fn take_in(&mut self, report: Report) -> Result<()> {
        let ledger = &self.setup.ledger;
        match report {
            Report::Denied(tag, denial) => ledger.deny(tag, denial),
            Report::Program(tag, it) => ledger.note(tag, None, EventKind::Program, |redactor| {
                json!({ "pid": it.pid, "parent": it.parent, "program": redactor.text(&it.program), "argv": redactor.arguments(it.argv) })
            }),
            Report::Busy => self.shared.is_broker_busy.store(true, SeqCst),
            Report::Done { is_busy } => {
                self.shared.is_broker_busy.store(is_busy, SeqCst);
                let (order, done) = self.queue.pop_front().context("the broker answered no order")?;
                // After the broker has taken its views off what is now to be hidden.
                if let Order::Prepare(Some(posture)) = order {
                    (self.setup.posture, self.added_guards) = (posture, Vec::new());
                    self.restore_guards()?;
                }
                _ = done.send(Ok(()));
                self.send_order();
            }
            Report::Request(request) => {
                let reply = self.grant(request).unwrap_or_else(|error| {
                    tracing::debug!(error = format!("{error:#}"), "refused a broker's request");
                    Reply::No
                });
                _ = wire::send(&self.shared.reports, &reply, &[]);
            }
            Report::Failed(why) => {
 for (_, done) in self.queue.drain(..) { _ = done.send(Err(anyhow!("the cell's broker failed: {why}"))); }
 bail!("its broker failed: {why}")
}
            Report::Forked(_) => bail!("its broker forked again"),
        }
        Ok(())
    }

    fn grant(&mut self, request: Request) -> Result<Reply> {
        let Setup {
            posture,
            ledger,
            gateway,
            space,
        } = &self.setup;
        let mut descriptor = || {
            self.inbox
                .take_fds(1)
                .and_then(|mut fds| fds.pop())
                .context("a descriptor is missing")
        };
        let gateway = || gateway.as_ref().context("there is no gateway");
        // From this thread, and from any that it starts, the state is as hidden as from a tool.
        type Work = Box<dyn FnOnce(&Store, i64) -> Result<bool> + Send>;
        let in_store = |work: Work| {
            let (store, space) = (ledger.store.clone(), space.context("there is no space")?);
            let elsewhere =
                async move { tokio::task::spawn_blocking(move || work(&store, space)).await };
            self.runtime.block_on(self.runtime.spawn(elsewhere))??
        };
        let is_so = match request {
            // The kernel takes only mounts of this namespace for either.
            Request::Show => {
                let (copy, point) = (descriptor()?, descriptor()?);
                as_mounter(|| {
                    let view = clone_tree(copy)?;
                    if !posture.worktree_writable {
                        set_mount_flags(
                            &view,
                            MountAttrFlags::MOUNT_ATTR_RDONLY,
                            MountAttrFlags::empty(),
                            Reach::One,
                        )?;
                    }
                    Ok(attach(view, point).map(|()| true)?)
                })?
            }
            Request::Hide => {
                let view = descriptor()?;
                let link = format!("thread-self/fd/{}", view.as_raw_fd());
                as_mounter(|| Ok(rustix::mount::unmount(link, UnmountFlags::DETACH).is_ok()))?
            }
            Request::IsMade(file) => {
                in_store(Box::new(
                    move |store, space| Ok(store.is_made(space, file)?),
                ))?
            }
            Request::SetMade(files) => in_store(Box::new(move |store, space| {
                Ok(store.update_made(space, files.into_iter()).map(|()| true)?)
            }))?,
            Request::Address(to) if gateway()?.listens_at(to) => true,
            Request::Address(to) => {
                return Ok(gateway()?.name_at(to.ip()).map_or(Reply::No, Reply::Name));
            }
            Request::Expect(port, tag) => {
                gateway().map(|gateway| gateway.expect(port, tag)).is_ok()
            }
            Request::StartOf(tag) => {
                return Ok(ledger.start_of(tag).map_or(Reply::No, Reply::Start));
            }
        };
        Ok(if is_so { Reply::Yes } else { Reply::No })
    }
}
