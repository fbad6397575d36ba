//! Turns what a request is into what happens to it, and records that.

use hyper::http::request::Parts;
use pinfold_policy::network::Endpoint;
use pinfold_policy::request::{Shape, Verdict};
use pinfold_policy::{ClassSet, Decision, Denial, EffectClass, Redactor, Rule};
use pinfold_protocol::api::EventKind;
use serde_json::json;

use super::Client;
use super::exchange::Target;
use super::refusal::Refusal;
use crate::cell::News;
use crate::gates::Question;

const EGRESS: Rule = Rule::Class(EffectClass::NetworkEgress);
const LONGEST_PATH: usize = 1024;

/// What follows a semicolon in a segment is a parameter, which is as private as a query string.
fn without_parameters(path: &str) -> String {
    let cut = |segment: &str| {
        segment
            .split_once(';')
            .map_or(segment.into(), |(name, _)| format!("{name};[redacted]"))
    };
    path.split('/').map(cut).collect::<Vec<String>>().join("/")
}

impl Client {
    pub(super) fn deny(&self, denial: Denial) -> Refusal {
        self.gateway.ledger.deny(self.tag, denial.clone());
        Refusal::Denied(Box::new(denial))
    }

    pub(super) fn unreadable(&self, to: &Endpoint) -> Refusal {
        self.deny(self.gateway.posture.unreadable(to, to.port))
    }

    pub(super) fn keep_in(&self, to: &Endpoint, advice: &str) -> Refusal {
        self.deny(
            self.gateway
                .posture
                .denial_with(EGRESS, "connect", to, advice),
        )
    }

    pub(super) fn mismatch(&self, to: &Endpoint, other: &str) -> Refusal {
        let other: String = other
            .rsplit('@')
            .next()
            .unwrap_or_default()
            .chars()
            .take(100)
            .collect();
        self.keep_in(
            to,
            &format!(
                "The connection is to {to}, but the request names {other:?}. Use one host for both."
            ),
        )
    }

    /// Whether the cell may talk to an endpoint at all.
    pub(super) async fn admit(&self, to: &Endpoint) -> Result<(), Refusal> {
        if !self.gateway.rules.admits(to) {
            return Err(self.keep_in(to, "The policy's [network] allow and deny lists leave this host out. Use another source, or ask the operator to allow it."));
        }
        self.ask(
            ClassSet::of(&[EffectClass::NetworkEgress]),
            "connect",
            &to.to_string(),
            &[],
        )
        .await
    }

    /// Waits for a grant, if any of the classes needs one.
    async fn ask(
        &self,
        classes: ClassSet,
        operation: &str,
        target: &str,
        refs: &[String],
    ) -> Result<(), Refusal> {
        let gateway = &self.gateway;
        let classes = classes.intersection(gateway.posture.decided(Decision::Ask));
        let Some(class) = classes.iter().next() else {
            return Ok(());
        };
        let (redactor, run) = (
            gateway.ledger.redactor(),
            self.tag.map(|tag| gateway.ledger.store.run_id(tag as i64)),
        );
        let refs: Vec<String> = refs.iter().map(|name| redactor.text(name)).collect();
        let question = Question {
            classes,
            operation,
            target: &redactor.text(target),
            refs: &refs,
            run,
        };
        let waiting = |id| {
            _ = self.tag.inspect(|tag| {
                gateway.ledger.tell(
                    *tag,
                    News::Waiting(id, format!("{operation} {}", question.target)),
                )
            })
        };
        let asked = tokio::select! {
            answer = gateway.asker.ask(&question, waiting) => Some(answer),
            () = self.presence.ends() => None,
        };
        let gone =
            || Refusal::Malformed("the connection was closed while the request waited".into());
        asked
            .filter(|_| self.presence.holds())
            .ok_or_else(gone)?
            .map_err(|advice| {
                self.deny(
                    gateway
                        .posture
                        .denial_with(class.into(), operation, target, &advice),
                )
            })
    }

    /// A preamble is refused like what it leads up to, but is not asked about.
    pub(super) async fn judge(
        &self,
        target: &Target,
        parts: &Parts,
        verdict: Verdict,
        is_preamble: bool,
    ) -> Result<(), Refusal> {
        let (gateway, method, path) = (&self.gateway, parts.method.as_str(), parts.uri.path());
        let is_listed_read =
            verdict.shape == Shape::UnknownWrite && gateway.rules.is_read(method, &target.to, path);
        let (classes, operation) = if is_listed_read {
            (ClassSet::NONE, "read")
        } else {
            (verdict.classes, verdict.operation)
        };
        let path = &*without_parameters(path);
        let what = || format!("{method} {}{path}", target.authority());

        let denied = classes
            .iter()
            .filter(|class| gateway.posture.denies(*class));
        // A merge is also a push, but is better known as a merge.
        let denied = denied.min_by_key(|class| {
            (
                !matches!(class, EffectClass::PrCreate | EffectClass::PrPublish)
                    || verdict.shape != Shape::Known,
                *class,
            )
        });
        let outcome = match denied {
            Some(class) => Err(self.deny(gateway.posture.denial(class.into(), operation, what()))),
            None if is_preamble || classes.is_empty() => Ok(()),
            None => self.ask(classes, operation, &what(), &verdict.refs).await,
        };
        let detail = |redactor: &Redactor| {
            let mut path = redactor.text(path);
            path.truncate(path.floor_char_boundary(LONGEST_PATH));
            let refs: Vec<String> = verdict
                .refs
                .iter()
                .map(|name| redactor.text(name))
                .collect();
            let (host, decision) = (
                redactor.text(&target.to.host.bare()),
                if outcome.is_ok() { "allow" } else { "deny" },
            );
            json!({ "decision": decision, "method": method, "host": host, "port": target.to.port, "path": path, "operation": operation, "classes": classes, "refs": refs })
        };
        gateway.ledger.note(
            self.tag,
            denied.or(classes.iter().next()).map(Rule::from),
            EventKind::Request,
            detail,
        );
        outcome
    }

    pub(super) fn record_tunnel(&self, to: &Endpoint) {
        let detail = |_: &Redactor| json!({ "decision": "allow", "method": "CONNECT", "host": to.host.bare(), "port": to.port, "operation": "tunnel" });
        self.gateway
            .ledger
            .note(self.tag, None, EventKind::Request, detail);
    }
}
