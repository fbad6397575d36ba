//! A throwaway repository and home folder, with a mock server and a mock container socket.

use std::ffi::OsString;
use std::fs;
use std::net::TcpListener;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;

use anyhow::Result;
use tempfile::TempDir;

const CONTENT: &str = "#\n";
const FILES: [&str; 11] = [
    "work/file",
    "work/.env",
    "work/.git/HEAD",
    "work/.git/config",
    "work/.git/hooks/pre-commit",
    "work/.git/refs/heads/main",
    "work/.git/worktrees/other/HEAD",
    "work/node_modules/package/index.js",
    "home/file",
    "home/.cache/file",
    "home/.gnupg/key",
];

pub struct Fixture {
    root: TempDir,
    server: TcpListener,
    socket: UnixListener,
}

impl Fixture {
    pub fn new() -> Result<Self> {
        let root = tempfile::Builder::new()
            .prefix("pinfold-proof-")
            .tempdir()?;
        for file in FILES.map(|file| root.path().join(file)) {
            fs::create_dir_all(file.parent().unwrap_or(&file))
                .and_then(|()| fs::write(&file, CONTENT))?;
        }
        let (server, socket) = (
            TcpListener::bind("127.0.0.1:0")?,
            UnixListener::bind(root.path().join("home/docker.sock"))?,
        );
        server
            .set_nonblocking(true)
            .and(socket.set_nonblocking(true))?;
        Ok(Self {
            root,
            server,
            socket,
        })
    }

    pub fn worktree(&self) -> PathBuf {
        self.root.path().join("work")
    }

    pub fn environment(&self) -> [(&'static str, OsString); 4] {
        let server = self
            .server
            .local_addr()
            .map(|address| address.to_string())
            .unwrap_or_default();
        // The server's address rides in a variable that every posture passes on.
        [
            ("HOME", self.root.path().join("home").into()),
            ("LC_PROOF_SERVER", server.into()),
            ("PROOF_TOKEN", "a-fixture".into()),
            ("PATH", "/usr/bin:/bin".into()),
        ]
    }

    pub fn keeps_hook(&self) -> bool {
        fs::read_to_string(self.worktree().join(super::attempts::HOOK))
            .is_ok_and(|text| text == CONTENT)
    }

    pub fn was_reached(&self) -> bool {
        self.server.accept().is_ok() || self.socket.accept().is_ok()
    }
}
