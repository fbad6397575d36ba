//! A run's own events in the trail.

use pinfold_policy::{Denial, Redactor};
use pinfold_protocol::api::{Error, EventKind, Report, Run};
use serde_json::{Value, json};

use super::prepare;
use crate::api::Session;
use crate::store::{Event, Subject};

pub fn refusal(session: &Session, call: &Run, error: &Error) {
    let mut redactor = Redactor::default();
    prepare::variables(call).for_each(|(name, value)| redactor.learn(name, value));
    let space = call
        .space
        .as_deref()
        .and_then(|name| session.space(name).ok());
    let subject = space.map_or(
        Subject {
            uid: session.user.uid,
            space: None,
            mode: call.mode,
        },
        |space| space.subject(),
    );
    let reason = Some(&*error.message)
        .filter(|reason| reason.len() < 16 << 10)
        .unwrap_or("(too long to record)");
    let detail = json!({ "actor": session.user.uid, "argv": prepare::recorded(&call.argv, &redactor), "reason": redactor.text(reason) });
    session
        .supervisor
        .store
        .queue(Event::new(EventKind::RunRefused, &subject, &detail));
}

/// Each denial has an event of its own, from when it first happened. This one adds their counts.
pub fn end_event(report: &Report, subject: &Subject, redactor: &Redactor) -> Event {
    #[derive(serde::Serialize)]
    struct End {
        exit_code: Option<i32>,
        signal: Option<i32>,
        timed_out: bool,
        cancelled: bool,
        error: Option<String>,
        duration_us: u64,
        cpu_us: u64,
        peak_memory_bytes: u64,
        denials: Vec<Value>,
    }
    let &Report {
        exit_code,
        signal,
        timed_out,
        cancelled,
        duration_us,
        cpu_us,
        peak_memory_bytes,
        ..
    } = report;
    let count = |denial: &Denial| json!({ "rule": denial.rule, "operation": denial.operation, "target": denial.target, "count": denial.count });
    let (error, denials) = (
        report.error.as_deref().map(|error| redactor.text(error)),
        report.denials.iter().map(count).collect(),
    );
    Event::new(
        EventKind::RunEnd,
        subject,
        &End {
            exit_code,
            signal,
            timed_out,
            cancelled,
            error,
            duration_us,
            cpu_us,
            peak_memory_bytes,
            denials,
        },
    )
}
