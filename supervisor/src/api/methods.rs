//! Which code answers each method, and who may call it.

use std::pin::Pin;
use std::sync::Arc;

use pinfold_policy::{Policy, UnknownName, harness};
use pinfold_protocol::api::*;
use pinfold_protocol::held::Action;
use pinfold_protocol::wire::Inbox;
use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::Session;
use crate::run::{self, Control, Remote};
use crate::store::Reader;
use crate::{Settings, blocking};

/// The result, as JSON.
pub type Answer = Result<String, Error>;

pub enum Route {
    Now(String),
    /// The connection is read on meanwhile.
    Later(Pin<Box<dyn Future<Output = Answer> + Send>>),
}

/// All that the socket inside a cell takes.
const FOR_AGENTS: [&str; 5] = [
    Hello::METHOD,
    GetProfile::METHOD,
    CheckTool::METHOD,
    CallVerb::METHOD,
    AwaitChange::METHOD,
];

fn encode(answer: Result<impl Serialize, Error>) -> Answer {
    serde_json::to_string(&answer?).map_err(|error| Code::INTERNAL.because(error))
}

fn now(answer: Result<impl Serialize, Error>) -> Result<Route, Error> {
    encode(answer).map(Route::Now)
}

fn later<T: Serialize>(
    answer: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<Route, Error> {
    Ok(Route::Later(Box::pin(async { encode(answer.await) })))
}

/// For a call that only waits, and so ends when its caller goes.
fn waiting<T: Serialize>(
    session: &Session,
    answer: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<Route, Error> {
    let answer = session.gone.clone().run_until_cancelled_owned(answer);
    later(async {
        answer
            .await
            .unwrap_or_else(|| Err(Code::INTERNAL.because("the caller has gone")))
    })
}

fn reading<T: Serialize + Send + 'static>(
    session: Arc<Session>,
    read: impl FnOnce(&Reader) -> Result<T, Error> + Send + 'static,
) -> Result<Route, Error> {
    later(session.read(read))
}

fn parse<C: Call>(params: Option<&RawValue>) -> Result<C, Error> {
    let text = params.map_or("{}", RawValue::get);
    if !text.starts_with('{') {
        return Err(Code::INVALID_PARAMS.because("params must be an object"));
    }
    // Only a failure is worth keeping track of the field.
    serde_json::from_str(text)
        .or_else(|_| harness::arguments(&mut serde_json::Deserializer::from_str(text)))
        .map_err(|error| Code::INVALID_PARAMS.because(error))
}

pub async fn route(
    session: &Arc<Session>,
    method: &str,
    id: Option<&Value>,
    params: Option<&RawValue>,
    inbox: &mut Inbox,
) -> Result<Route, Error> {
    if session.bound.is_some() && !FOR_AGENTS.contains(&method) {
        return Err(Code::FORBIDDEN.because("inside a cell, only the space's verbs can be called"));
    }
    let (s, supervisor) = (session.clone(), &session.supervisor);
    macro_rules! call {
        () => {
            parse(params)?
        };
    }
    match method {
        Run::METHOD => s.start_run(call!(), id, inbox),
        Input::METHOD => {
            let Input { request, data, end } = call!();
            let written = s.remote(&request)?.feed(data, end);
            later(async { written.await.map(|()| Done {}) })
        }
        SendSignal::METHOD => {
            let SendSignal { request, signal } = call!();
            let signal = signal.try_into().map_err(|_| Code::INVALID_PARAMS.because("signal: must be from 1 to 31"))?;
            s.control(&request, Control::Signal(signal))
        }
        Resize::METHOD => {
            let Resize { request, rows, columns } = call!();
            s.control(&request, Control::Resize(rows, columns))
        }
        Cancel::METHOD => s.control(&parse::<Cancel>(params)?.request, Control::Cancel),
        Release::METHOD => {
            let pipes = inbox.take_fds(parse::<Release>(params)?.descriptors).ok_or_else(run::missing_descriptors)?;
            now(run::release(&s, pipes).map(|()| Done {}))
        }
        GetPosture::METHOD => {
            let call: GetPosture = call!();
            later(async move { run::posture(&s, call.into()).await })
        }
        Hello::METHOD => {
            let bound_to = s.space_in_view(None)?.map(|space| space.name.to_string());
            now(Ok(Greeting { protocol: VERSION, version: supervisor.platform.pinfold.clone(), uid: s.user.uid, bound_to }))
        }
        CheckPolicy::METHOD => {
            let policy = Policy::parse(parse::<CheckPolicy>(params)?.text.as_bytes()).map_err(|error| Code::INVALID_PARAMS.because(format_args!("line {error}")))?;
            // Looking for the files that it names would tell other users what root can see.
            let checked = if s.is_administrator() { Settings::of(policy).map(drop) } else { Ok(()) };
            now(checked.map(|()| Done {}).map_err(|error| Code::INVALID_PARAMS.because(error)))
        }
        ReloadPolicy::METHOD if s.is_administrator() => now(supervisor.reload(s.user.uid).await.map(|()| Done {})),
        ReloadPolicy::METHOD => Err(Code::FORBIDDEN.because("only the administrator may reload the policy")),

        CreateSpace::METHOD => now(s.create_space(call!()).await),
        ListSpaces::METHOD => now(s.list_spaces(call!())),
        ShowSpace::METHOD => now(s.show_space(call!())),
        SetMode::METHOD => now(s.set_mode(call!()).await),
        SetAutonomy::METHOD => now(s.set_autonomy(call!()).await),
        StopSpace::METHOD => now(s.stop_space(call!()).await),
        DeleteSpace::METHOD => now(s.delete_space(call!()).await),
        AwaitChange::METHOD => waiting(session, s.await_change(call!())),

        GetProfile::METHOD => now(s.profile(call!())),
        CheckTool::METHOD => now(s.check_tool(call!())),
        EndTurn::METHOD => now(s.end_turn(call!())),
        CallVerb::METHOD => match call!() {
            call @ CallVerb { name: harness::Builtin::AskUser, .. } => waiting(session, s.call_verb(call)),
            call => now(s.call_verb(call).await),
        },
        ListFindings::METHOD => now(s.list_findings(call!())),
        ListApprovals::METHOD => now(s.list_approvals(call!())),
        ShowApproval::METHOD => waiting(session, s.show_approval(call!())),
        Decide::METHOD => now(s.decide(call!()).await),
        AnswerQuestion::METHOD => now(s.answer_question(call!()).await),

        ListHeld::METHOD => later(s.on_held(Action::List, parse::<ListHeld>(params)?.0)),
        DiffHeld::METHOD => later(s.on_held(Action::Diff, parse::<DiffHeld>(params)?.0)),
        AcceptHeld::METHOD => later(s.on_held(Action::Accept, parse::<AcceptHeld>(params)?.0)),
        DropHeld::METHOD => later(s.on_held(Action::Drop, parse::<DropHeld>(params)?.0)),

        ListEvents::METHOD => {
            let query = call!();
            reading(s, move |reader| reader.list(&query))
        }
        ShowRun::METHOD => {
            let ShowRun { run } = call!();
            reading(s, move |reader| reader.show(&run))
        }
        Export::METHOD => later(s.export(call!())),
        MakeReport::METHOD => {
            let query = call!();
            reading(s, move |reader| reader.report(&query))
        }
        Verify::METHOD if s.as_reader().is_none() => later(s.verify(call!())),
        Verify::METHOD => Err(Code::FORBIDDEN.because("the chain runs through every user's events, so only an auditor or the administrator may verify it")),
        _ => Err(Code::UNKNOWN_METHOD.because(UnknownName::new("method", method, METHODS.iter().copied()))),
    }
}

impl Session {
    /// The run can be signalled and fed from the very next message on.
    fn start_run(
        self: Arc<Self>,
        call: Run,
        id: Option<&Value>,
        inbox: &mut Inbox,
    ) -> Result<Route, Error> {
        let wanted = call
            .stdio
            .iter()
            .flatten()
            .filter(|attach| **attach == Attach::Descriptor)
            .count();
        let pipes = inbox
            .take_fds(wanted)
            .ok_or_else(run::missing_descriptors)?;
        let id = id
            .cloned()
            .ok_or_else(|| Code::INVALID_REQUEST.because("a run needs an id"))?;
        let (remote, receiver) = Remote::new();
        match self.runs.lock().entry(id.clone()) {
            std::collections::hash_map::Entry::Vacant(slot) => _ = slot.insert(remote),
            _ => {
                return Err(Code::CONFLICT.because(format_args!(
                    "the run with the id {id} is still in progress"
                )));
            }
        }
        later(async move {
            let finished = run::run(&self, &id, call, pipes, receiver).await;
            self.runs.lock().remove(&id);
            finished
        })
    }

    fn remote(&self, request: &Value) -> Result<Remote, Error> {
        self.runs.lock().get(request).cloned().ok_or_else(|| {
            Code::NOT_FOUND.because(format_args!(
                "no run with the id {request} is in progress on this connection"
            ))
        })
    }

    fn control(&self, request: &Value, control: Control) -> Result<Route, Error> {
        now(self.remote(request)?.control(control).map(|()| Done {}))
    }

    async fn read<T: Send + 'static>(
        self: Arc<Self>,
        read: impl FnOnce(&Reader) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let most = crate::MOST_READERS;
        let _share = self
            .supervisor
            .readers
            .take(self.user.uid, most, "readers")
            .map_err(|_| {
                Code::OVER_QUOTA.because(format_args!(
                    "you are already reading the trail in {most} calls"
                ))
            })?;
        blocking(move || read(&self.supervisor.store.reader(self.as_reader())?)).await
    }

    async fn export(self: Arc<Self>, query: Export) -> Result<Events, Error> {
        let tells = query.progress;
        let page = self
            .clone()
            .read(move |reader| reader.export(&query))
            .await?;
        if tells {
            self.notify(
                "audit.progress",
                &Checked {
                    done: page.cursor,
                    total: page.last,
                },
            )
            .await;
        }
        Ok(page)
    }

    async fn verify(self: Arc<Self>, query: Verify) -> Result<Verdict, Error> {
        let (store, (sender, mut progress)) =
            (self.supervisor.store.clone(), tokio::sync::mpsc::channel(1));
        let verdict = blocking(move || {
            store.verify(&query, |checked| {
                _ = query.progress && sender.try_send(checked).is_ok()
            })
        });
        let tell = async {
            while let Some(checked) = progress.recv().await {
                self.notify("audit.progress", &checked).await;
            }
        };
        tokio::join!(verdict, tell).0
    }
}
