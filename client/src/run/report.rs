//! The file of `--report`, which may lie where a tool can write.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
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
        let is_descriptor = path.starts_with("/dev") || path.starts_with("/proc");
        let worktree = worktree.and_then(|folder| folder.canonicalize().ok());
        let mut report = Self { path: std::path::absolute(path)?, worktree, stream: None };
        let file = report.create(if is_descriptor { 0 } else { O_NOFOLLOW })?;
        report.stream = (is_descriptor || !file.metadata()?.is_file()).then_some(file);
        Ok(report)
    }

    /// Follows no link that a tool could have made to lead the report onto a host file.
    fn create(&self, flags: i32) -> Result<File> {
        let is_tools = |link: &Path| {
            let folder =
                link.parent().and_then(|folder| folder.canonicalize().ok()).unwrap_or_default();
            link == self.path
                || folder
                    .ancestors()
                    .any(|it| Some(it) == self.worktree.as_deref() || it.join(".git").exists())
        };
        let name = OsText::from(&self.path);
        if let Some(link) =
            self.path.ancestors().find(|step| flags != 0 && step.is_symlink() && is_tools(step))
        {
            bail!("cannot write the report to {name}: {} is a link", OsText::from(link));
        }
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .custom_flags(flags)
            .open(&self.path);
        file.with_context(|| format!("cannot write the report to {name}"))
    }

    pub fn write(mut self, report: &Report) -> Result<()> {
        let mut file =
            self.stream.take().map_or_else(|| self.create(O_NOFOLLOW | O_NONBLOCK), Ok)?;
        file.write_all(&pinfold_wire::encode(report)?).context("cannot write the report")
    }
}
