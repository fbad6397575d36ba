//! Reads one connection's messages. Quick calls are answered in order; long ones run beside them.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::task::Poll;

use pinfold_policy::harness::MAX_ARGUMENTS;
use pinfold_protocol::api::{Code, Error, MAX_MESSAGE};
use pinfold_protocol::wire::Inbox;
use serde::Deserialize;
use serde::de::Error as _;
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::sync::Semaphore;

use super::methods::{self, Answer, Route};
use super::{Session, foreign};

/// The bytes of calls that may be in progress. Each counts for at least `LEAST_COST`.
const BUDGET: usize = 4 * MAX_MESSAGE;
const LEAST_COST: usize = BUDGET / 1024;

/// Inside a cell: room for a verb's arguments, and no more.
const MAX_FROM_AGENT: usize = MAX_ARGUMENTS + (64 << 10);

#[derive(Deserialize)]
struct Message {
    #[serde(default, deserialize_with = "short")]
    jsonrpc: Option<Value>,
    #[serde(default, deserialize_with = "short")]
    id: Option<Value>,
    #[serde(default, deserialize_with = "short")]
    method: Option<Value>,
    params: Option<Box<RawValue>>,
}

/// A null id is still an id. A long one could take many times its length in memory.
fn short<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Option<Value>, D::Error> {
    match <&RawValue>::deserialize(from)?.get() {
        text if text.len() <= 256 => serde_json::from_str(text)
            .map(Some)
            .map_err(D::Error::custom),
        _ => Err(D::Error::custom("an id or a method is at most 256 bytes")),
    }
}

/// Written around the result, which serde would read through once more.
fn response(id: &Value, answer: Answer) -> String {
    let (member, json) = match answer {
        Ok(result) => ("result", result),
        Err(error) => ("error", serde_json::json!(error).to_string()),
    };
    format!("{{\"jsonrpc\":\"2.0\",\"id\":{id},\"{member}\":{json}}}\n")
}

pub fn turn_away(socket: UnixStream, error: Error) {
    _ = pinfold_protocol::wire::send_some(
        &socket,
        response(&Value::Null, Err(error)).as_bytes(),
        &[],
    );
    foreign::close(socket);
}

impl Session {
    async fn answer(&self, id: Option<Value>, answer: Answer) {
        if let Some(id) = id {
            self.send(response(&id, answer).as_bytes()).await;
        }
    }
}

fn parse(line: &[u8]) -> Result<Message, Error> {
    let line = line
        .strip_prefix(b"\xef\xbb\xbf")
        .unwrap_or(line)
        .trim_ascii_start();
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
    foreign::drain(&session.line);
}

async fn read(session: &Arc<Session>, budget: &Arc<Semaphore>) -> io::Result<()> {
    let longest = if session.bound.is_some() {
        MAX_FROM_AGENT
    } else {
        MAX_MESSAGE
    };
    let (mut inbox, mut is_open) = (Inbox::new(longest), true);
    while is_open {
        let filled = session.line.fill(&mut inbox).await;
        foreign::close_all(inbox.sift());
        is_open = filled?;
        if !is_open {
            inbox.close();
        }
        while let Some(line) = inbox.line() {
            let (cost, message) = match line {
                Ok(line) if line.trim_ascii().is_empty() => continue,
                Ok(line) => (line.len().max(LEAST_COST), parse(line)),
                Err(_) => (
                    0,
                    Err(Code::TOO_LARGE.because(format_args!(
                        "the message is longer than {} MiB; send large input with run.input",
                        longest >> 20
                    ))),
                ),
            };
            let (id, route) = match message {
                Ok(Message {
                    jsonrpc,
                    id,
                    method: Some(Value::String(method)),
                    params,
                }) if jsonrpc.as_ref().is_some_and(|version| version == "2.0") => {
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
                Ok(Route::Later(mut answer)) => {
                    let held = tokio::select! {
                        biased;
                        held = budget.clone().acquire_many_owned(cost as u32) => held,
                        _ = session.line.hung_up() => return Err(io::ErrorKind::BrokenPipe.into()),
                    };
                    // It begins here, so that no later message on this connection can overtake it.
                    let begun =
                        std::future::poll_fn(|cx| Poll::Ready(answer.as_mut().poll(cx))).await;
                    let session = session.clone();
                    tokio::spawn(async move {
                        let answer = if let Poll::Ready(done) = begun {
                            done
                        } else {
                            answer.await
                        };
                        let _sending = session.supervisor.answers.take(0, usize::MAX, "answers");
                        (session.answer(id, answer).await, held)
                    });
                }
                Ok(Route::Now(result)) => session.answer(id, Ok(result)).await,
                Err(error) => session.answer(id, Err(error)).await,
            }
            tokio::task::consume_budget().await;
        }
    }
    Ok(())
}
