//! `pinfold run`: hands one program to the supervisor, and stands between it and the caller.

mod connection;
mod pace;
mod relay;
mod report;
mod signals;
mod terminal;
mod watchdog;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use connection::Connection;
use nix::libc;
use nix::sys::signal::Signal;
use pace::Pace;
use pinfold_client::Incoming;
use pinfold_client::protocol::{
    Finished, Hello, Input, Output, Release, Report, Resize, Run, SendSignal, Switched, Waiting,
};
use pinfold_policy::{ClassSet, OsText};
use pinfold_supervisor::Lifetime;
use relay::{Plumbing, Relay};
use report::ReportFile;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use signals::{Interrupt, Signals};
use terminal::Screen;
use watchdog::{Cause, Watchdog};

use crate::posture::Choice;
use crate::{link, output};

const CTRL_C: u8 = 3;
const TIMED_OUT: i32 = 124;

/// The ids of the command's calls.
const RUN: u64 = 1;
const PROBE: u64 = 2;

/// Whether the keyboard is this run's to read can change without notice.
const KEYBOARD_ROUND: Duration = Duration::from_millis(200);

const AFTER_HELP: &str = "Examples:
  pinfold run --mode plan -- git log -3
  pinfold run --deny gitPush --timeout 10m -- cargo test

Exit status: the tool's own, or 128 + a signal; 124 timed out; 125 Pinfold failed or refused;
126 not executable; 127 not found.";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    #[command(flatten)]
    choice: Choice,
    /// End the program and all that it started after this long, as in 30s
    #[arg(long, value_name = "TIME", value_parser = parse_timeout)]
    timeout: Option<Duration>,
    /// Write the report, as JSON, to this file
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Do not print what was denied
    #[arg(long, short)]
    quiet: bool,
    /// The program and its arguments. No shell reads them
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    argv: Vec<OsString>,
}

fn parse_timeout(text: &str) -> Result<Duration, String> {
    let time = text
        .parse()
        .map(Duration::from_secs)
        .or_else(|_| humantime::parse_duration(text))
        .map_err(|error| error.to_string())?;
    if time.as_millis() > 0 {
        Ok(time)
    } else {
        Err("it must be at least 1ms; leave it out for no limit".into())
    }
}

impl Args {
    pub fn execute(mut self) -> Result<u8> {
        let policy = self.choice.policy.take();
        let umask = rustix::process::umask(rustix::fs::Mode::RWXG | rustix::fs::Mode::RWXO);
        rustix::process::umask(umask);
        let call = Run {
            argv: self.argv.into_iter().map(Into::into).collect(),
            cwd: Some(
                std::env::current_dir()
                    .context("cannot find the current folder")?
                    .into(),
            ),
            umask: Some(umask.bits()),
            timeout_ms: self
                .timeout
                .map(|time| time.as_millis().try_into().unwrap_or(u64::MAX)),
            replace_env: true,
            stream: true,
            exact: true,
            ..self.choice.into_call()?.into()
        };
        let report_file = self
            .report
            .map(|path| ReportFile::open(path, call.worktree.as_deref()))
            .transpose()?;
        let denied = call
            .mode
            .map_or(call.deny, |mode| mode.profile().denied.union(call.deny));
        let lifetime = Lifetime::OneRun {
            isolated: !denied.intersection(ClassSet::GATEWAY).is_empty(),
        };
        let Outcome {
            report,
            has_lost,
            interrupt,
        } = link::over_socket(policy, lifetime, |socket| {
            attend(Connection::over(socket)?, call)
        })?;
        report_file.map_or(Ok(()), |file| file.write(&report))?;
        report.error.iter().for_each(output::remark);
        if !self.quiet {
            if let (true, Some(time)) = (report.timed_out, self.timeout) {
                output::remark(format_args!(
                    "timed out after {}",
                    humantime::format_duration(time)
                ));
            }
            _ = std::io::stderr()
                .write_all(output::explain(&report.denials, &report.run).as_bytes());
        }
        if let (Some(interrupt), Some(libc::SIGINT)) = (interrupt, report.signal) {
            interrupt.pass_on();
        }
        Ok(match report.status() {
            0 if has_lost => crate::FAILED,
            status => status as u8,
        })
    }
}

struct Outcome {
    report: Report,
    /// A stream could not be relayed whole.
    has_lost: bool,
    interrupt: Option<Interrupt>,
}

struct Attendant {
    connection: Connection,
    watchdog: Watchdog,
    signals: Signals,
    screen: Option<Screen>,
    relays: Vec<Relay>,
}

enum Ending {
    Finished(Report),
    Stalled(Cause),
}

fn attend(mut connection: Connection, mut call: Run) -> Result<Outcome> {
    let Plumbing {
        stdio,
        passed,
        relays,
        screen,
    } = Plumbing::new()?;
    (call.stdio, call.terminal) = (Some(stdio), screen.as_ref().map(Screen::describe));
    let signals = Signals::catch()?;
    connection.send(Some(RUN), &call, passed)?;
    let mut attendant = Attendant {
        connection,
        watchdog: Watchdog::new(call.timeout_ms.map(Duration::from_millis)),
        signals,
        screen,
        relays,
    };
    let ending = attendant.wait()?;
    let interrupt = attendant.signals.interrupt;
    drop((attendant.screen, attendant.signals));
    let report = match ending {
        Ending::Finished(report) => report,
        Ending::Stalled(cause) => give_up(cause, interrupt),
    };
    let unfinished: Vec<_> = attendant
        .relays
        .iter_mut()
        .filter_map(Relay::finish)
        .collect();
    if !unfinished.is_empty() {
        let release = Release {
            descriptors: unfinished.len(),
        };
        _ = attendant.connection.send(None, &release, unfinished);
    }
    Ok(Outcome {
        report,
        has_lost: attendant.relays.iter().any(|relay| relay.has_lost),
        interrupt,
    })
}

/// Ends the process here, as returning would wait for an embedded supervisor. A daemon ends the
/// run when it finds the connection closed.
fn give_up(cause: Cause, interrupt: Option<Interrupt>) -> ! {
    let (what, status) = match cause {
        Cause::Signal(signal) => (signal.as_str(), 128 + signal as i32),
        Cause::Timeout => ("the timeout", TIMED_OUT),
    };
    output::remark(format_args!(
        "the supervisor has not answered for {} after {what}; the tool may run until the supervisor resumes or is killed",
        humantime::format_duration(watchdog::PATIENCE)
    ));
    if let (Some(interrupt), Cause::Signal(Signal::SIGINT)) = (interrupt, cause) {
        interrupt.pass_on();
    }
    std::process::exit(status)
}

impl Attendant {
    fn wait(&mut self) -> Result<Ending> {
        let mut pace = Pace::new();
        loop {
            if let Some(data) = self.screen.as_mut().and_then(Screen::typed_ahead) {
                self.pass_keys(data, false)?;
            }
            if self.watchdog.is_probe_due() {
                self.probe(Cause::Timeout)?;
            }
            // This comes before the look at the socket, so that time which the command itself
            // spent stopped or blocked does not count against the supervisor.
            let lapsed = self.watchdog.lapsed();
            let keys = self.screen.as_ref().map(Screen::keys);
            let mut fds = vec![
                self.connection.awaited(),
                PollFd::new(&self.signals, PollFlags::IN),
            ];
            if let Some(pause) = pace.pause() {
                _ = poll(&mut fds, Some(&pause));
            }
            fds.extend(self.relays.iter().filter_map(Relay::awaited));
            fds.extend(
                keys.flatten()
                    .filter(|_| self.connection.has_room())
                    .map(|keys| PollFd::from_borrowed_fd(keys, PollFlags::IN)),
            );
            let patience = [keys.map(|_| KEYBOARD_ROUND), self.watchdog.time_left()]
                .into_iter()
                .flatten()
                .min()
                .and_then(|time| Timespec::try_from(time).ok());
            rustix::io::retry_on_intr(|| poll(&mut fds, patience.as_ref()))?;
            let ready: Vec<bool> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
            let (mut others, mut moved) = (ready[2..].iter().copied(), 0);
            for relay in self
                .relays
                .iter_mut()
                .filter(|relay| relay.awaited().is_some())
            {
                if others.next() == Some(true) {
                    moved += relay.step();
                }
            }
            pace.note(moved);
            if let Some((data, end)) = self
                .screen
                .as_mut()
                .filter(|_| others.next() == Some(true))
                .and_then(Screen::read)
            {
                self.pass_keys(data, end)?;
            }
            if ready[1] {
                self.pass_signal()?;
            }
            if ready[0] {
                if let Some(report) = self.exchange()? {
                    return Ok(Ending::Finished(report));
                }
            } else if let Some(cause) = lapsed {
                return Ok(Ending::Stalled(cause));
            }
        }
    }

    /// Sends and reads what the socket is ready for. Returns the report, once it has come.
    fn exchange(&mut self) -> Result<Option<Report>> {
        self.connection.flush()?;
        self.connection.fill()?;
        while let Some(incoming) = self.connection.arrived()? {
            match (&incoming.method, incoming.id) {
                (Some(_), _) => self.hear(incoming)?,
                (None, Some(PROBE)) => self.watchdog.answered(),
                (None, _) => return Ok(Some(incoming.body::<Finished>()?.report)),
            }
        }
        self.watchdog.heard();
        Ok(None)
    }

    fn probe(&mut self, cause: Cause) -> Result<()> {
        self.watchdog.probed(cause);
        Ok(self.connection.send(Some(PROBE), &Hello {}, Vec::new())?)
    }

    fn pass_keys(&mut self, data: OsText, end: bool) -> Result<()> {
        let interrupts = data.as_bytes().contains(&CTRL_C);
        self.connection.notify(&Input {
            request: RUN.into(),
            data,
            end,
        })?;
        if interrupts {
            self.signals.interrupt = Some(Interrupt::Typed);
            self.probe(Cause::Signal(Signal::SIGINT))?;
        }
        Ok(())
    }

    fn hear(&mut self, incoming: Incoming) -> Result<()> {
        match (incoming.method.as_deref(), &mut self.screen) {
            (Some("run.output"), Some(screen)) => {
                screen.show(incoming.body::<Output>()?.data.as_bytes())
            }
            (Some("run.modes"), Some(screen)) => screen.want(incoming.body::<Switched>()?.modes),
            // Ctrl-Z went to the cell's terminal, so the caller's job has not been stopped yet.
            (Some("run.stopped"), Some(screen)) if screen.is_raw() => self.suspend(true)?,
            (Some("run.waiting"), _) => {
                let Waiting {
                    approval_id: id,
                    summary,
                    ..
                } = incoming.body()?;
                let end = if self.screen.is_some() { "\r\n" } else { "\n" };
                _ = write!(
                    std::io::stderr(),
                    "pinfold: waiting for `pinfold approvals approve {id}`: {}{end}",
                    pinfold_policy::printable(&summary)
                );
            }
            _ => {}
        }
        Ok(())
    }

    fn signal(&mut self, signal: Signal) -> Result<()> {
        Ok(self.connection.notify(&SendSignal {
            request: RUN.into(),
            signal: signal as i32,
        })?)
    }

    fn pass_signal(&mut self) -> Result<()> {
        match self.signals.next()? {
            None => Ok(()),
            Some(Signal::SIGWINCH | Signal::SIGCONT) => self.refresh(),
            // Without a terminal the tool's process group is orphaned, and would ignore SIGTSTP.
            Some(Signal::SIGTSTP) => self
                .signal(if self.screen.is_some() {
                    Signal::SIGTSTP
                } else {
                    Signal::SIGSTOP
                })
                .and_then(|()| self.suspend(false)),
            Some(signal @ (Signal::SIGUSR1 | Signal::SIGUSR2)) => self.signal(signal),
            Some(signal) => {
                self.signal(signal)?;
                self.probe(Cause::Signal(signal))
            }
        }
    }

    /// Stops until the shell continues this job, then continues the tool.
    fn suspend(&mut self, whole_job: bool) -> Result<()> {
        self.screen.iter_mut().for_each(Screen::restore);
        self.signals.stop(whole_job)?;
        self.refresh().and_then(|()| self.signal(Signal::SIGCONT))
    }

    fn refresh(&mut self) -> Result<()> {
        let Some(screen) = &mut self.screen else {
            return Ok(());
        };
        screen.take_over();
        let size = screen.describe();
        Ok(self.connection.notify(&Resize {
            request: RUN.into(),
            rows: size.rows,
            columns: size.columns,
        })?)
    }
}
