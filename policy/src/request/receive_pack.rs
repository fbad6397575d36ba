//! What precedes the pack in a push: the ref updates, then the push options.

use super::body::{Body, Decoded};
use super::git::is_hex;
use super::head::Head;
use super::verdict::{ANY_WRITE, Effect, PR_CREATE, PR_PUBLISH, PUSH, Verdict};

const MAX_REFS: usize = 64;
const MAX_REF_LENGTH: usize = 255;

/// Gitea and Gerrit open a review for a push to one of these.
const REVIEW_REFS: &[&str] = &[
    "refs/for/",
    "refs/for-review/",
    "refs/draft/",
    "refs/drafts/",
];

const OPENS: Effect = Effect::known(PUSH.union(PR_CREATE), "git push that opens a pull request");
const EDITS: Effect = Effect::known(
    PUSH.union(PR_PUBLISH),
    "git push that edits or merges a pull request",
);

pub(super) enum Fault {
    Truncated,
    Malformed,
}

/// The rest of a stream of pkt-lines.
pub(super) struct Packets<'a>(pub &'a [u8]);

impl<'a> Packets<'a> {
    /// `None` at a flush packet.
    pub fn next_line(&mut self) -> Result<Option<&'a [u8]>, Fault> {
        let (digits, rest) = self.0.split_at_checked(4).ok_or(Fault::Truncated)?;
        let add =
            |sum: usize, digit: &u8| Some(sum << 4 | char::from(*digit).to_digit(16)? as usize);
        let length: usize = digits.iter().try_fold(0, add).ok_or(Fault::Malformed)?;
        if length == 0 {
            self.0 = rest;
            return Ok(None);
        }
        let length = length.checked_sub(4).ok_or(Fault::Malformed)?;
        let (line, rest) = rest.split_at_checked(length).ok_or(Fault::Truncated)?;
        self.0 = rest;
        Ok(Some(line))
    }
}

pub(super) fn judge(head: &Head, body: Body) -> Verdict {
    let mut verdict = Verdict::from(Effect::known(PUSH, "git push"));
    let Some(body) = body.decode(head) else {
        return Effect::unreadable(ANY_WRITE, "unreadable git push").into();
    };
    match read(&body, &mut verdict) {
        Ok(()) => {}
        Err(Fault::Truncated) if !body.complete => verdict.merge(Effect::unreadable(
            PUSH.union(PR_CREATE).union(PR_PUBLISH),
            "git push with too many refs to read",
        )),
        Err(_) => verdict.merge(Effect::unreadable(ANY_WRITE, "unreadable git push")),
    }
    verdict
}

fn read(body: &Decoded, verdict: &mut Verdict) -> Result<(), Fault> {
    let mut packets = Packets(&body.bytes);
    let at_end = |packets: &Packets| body.complete && packets.0.is_empty();
    if at_end(&packets) {
        return Ok(());
    }
    while let Some(line) = packets.next_line()? {
        let line = before_nul(line);
        if line.trim_ascii_end() == b"push-cert" {
            certificate(&mut packets, verdict)?;
        } else if !line.starts_with(b"shallow ") {
            update(line, verdict).ok_or(Fault::Malformed)?;
        }
    }
    if at_end(&packets) || packets.0.starts_with(b"PACK") {
        return Ok(());
    }
    while let Some(line) = packets.next_line()? {
        option(&String::from_utf8_lossy(before_nul(line)), verdict);
    }
    Ok(())
}

/// A signed push lists its updates in the certificate, whose packets git joins before it reads lines.
fn certificate(packets: &mut Packets, verdict: &mut Verdict) -> Result<(), Fault> {
    let mut text = Vec::new();
    loop {
        match before_nul(packets.next_line()?.ok_or(Fault::Malformed)?) {
            b"push-cert-end\n" => break,
            line => text.extend_from_slice(line),
        }
    }
    for line in text.split(|byte| *byte == b'\n') {
        update(line, verdict);
    }
    Ok(())
}

/// Records `<old id> <new id> <ref>`. `None` for any other line.
fn update(line: &[u8], verdict: &mut Verdict) -> Option<()> {
    let line = String::from_utf8_lossy(line);
    let mut parts = line.trim_end_matches('\n').splitn(3, ' ');
    let (old, new, name) = (parts.next()?, parts.next()?, parts.next()?);
    if ![old, new].iter().all(|id| is_hex(id, 40) || is_hex(id, 64)) {
        return None;
    }
    if REVIEW_REFS.iter().any(|prefix| name.starts_with(prefix)) {
        verdict.merge(OPENS);
    }
    if new.bytes().all(|digit| digit == b'0') && verdict.classes == PUSH {
        verdict.operation = "git push that deletes a ref";
    }
    let printable = |it: char| {
        if it.is_control() {
            char::REPLACEMENT_CHARACTER
        } else {
            it
        }
    };
    match verdict.refs.len() {
        ..MAX_REFS => verdict
            .refs
            .push(name.chars().take(MAX_REF_LENGTH).map(printable).collect()),
        MAX_REFS => verdict
            .refs
            .push("[and more refs, which are not shown]".into()),
        _ => {}
    }
    Some(())
}

/// GitLab applies every `merge_request` option but `create` to a request that is already open.
fn option(line: &str, verdict: &mut Verdict) {
    let Some((namespace, rest)) = line.trim_start_matches('.').split_once('.') else {
        return;
    };
    if matches!(namespace.trim(), "merge_request" | "mr") {
        let key = rest.split('=').next().unwrap_or_default().trim();
        verdict.merge(if key == "create" { OPENS } else { EDITS });
    }
}

fn before_nul(line: &[u8]) -> &[u8] {
    &line[..memchr::memchr(0, line).unwrap_or(line.len())]
}
