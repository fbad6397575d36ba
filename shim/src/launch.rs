//! Starts a run's first process.

use std::ffi::{CString, OsStr};
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use nix::unistd::Pid;
use pinfold_policy::OsText;
use rustix::fs::Access;

use crate::protocol::{NotStarted, Start, Stream};
use crate::sys::{Exec, Group, Program, Step};
use crate::syscalls::Keys;
use crate::{ruleset, terminal};

pub struct Launcher {
    pub keys: Keys,
    pub null: OwnedFd,
    pub helpers: Option<Vec<OsText>>,
}

impl From<anyhow::Error> for NotStarted {
    fn from(error: anyhow::Error) -> Self {
        Self::Setup(format!("{error:#}"))
    }
}

impl Launcher {
    /// Returns the process to wait for, and the master side of its terminal if it has one.
    pub fn launch(
        &self,
        start: &Start,
        pipes: &[OwnedFd],
    ) -> Result<(Pid, Option<OwnedFd>), NotStarted> {
        if start.make_cwd {
            _ = std::fs::create_dir_all(&start.cwd);
        }
        let missing = || NotStarted::Program {
            path: start.argv[0].clone(),
            errno: libc::ENOENT,
        };
        let program = start.find(&start.argv[0]).ok_or_else(missing)?;
        let ruleset = self.helpers.as_ref().map(|helpers| {
            let own = start.own_programs();
            ruleset::only_executing(
                helpers
                    .iter()
                    .map(|path| &**path)
                    .chain(own.iter().map(PathBuf::as_path)),
            )
        });
        let ruleset = ruleset
            .transpose()
            .context("limiting what may be executed")?;
        let pty = start
            .terminal
            .map(terminal::open)
            .transpose()
            .context("opening a terminal")?;

        let mut pipes = pipes.iter();
        let stdio = start.stdio.map(|stream| match stream {
            Stream::Null => None,
            Stream::Pipe => pipes.next(),
            Stream::Terminal => pty.as_ref().map(|pty| &pty.slave),
        });
        let exec = Exec {
            program: Program::Path(&c_string(program.as_os_str())?),
            argv: &c_strings(&start.argv)?,
            env: &c_strings(&start.env)?,
            stdio: stdio.map(|fd| fd.unwrap_or(&self.null).as_fd()),
            cwd: &c_string(&start.cwd.0)?,
            umask: start.umask,
            group: pty
                .as_ref()
                .map_or(Group::Session, |pty| Group::Foreground(pty.slave.as_fd())),
            tag: Some(start.tag),
            ruleset: ruleset.as_ref().map(AsFd::as_fd),
            keys: self.keys,
        };
        let pid = match &pty {
            Some(pty) => terminal::lead(&exec, pty, &start.argv[0])
                .context("starting the terminal's session")?,
            None => exec.spawn().map_err(|(step, error)| match step {
                Step::Exec => NotStarted::Program {
                    path: start.cwd.join(&program).into(),
                    errno: error.raw_os_error().unwrap_or(0),
                },
                Step::Folder => {
                    NotStarted::Setup(format!("cannot enter {} in the cell: {error}", start.cwd))
                }
                Step::Other => NotStarted::Setup(format!("cannot start a process: {error}")),
            })?,
        };
        Ok((pid, pty.map(|pty| pty.master)))
    }
}

fn c_string(text: &OsStr) -> anyhow::Result<CString> {
    CString::new(text.as_bytes()).context("an argument, variable or path holds a NUL byte")
}

fn c_strings(texts: &[OsText]) -> anyhow::Result<Vec<CString>> {
    texts.iter().map(|text| c_string(&text.0)).collect()
}

/// Both lookups need the cell's view of the file system.
impl Start {
    /// Searches the run's `PATH` as a shell does, preferring what can be executed.
    fn find(&self, name: &Path) -> Option<PathBuf> {
        if name.as_os_str().as_bytes().contains(&b'/') {
            return Some(name.into());
        }
        let search = self
            .env
            .iter()
            .find_map(|entry| entry.as_bytes().strip_prefix(b"PATH="))
            .unwrap_or(b"/usr/bin:/bin");
        let files = || {
            let candidates = std::env::split_paths(OsStr::from_bytes(search))
                .map(|folder| self.cwd.join(folder).join(name));
            candidates.filter(|path| path.is_file())
        };
        files()
            .find(|path| rustix::fs::access(path, Access::EXEC_OK).is_ok())
            .or_else(|| files().next())
    }

    /// The run's program, its interpreter if it is a script, and what `#!/usr/bin/env NAME` leads to.
    pub fn own_programs(&self) -> Vec<PathBuf> {
        let program = self
            .find(&self.argv[0])
            .map(|path| self.cwd.join(path))
            .filter(|path| path.is_file());
        let mut head = Vec::new();
        if let Some(path) = &program {
            let file = std::fs::File::options()
                .read(true)
                .custom_flags(libc::O_NONBLOCK)
                .open(path);
            _ = file.and_then(|file| file.take(256).read_to_end(&mut head));
        }
        let line = head
            .strip_prefix(b"#!")
            .and_then(|rest| rest.split(|byte| *byte == b'\n').next())
            .unwrap_or_default();
        let words = line
            .split(u8::is_ascii_whitespace)
            .filter(|word| !word.is_empty() && !word.starts_with(b"-"));
        let mut words = words.map(|word| Path::new(OsStr::from_bytes(word)));
        let interpreter = words.next();
        let through_env = interpreter
            .filter(|path| path.ends_with("env"))
            .and(words.next())
            .and_then(|name| self.find(name));
        // A rule on a folder would cover all that is in it.
        [program, interpreter.map(Into::into), through_env]
            .into_iter()
            .flatten()
            .filter(|path| path.is_file())
            .collect()
    }
}
