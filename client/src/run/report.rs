//! The file of `--report`, which may lie where a tool can write.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use pinfold_client::protocol::Report;
use pinfold_policy::OsText;

pub struct ReportFile {
    path: PathBuf,
    worktree: Option<PathBuf>,
    /// A pipe or a descriptor of the caller's is kept open. A file is opened afresh, as the tool may have replaced it.
    stream: Option<File>,
}

impl ReportFile {
    /// It is tried before the run, so that a bad path stops that.
    pub fn open(path: PathBuf, worktree: Option<&Path>) -> Result<Self> {
        let worktree = worktree.and_then(|folder| folder.canonicalize().ok());
        let mut report = Self {
            path: std::path::absolute(path)?,
            worktree,
            stream: None,
        };
        report.stream = match report.descriptor() {
            Some(stream) => Some(stream.with_context(|| report.failure())?),
            None if report.is_in_a_checkout(&report.path) => report.create_plain().map(|_| None)?,
            None => Some(report.create(O_NOFOLLOW)?)
                .filter(|file| file.metadata().is_ok_and(|found| !found.is_file())),
        };
        Ok(report)
    }

    /// The caller's descriptor that the path names, if it does. What is there already stays.
    fn descriptor(&self) -> Option<std::io::Result<File>> {
        let copy = |stream: BorrowedFd| Some(stream.try_clone_to_owned().map(File::from));
        match self.path.to_str()? {
            "/dev/stdout" => copy(rustix::stdio::stdout()),
            "/dev/stderr" => copy(rustix::stdio::stderr()),
            path if path.starts_with("/dev/fd/") || path.starts_with("/proc/") => {
                Some(File::options().append(true).open(path))
            }
            _ => None,
        }
    }

    /// Whether a tool could have made what has this name.
    fn is_in_a_checkout(&self, path: &Path) -> bool {
        let folder = path
            .parent()
            .and_then(|folder| folder.canonicalize().ok())
            .unwrap_or_default();
        folder
            .ancestors()
            .any(|it| Some(it) == self.worktree.as_deref() || it.join(".git").exists())
    }

    fn failure(&self) -> String {
        format!("cannot write the report to {}", OsText::from(&self.path))
    }

    /// Follows no link that a tool could have made to lead the report onto a host file.
    fn create(&self, flags: i32) -> Result<File> {
        let is_tools = |link: &Path| link == self.path || self.is_in_a_checkout(link);
        if let Some(link) = self
            .path
            .ancestors()
            .find(|step| step.is_symlink() && is_tools(step))
        {
            bail!("{}: {} is a link", self.failure(), OsText::from(link));
        }
        let mut options = File::options();
        options
            .write(true)
            .create(true)
            .truncate(true)
            .custom_flags(flags);
        options.open(&self.path).with_context(|| self.failure())
    }

    /// A tool's FIFO would hold the command up, or take the report.
    fn create_plain(&self) -> Result<File> {
        let is_fifo = self
            .path
            .symlink_metadata()
            .is_ok_and(|found| found.file_type().is_fifo());
        ensure!(
            !is_fifo,
            "{}: it is a FIFO, which a tool may have left there",
            self.failure()
        );
        self.create(O_NOFOLLOW | O_NONBLOCK)
    }

    pub fn write(mut self, report: &Report) -> Result<()> {
        let file = self.stream.take().map_or_else(|| self.create_plain(), Ok)?;
        super::relay::write_all(file.as_fd(), &pinfold_protocol::wire::encode(report)?)
            .context("cannot write the report")
    }
}
