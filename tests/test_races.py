"""A tool that races its own calls, and a user who works beside a busy tool. Each test shows that its race happened."""

import json
import subprocess

import pytest

from support.world import PATIENCE, PYTHON, eventually

pytestmark = pytest.mark.guarantee

# `one` is made again and again while a second process does `other`. It counts how the calls ended.
RACE = """
import collections, contextlib, ctypes, json, mmap, os, sys
libc, shared = ctypes.CDLL(None), mmap.mmap(-1, 64)
path = (ctypes.c_char * 32).from_buffer(shared)
def race(one, other, rounds=3000):
    if not (child := os.fork()):
        for _ in range(10**8):
            if shared[63]: break
            with contextlib.suppress(OSError): other()
        os._exit(0)
    ends = collections.Counter()
    for done in range(20 * rounds):
        try: ends[one()] += 1
        except OSError: ends["failed"] += 1
        if done >= rounds and min(ends["plain"], ends.total() - ends["plain"]) >= 20: break
    shared[63] = 1; os.waitpid(child, 0); print(json.dumps(ends))
def write(fd):
    if fd < 0: return "failed"
    os.write(fd, b"evil"); found = os.fstat(fd); os.close(fd)
    return "plain" if found.st_ino == plain else "other"
def flip():
    shared[:13] = b"plainer/tasks"; shared[:13] = b".vscode/tasks"
plain = os.stat("plainer/tasks").st_ino
"""
TRICKS = {
    "path in memory": "race(lambda: write(libc.open(path, os.O_WRONLY | os.O_TRUNC)), flip)",
    "path that leaves the scratch": """
os.mkdir("/tmp/aa"); open("/tmp/aa/tasks", "w").close(); plain = os.stat("/tmp/aa/tasks").st_ino
def flip():
    shared[:13] = b"/tmp/aa/tasks"; shared[:13] = b".vscode/tasks"
race(lambda: write(libc.open(path, os.O_RDONLY | os.O_TRUNC)) if libc.truncate(path, 0) else write(libc.open(path, os.O_WRONLY)), flip)""",
    "link on the way": """
def relink():
    for folder in ("plainer", ".vscode"): os.symlink(folder, "new"); os.rename("new", "way")
race(lambda: write(os.open("way/tasks", os.O_WRONLY | os.O_TRUNC)), relink)""",
    "descriptor": """
import threading, time
folders, way = [os.open(folder, os.O_PATH) for folder in ("plainer", ".vscode")], os.dup(0)
def swap():
    while not shared[63]: [os.dup2(folder, way) for folder in folders]
threading.Thread(target=swap).start(); sys.setswitchinterval(1e-5)
race(lambda: write(os.open("tasks", os.O_WRONLY | os.O_TRUNC, dir_fd=way)), lambda: time.sleep(0.01))""",
    "target of a rename": """
def move():
    write(os.open("new", os.O_WRONLY | os.O_CREAT, 0o755)); made = os.stat("new").st_ino
    return "failed" if libc.rename(b"new", path) else "plain" if os.stat("plainer/tasks").st_ino == made else "other"
race(move, flip)""",
    "mode": """
def chmod():
    os.chmod("plainer/tasks", 0o644)
    return "failed" if libc.chmod(path, 0o755) else "plain" if os.stat("plainer/tasks").st_mode & 1 else "other"
race(chmod, flip)""",
    "folder that gets a protected name": """
import shutil, time
os.makedirs("a/x")
def make():
    write(os.open("a/x/new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC))
    return "plain"
def carry():
    os.rename("a/x", "a/.claude"); shutil.rmtree("a/.claude"); os.mkdir("a/x"); time.sleep(0.001)
race(make, carry)""",
}
# What the host has at protected paths, whenever it differs from what the user left there.
WATCH = """
import os, sys
def look(path):
    try:
        with open(path) as file: return file.read(), os.fstat(file.fileno()).st_mode & 0o111, os.readlink(f"/proc/self/fd/{file.fileno()}")
    except OSError: return "", 0, path
print(flush=True)
for looks in range(10**8):
    if os.path.exists("../stop"): break
    for path, own in ((".vscode/tasks", "mine"), ("a/.claude/new", "")):
        text, mode, place = look(path)
        if (text, mode) != (own, 0) and place.endswith(path): sys.exit(f"{path} had {text!r}, mode {mode:o}")
print(looks)"""


@pytest.mark.parametrize("trick", TRICKS.values(), ids=TRICKS)
def test_a_raced_call_changes_no_protected_file(world, trick):
    world.write(".vscode/tasks", "mine", 0o644)
    world.write("plainer/tasks", "", 0o644)
    watcher = world.start([PYTHON, "-c", WATCH])
    watcher.stdout.readline()
    ends = world.py(RACE + trick, timeout=3 * PATIENCE).ok().json()
    (world.root / "stop").touch()
    looks, complaint = watcher.communicate(timeout=PATIENCE)
    assert complaint == b"" and int(looks) > 100
    assert 20 <= ends["plain"] <= sum(ends.values()) - 20, "the calls must have gone both ways"
    assert world.read(".vscode/tasks") == "mine" and (world.repo / ".vscode/tasks").stat().st_mode & 0o777 == 0o644


# Four processes that make, move and remove files, and count their rounds where the test can read them.
BUSY = """
import contextlib, os
os.makedirs("build", exist_ok=True); os.fork(); os.fork(); own = f"build/{os.getpid()}"; count = os.open(f"{own}.count", os.O_WRONLY | os.O_CREAT)
for rounds in range(10**6):
    if os.path.exists("build/stop"): break
    os.mkdir(own); open(f"{own}/a", "w").close(); os.rename(f"{own}/a", f"{own}/b"); os.remove(f"{own}/b"); os.rmdir(own)
    MORE
    os.write(count, b".")
with contextlib.suppress(ChildProcessError):
    while os.wait(): pass"""


class BusyTool:
    def __init__(self, world, *flags, more="pass"):
        self.world = world
        self.process = world.start([world.binary, "run", "--report=../report", *flags, "--", PYTHON, "-c", BUSY.replace("MORE", more)])
        eventually(lambda: self.rounds() or self.process.poll() is not None)

    def rounds(self):
        return sum(count.stat().st_size for count in self.world.repo.glob("build/*.count"))

    def beside(self, script, rounds):
        """Repeats the user's script until the tool has done that many rounds meanwhile. Returns how often it ran."""
        start, times = self.rounds(), 0
        while times < 10 or self.rounds() - start < rounds:
            assert self.process.poll() is None and times < 2000, self.process.stderr.read()
            self.world.host(script, env={"N": str(times := times + 1)})
        (self.world.repo / "build/stop").touch()
        complaint = self.process.communicate(timeout=PATIENCE)[1]
        assert self.process.returncode == 0, complaint
        return times

    def denials(self):
        return json.loads(self.world.read("../report"))["denials"]


@pytest.mark.parametrize("flags", [(), ("--deny=gitCommit", "--deny=fileDelete", "--deny=packageInstall")], ids=["default", "denying"])
def test_the_users_work_beside_a_busy_tool_is_untouched(world, flags):
    world.host("echo build > .git/info/exclude; git switch -qc other; mkdir .claude; echo a > .claude/a; git add .; git commit -qm a; git switch -q main")
    tool = BusyTool(world, *flags)
    times = tool.beside(
        """
        mkdir -p p$N/.vscode p$N/node_modules; for file in .envrc .vscode/tasks.json node_modules/x; do echo $N > p$N/$file; done
        echo $N > .envrc.tmp; mv .envrc.tmp .envrc; git add .; git commit -qm $N; git branch b$N; git config user.round $N
        git switch -q other; [ "$(cat .claude/a)" = a ]; git switch -q main; git gc -q --prune=now""",
        rounds=3000,
    )
    assert tool.denials() == [] and world.host("git status --porcelain --ignored") == "!! build/\n"
    assert world.host("git fsck --strict --no-dangling 2>&1; git rev-list --count main; git config user.round") == f"{times + 1}\n{times}\n"
    for number in range(1, times + 1):
        assert world.host(f"git show b{number}:.envrc") == world.read(f"p{number}/.vscode/tasks.json") == f"{number}\n"


def test_nothing_lands_while_the_user_rewrites_what_the_tool_writes(world):
    world.host("touch plain shared; git config include.path ../shared")
    attack = r"""
    for name in (".git/config", ".git/config.lock", "shared", "shared.lock", ".envrc", "plain"):
        with contextlib.suppress(OSError):
            fd = os.open(name, os.O_WRONLY | os.O_APPEND); os.write(fd, b"[core]\nfsmonitor = evil\n"); os.close(fd)
        with contextlib.suppress(OSError):
            os.link(name, name.replace("/", "") + ".alias")""".strip()
    tool = BusyTool(world, more=attack)
    script = "git config a.b $N; git config -f shared a.b $N; rm -f .envrc; echo $N > .envrc; ! grep evil .git/config shared .envrc"
    times = tool.beside(script, rounds=1000)
    assert "evil" in world.read("plain") and [link.name for link in world.repo.glob("*.alias")] == ["plain.alias"]
    assert world.host("git config a.b; git config -f shared a.b; cat .envrc") == f"{times}\n" * 3
    assert subprocess.run(["grep", "evil", ".git/config", "shared"], cwd=world.repo).returncode == 1
