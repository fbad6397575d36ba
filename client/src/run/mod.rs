//! `pinfold run`: hands one program to the supervisor, and stands between it and the caller.

mod pace;
mod relay;
mod report;
mod signals;
mod terminal;

use std::ffi::OsString;
use std::io::Write;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::libc;
use nix::sys::signal::Signal;
use pace::Pace;
use pinfold_client::protocol::{
    Finished, Input, Output, Release, Report, Resize, Run, SendSignal, Switched, Waiting,
};
use pinfold_client::{Client, Incoming};
use pinfold_policy::ClassSet;
use pinfold_supervisor::Lifetime;
use relay::{Plumbing, Relay};
use report::ReportFile;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde_json::Value;
use signals::{Interrupt, Signals};
use terminal::Screen;

use crate::posture::Choice;
use crate::{link, output};

const CTRL_C: u8 = 3;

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
            attend(&mut Client::over(socket), call)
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

struct Attendant<'a> {
    client: &'a mut Client,
    request: Value,
    signals: Signals,
    screen: Option<Screen>,
    relays: Vec<Relay>,
}

fn attend(client: &mut Client, mut call: Run) -> Result<Outcome> {
    let Plumbing {
        stdio,
        passed,
        relays,
        screen,
    } = Plumbing::new()?;
    (call.stdio, call.terminal) = (Some(stdio), screen.as_ref().map(Screen::describe));
    let signals = Signals::catch()?;
    let request = client
        .begin(&call, &passed.iter().map(AsFd::as_fd).collect::<Vec<_>>())?
        .into();
    drop(passed);
    let mut attendant = Attendant {
        client,
        request,
        signals,
        screen,
        relays,
    };
    let report = attendant.wait()?;
    let interrupt = attendant.signals.interrupt;
    drop((attendant.screen, attendant.signals));
    let unfinished: Vec<_> = attendant
        .relays
        .iter_mut()
        .filter_map(Relay::finish)
        .collect();
    if !unfinished.is_empty() {
        _ = attendant.client.notify(
            &Release {
                descriptors: unfinished.len(),
            },
            &unfinished.iter().map(AsFd::as_fd).collect::<Vec<_>>(),
        );
    }
    Ok(Outcome {
        report,
        has_lost: attendant.relays.iter().any(|relay| relay.has_lost),
        interrupt,
    })
}

impl Attendant<'_> {
    fn wait(&mut self) -> Result<Report> {
        let mut pace = Pace::new();
        loop {
            let keys = self.screen.as_ref().map(Screen::keys);
            let mut fds = vec![
                PollFd::new(&*self.client, PollFlags::IN),
                PollFd::new(&self.signals, PollFlags::IN),
            ];
            if let Some(pause) = pace.pause() {
                _ = poll(&mut fds, Some(&pause));
            }
            fds.extend(self.relays.iter().filter_map(Relay::awaited));
            fds.extend(
                keys.flatten()
                    .map(|keys| PollFd::from_borrowed_fd(keys, PollFlags::IN)),
            );
            // Whether the keyboard is this run's to read can change without notice.
            let patience = keys.map(|_| Timespec {
                tv_sec: 0,
                tv_nsec: 200_000_000,
            });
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
                if data.as_bytes().contains(&CTRL_C) {
                    self.signals.interrupt = Some(Interrupt::Typed);
                }
                self.client.notify(
                    &Input {
                        request: self.request.clone(),
                        data,
                        end,
                    },
                    &[],
                )?;
            }
            if ready[1] {
                self.pass_signal()?;
            }
            if ready[0] {
                self.client
                    .fill()
                    .map_err(pinfold_client::ClientError::from)?;
                while let Some(incoming) = self.client.arrived()? {
                    if incoming.method.is_none() {
                        return Ok(incoming.body::<Finished>()?.report);
                    }
                    self.hear(incoming)?;
                }
            }
        }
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

    fn signal(&self, signal: Signal) -> Result<()> {
        Ok(self.client.notify(
            &SendSignal {
                request: self.request.clone(),
                signal: signal as i32,
            },
            &[],
        )?)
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
            Some(signal) => self.signal(signal),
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
        Ok(self.client.notify(
            &Resize {
                request: self.request.clone(),
                rows: size.rows,
                columns: size.columns,
            },
            &[],
        )?)
    }
}
