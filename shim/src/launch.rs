//! Starts a run's first process.

use std::ffi::{CString, OsStr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::Context;
use nix::unistd::Pid;
use pinfold_policy::OsText;

use crate::sys::{Exec, Group, Program, Step};
use crate::{ruleset, terminal};
use pinfold_protocol::shim::{NotStarted, Start, Stream};
use pinfold_protocol::syscalls::Keys;

pub struct Launcher {
    pub keys: Keys,
    pub null: OwnedFd,
    pub helpers: Option<Vec<OsText>>,
}

fn setup_failed(error: anyhow::Error) -> NotStarted {
    NotStarted::Setup(format!("{error:#}"))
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
            .context("limiting what may be executed")
            .map_err(setup_failed)?;
        let pty = start
            .terminal
            .map(terminal::open)
            .transpose()
            .context("opening a terminal")
            .map_err(setup_failed)?;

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
                .context("starting the terminal's session")
                .map_err(setup_failed)?,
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

fn c_string(text: &OsStr) -> Result<CString, NotStarted> {
    CString::new(text.as_bytes())
        .context("an argument, variable or path holds a NUL byte")
        .map_err(setup_failed)
}

fn c_strings(texts: &[OsText]) -> Result<Vec<CString>, NotStarted> {
    texts.iter().map(|text| c_string(&text.0)).collect()
}
