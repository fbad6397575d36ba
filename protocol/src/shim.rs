//! The closed set of messages between the supervisor and a shim.

use std::ffi::OsStr;
use std::io::Read;
use std::net::SocketAddrV4;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pinfold_policy::posture::CellFile;
use pinfold_policy::{OsText, Posture};
use rustix::fs::Access;
use serde::{Deserialize, Serialize};

/// Room for the largest argument list that the kernel takes, escaped.
pub const MAX_ORDER: usize = 64 << 20;

/// The first message. It comes with the user's folder of held copies, and the broker's two sockets.
#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    pub posture: Posture,
    pub files: Vec<(CellFile, String)>,
    /// Sockets to open in the cell's network for the gateway.
    pub listeners: Vec<SocketAddrV4>,
    pub resolver: Option<SocketAddrV4>,
    pub scratch_bytes: Option<u64>,
    /// The soft limit on descriptors that the supervisor was started with.
    pub open_files: Option<u64>,
}

/// Marks every process of one run. It is inherited, and a tool cannot change it.
pub type Tag = u64;

/// The otherwise unused resource whose hard limit holds the tag.
pub const TAG_RESOURCE: u32 = libc::RLIMIT_LOCKS as _;

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Start(Arc<Start>),
    Signal(Tag, i32),
    /// Ends every process of a run.
    Kill(Tag),
    /// Ends what finished runs left behind.
    Sweep,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Start {
    pub tag: Tag,
    pub argv: Vec<OsText>,
    /// `NAME=value` entries.
    pub env: Vec<OsText>,
    pub cwd: OsText,
    /// The folder is one of the host's that the cell's scratch covers, so it has to be made.
    pub make_cwd: bool,
    pub umask: u32,
    pub stdio: [Stream; 3],
    /// Rows, columns, and whether the terminal neither echoes nor translates newlines.
    pub terminal: Option<(u16, u16, bool)>,
    /// Nothing of this run may outlive its first process.
    pub leave_nothing: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Null,
    /// The next descriptor that came with the order.
    Pipe,
    Terminal,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    /// Comes with the cell's `/proc`, the agent's socket if there is one, the plan's listeners and
    /// its resolver socket.
    Ready,
    Broken(String),
    /// Comes with the terminal's master side.
    Terminal(Tag),
    Stopped(Tag),
    NotStarted(Tag, NotStarted),
    Exited(Tag, Exit),
    Swept,
    /// The last process that a finished run left behind has ended.
    Empty,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum NotStarted {
    /// The program is missing or cannot be executed.
    Program {
        path: OsText,
        errno: i32,
    },
    Setup(String),
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Exit {
    pub code: Option<i32>,
    pub signal: Option<i32>,
    pub cpu_us: u64,
    pub peak_bytes: u64,
    /// No process but the shim is left in the cell.
    pub cell_empty: bool,
}

/// The shell's exit status for a program that could not be started.
pub fn status_for(errno: i32) -> i32 {
    if errno == libc::ENOENT { 127 } else { 126 }
}

/// Both lookups need the cell's view of the file system.
impl Start {
    /// Searches the run's `PATH` as a shell does, preferring what can be executed.
    pub fn find(&self, name: &Path) -> Option<PathBuf> {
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
