//! A throwaway repository, home folder and daemon.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pinfold_client::Client;
use pinfold_client::protocol::Run;
use tempfile::TempDir;

use crate::measure::{Job, output};

pub struct Rig {
    root: TempDir,
    binary: PathBuf,
    pub daemon: Child,
    pub chart: Option<String>,
}

impl Rig {
    pub fn new(chart: Option<String>) -> Result<Self> {
        let built = std::env::current_exe()?.with_file_name("pinfold");
        let binary = std::env::var_os("PINFOLD_BINARY").map_or(built, Into::into);
        let root = TempDir::with_prefix_in("bench-", binary.parent().context("no folder")?)?;
        let path = |name: &str| root.path().join(name);
        // A usual home folder, with stores to hide and caches to overlay.
        for folder in [
            "home/.ssh",
            "home/.aws",
            "home/.cache",
            "home/.cargo/bin",
            "home/.npm",
            "repo",
        ] {
            fs::create_dir_all(path(folder))?;
        }
        output(Command::new("git").args(["init", "-q"]).arg(path("repo")))?;
        fs::write(path("policy.toml"), "version = 1")?;
        let mut serve = Command::new(&binary);
        serve.arg("serve").env_clear().stderr(Stdio::null());
        for (flag, name) in [
            ("--socket", "socket"),
            ("--state-dir", "state"),
            ("--policy", "policy.toml"),
        ] {
            serve.arg(flag).arg(path(name));
        }
        let rig = Self {
            daemon: serve.spawn()?,
            root,
            binary,
            chart,
        };
        for _ in (0..500).take_while(|_| rig.connect().is_err()) {
            std::thread::sleep(Duration::from_millis(10));
        }
        for mode in ["plan", "chat"] {
            output(&mut rig.pinfold(&["space", "create", mode, "--mode", mode]))?;
        }
        Ok(rig)
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn connect(&self) -> Result<Client> {
        Ok(Client::connect(self.path("socket"))?)
    }

    pub fn command(&self, argv: &[&str]) -> Command {
        let mut command = Command::new(argv[0]);
        command
            .args(&argv[1..])
            .current_dir(self.path("repo"))
            .env_clear();
        command
            .env("PATH", std::env::var_os("PATH").unwrap_or_default())
            .env("HOME", self.path("home"));
        command
            .env("PINFOLD_SOCKET", self.path("socket"))
            .env("PINFOLD", &self.binary);
        command
    }

    pub fn pinfold(&self, args: &[&str]) -> Command {
        self.command(&[&[&*self.binary.to_string_lossy()], args].concat())
    }

    pub fn embedded(&self, args: &[&str]) -> Command {
        let mut command = self.pinfold(args);
        command
            .env_remove("PINFOLD_SOCKET")
            .env("PINFOLD_STATE_DIR", self.path("embedded"));
        command
    }

    pub fn bubblewrap(&self) -> Command {
        let line = "/usr/bin/bwrap --ro-bind / / --dev /dev --proc /proc --tmpfs /tmp --unshare-all /bin/true";
        self.command(&line.split(' ').collect::<Vec<_>>())
    }

    /// `posix_spawn` and `wait`, without even a pipe.
    pub fn bare(&self) -> Job<'static> {
        let mut command = self.command(&["/bin/true"]);
        Box::new(move || Ok(command.status().map(drop)?))
    }

    pub fn in_space(&self, space: &str, argv: &[&str]) -> Run {
        let (argv, env) = (
            argv.iter().map(|word| (*word).into()).collect(),
            [("HOME".into(), self.path("home").into())].into(),
        );
        Run {
            space: Some(space.into()),
            argv,
            env,
            ..Run::default()
        }
    }

    pub fn over_socket(&self, call: Run) -> Result<Job<'static>> {
        let mut client = self.connect()?;
        Ok(Box::new(move || {
            let done = client.call(&call)?;
            ensure!(done.report.status() == 0, "{done:?}");
            Ok(())
        }))
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        _ = self.daemon.kill().and_then(|()| self.daemon.wait());
    }
}
