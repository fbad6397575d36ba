//! Finds what a run has staged or committed at a protected path, which the user's own `git checkout`
//! or `git stash` would then put in place.
//!
//! Only a run that changes the index or a branch pays for this. git lists the entries itself, with
//! the right neither to write nor to start another program.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use landlock::{
    ABI, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr,
    path_beneath_rules,
};
use parking_lot::Mutex;
use pinfold_policy::change::{Node, Status};
use pinfold_policy::{Denial, OsText, Rule};
use pinfold_protocol::shim::Tag;
use rustix::event::{PollFd, PollFlags, poll};
use sha2::Digest;

use crate::call::{Call, Session};
use crate::held::Content;
use crate::tool::{Ended, Origin};

/// A tool can leave a FIFO for git to wait at. Not being able to compare is then reported.
const PATIENCE: Duration = Duration::from_secs(20);
const LONGEST_LISTING: u64 = 1 << 30;
const GITS: [&str; 4] = [
    "/usr/bin/git",
    "/usr/local/bin/git",
    "/bin/git",
    "/run/current-system/sw/bin/git",
];

const DIFFERS: &str = "git's index or HEAD now has a version of this path that the host does not, and a checkout or a stash \
    there would put it in place. On the host, `git diff HEAD` and `git diff` show the difference. `git add` the path to keep \
    your version, and commit if HEAD differs.";
const UNKNOWN: &str = "The run changed git's index or HEAD, and they could not be compared with the host's protected files. \
    Look at `git diff HEAD` and `git diff` on the host before a checkout or a stash.";

/// The paths, each with the run that left it so. The git directory stands for any path.
pub type Staged = BTreeMap<PathBuf, Option<Tag>>;

/// What the repository was before a run first changed it.
struct Watch {
    origin: Origin,
    /// The listing of the index.
    index: Option<Vec<u8>>,
    /// The tree of `HEAD`, unless it had no commit.
    head: Option<Option<String>>,
}

#[derive(Default)]
pub struct Watches(Mutex<Vec<Watch>>);

impl Watches {
    pub fn is_armed(&self) -> bool {
        self.0.try_lock().is_none_or(|watches| !watches.is_empty())
    }
}

pub fn before_change(call: &Call, path: &Path) {
    let protection = &call.posture().protection;
    let (Some(own), Some(folder)) = (
        &protection.own_git_dir,
        protection.git_dirs.iter().rfind(|it| it.holds(path)),
    ) else {
        return;
    };
    let inner = path.strip_prefix(folder).unwrap_or(path);
    let is_index = inner == "index" && folder == own;
    let moves_head = ["HEAD", "packed-refs", "refs/heads", "reftable"]
        .iter()
        .any(|name| inner.starts_with(name))
        || inner == "refs";
    if !is_index && !moves_head || inner.extension().is_some_and(|end| end == "lock") {
        return;
    }
    let (origin, mut watches) = (call.tool.origin(), call.broker.watches.0.lock());
    let known = watches
        .iter()
        .position(|watch| watch.origin.tag == origin.tag)
        .unwrap_or_else(|| {
            watches.push(Watch {
                origin,
                index: None,
                head: None,
            });
            watches.len() - 1
        });
    let watch = &mut watches[known];
    watch.origin = origin;
    // What cannot be read counts as empty, so that every entry is compared later.
    if moves_head {
        watch
            .head
            .get_or_insert_with(|| confined(call, |git| git.head()).ok().flatten());
    } else {
        watch
            .index
            .get_or_insert_with(|| confined(call, |git| git.index()).unwrap_or_default());
    }
    drop(watches);
    call.broker.link.busy();
}

struct Git<'a> {
    program: &'a Path,
    git_dir: &'a Path,
}

/// Does `work` on a thread whose children can neither write nor start anything but git.
fn confined<T: Send + Default>(
    session: &Session,
    work: impl FnOnce(&Git) -> Result<T> + Send,
) -> Result<T> {
    let git_dir = session
        .posture()
        .protection
        .own_git_dir
        .as_deref()
        .context("there is no repository")?;
    // Without git, nobody checks anything out.
    let Some(program) = GITS.iter().map(Path::new).find(|path| path.is_file()) else {
        return Ok(T::default());
    };
    let work = || {
        let rights = AccessFs::from_write(ABI::V2) | AccessFs::Execute;
        let programs = pinfold_policy::LOADERS
            .iter()
            .map(Path::new)
            .chain([program]);
        Ruleset::default()
            .set_compatibility(CompatLevel::HardRequirement)
            .handle_access(rights)?
            .create()?
            .add_rules(path_beneath_rules(programs, AccessFs::Execute))?
            .add_rules(path_beneath_rules(["/dev/null"], AccessFs::WriteFile))?
            .restrict_self()?;
        work(&Git { program, git_dir })
    };
    std::thread::scope(|scope| {
        std::thread::Builder::new()
            .spawn_scoped(scope, work)?
            .join()
            .ok()
            .context("the thread failed")?
    })
}

/// Killed and reaped when dropped.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

impl Running {
    /// What it printed, if it succeeded.
    fn output(mut self) -> Result<Option<Vec<u8>>> {
        let (mut pipe, mut bytes, began) = (
            self.0.stdout.take().context("git has no output")?,
            Vec::new(),
            Instant::now(),
        );
        rustix::io::ioctl_fionbio(&pipe, true)?;
        loop {
            let (left, room) = (
                PATIENCE
                    .checked_sub(began.elapsed())
                    .context("git took too long")?,
                LONGEST_LISTING - bytes.len() as u64,
            );
            poll(
                &mut [PollFd::new(&pipe, PollFlags::IN)],
                Some(&left.try_into()?),
            )?;
            match (&mut pipe).take(room).read_to_end(&mut bytes) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => break read.map(drop)?,
            }
        }
        ensure!(
            (bytes.len() as u64) < LONGEST_LISTING,
            "git printed too much"
        );
        Ok(self.0.wait()?.success().then_some(bytes))
    }
}

/// A path in a commit or the index, with the id of its content.
type Entry = (PathBuf, String);

impl Git<'_> {
    fn run(&self, arguments: &[&str]) -> Result<Option<Vec<u8>>> {
        let mut command = Command::new(self.program);
        command
            .args(["-c", "core.fsmonitor=false", "--no-replace-objects"])
            .args(arguments)
            .current_dir("/")
            .env_clear();
        command.env("GIT_DIR", self.git_dir).envs([
            ("GIT_WORK_TREE", "/"),
            ("GIT_CONFIG_NOSYSTEM", "1"),
            ("GIT_NO_LAZY_FETCH", "1"),
        ]);
        Running(
            command
                .stdin(Stdio::null())
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .spawn()?,
        )
        .output()
    }

    fn head(&self) -> Result<Option<String>> {
        let named = self.run(&["rev-parse", "--verify", "--quiet", "HEAD^{tree}"])?;
        Ok(named.map(|text| String::from_utf8_lossy(text.trim_ascii()).into_owned()))
    }

    fn index(&self) -> Result<Vec<u8>> {
        self.run(&["ls-files", "--stage", "-z"])?
            .context("git cannot read the index")
    }

    fn new_in_index(&self, before: &[u8]) -> Result<Vec<Entry>> {
        let (now, before): (_, HashSet<&[u8]>) =
            (self.index()?, before.split(|byte| *byte == 0).collect());
        Ok(now
            .split(|byte| *byte == 0)
            .filter(|line| !before.contains(line))
            .filter_map(|line| entry(line, 1))
            .collect())
    }

    fn new_in_head(&self, before: Option<&str>) -> Result<Vec<Entry>> {
        let changes = before.map(|tree| {
            self.run(&[
                "diff-tree",
                "-r",
                "-z",
                "--no-renames",
                "--diff-filter=d",
                tree,
                "HEAD",
                "--",
            ])
        });
        if let Some(changes) = changes.transpose()?.flatten() {
            let fields: Vec<&[u8]> = changes.split(|byte| *byte == 0).collect();
            return Ok(fields
                .chunks_exact(2)
                .filter_map(|pair| entry(&pair.join(&b'\t'), 3))
                .collect());
        }
        // A branch with no commit has no files.
        let all = self
            .run(&["ls-tree", "-r", "-z", "HEAD"])?
            .unwrap_or_default();
        Ok(all
            .split(|byte| *byte == 0)
            .filter_map(|line| entry(line, 2))
            .collect())
    }
}

/// From a line of words, a tab and a path. The word at `id` is the content's id.
fn entry(line: &[u8], id: usize) -> Option<Entry> {
    let (words, path) = line.split_at(line.iter().position(|byte| *byte == b'\t')?);
    Some((
        OsStr::from_bytes(&path[1..]).into(),
        str::from_utf8(words).ok()?.split(' ').nth(id)?.into(),
    ))
}

/// Whether git would give the host's file this id, with its line ends as they are or made plain.
fn host_has(session: &Session, path: &Path, id: &str) -> bool {
    let id_of = |content: &Content| {
        let header = format!("blob {}\0", content.reader()?.1);
        match id.len() {
            40 => content.hash_into(sha1::Sha1::new_with_prefix(header)),
            _ => content.hash_into(sha2::Sha256::new_with_prefix(header)),
        }
    };
    let without_returns = |content: &Content| {
        let text = String::from_utf8(content.bytes().ok()??).ok()?;
        Some(Content::Bytes(
            text.replace("\r\n", "\n").into(),
            content.mode(),
        ))
    };
    match session
        .broker
        .host
        .locate(path)
        .and_then(|(folder, name)| Content::at(folder, name))
    {
        Ok(Some(hosts)) => {
            let is_it = |content: &Content| id_of(content).is_ok_and(|found| found == id);
            is_it(&hosts) || without_returns(&hosts).is_some_and(|plain| is_it(&plain))
        }
        // A submodule has no content here.
        Err(rustix::io::Errno::ISDIR) => true,
        _ => false,
    }
}

/// The protected paths at which the runs that have ended left something that the host does not have.
pub fn differences(session: &Session, ended: Ended) -> Staged {
    let due: Vec<Watch> = session
        .broker
        .watches
        .0
        .lock()
        .extract_if(.., |watch| ended.covers(watch.origin))
        .collect();
    let (posture, mut staged) = (session.posture(), Staged::new());
    let Some(git_dir) = posture
        .protection
        .own_git_dir
        .as_ref()
        .filter(|folder| folder.join("HEAD").exists())
    else {
        return staged;
    };
    for Watch {
        origin,
        index,
        head,
    } in due
    {
        let entries = confined(session, |git| {
            let in_head = head
                .map(|before| git.new_in_head(before.as_deref()))
                .transpose()?;
            let in_index = index.map(|before| git.new_in_index(&before)).transpose()?;
            Ok(in_head
                .into_iter()
                .chain(in_index)
                .flatten()
                .collect::<Vec<Entry>>())
        });
        let Ok(entries) = entries else {
            staged.insert(git_dir.to_path_buf(), origin.tag);
            continue;
        };
        for (path, id) in entries {
            let path = posture.worktree.join(path);
            if matches!(
                session.status(&path, Node::File),
                Status::Held(_) | Status::Protected
            ) && !host_has(session, &path, &id)
            {
                staged.insert(path, origin.tag);
            }
        }
    }
    staged
}

pub fn report(session: &Session, staged: Staged) {
    let posture = session.posture();
    for (path, tag) in staged {
        let advice = if posture.protection.own_git_dir.as_deref() == Some(&path) {
            UNKNOWN
        } else {
            DIFFERS
        };
        session.broker.link.deny(
            tag,
            posture.denial_with(
                Rule::ProtectedPath,
                Denial::STAGED,
                OsText::from(path),
                advice,
            ),
        );
    }
}
