//! A living cell, as the supervisor holds it.

mod cgroup;
mod launch;
mod monitor;
mod pool;
mod process;

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Context;
pub use cgroup::{Cgroup, Usage, controllers};
pub use launch::Commission;
use parking_lot::Mutex;
use pinfold_policy::posture::{Guard, GuardKind};
use pinfold_protocol::api::{Code, Error};
use pinfold_protocol::shim::{Exit, NotStarted, Notice, Order, Start, Tag};
use pinfold_protocol::wire::Inbox;
pub use pool::Pool;
pub use process::Image;
use tokio::sync::Notify;
use tokio::sync::mpsc::UnboundedSender;
use tokio_util::sync::CancellationToken;

use crate::held;
use crate::ledger::Ledger;
use crate::line::Line;
use crate::quota::Share;
use crate::survey::Survey;

/// A broker that has not made its cell ready for a run by then is ended, with the cell.
const PREPARE_PATIENCE: Duration = Duration::from_secs(120);

/// What a run hears from its cell.
#[derive(Debug)]
pub enum News {
    Terminal(OwnedFd),
    Stopped,
    /// The gateway holds a request until this approval is decided.
    Waiting(i64, String),
    NotStarted(NotStarted),
    Exited(Exit),
    /// The cell ended under the run.
    Lost(String),
}

/// Dropping it ends every process in it.
pub struct Cell {
    link: Arc<Link>,
    pub ledger: Arc<Ledger>,
    held: held::Probe,
    pub cgroup: Option<Arc<Cgroup>>,
    /// The survey whose guards are in place.
    survey: Mutex<Arc<Survey>>,
    /// The survey whose secrets are hidden, which can be newer.
    patrolled: Mutex<Arc<Survey>>,
    /// Held during a look for new secrets, so that a stalled file system takes up only one thread.
    visit: Mutex<()>,
    last_used: Mutex<Instant>,
    /// No new run will come, so what the present ones leave behind must end with them.
    retired: AtomicBool,
    _share: Share,
}

/// The part that the task listening to the shim shares.
struct Link {
    line: Line,
    shim: Arc<OwnedFd>,
    monitor: monitor::Handle,
    empty: AtomicBool,
    swept: Notify,
    /// The shim has closed its socket, or is being killed.
    closing: CancellationToken,
    /// Every process is gone, and the cgroup too.
    ended: CancellationToken,
}

impl Link {
    fn kill(&self) {
        self.closing.cancel();
        _ = rustix::process::pidfd_send_signal(&self.shim, rustix::process::Signal::KILL);
        self.monitor.end();
    }

    /// Passes the shim's notices on until it ends, and says why it did.
    async fn listen(&self, mut inbox: Inbox, ledger: &Ledger) -> std::io::Result<String> {
        loop {
            while let Some(notice) = inbox.message()? {
                match notice {
                    Notice::Broken(why) => return Ok(why),
                    Notice::Terminal(tag) => {
                        let master = inbox
                            .take_fds(1)
                            .and_then(|mut fds| fds.pop())
                            .ok_or(std::io::ErrorKind::InvalidData)?;
                        ledger.tell(tag, News::Terminal(master));
                    }
                    Notice::Stopped(tag) => ledger.tell(tag, News::Stopped),
                    Notice::NotStarted(tag, why) => ledger.tell(tag, News::NotStarted(why)),
                    Notice::Exited(tag, exit) => {
                        self.empty.store(exit.cell_empty, Relaxed);
                        ledger.tell(tag, News::Exited(exit));
                    }
                    Notice::Empty => self.empty.store(true, Relaxed),
                    Notice::Swept => self.swept.notify_waiters(),
                    Notice::Ready => {}
                }
            }
            if !self.line.fill(&mut inbox).await? {
                return Ok("its first process was killed".into());
            }
        }
    }
}

impl Cell {
    /// Opens a run's book. From here on, it hears of its process or of the cell's end.
    pub fn open(&self, start: Arc<Start>, news: UnboundedSender<News>) {
        if self.link.ended.is_cancelled() {
            _ = news.send(News::Lost("it was stopped".into()));
        }
        self.ledger.open(start, news);
    }

    /// A failure shows as [`News::Lost`].
    pub async fn order(&self, order: &Order, fds: &[BorrowedFd<'_>]) {
        let sent = async {
            self.link
                .line
                .send(&pinfold_protocol::wire::encode(order)?, fds)
                .await
        };
        if sent.await.is_err() {
            self.link.kill();
        }
    }

    pub fn is_alive(&self) -> bool {
        !self.link.closing.is_cancelled()
    }

    pub fn is_retired(&self) -> bool {
        self.retired.load(Relaxed)
    }

    /// Completes when the cell begins to end.
    pub fn closing(&self) -> CancellationToken {
        self.link.closing.clone()
    }

    pub fn kill(&self) {
        self.link.kill();
    }

    /// Returns once no process of the cell is left.
    pub async fn end(&self) {
        self.link.kill();
        self.link.ended.cancelled().await;
    }

    /// Ends all but the runs in progress.
    async fn retire(self: Arc<Self>) {
        self.retired.store(true, Relaxed);
        // Each run holds the cell, from before it opens its book.
        if Arc::strong_count(&self) == 1 {
            return self.end().await;
        }
        let swept = self.link.swept.notified();
        self.order(&Order::Sweep, &[]).await;
        if tokio::time::timeout(
            Duration::from_secs(6),
            self.link.closing.run_until_cancelled(swept),
        )
        .await
        .is_err()
        {
            self.end().await;
        }
    }

    /// Brings the guards, the broker's rules and the held copies up to date with what the host has now.
    async fn prepare(&self, survey: &Arc<Survey>) -> Result<(), Error> {
        self.touch();
        let (monitor, earlier) = (&self.link.monitor, self.survey.lock().clone());
        let is_new = !Arc::ptr_eq(&earlier, survey);
        if is_new || !monitor.is_quiet() || self.held.has_copies() {
            let prepared = tokio::time::timeout(
                PREPARE_PATIENCE,
                monitor.prepare(is_new.then(|| survey.posture.clone())),
            )
            .await;
            prepared
                .context("the cell's broker did not answer")
                .flatten()
                .map_err(|error| {
                    self.kill();
                    Code::CANNOT_CONFINE.because(error)
                })?;
        }
        if is_new {
            (*self.survey.lock(), *self.patrolled.lock()) = (survey.clone(), survey.clone());
        }
        Ok(())
    }

    /// Waits until all that a run has left is in the ledger. If that takes too long, it ends the cell and says no.
    pub async fn settle(&self, tag: Tag, patience: Duration) -> bool {
        tokio::time::timeout(patience, self.link.monitor.settle(tag))
            .await
            .inspect_err(|_| self.kill())
            .is_ok()
    }

    /// Hides the credential stores that the user has made since the cell's last run began.
    /// Ends the cell if they cannot be looked for.
    pub fn hide_new_secrets(&self) {
        let Some(_alone) = self.visit.try_lock() else {
            return;
        };
        let last = self.patrolled.lock().clone();
        let newer = last.again().inspect_err(|error| {
            let why = format!("its posture no longer resolves: {}", error.message);
            self.ledger.tell_all(|| News::Lost(why.clone()));
            self.kill();
        });
        if let Ok(Some(survey)) = newer {
            let is_store = |guard: &&Guard| {
                guard.kind == GuardKind::Hidden && !survey.posture.worktree.holds(&guard.path)
            };
            self.link.monitor.add_guards(
                survey
                    .posture
                    .guards
                    .iter()
                    .filter(is_store)
                    .cloned()
                    .collect(),
            );
            *self.patrolled.lock() = Arc::new(survey);
        }
    }

    pub fn touch(&self) {
        *self.last_used.lock() = Instant::now();
    }

    /// How long it has had no run and no process.
    fn idle_since(self: &Arc<Self>) -> Option<Instant> {
        (Arc::strong_count(self) == 1 && self.link.empty.load(Relaxed))
            .then(|| *self.last_used.lock())
    }
}

impl Drop for Cell {
    fn drop(&mut self) {
        self.link.kill();
    }
}
