"""A throwaway home folder, repository and state, and the real binary run against them."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.rpc import Connection

SOURCE = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("PINFOLD_BINARY", SOURCE / "target/release/pinfold"))
TOOLS = SOURCE / "target/tools"
PYTHON = "/usr/bin/python3"
IS_ROOT = os.getuid() == 0
# Fixtures' users need no account.
ORDINARY_UID = 61001
PATIENCE = float(os.environ.get("PINFOLD_TEST_PATIENCE", 60))


def unavailable(why):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"THIS TEST CANNOT RUN: {why}")


def eventually(check):
    deadline = time.monotonic() + PATIENCE / 3
    while not (found := check()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)
    return found


def remove_tree(folder):
    subprocess.run(["chmod", "-R", "u+rwX", folder], capture_output=True)
    shutil.rmtree(folder)


def processes_with(word):
    found = []
    for entry in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if word.encode() in entry.read_bytes().split(b"\0"):
                found.append(int(entry.parent.name))
    return found


def peak_kib(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])


def unique_seconds():
    """An argument for `sleep` by which a test finds its own process."""
    return f"300.{int.from_bytes(os.urandom(4))}"


@dataclass
class Done:
    code: int
    out: str
    err: str
    report: dict | None = None

    @property
    def denials(self):
        return self.report["denials"]

    @property
    def rules(self):
        return {denial["rule"] for denial in self.denials}

    def ok(self):
        assert self.code == 0, self.err or self.out
        return self

    def clean(self):
        assert self.ok().denials == []
        return self

    def denied(self, rule):
        assert self.code not in (0, 125) and rule in self.rules, self
        return self

    def refused(self, words):
        assert self.code == 125 and words in self.err, self
        return self

    def json(self):
        return json.loads(self.out)


class World:
    def __init__(self, ground, uid, abi=None):
        self.uid, self.abi = uid, abi
        self.binary = str(ground / "bin/pinfold")
        self.root = Path(tempfile.mkdtemp(dir=ground))
        self.root.chmod(0o755)
        self.home, self.state = self.root / "home", self.root / "state"
        self.repo, self.policy_file = self.root / "repo", self.root / "home/.config/pinfold/policy.toml"
        self.env = {
            "PATH": f"{ground}/bin:/usr/local/bin:/usr/bin:/bin:/usr/sbin",
            "HOME": str(self.home),
            "LANG": "C.UTF-8",
            "PINFOLD_STATE_DIR": str(self.state),
        }
        self.cleanup = contextlib.ExitStack()
        self.cleanup.callback(remove_tree, self.root)
        self.write(self.home / ".gitconfig", "[user]\nname = Test\nemail = test@example.test\n[init]\ndefaultBranch = main\n")
        self.policy("")
        self.write("file.txt", "one\n")
        self.write("src/lib.txt", "library\n")
        self.host("git init -q && git add . && git commit -qm first")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cleanup.close()

    def write(self, path, text, mode=None):
        path = self.repo / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        if mode:
            path.chmod(mode)
        return path

    def read(self, path):
        return (self.repo / path).read_text()

    def policy(self, text):
        kernel = f"\n[kernel]\nmax_landlock_abi = {self.abi}\n" if self.abi else ""
        self.write(self.policy_file, f"version = 1\n{text}{kernel}")

    def hand_over(self, folder):
        """Gives the world's user what the test wrote as root."""
        if self.uid != os.getuid():
            subprocess.run(["chown", "-hR", "--from=0", f"{self.uid}:{self.uid}", folder], capture_output=True)

    def start(self, argv, *, cwd=None, env=None, uid=None, groups=(), **more):
        """Starts a program on the host, as the world's user."""
        self.hand_over(self.root)
        uid = self.uid if uid is None else uid
        identity = {"user": uid, "group": uid, "extra_groups": groups} if uid != os.getuid() else {}
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(argv, cwd=cwd or self.repo, env=self.env | (env or {}), **identity, **(streams | more))
        self.cleanup.enter_context(process)
        self.cleanup.callback(process.kill)
        return process

    def call(self, argv, *, input=None, timeout=PATIENCE, **more):
        process = self.start(argv, **({} if input is None else {"stdin": subprocess.PIPE}), **more)
        out, err = process.communicate(input.encode() if isinstance(input, str) else input, timeout=timeout)
        return Done(process.returncode, *((text or b"").decode(errors="surrogateescape") for text in (out, err)))

    def host(self, script, **more):
        return self.call(["sh", "-ec", script], **more).ok().out

    def attempt(self, *args, **more):
        return self.call([self.binary, *args], **more)

    def pinfold(self, *args, **more):
        return self.attempt(*args, **more).ok()

    def run(self, *argv, mode=None, deny=None, preset=None, space=None, flags=(), **more):
        chosen = {"mode": mode, "deny": deny, "preset": preset, "space": space}
        options = [f"--{name}={value}" for name, value in chosen.items() if value]
        with tempfile.NamedTemporaryFile() as report:
            os.chown(report.name, more.get("uid", self.uid), -1)
            done = self.attempt("run", *options, *flags, "--report", report.name, "--", *argv, **more)
            done.report = json.loads(report.read() or "null")
        return done

    def sh(self, script, **more):
        return self.run("sh", "-ec", script, **more)

    def py(self, code, **more):
        return self.run(PYTHON, "-c", code, **more)

    def events(self, kind=None, **more):
        events = map(json.loads, self.pinfold("audit", "export", "--format", "jsonl", **more).out.splitlines())
        return [event for event in events if kind in (None, event["kind"])]

    def serve(self, wrapper=()):
        return Daemon(self, wrapper)

    def mock(self, server):
        return self.cleanup.enter_context(server)


class Daemon:
    def __init__(self, world, wrapper):
        self.world, self.socket, self.log = world, world.root / "pinfold.sock", world.root / "daemon.log"
        with self.log.open("w") as log:
            self.process = world.start([*wrapper, world.binary, "serve", "--socket", self.socket], stderr=log)
        eventually(lambda: "ready" in self.log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()
        world.env["PINFOLD_SOCKET"] = str(self.socket)
        world.cleanup.callback(self.stop)

    def connect(self):
        return self.world.cleanup.enter_context(Connection(self.socket, PATIENCE))

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        """The second signal cuts the wait for runs short."""
        for number in (signal.SIGCONT, signal.SIGTERM, signal.SIGINT):
            self.process.send_signal(number)
        self.process.wait(PATIENCE)
