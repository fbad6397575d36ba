"""Crashes, floods and load. Every loop is bounded."""

import contextlib
import os
import random
import select
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.rpc import Connection
from support.world import PATIENCE, PYTHON, eventually, processes_with, unique_seconds


def memory_kib(pid, *labels):
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.split(":")[0] in labels)


def shims(daemon):
    """The first processes of its cells. The spare one has no filter yet."""
    found = []
    for file in Path(f"/proc/{daemon.process.pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += [int(pid) for pid in file.read_text().split() if "Seccomp:\t2" in Path(f"/proc/{pid}/status").read_text()]
    return found


def holdings(pid):
    return len(os.listdir(f"/proc/{pid}/fd")), len(os.listdir(f"/proc/{pid}/task")), Path(f"/proc/{pid}/mountinfo").read_text()


def test_200_kills_lose_no_finished_run_and_leave_no_tool(daemon, world):
    finished, seconds, chance = [], unique_seconds(), random.Random(1)

    def load(path):
        with contextlib.suppress(OSError), Connection(path, 30) as rpc:
            rpc.sh(f"setsid sleep {seconds} &")
            for _ in range(10_000):
                finished.append(rpc.call("run", space="work", argv=["true"])["run"])

    for _ in range(200):
        with ThreadPoolExecutor(3) as pool:
            loads = [pool.submit(load, daemon.socket) for _ in range(3)]
            time.sleep(chance.uniform(0, 0.06))
            daemon.kill()
            for it in loads:
                it.result()
        daemon = world.serve()
    eventually(lambda: not processes_with(seconds))
    assert len(finished) > 200 and set(finished) <= {event["run"] for event in world.events("run.end")}
    world.pinfold("audit", "verify")


def test_a_socket_that_outlives_its_daemon_for_a_moment_is_taken_over(world):
    """A child that the daemon was starting when it was killed holds its descriptors until it executes."""
    with socket.socket(socket.AF_UNIX) as inherited, ThreadPoolExecutor(1) as pool:
        inherited.bind(str(world.root / "pinfold.sock"))
        inherited.listen()
        starting = pool.submit(world.serve)
        assert select.select([inherited], [], [], PATIENCE)[0]
        time.sleep(0.1)
        inherited.close()
        assert starting.result().connect().call("hello")["protocol"] == 1


@pytest.mark.parametrize("state", [signal.SIGCONT, signal.SIGSTOP], ids=["running", "stalled"])
def test_a_living_daemon_keeps_its_socket(daemon, world, state):
    daemon.process.send_signal(state)
    world.attempt("serve", "--socket", daemon.socket, "--state-dir", world.root / "other").refused("already listens")
    daemon.process.send_signal(signal.SIGCONT)
    world.run("true", space="work").clean()


def test_a_killed_shim_ends_its_run_and_the_space_recovers(daemon):
    rpc, seconds = daemon.connect(), unique_seconds()
    busy = rpc.send("run", space="work", argv=["sleep", seconds])
    eventually(lambda: processes_with(seconds))
    os.kill(*shims(daemon), signal.SIGKILL)
    assert "the cell ended" in rpc.answer(busy)["error"] and not processes_with(seconds)
    assert rpc.sh("echo fine")["stdout"] == "fine\n"


def test_stopping_drains_and_then_ends_the_cells(daemon, world):
    rpc, left = daemon.connect(), unique_seconds()
    busy = rpc.send("run", space="work", argv=["sh", "-c", f"sleep {left} & cat; seq 100000 >&2"], keep_stdin=True)
    eventually(lambda: processes_with(left))
    daemon.process.terminate()
    eventually(lambda: not daemon.socket.exists())
    rpc.call("run.input", request=busy, data="late", end=True)
    time.sleep(0.5)
    assert rpc.answer(busy)["stdout"] == "late" and daemon.process.wait() == 0 and not processes_with(left)


def test_a_full_disk_refuses_runs_and_corrupts_nothing(world):
    world.state.mkdir()
    mounted = 'mount -t tmpfs -o size=2M,mode=700 none "$PINFOLD_STATE_DIR" && exec "$@"'
    daemon = world.serve(["unshare", "--mount", *["--map-root-user"] * (os.getuid() != 0), "sh", "-c", mounted, "-"])
    before = world.run("true").clean().report["run"]
    filler = Path(f"/proc/{daemon.process.pid}/root{world.state}/filler")
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(3 << 20))
    refused = next(filter(lambda done: "could not be recorded" not in done.err and done.code, (world.run("echo", "ran") for _ in range(50))))
    assert refused.refused("full").out == "" and before in world.pinfold("audit", "list").out
    filler.unlink()
    world.run("true").clean()
    world.pinfold("audit", "verify")


FLOODS = {
    "output": {"argv": ["yes"]},
    "unread output": {"argv": ["yes"], "stream": True},
    "forks": pytest.param({"argv": ["bash", "-c", "f() { (($1)) && { f $(($1-1)) & f $(($1-1)); }; sleep 9; }; f 10 2>/dev/null"], "limits": {"processes": 64}}, marks=pytest.mark.root),
    "denials": {"argv": [PYTHON, "-c", "import os\nfor n in range(10**7):\n try: os.mkdir(str(n))\n except OSError: pass"], "mode": "plan"},
}


@pytest.mark.parametrize("flood", FLOODS.values(), ids=FLOODS)
def test_other_spaces_stay_responsive_in_a_flood(daemon, world, flood):
    noisy, quiet = daemon.connect(), daemon.connect()
    quiet.call("space.create", name="quiet", worktree=world.repo)
    flooding = noisy.send("run", space="work", timeout_ms=3000, **flood)
    for _ in range(50):
        assert quiet.sh("echo fine", space="quiet")["stdout"] == "fine\n"
        time.sleep(0.01)
    assert memory_kib(daemon.process.pid, "Anonymous") < 20_000
    eventually(lambda: len(world.events("run.end")) == 51)
    assert noisy.answer(flooding)["timed_out"]


def test_a_million_denials_are_counted_and_folded(daemon, world):
    rpc = daemon.connect()
    rpc.socket.settimeout(300)
    code = "import os\nfor n in range(10**6):\n try: os.mkdir(str(n))\n except OSError: pass"
    denials = rpc.call("run", space="work", mode="plan", argv=[PYTHON, "-c", code])["denials"]
    assert sum(denial["count"] for denial in denials) == 10**6
    assert len(world.events()) < 60 and world.events("folded")[0]["events"] > 999_000


def test_100000_runs_leak_nothing(daemon):
    rpc = daemon.connect()

    def load(count):
        for batch in range(count // 4):
            place = {"worktree": daemon.world.repo, "mode": "plan"} if batch % 100 == 0 else {"space": "work"}
            assert [rpc.answer(it)["exit_code"] for it in [rpc.send("run", argv=["/bin/true"], **place) for _ in range(4)]] == [0] * 4
        [shim] = eventually(lambda: len(shims(daemon)) == 1 and shims(daemon))
        return holdings(daemon.process.pid), holdings(shim), memory_kib(daemon.process.pid, "Anonymous")

    (fds, threads, mounts), shim, memory = load(10_000)
    (fds_after, threads_after, mounts_after), shim_after, memory_after = load(90_000)
    assert fds_after <= fds + 4 and threads_after <= threads + 4 and (mounts_after, shim_after) == (mounts, shim)
    assert memory_after < memory + 2000


def test_500_cells_live_at_once(daemon, world):
    rpc = daemon.connect()
    for number in range(500):
        rpc.call("space.create", name=f"s{number}", worktree=world.repo, deny=["gitPush"] * (number % 2))
        rpc.sh(f"echo {number} > /tmp/own", space=f"s{number}")
    assert [int(rpc.sh("cat /tmp/own", space=f"s{number}")["stdout"]) for number in range(500)] == list(range(500))
    cells = shims(daemon)
    daemon.stop()
    assert len(cells) == 500 and not any(Path(f"/proc/{pid}").exists() for pid in cells)
