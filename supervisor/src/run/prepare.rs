//! From a call to what a cell needs for it.

use std::collections::BTreeMap;
use std::sync::Arc;

use pinfold_policy::host::{Host, PLACE_VARIABLES};
use pinfold_policy::posture::MountKind;
use pinfold_policy::{OsText, Posture, Redactor, Request};
use pinfold_protocol::api::{Attach, Code, Error, LARGEST_MAX_OUTPUT, Run};

use crate::accounts;
use crate::api::Session;
use crate::store::StoredSpace;
use crate::survey::{Question, Survey};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The kernel's limit for one argument or variable.
const LONGEST_WORD: usize = 128 << 10;
/// Of a run's arguments, in the trail.
const MOST_RECORDED: usize = 32 << 10;

pub fn check(call: &Run) -> Result<(), Error> {
    let words = || {
        call.argv
            .iter()
            .chain(call.env.values())
            .chain(&call.cwd)
            .map(OsText::as_bytes)
    };
    let problems = [
        (
            call.argv
                .first()
                .is_none_or(|program| program.as_bytes().is_empty()),
            "argv: must begin with a program",
        ),
        (
            words().any(|word| word.contains(&0)),
            "an argument, a variable or the folder holds a NUL byte",
        ),
        (
            words().any(|word| word.len() >= LONGEST_WORD),
            "an argument or variable is longer than the kernel's 128 KiB; pass it on standard input",
        ),
        (
            call.env
                .keys()
                .any(|name| name.is_empty() || name.contains(['=', '\0'])),
            "env: a name is empty, or holds = or a NUL byte",
        ),
        (
            call.umask.is_some_and(|umask| umask > 0o777),
            "umask: must be at most 511, which is 0o777",
        ),
        (
            call.timeout_ms == Some(0),
            "timeout_ms: must be above 0; leave it out for no limit",
        ),
        (
            call.max_output
                .is_some_and(|most| most > LARGEST_MAX_OUTPUT),
            "max_output: must be at most 64 MiB; use stream for more",
        ),
        (
            call.stdio
                .is_some_and(|stdio| stdio.contains(&Attach::Terminal) != call.terminal.is_some()),
            "stdio: a stream leads to the terminal if, and only if, there is one",
        ),
    ];
    problems
        .into_iter()
        .find(|(applies, _)| *applies)
        .map_or(Ok(()), |(_, problem)| {
            Err(Code::INVALID_PARAMS.because(problem))
        })
}

pub fn space(session: &Session, call: &Run) -> Result<Option<StoredSpace>, Error> {
    session.space_or_worktree(call.space.as_deref(), call.worktree.as_ref())
}

pub async fn survey(
    session: &Session,
    call: &Run,
    space: Option<&StoredSpace>,
) -> Result<Arc<Survey>, Error> {
    let (supervisor, user) = (&session.supervisor, session.identity_in(space));
    let settings = supervisor.settings();
    let worktree = space
        .map(|space| &space.definition.worktree)
        .or(call.worktree.as_ref());
    let question = Question {
        policy: settings.policy.digest.clone(),
        space: space.map(|space| space.definition.terms),
        request: Request {
            mode: call.mode,
            deny: call.deny,
            presets: call.presets.clone(),
            protect: [
                space
                    .map(|space| space.definition.protect.clone())
                    .unwrap_or_default(),
                call.protect.clone(),
            ],
            limits: call.limits,
        },
        worktree: worktree.map(|path| path.to_path_buf()).unwrap_or_default(),
        host: Host {
            platform: supervisor.platform.clone(),
            user: user.clone(),
            account_home: accounts::account(user.uid)
                .map(|account| account.home.clone())
                .filter(|home| home.is_absolute()),
            places: PLACE_VARIABLES
                .iter()
                .filter_map(|name| Some((*name, call.env.get(*name)?.clone())))
                .collect(),
            own_paths: supervisor.own_paths.clone(),
            policy_file: settings.file.clone(),
        },
    };
    let survey = supervisor
        .surveys
        .answer(question, settings, supervisor.lifetime)
        .await?;
    // A tool in another space may have swapped a folder on the way for a link.
    match space.filter(|space| space.definition.worktree != survey.posture.worktree) {
        Some(space) => Err(Code::CANNOT_CONFINE.because(format_args!(
            "the space's worktree {} now leads to {}; if that is meant, make the space again",
            space.definition.worktree, survey.posture.worktree
        ))),
        None => Ok(survey),
    }
}

/// The run's folder, and whether it is one of the host's that the cell's scratch covers.
pub fn folder(call: &Run, posture: &Posture) -> Result<(OsText, bool), Error> {
    let Some(cwd) = &call.cwd else {
        return Ok((posture.worktree.clone(), false));
    };
    let cwd = posture.worktree.join(cwd);
    let is_covered = posture
        .mount_of(&cwd)
        .is_some_and(|mount| matches!(mount.kind, MountKind::Scratch { .. }));
    let make = is_covered && accounts::as_user(&posture.user, || cwd.is_dir())?;
    Ok((cwd.into(), make))
}

pub fn variables(call: &Run) -> impl Iterator<Item = (&str, &str)> {
    call.env
        .iter()
        .filter_map(|(name, value)| Some((name.as_str(), value.0.to_str()?)))
}

/// The tool's `NAME=value` entries.
pub fn environment(call: &Run, posture: &Posture, cwd: &OsText) -> Vec<OsText> {
    let account = accounts::account(posture.user.uid);
    let mut all: BTreeMap<&str, &[u8]> = BTreeMap::new();
    if !call.replace_env {
        all.extend([
            ("PATH", DEFAULT_PATH.as_bytes()),
            ("LANG", b"C.UTF-8"),
            ("PWD", cwd.as_bytes()),
        ]);
        all.extend(call.terminal.map(|_| ("TERM", &b"xterm-256color"[..])));
        if let Some(account) = &account {
            let name = account.name.as_bytes();
            all.extend([
                ("HOME", account.home.as_os_str().as_encoded_bytes()),
                ("USER", name),
                ("LOGNAME", name),
            ]);
        }
    }
    all.extend(
        call.env
            .iter()
            .map(|(name, value)| (name.as_str(), value.as_bytes())),
    );
    all.retain(|name, _| posture.environment.passes(name));
    all.extend(
        posture
            .environment
            .set
            .iter()
            .map(|(name, value)| (name.as_str(), value.as_bytes())),
    );
    all.into_iter()
        .map(|(name, value)| OsText::from_bytes([name.as_bytes(), b"=", value].concat()))
        .collect()
}

/// Arguments as the trail keeps them. A word is redacted before it is cut, which could split a secret.
pub fn recorded(argv: &[OsText], redactor: &Redactor) -> Vec<String> {
    let mut total = 0;
    let fits = |word: &&OsText| {
        let (start, length) = (total, word.as_bytes().len());
        total += length + 1;
        start < MOST_RECORDED && length < LONGEST_WORD
    };
    let mut words = redactor.arguments(
        argv.iter()
            .take_while(fits)
            .map(|word| word.0.to_string_lossy()),
    );
    let is_cut =
        words.len() < argv.len() || words.last().is_some_and(|last| last.len() > MOST_RECORDED);
    if let Some(last) = words.last_mut() {
        last.truncate(last.floor_char_boundary(MOST_RECORDED));
    }
    words.extend(is_cut.then(|| "[more]".into()));
    words
}
