//! The life of a run: its posture, its cell, its record, the tool, and its report.

mod prepare;
mod record;
mod remote;
mod streams;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use pinfold_policy::{Denial, OsText, Posture, Rule};
use pinfold_protocol::api::{
    Code, Error, EventKind, Finished, Modes, Progress, Report, Run, SealedPosture, Switched,
    Waiting,
};
use pinfold_protocol::shim::{Exit, NotStarted, Order, Start, Tag, status_for};
pub use remote::{Control, Remote};
use serde_json::{Value, json};
pub use streams::{SparePipes, missing_descriptors, release};
use tokio::sync::mpsc::{self, Receiver, Sender, UnboundedReceiver};

use crate::api::Session;
use crate::cell::{Cell, Commission, News, Usage};
use crate::store::{Event, Lifetime, StoredSpace};
use crate::survey::Survey;
use streams::Streams;

/// A shim that has not ended a run by then is ended itself, with its cell.
const KILL_PATIENCE: Duration = Duration::from_secs(6);
/// The same for a broker that has not judged what a run left.
const SETTLE_PATIENCE: Duration = Duration::from_secs(120);
/// How often the modes of a plain terminal are looked at: sooner than anyone types after a prompt.
const MODES_ROUND: Duration = Duration::from_millis(25);

pub async fn posture(session: &Session, call: Run) -> Result<SealedPosture, Error> {
    let survey = prepare::survey(session, &call, prepare::space(session, &call)?.as_ref()).await?;
    Ok(SealedPosture {
        digest: survey.digest.clone(),
        posture: (*survey.posture).clone(),
    })
}

pub async fn run(
    session: &Session,
    request: &Value,
    mut call: Run,
    pipes: Vec<OwnedFd>,
    inbound: remote::Inbound,
) -> Result<Finished, Error> {
    let supervisor = &session.supervisor;
    let _share = supervisor.runs.take(
        session.user.uid,
        supervisor.settings().policy.per_user.runs,
        "runs",
    )?;
    let (mut running, streams) = Running::start(session, &mut call, pipes)
        .await
        .inspect_err(|error| record::refusal(session, &call, error))?;
    let (tidings, told) = mpsc::channel(16);
    let id = supervisor.store.run_id(running.tag as i64);
    // A caller that holds the pipes itself has no use for it.
    if call.stream && call.stdio.is_none() {
        _ = tidings.try_send(Tiding::Started);
    }
    let watch = async {
        let ending = running
            .watch(&call, inbound.controls, &streams, tidings)
            .await;
        let report = running.finish(ending).await;
        streams.close();
        report
    };
    let (report, [stdout, stderr], ()) = tokio::join!(
        watch,
        streams.carry(session, request, &call, inbound.input),
        tell(session, request, &id, told)
    );
    // Tidying up waits until the answer has gone.
    let (cell, supervisor) = (running.cell, supervisor.clone());
    tokio::spawn(async move {
        drop((streams, cell));
        supervisor.restock();
    });
    Ok(Finished {
        report: report?,
        stdout: stdout.text,
        stderr: stderr.text,
        stdout_truncated: stdout.truncated,
        stderr_truncated: stderr.truncated,
    })
}

/// What the caller is told while a run goes on. It waits in a queue, so that a caller who does
/// not read cannot hold up a timeout.
enum Tiding {
    Started,
    Stopped,
    Modes(Modes),
    Waiting(i64, String),
}

async fn tell(session: &Session, request: &Value, run: &str, mut told: Receiver<Tiding>) {
    while let Some(tiding) = told.recv().await {
        let progress = Progress {
            request: request.clone(),
            run: run.into(),
        };
        match tiding {
            Tiding::Started => session.notify("run.started", &progress).await,
            Tiding::Stopped => session.notify("run.stopped", &progress).await,
            Tiding::Modes(modes) => {
                session
                    .notify(
                        "run.modes",
                        &Switched {
                            request: progress.request,
                            modes,
                        },
                    )
                    .await
            }
            Tiding::Waiting(approval_id, summary) => {
                session
                    .notify(
                        "run.waiting",
                        &Waiting {
                            request: progress.request,
                            approval_id,
                            summary,
                        },
                    )
                    .await
            }
        }
    }
}

struct Running<'a> {
    session: &'a Session,
    survey: Arc<Survey>,
    cell: Arc<Cell>,
    tag: Tag,
    news: UnboundedReceiver<News>,
    usage: Option<Usage>,
    began: Instant,
    timed_out: bool,
    cancelled: bool,
}

enum Ending {
    Exited(Exit),
    NotStarted(NotStarted),
    Lost(String),
}

impl<'a> Running<'a> {
    /// Finds the run's cell. Its space can be changed, stopped or deleted while that takes.
    async fn place(
        session: &Session,
        call: &Run,
    ) -> Result<(Option<StoredSpace>, Arc<Survey>, Arc<Cell>), Error> {
        let supervisor = &session.supervisor;
        loop {
            let (changes, space) = (
                supervisor.change_count.load(Relaxed),
                prepare::space(session, call)?,
            );
            let survey = prepare::survey(session, call, space.as_ref()).await?;
            let cell = supervisor
                .pool
                .cell(&Commission {
                    supervisor,
                    survey: &survey,
                    space: space.as_ref(),
                })
                .await?;
            let Some(then) = space
                .as_ref()
                .filter(|_| supervisor.change_count.load(Relaxed) != changes)
            else {
                return Ok((space, survey, cell));
            };
            supervisor.follow(then.id).await;
            let now = supervisor.store.space_by_id(then.id)?.definition;
            if now.stops != then.definition.stops {
                return Err(Code::CONFLICT.because("the space was stopped as the run was starting"));
            } else if now.terms == then.definition.terms {
                return Ok((space, survey, cell));
            }
        }
    }

    async fn start(
        session: &'a Session,
        call: &mut Run,
        pipes: Vec<OwnedFd>,
    ) -> Result<(Self, Streams), Error> {
        let supervisor = &session.supervisor;
        if supervisor.draining.is_cancelled() {
            return Err(Code::CANNOT_CONFINE.because("the daemon is stopping"));
        }
        prepare::check(call)?;
        // Cells keep files in the state folder too, so its loss can be what they fail on.
        let (space, survey, cell) = Self::place(session, call)
            .await
            .map_err(|error| supervisor.store.check_place().err().unwrap_or(error))?;
        let (streams, stdio, theirs) = Streams::open(
            call,
            pipes,
            session.user.uid,
            survey.posture.user.uid,
            &supervisor.spare_pipes,
        )?;
        let (cwd, make_cwd) = prepare::folder(call, &survey.posture)?;

        // A daemon that was stalled finds calls whose callers have given up.
        if session.has_hung_up() {
            return Err(Code::CONFLICT.because("the caller has gone"));
        }
        // The record comes first. If it cannot be written, the tool does not start.
        let redactor = cell.ledger.learn(prepare::variables(call));
        let detail = json!({ "actor": session.user.uid, "caller_pid": session.pid, "argv": prepare::recorded(&call.argv, &redactor), "cwd": cwd });
        let event = Event::new(EventKind::RunStart, &cell.ledger.subject, &detail)
            .with_posture(&survey.digest);
        let tag = supervisor
            .store
            .record_start(&event, &survey.digest, &survey.json)? as Tag;

        let start = Arc::new(Start {
            tag,
            env: prepare::environment(call, &survey.posture, &cwd),
            argv: std::mem::take(&mut call.argv),
            umask: call.umask.unwrap_or(0o022),
            terminal: call
                .terminal
                .map(|terminal| (terminal.rows, terminal.columns, terminal.plain)),
            leave_nothing: space.is_none() || supervisor.lifetime != Lifetime::Daemon,
            cwd,
            make_cwd,
            stdio,
        });
        let (sender, news) = mpsc::unbounded_channel();
        let (usage, began) = (
            cell.cgroup.as_ref().map(|cgroup| cgroup.usage()),
            Instant::now(),
        );
        cell.open(start.clone(), sender);
        cell.order(
            &Order::Start(start),
            &theirs.iter().map(AsFd::as_fd).collect::<Vec<_>>(),
        )
        .await;
        Ok((
            Self {
                session,
                survey,
                cell,
                tag,
                news,
                usage,
                began,
                timed_out: false,
                cancelled: false,
            },
            streams,
        ))
    }

    /// Waits for the run's first process to end, and ends the run when its time or caller is gone.
    async fn watch(
        &mut self,
        call: &Run,
        mut controls: Receiver<Control>,
        streams: &Streams,
        tidings: Sender<Tiding>,
    ) -> Ending {
        let mut deadline = call
            .timeout_ms
            .and_then(|ms| self.began.checked_add(Duration::from_millis(ms)));
        let (is_plain, mut told) = (call.terminal.is_some_and(|it| it.plain), Modes::USUAL);
        loop {
            let is_doomed = self.timed_out || self.cancelled;
            let due = async {
                match deadline {
                    Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                biased;
                news = self.news.recv() => match news.unwrap_or_else(|| News::Lost("it was closed".into())) {
                    News::Exited(exit) => return Ending::Exited(exit),
                    News::NotStarted(why) => return Ending::NotStarted(why),
                    News::Lost(why) => return Ending::Lost(why),
                    News::Terminal(master) => streams.attach_terminal(master),
                    News::Stopped => _ = tidings.try_send(Tiding::Stopped),
                    News::Waiting(id, summary) if call.stream => _ = tidings.try_send(Tiding::Waiting(id, summary)),
                    News::Waiting(..) => {}
                },
                () = due => match is_doomed {
                    true => (deadline, ()) = (None, self.cell.kill()),
                    false => self.timed_out = true,
                },
                () = self.session.gone.cancelled(), if !is_doomed => self.cancelled = true,
                Some(control) = controls.recv(), if !is_doomed => match control {
                    Control::Cancel => self.cancelled = true,
                    Control::Signal(signal) => self.cell.order(&Order::Signal(self.tag, signal as i32), &[]).await,
                    Control::Resize(rows, columns) => streams.resize(rows, columns),
                },
                () = async { tokio::time::sleep(MODES_ROUND).await }, if is_plain => {}
            }
            if let Some(modes) = is_plain.then(|| streams.modes()).flatten()
                && modes != told
                && tidings.try_send(Tiding::Modes(modes)).is_ok()
            {
                told = modes;
            }
            if !is_doomed && (self.timed_out || self.cancelled) {
                deadline = Some(Instant::now() + KILL_PATIENCE);
                self.cell.order(&Order::Kill(self.tag), &[]).await;
            }
        }
    }

    async fn finish(&self, ending: Ending) -> Result<Report, Error> {
        let (cell, posture, store) = (
            &self.cell,
            &self.survey.posture,
            &self.session.supervisor.store,
        );
        let duration_us = self.began.elapsed().as_micros() as u64;
        let is_setup = matches!(ending, Ending::NotStarted(NotStarted::Setup(_)));
        let (exit, mut error) = match ending {
            Ending::Exited(exit) => (exit, None),
            Ending::Lost(why) => (
                Exit {
                    signal: Some(libc::SIGKILL),
                    ..Exit::default()
                },
                Some(format!("the cell ended under the run: {why}")),
            ),
            Ending::NotStarted(NotStarted::Setup(why)) => (Exit::default(), Some(why)),
            Ending::NotStarted(NotStarted::Program { path, errno }) => {
                if let Some(denial) = posture
                    .refuses_to_execute(&path)
                    .filter(|_| errno == libc::EACCES)
                {
                    cell.ledger.deny(Some(self.tag), denial);
                }
                (
                    Exit {
                        code: Some(status_for(errno)),
                        ..Exit::default()
                    },
                    Some(not_started(&path, errno)),
                )
            }
        };
        if cell.is_retired() && !exit.cell_empty {
            cell.order(&Order::Kill(self.tag), &[]).await;
        }
        // A broker that has stalled must not hold up a run that is being ended.
        let patience = if self.timed_out || self.cancelled {
            KILL_PATIENCE
        } else {
            SETTLE_PATIENCE
        };
        if !cell.settle(self.tag, patience).await {
            error = error.or(Some(
                "the cell was ended, as its broker did not answer".into(),
            ));
        }
        if let (Some(before), Some(cgroup)) = (self.usage, &cell.cgroup) {
            limits_hit(posture, before, cgroup.usage())
                .for_each(|denial| cell.ledger.deny(Some(self.tag), denial));
        }
        let report = Report {
            run: store.run_id(self.tag as i64),
            mode: posture.mode,
            posture: self.survey.digest.clone(),
            exit_code: exit.code,
            signal: exit.signal,
            timed_out: self.timed_out,
            cancelled: self.cancelled,
            denials: cell.ledger.close(self.tag).denials,
            cpu_us: exit.cpu_us,
            peak_memory_bytes: exit.peak_bytes,
            duration_us,
            error,
        };
        cell.touch();
        let recorded = store.record(
            &record::end_event(&report, &cell.ledger.subject, &cell.ledger.redactor())
                .of_run(Some(self.tag as i64)),
        );
        if cell.cgroup.is_some() && self.session.supervisor.lifetime != Lifetime::Daemon {
            cell.end().await;
        }
        recorded.map_err(|error| {
            error.code.because(format_args!(
                "the tool ran, but its end could not be recorded: {error}"
            ))
        })?;
        match report.error {
            Some(why) if is_setup => Err(Code::CANNOT_CONFINE.because(why)),
            _ => Ok(report),
        }
    }
}

fn not_started(program: &OsText, errno: i32) -> String {
    match errno {
        libc::ENOENT if !program.as_bytes().contains(&b'/') => {
            format!("{program}: command not found")
        }
        _ => format!(
            "cannot run {program}: {}",
            nix::errno::Errno::from_raw(errno).desc()
        ),
    }
}

fn limits_hit(posture: &Posture, before: Usage, after: Usage) -> impl Iterator<Item = Denial> {
    let memory = posture
        .limits
        .memory
        .filter(|_| after.out_of_memory > before.out_of_memory);
    let processes = posture
        .limits
        .processes
        .filter(|_| after.forks_refused > before.forks_refused);
    let memory =
        memory.map(|most| posture.denial(Rule::Limit, "allocate", format_args!("memory ({most})")));
    memory.into_iter().chain(
        processes
            .map(|most| posture.denial(Rule::Limit, "fork", format_args!("processes ({most})"))),
    )
}
