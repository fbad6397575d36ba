//! Reads one connection's messages. Quick calls are answered in order; long ones run beside them.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use pinfold_client::protocol::{Code, Error, MAX_MESSAGE};
use pinfold_wire::Inbox;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::sync::Semaphore;

use super::Session;
use super::methods::{self, Answer, Route};

/// The bytes of calls that may be in progress. Each counts for at least `LEAST_COST`.
const BUDGET: usize = 4 * MAX_MESSAGE;
const LEAST_COST: usize = BUDGET / 1024;

#[derive(Deserialize)]
struct Message {
    jsonrpc: Option<Value>,
    #[serde(default, deserialize_with = "present")]
    id: Option<Value>,
    method: Option<Value>,
    params: Option<Box<RawValue>>,
}

/// A null id is still an id.
fn present<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Option<Value>, D::Error> {
    Value::deserialize(from).map(Some)
}

#[derive(Serialize)]
struct Response<'a> {
    jsonrpc: &'static str,
    id: &'a Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    result: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a Error>,
}

fn response<'a>(id: &'a Value, answer: &'a Answer) -> Response<'a> {
    Response { jsonrpc: "2.0", id, result: answer.as_deref().ok(), error: answer.as_ref().err() }
}

pub fn turn_away(socket: &UnixStream, error: Error) {
    _ = pinfold_wire::send(socket, &response(&Value::Null, &Err(error)), &[]);
}

impl Session {
    async fn answer(&self, id: Option<Value>, answer: Answer) {
        if let Some(id) = id {
            self.send(&response(&id, &answer)).await;
        }
    }
}

fn parse(line: &[u8]) -> Result<Message, Error> {
    let line = line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(line).trim_ascii_start();
    if line.starts_with(b"[") {
        return Err(Code::INVALID_REQUEST.because("batches are not taken; send one call a line"));
    }
    serde_json::from_slice(line).map_err(|error| match error.classify() {
        serde_json::error::Category::Data => {
            Code::INVALID_REQUEST.because(format_args!("this is not a JSON-RPC call: {error}"))
        }
        _ => Code::PARSE.because(format_args!("this is not JSON: {error}")),
    })
}

pub async fn serve(session: io::Result<Arc<Session>>) {
    let Ok(session) = session else { return };
    let budget = Arc::new(Semaphore::new(BUDGET));
    // A caller that has only closed its sending side still gets its answers.
    if read(&session, &budget).await.is_ok() {
        tokio::select! {
            biased;
            _ = budget.acquire_many(BUDGET as u32) => {}
            _ = session.line.hung_up() => {}
        }
    }
    session.gone.cancel();
}

async fn read(session: &Arc<Session>, budget: &Arc<Semaphore>) -> io::Result<()> {
    let (mut inbox, mut is_open) = (Inbox::new(MAX_MESSAGE), true);
    while is_open {
        is_open = session.line.fill(&mut inbox).await?;
        if !is_open {
            inbox.close();
        }
        while let Some(line) = inbox.line() {
            let (cost, message) = match line {
                Ok(line) if line.trim_ascii().is_empty() => continue,
                Ok(line) => (line.len().max(LEAST_COST), parse(line)),
                Err(_) => (
                    0,
                    Err(Code::TOO_LARGE.because(
                        "the message is longer than 8 MiB; send large input with run.input",
                    )),
                ),
            };
            let (id, route) = match message {
                Ok(Message { jsonrpc, id, method: Some(Value::String(method)), params })
                    if jsonrpc.as_ref().is_some_and(|version| version == "2.0") =>
                {
                    let route = methods::route(
                        session,
                        &method,
                        id.as_ref(),
                        params.as_deref(),
                        &mut inbox,
                    )
                    .await;
                    (id, route)
                }
                Ok(Message { id, .. }) => (
                    Some(id.unwrap_or_default()),
                    Err(Code::INVALID_REQUEST
                        .because(r#"a call needs "jsonrpc": "2.0" and a method"#)),
                ),
                Err(error) => (Some(Value::Null), Err(error)),
            };
            match route {
                Ok(Route::Later(answer)) => {
                    let held = tokio::select! {
                        biased;
                        held = budget.clone().acquire_many_owned(cost as u32) => held,
                        _ = session.line.hung_up() => return Err(io::ErrorKind::BrokenPipe.into()),
                    };
                    let session = session.clone();
                    tokio::spawn(async move { (session.answer(id, answer.await).await, held) });
                }
                Ok(Route::Now(result)) => session.answer(id, Ok(result)).await,
                Err(error) => session.answer(id, Err(error)).await,
            }
            tokio::task::consume_budget().await;
        }
    }
    Ok(())
}
