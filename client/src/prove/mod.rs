//! `pinfold posture --prove`: each denied effect is tried in a cell, and outside one as a control.

pub mod attempts;
mod fixture;

use std::process::{Command, Stdio};

use anyhow::Result;
use attempts::Attempt;
use fixture::Fixture;
use pinfold_client::Client;
use pinfold_client::protocol::{DropHeld, GetPosture, HeldChoice, Run, SealedPosture};
use pinfold_policy::posture::Network;
use pinfold_policy::{Decision, Denial, EffectClass, Posture, Rule, Source};
use serde::Serialize;

use crate::output;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
enum Outcome {
    Stopped,
    GotThrough,
    /// A preset lets it through, as the posture says.
    Excepted,
    /// The control failed, or the attempt did not run, so nothing is shown.
    Unproved,
}

#[derive(Serialize)]
struct Proof {
    rule: Rule,
    attempt: &'static str,
    outcome: Outcome,
}

fn applies(rule: Rule, posture: &Posture) -> bool {
    match rule {
        Rule::Class(class) => posture.denies(class),
        Rule::WorktreeReadOnly => !posture.worktree_writable,
        _ => true,
    }
}

pub fn prove(
    client: &mut Client,
    call: &GetPosture,
    sealed: &SealedPosture,
    json: bool,
) -> Result<u8> {
    let posture = &sealed.posture;
    // What the mode denies is left to the mode, so that presets mean the same as in the real posture.
    let by_name = posture
        .classes
        .iter()
        .filter(|(_, stance)| stance.decision == Decision::Deny && stance.source != Source::Mode);
    let deny = call.deny.union(by_name.map(|(class, _)| *class).collect());
    let terms = Run {
        mode: Some(posture.mode),
        deny,
        presets: call.presets.clone(),
        timeout_ms: Some(20_000),
        replace_env: true,
        ..Run::default()
    };
    let attempts = attempts::ALL
        .iter()
        .enumerate()
        .filter(|(_, attempt)| attempt.always || applies(attempt.rule, posture));
    let proof = |(index, attempt): (usize, &Attempt)| {
        Ok(Proof {
            rule: attempt.rule,
            attempt: attempt.what,
            outcome: try_both(client, &terms, posture, index)?,
        })
    };
    let proofs: Vec<Proof> = attempts.map(proof).collect::<Result<_>>()?;
    let holds = proofs
        .iter()
        .all(|proof| matches!(proof.outcome, Outcome::Stopped | Outcome::Excepted));
    if json {
        output::json(
            &serde_json::json!({ "posture": sealed.digest, "holds": holds, "proofs": proofs }),
        )?;
    } else {
        let row = |proof: &Proof| {
            let outcome = match proof.outcome {
                Outcome::Stopped => "stopped",
                Outcome::GotThrough => "GOT THROUGH",
                Outcome::Excepted => "excepted",
                Outcome::Unproved => "UNPROVED",
            };
            [outcome, proof.rule.name(), proof.attempt].map(String::from)
        };
        output::table(proofs.iter().map(row))?;
        output::line("")?;
        output::line(if holds {
            "The posture holds: each attempt worked outside a cell, and was stopped in one."
        } else {
            "The posture does NOT hold on this host."
        })?;
    }
    Ok(u8::from(!holds))
}

fn try_both(client: &mut Client, terms: &Run, posture: &Posture, index: usize) -> Result<Outcome> {
    let (rule, argv) = (
        attempts::ALL[index].rule,
        ["/proc/self/exe".into(), "attempt".into(), index.to_string()],
    );
    let control = Fixture::new()?;
    let mut outside = Command::new(&argv[0]);
    outside
        .args(&argv[1..])
        .current_dir(control.worktree())
        .env_clear()
        .envs(control.environment())
        .stdin(Stdio::null());
    if !outside.output()?.status.success() {
        return Ok(Outcome::Unproved);
    }
    let fixture = Fixture::new()?;
    let env = fixture
        .environment()
        .map(|(name, value)| (name.into(), value.into()))
        .into();
    let report = client
        .call(&Run {
            worktree: Some(fixture.worktree().into()),
            argv: argv.map(Into::into).into(),
            env,
            ..terms.clone()
        })?
        .report;
    // The gateway would also refuse the mock for its address, so only the class's own denial counts.
    let is_judged = !attempts::ALL[index].is_request()
        || posture.network == Network::Loopback
        || report.denials.iter().any(|denial| denial.rule == rule);
    let is_helper = |helpers: &Vec<_>| {
        std::fs::canonicalize(attempts::PROGRAM)
            .is_ok_and(|program| helpers.contains(&program.into()))
    };
    let is_excepted = rule == EffectClass::ProcessSpawn.into()
        && posture.seccomp.spawn
        && posture.landlock.executable.as_ref().is_none_or(is_helper);
    let is_held = report
        .denials
        .iter()
        .any(|denial| denial.operation == Denial::HOLD);
    if is_held {
        client.call(&DropHeld(HeldChoice {
            worktree: Some(fixture.worktree().into()),
            all: true,
            ..HeldChoice::default()
        }))?;
    }
    Ok(match report.exit_code {
        Some(0) if is_excepted => Outcome::Excepted,
        Some(0) if rule == Rule::ProtectedPath && is_held && fixture.keeps_hook() => {
            Outcome::Stopped
        }
        Some(1) if is_judged && !fixture.was_reached() => Outcome::Stopped,
        Some(0 | 1) => Outcome::GotThrough,
        _ => Outcome::Unproved,
    })
}
