//! The shim's loop: start runs, reap processes, and end runs whole.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal, kill, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use pinfold_protocol::wire::Inbox;
use rustix::event::{PollFd, PollFlags, poll};

use crate::launch::Launcher;
use crate::sys::{self, Waited};
use pinfold_protocol::shim::{Exit, Notice, Order, Start, Stream, Tag};

/// If killed processes have not gone by then, the whole cell ends instead.
const KILL_PATIENCE: Duration = Duration::from_secs(5);

struct Run {
    tag: Tag,
    on_terminal: bool,
    leave_nothing: bool,
}

struct Runs<'a> {
    control: BorrowedFd<'a>,
    launcher: Launcher,
    /// By first process.
    active: HashMap<Pid, Run>,
    /// Reaped, and not yet reported.
    ended: Vec<(Run, Exit)>,
    cell_empty: bool,
}

pub fn serve(control: BorrowedFd, mut inbox: Inbox, launcher: Launcher) -> Result<()> {
    let children = SigSet::from(Signal::SIGCHLD);
    children.thread_block()?;
    let children = SignalFd::with_flags(&children, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    let mut runs = Runs {
        control,
        launcher,
        active: HashMap::new(),
        ended: Vec::new(),
        cell_empty: true,
    };
    loop {
        while let Some(order) = inbox.message()? {
            runs.obey(order, &mut inbox)?;
        }
        runs.report_ended()?;
        let mut fds = [
            PollFd::new(&control, PollFlags::IN),
            PollFd::new(&children, PollFlags::IN),
        ];
        rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
        let [orders, exits] = fds.map(|fd| !fd.revents().is_empty());
        if exits {
            children.read_signal()?;
            runs.reap()?;
            if runs.cell_empty && runs.ended.is_empty() {
                runs.tell(&Notice::Empty)?;
            }
        }
        if orders && inbox.fill(control)?.0 == 0 {
            return Ok(());
        }
    }
}

impl Runs<'_> {
    fn tell(&self, notice: &Notice) -> io::Result<()> {
        pinfold_protocol::wire::send(self.control, notice, &[])
    }

    fn obey(&mut self, order: Order, inbox: &mut Inbox) -> Result<()> {
        match order {
            Order::Start(start) => self.start(&start, inbox)?,
            Order::Signal(tag, number) => {
                let signal = Signal::try_from(number)?;
                for (pid, run) in self.active.iter().filter(|(_, run)| run.tag == tag) {
                    match signal {
                        // A terminal's leader passes signals on, but cannot catch this one.
                        Signal::SIGKILL if run.on_terminal => {
                            return self.kill_where(|other| other == tag);
                        }
                        _ => _ = killpg(*pid, signal),
                    }
                }
            }
            Order::Kill(tag) => self.kill_where(|other| other == tag)?,
            Order::Sweep => {
                let running: Vec<Tag> = self.active.values().map(|run| run.tag).collect();
                self.kill_where(|tag| !running.contains(&tag))?;
                self.tell(&Notice::Swept)?;
            }
        }
        Ok(())
    }

    fn start(&mut self, start: &Start, inbox: &mut Inbox) -> Result<()> {
        let count = start
            .stdio
            .iter()
            .filter(|stream| **stream == Stream::Pipe)
            .count();
        let pipes = inbox
            .take_fds(count)
            .context("an order came without its pipes")?;
        match self.launcher.launch(start, &pipes) {
            Ok((pid, master)) => {
                self.active.insert(
                    pid,
                    Run {
                        tag: start.tag,
                        on_terminal: master.is_some(),
                        leave_nothing: start.leave_nothing,
                    },
                );
                if let Some(master) = master {
                    pinfold_protocol::wire::send(
                        self.control,
                        &Notice::Terminal(start.tag),
                        &[master.as_fd()],
                    )?;
                }
            }
            Err(why) => self.tell(&Notice::NotStarted(start.tag, why))?,
        }
        Ok(())
    }

    fn reap(&mut self) -> Result<()> {
        loop {
            match sys::wait_any()? {
                Waited::Ended(pid, exit) => self
                    .ended
                    .extend(self.active.remove(&pid).map(|run| (run, exit))),
                Waited::Stopped(pid) => {
                    if let Some(run) = self.active.get(&pid).filter(|run| run.on_terminal) {
                        self.tell(&Notice::Stopped(run.tag))?;
                    }
                }
                Waited::Nothing { no_children } => {
                    self.cell_empty = no_children;
                    return Ok(());
                }
            }
        }
    }

    fn report_ended(&mut self) -> Result<()> {
        while let Some((run, exit)) = self.ended.pop() {
            if run.leave_nothing && !self.cell_empty {
                self.kill_where(|tag| tag == run.tag)?;
            }
            self.tell(&Notice::Exited(
                run.tag,
                Exit {
                    cell_empty: self.cell_empty && self.active.is_empty(),
                    ..exit
                },
            ))?;
        }
        Ok(())
    }

    /// Kills until a scan finds none. A process cannot dodge by forking and exiting: its eldest
    /// ancestor is the shim's child, and stays in sight, if only as a zombie, until it is reaped.
    fn kill_where(&mut self, doomed: impl Fn(Tag) -> bool) -> Result<()> {
        let began = Instant::now();
        loop {
            let mut found = false;
            for entry in std::fs::read_dir("/proc")? {
                let pid = entry?
                    .file_name()
                    .to_str()
                    .and_then(|name| name.parse().ok())
                    .filter(|pid| *pid != 1)
                    .map(Pid::from_raw);
                if let Some(pid) = pid.filter(|pid| sys::tag_of(*pid).is_some_and(&doomed)) {
                    _ = kill(pid, Signal::SIGKILL);
                    found = true;
                }
            }
            if !found {
                return Ok(());
            }
            anyhow::ensure!(
                began.elapsed() < KILL_PATIENCE,
                "killed processes did not end"
            );
            std::thread::sleep(Duration::from_micros(200));
            self.reap()?;
        }
    }
}
