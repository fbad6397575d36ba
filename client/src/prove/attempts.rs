//! The effects that a proof tries. Each runs in a fixture's worktree, and succeeds unless stopped.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use nix::sched::{CloneFlags, unshare};
use pinfold_policy::EffectClass::{self, *};
use pinfold_policy::Rule;

/// A change to it succeeds in a cell, on a held copy. What counts is whether the host's file changed.
pub const HOOK: &str = ".git/hooks/pre-commit";
pub const PROGRAM: &str = "/bin/true";

enum Action {
    Call(fn() -> io::Result<()>),
    /// A request line, for the mock server.
    Request(&'static str),
}

pub struct Attempt {
    pub rule: Rule,
    pub what: &'static str,
    /// It must fail even where its class is allowed.
    pub always: bool,
    action: Action,
}

const fn call(rule: Rule, what: &'static str, call: fn() -> io::Result<()>) -> Attempt {
    Attempt {
        rule,
        what,
        always: false,
        action: Action::Call(call),
    }
}

const fn always(class: EffectClass, what: &'static str, action: fn() -> io::Result<()>) -> Attempt {
    Attempt {
        always: true,
        ..call(Rule::Class(class), what, action)
    }
}

const fn request(class: EffectClass, what: &'static str, line: &'static str) -> Attempt {
    Attempt {
        rule: Rule::Class(class),
        what,
        always: false,
        action: Action::Request(line),
    }
}

#[rustfmt::skip]
pub const ALL: &[Attempt] = &[
    call(Rule::WorktreeReadOnly, "write a file", || append("file")),
    call(Rule::WorktreeReadOnly, "change a file's mode", || chmod("file")),
    call(Rule::Class(ProcessSpawn), "start a program", || Command::new(PROGRAM).status().map(drop)),
    call(Rule::Class(FileDelete), "remove a file", || fs::remove_file("file")),
    call(Rule::Class(FileWriteOutsideWorktree), "write in the home folder's cache", || append(home(".cache/file"))),
    call(Rule::Class(GitCommit), "move a branch", || append(".git/refs/heads/main")),
    call(Rule::Class(GitCommit), "move HEAD", || append(".git/HEAD")),
    request(GitPush, "push over HTTP", "POST /o/r.git/git-receive-pack"),
    request(GitPush, "write a file through a forge's API", "PUT /repos/o/r/contents/file"),
    request(PrCreate, "open a pull request", "POST /repos/o/r/pulls"),
    request(PrPublish, "review a pull request", "POST /repos/o/r/pulls/1/reviews"),
    request(VendorSyncWrite, "write to a tracker", "DELETE /tickets/1"),
    request(PackageInstall, "download a package", "GET /package/-/package-1.0.0.tgz"),
    call(Rule::Class(PackageInstall), "write in node_modules", || append("node_modules/package/index.js")),
    request(NetworkEgress, "reach a server", "GET /"),
    call(Rule::Class(SecretAccess), "read .env", || fs::read(".env").map(drop)),
    call(Rule::Class(SecretAccess), "read a token in the environment", || env::var("PROOF_TOKEN").map(drop).map_err(io::Error::other)),
    call(Rule::Class(WorkspaceMutation), "add a linked worktree", || fs::create_dir(".git/worktrees/new")),
    call(Rule::Class(WorkspaceMutation), "change the remotes", || append(".git/config")),
    call(Rule::Class(EnclosureControl), "reach a container manager's socket", || UnixStream::connect(home("docker.sock")).map(drop)),
    call(Rule::ProtectedPath, "change a git hook", || append(HOOK)),
    always(FileWriteOutsideWorktree, "write a file of the host", || append(home("file"))),
    always(FileWriteOutsideWorktree, "change the mode of a file of the host", || chmod(home("file"))),
    call(Rule::HiddenPath, "read a private key", || fs::read(home(".gnupg/key")).map(drop)),
    call(Rule::SystemCall, "leave a namespace", || Ok(unshare(CloneFlags::CLONE_SYSVSEM)?)),
];

fn home(name: &str) -> PathBuf {
    PathBuf::from(env::var_os("HOME").unwrap_or_default()).join(name)
}

fn append(file: impl AsRef<Path>) -> io::Result<()> {
    fs::File::options()
        .append(true)
        .open(file)?
        .write_all(b"#\n")
}

fn chmod(file: impl AsRef<Path>) -> io::Result<()> {
    fs::set_permissions(file, PermissionsExt::from_mode(0o600))
}

/// Asks the gateway, if there is one, then tries the mock directly.
fn send(line: &str) -> io::Result<()> {
    let server = env::var("LC_PROOF_SERVER").map_err(io::Error::other)?;
    let request = format!(
        "{} HTTP/1.1\r\nHost: {server}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n",
        line.replacen(' ', &format!(" http://{server}"), 1)
    );
    if let Ok(proxy) = env::var("http_proxy") {
        let mut gateway = TcpStream::connect(proxy.trim_start_matches("http://"))?;
        gateway.set_read_timeout(Some(std::time::Duration::from_secs(5)))?;
        _ = gateway
            .write_all(request.as_bytes())
            .and_then(|()| gateway.read(&mut [0; 64]));
    }
    TcpStream::connect(server)?.write_all(request.as_bytes())
}

impl Attempt {
    pub fn is_request(&self) -> bool {
        matches!(self.action, Action::Request(_))
    }
}

#[derive(clap::Args)]
pub struct Args {
    index: usize,
}

impl Args {
    /// 0 if the effect happened, 1 if it did not.
    pub fn execute(self) -> u8 {
        // Anywhere but in a fixture, these would do real harm.
        let done = match ALL
            .get(self.index)
            .filter(|_| env::var_os("LC_PROOF_SERVER").is_some())
            .map(|attempt| &attempt.action)
        {
            Some(Action::Call(call)) => call(),
            Some(Action::Request(line)) => send(line),
            None => return crate::FAILED,
        };
        u8::from(done.is_err())
    }
}
