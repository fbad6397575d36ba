"""The broker as a process: its rights, and what a cell can do without it."""

import os
import signal
from pathlib import Path

import pytest

from support.world import PATIENCE, PYTHON, eventually

pytestmark = pytest.mark.guarantee

CHANGES = [
    'open("new", "w")',
    'open("file.txt", "w")',
    'os.truncate("file.txt", 0)',
    'os.open("file.txt", os.O_RDONLY | os.O_TRUNC)',
    'os.remove("src/lib.txt")',
    'os.rename("a", "b")',
    'os.mkdir("folder")',
    'os.symlink("x", "link")',
    'os.link("file.txt", "twin")',
    'os.mkfifo("fifo")',
    'os.chmod("file.txt", 0o700)',
    'os.fchmod(os.open("file.txt", os.O_RDONLY), 0o700)',
    'os.utime("file.txt", (1, 1))',
    'socket.socket(socket.AF_UNIX).bind("socket")',
]
# Each change has a process of its own, and all wait for the end of the input.
TOOL = f"""
import os, socket
for change in {CHANGES!r}:
    if not os.fork():
        os.write(1, b"ready\\n"); os.read(0, 1); eval(change); os._exit(0)
print(sum(os.wait()[1] == 0 for _ in range({len(CHANGES)})))"""


def descendants(pid):
    children = [int(child) for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()]
    return children + [below for child in children for below in descendants(child)]


def status(pid):
    return dict(line.split(":\t", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines() if ":\t" in line)


def snapshot(world):
    return {path: (found.st_mode, found.st_size, found.st_ctime_ns) for path in world.repo.rglob("*") if (found := path.lstat())}


@pytest.fixture
def waiting(world):
    """The command, its broker, and the tool's processes that are about to change the worktree."""
    world.write("a", "")
    command = world.start([world.binary, "run", "--", PYTHON, "-c", TOOL], stdin=-1, bufsize=0)
    assert [command.stdout.readline() for _ in CHANGES] == [b"ready\n"] * len(CHANGES)
    processes = {pid: status(pid) for pid in descendants(command.pid)}
    [broker] = [pid for pid, it in processes.items() if it["Name"] == "pinfold-broker"]
    tools = [pid for pid, it in processes.items() if processes.get(int(it["PPid"]), {}).get("Name") == "python3"]
    return command, broker, tools


def is_trapped(pid):
    """Whether it sleeps in some call other than the one that reads its input."""
    call = Path(f"/proc/{pid}/syscall").read_text().split()
    return call[0] != "running" and call[1] != "0x0" and status(pid)["State"].startswith("S")


def stop(broker):
    os.kill(broker, signal.SIGSTOP)
    eventually(lambda: all(status(thread.name)["State"].startswith("T") for thread in Path(f"/proc/{broker}/task").iterdir()))


@pytest.mark.parametrize("then", [signal.SIGCONT, signal.SIGKILL], ids=["continued", "killed"])
def test_nothing_changes_while_the_broker_is_stopped_or_once_it_is_killed(world, waiting, then):
    (command, broker, tools), before = waiting, snapshot(world)
    stop(broker)
    command.stdin.close()
    eventually(lambda: all(is_trapped(pid) for pid in tools))
    assert len(tools) == len(CHANGES) and snapshot(world) == before
    os.kill(broker, then)
    complaints, code = command.stderr.read(), command.wait(PATIENCE)
    if then == signal.SIGCONT:
        assert (code, command.stdout.read(), complaints) == (0, b"%d\n" % len(CHANGES), b"") and snapshot(world) != before
    else:
        assert code != 0 and snapshot(world) == before
        eventually(lambda: not any(Path(f"/proc/{pid}").exists() for pid in tools))
        world.sh("touch again").clean()


def test_the_broker_is_the_caller_and_out_of_the_tools_sight(world, waiting):
    _, broker, tools = waiting
    own, tool = status(broker), status(tools[0])
    assert own["Uid"].split() == [str(world.uid)] * 4 and own["NoNewPrivs"] == "1"
    assert int(own["CapPrm"], 16) == 1 << 19 and int(tool["CapPrm"], 16) == 0
    assert len(own["NSpid"].split()) < len(tool["NSpid"].split())
