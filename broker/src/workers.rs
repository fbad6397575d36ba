//! The threads that answer calls.
//!
//! The kernel wakes every thread that waits for a call, so one tool is served fastest by one thread.
//! A monitor adds another when calls queue up or one is slow, and a thread that is no longer needed ends.

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread::{self, Thread};
use std::time::Duration;

use nix::sched::{CloneFlags, unshare};
use parking_lot::Mutex;

use crate::call::Broker;
use crate::dispatch;
use crate::tool::Cache;

/// How often the monitor looks, while calls come. A call can wait this long for a thread.
const ROUND: Duration = Duration::from_millis(1);
/// A thread ends when another was idle after this many of its calls in a row.
const SURPLUS_CALLS: u32 = 256;
const MOST_WORKERS: usize = 1024;

struct Pool {
    broker: &'static Broker,
    workers: Mutex<usize>,
    idle: AtomicUsize,
    calls: AtomicU64,
    is_monitored: AtomicBool,
    monitor: OnceLock<Option<Thread>>,
}

pub fn start(broker: &'static Broker) -> io::Result<()> {
    let pool = Pool {
        broker,
        workers: 0.into(),
        idle: 0.into(),
        calls: 0.into(),
        is_monitored: false.into(),
        monitor: OnceLock::new(),
    };
    Box::leak(Box::new(pool)).add_worker()
}

impl Pool {
    fn add_worker(&'static self) -> io::Result<()> {
        let work = || {
            if let Err(error) = self.work() {
                self.broker
                    .link
                    .fail(format_args!("cannot take trapped calls: {error}"));
            }
            self.count(-1);
        };
        self.count(1);
        let started = thread::Builder::new().name("worker".into()).spawn(work);
        started.map(drop).inspect_err(|_| self.count(-1))
    }

    fn count(&self, change: isize) {
        let mut workers = self.workers.lock();
        *workers = workers.saturating_add_signed(change);
        // With several, it would draw all of them and their tools onto one processor.
        self.broker.listener.set_sync_wake_up(*workers == 1);
    }

    fn work(&'static self) -> io::Result<()> {
        // Each thread takes on the umask and the folder that its call needs.
        unshare(CloneFlags::CLONE_FS)?;
        let (locks, cache, mut surplus) = (self.broker.locks(), Cache::default(), 0);
        self.idle.fetch_add(1, SeqCst);
        while let Some(call) = self.broker.listener.receive()? {
            let is_needed = self.idle.fetch_sub(1, SeqCst) == 1;
            self.calls.fetch_add(1, SeqCst);
            if !self.is_monitored.load(SeqCst) && !self.is_monitored.swap(true, SeqCst) {
                self.wake_monitor();
            }
            let answer = dispatch::answer(self.broker, &locks, &cache, call);
            surplus = if is_needed { 0 } else { surplus + 1 };
            // Before the answer, which hands the processor to the tool: its next call is no queue.
            let stays = surplus < SURPLUS_CALLS;
            self.idle.fetch_add(stays.into(), SeqCst);
            self.broker.listener.answer(&call, answer);
            if !stays {
                break;
            }
        }
        Ok(())
    }

    /// Without one, calls are answered one at a time.
    fn wake_monitor(&'static self) {
        let start = || {
            Some(
                thread::Builder::new()
                    .name("monitor".into())
                    .spawn(|| self.monitor())
                    .ok()?
                    .thread()
                    .clone(),
            )
        };
        self.monitor
            .get_or_init(start)
            .iter()
            .for_each(Thread::unpark);
    }

    /// Whether a call waits although every thread is still at work on one of the first `calls`.
    fn has_queue(&self, calls: u64) -> bool {
        self.broker.listener.has_queue()
            && self.idle.load(SeqCst) == 0
            && self.calls.load(SeqCst) == calls
    }

    fn monitor(&'static self) {
        let mut seen = 0;
        loop {
            thread::sleep(ROUND);
            let is_still = std::mem::replace(&mut seen, self.calls.load(SeqCst)) == seen;
            if self.idle.load(SeqCst) == 0 {
                if (is_still || self.has_queue(seen)) && *self.workers.lock() < MOST_WORKERS {
                    _ = self.add_worker();
                }
            } else if is_still {
                self.is_monitored.store(false, SeqCst);
                if self.idle.load(SeqCst) > 0 {
                    thread::park();
                }
            }
        }
    }
}
