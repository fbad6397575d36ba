"""Today's build takes over the state that the release of state 1 stored."""

import contextlib
import json
import os
import shutil
import sqlite3
import time
from pathlib import Path

import pytest

from support.world import PATIENCE, TOOLS, eventually, unavailable

RELEASED = Path(os.environ.get("PINFOLD_RELEASED_BINARY", TOOLS / "pinfold-state-1"))
PLAN = {"goal": "Ship", "nodes": [{"key": "a", "title": "A", "description": "", "dependsOn": []}]}
WAIT = ["sh", "-c", "echo ready; until [ -e done ]; do sleep 0.02; done"]


@pytest.fixture(scope="session")
def released_binary(ground):
    if not RELEASED.exists():
        unavailable("tests/fetch has not built the release of state 1, for which it needs git's history")
    (ground / "released").mkdir()
    return shutil.copy(RELEASED, ground / "released/pinfold")


@pytest.fixture
def released(world, released_binary):
    """Within it, the world uses the released binary."""

    @contextlib.contextmanager
    def use():
        current, world.binary = world.binary, str(released_binary)
        try:
            yield
        finally:
            world.binary = current

    return use


def stop(daemon):
    daemon.stop()
    del daemon.world.env["PINFOLD_SOCKET"]


def query(world, select):
    with contextlib.closing(sqlite3.connect(f"file:{world.state}/pinfold.db?mode=ro", uri=True)) as db:
        return db.execute(select).fetchall()


def contents(rpc):
    return {
        "spaces": {name: rpc.call("space.show", name=name) for name in ("work", "planned", "reviewed")},
        "approvals": rpc.call("approvals.list", all=True),
        "review": rpc.call("review.list", space="reviewed"),
    }


def holds(new, old):
    """Today's answers may have more members."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


class Stored:
    """A state of version 1, and what its own release says about it."""

    def __init__(self, world):
        self.world = world
        daemon = world.serve()
        rpc = daemon.connect()
        rpc.call("space.create", name="work", worktree=world.repo, deny=["gitPush"])
        rpc.call("space.create", name="planned", worktree=world.repo, mode="plan")
        rpc.call("space.create", name="reviewed", worktree=world.repo, mode="review")
        rejected = rpc.call("verb", space="planned", name="exit_plan_mode")["approval_id"]
        rpc.call("approvals.decide", id=rejected, decision="reject")
        self.pending = rpc.call("verb", space="planned", name="submit_plan", arguments=PLAN)["approval_id"]
        finding = {"node_type": "bug", "content": "It leaks.", "priority": "p1", "confidence": 1}
        found = rpc.call("verb", space="reviewed", name="add_review_node", agent="first", arguments=finding)
        rpc.call("verb", space="reviewed", name="confirm_review_node", agent="second", arguments=found)
        rpc.sh("id | cat")
        self.denied = rpc.call("run", space="planned", argv=["touch", "x"])["run"]
        rpc.call("space.stop", name="work")
        rpc.call("space.stop", name="planned")
        self.contents = contents(rpc)
        stop(daemon)
        self.export = world.pinfold("audit", "export").out
        self.record = world.pinfold("audit", "show", self.denied, "--json").json()
        self.verdict = world.pinfold("audit", "verify", "--json").json()
        assert query(world, "PRAGMA user_version") == [(1,)] and self.verdict["signed"] == self.verdict["events"]
        assert len(self.contents["approvals"]["approvals"]) == 2 and len(self.contents["review"]["nodes"]) == 1

    def check(self, rpc):
        assert holds(contents(rpc), self.contents)
        assert self.world.pinfold("audit", "export").out.startswith(self.export)
        self.world.pinfold("audit", "verify", "--head", self.verdict["head"], "--key", self.verdict["key"])


@pytest.fixture
def stored(world, released):
    with released():
        return Stored(world)


def test_all_is_there_and_work_goes_on(stored, world):
    rpc = world.serve().connect()
    stored.check(rpc)
    assert world.pinfold("audit", "show", stored.denied, "--json").json() == stored.record
    assert "worktreeReadOnly" in world.pinfold("audit", "show", stored.denied).out
    world.pinfold("audit", "report", "--out", "../report.html")
    assert '<b id="runs">2</b>' in world.read("../report.html") and "worktreeReadOnly" in world.read("../report.html")
    assert len(world.pinfold("audit", "export", "--format=ocsf").out.splitlines()) == stored.verdict["events"]

    world.run("touch", "x", space="planned").denied("worktreeReadOnly")
    rpc.call("approvals.decide", id=stored.pending, decision="approve")
    world.run("touch", "x", space="planned").clean()
    world.pinfold("audit", "verify", "--head", stored.verdict["head"])
    other = stored.verdict["head"].partition(":")[0] + ":" + "0" * 64
    assert world.attempt("audit", "verify", "--head", other).code == 1


def test_the_release_refuses_a_migrated_state(stored, world, released):
    world.pinfold("space", "list")
    with released():
        world.run("true", space="work").refused("newer Pinfold")


def test_a_kill_just_after_the_migration_loses_nothing(stored, world):
    daemon = world.serve()
    rpc = daemon.connect()
    runs = [rpc.sh("true")["run"]]
    # A program that closes the database removes its log, unless it sees that another has it open.
    with contextlib.closing(sqlite3.connect(world.state / "pinfold.db")) as db:
        assert db.execute("PRAGMA user_version").fetchone()[0] > 1
    runs += [rpc.sh("true")["run"] for _ in range(3)]
    daemon.kill()
    stored.check(world.serve().connect())
    assert set(runs) <= {event["run"] for event in world.events("run.end") if event["exit_code"] == 0}


@pytest.mark.needs("strace")
def test_a_kill_at_any_write_of_the_migration_loses_nothing(stored, world):
    saved, versions = world.root / "saved", []
    shutil.copytree(world.state, saved)

    def survives(call, number):
        shutil.rmtree(world.state)
        shutil.copytree(saved, world.state)
        killer = ["strace", "-f", "-o", world.root / "trace", "-P", world.state / "pinfold.db-wal", f"-einject={call}:signal=KILL:when={number}"]
        done = world.call([*killer, world.binary, "space", "list"])
        assert done.code in (0, -9), done
        if done.code:
            versions.append(query(world, "PRAGMA user_version")[0][0])
        daemon = world.serve()
        stored.check(daemon.connect())
        stop(daemon)
        return done.code == 0

    for call in ("pwrite64", "fdatasync"):
        assert any(survives(call, number) for number in range(1, 200))
    assert min(versions) == 1 < max(versions), "the kills must fall on both sides of the commit"


def test_a_released_supervisor_may_outlive_the_migration(world, released):
    with released():
        # In that release, a supervisor that races another to make the database loses its lock on it.
        world.pinfold("space", "list")
        killed, living = (world.start([world.binary, "run", "--", *WAIT]) for _ in range(2))
        assert killed.stdout.readline() == living.stdout.readline() == b"ready\n"
    killed.kill()
    killed.wait()
    assert len(world.events("run.start")) == 2 and world.events("run.end") == []
    world.write("done", "")
    assert living.wait(PATIENCE) == 0
    ends = eventually(lambda: world.events("run.end")[1:] and world.events("run.end"))
    assert [(end["exit_code"], "cut_off" in end) for end in ends] == [(0, False), (None, True)]
    world.pinfold("audit", "verify")


def test_what_the_releases_retention_left_wrong_is_mended(world, released):
    world.policy('[audit]\nretention = "1s"')
    with released():
        world.run("true").clean()
        time.sleep(1.1)
        world.pinfold("space", "list")
    assert len(query(world, "SELECT * FROM postures")) == 1
    assert query(world, "SELECT DISTINCT kind FROM events") == [("pruned",)]
    world.pinfold("audit", "verify")
    assert query(world, "SELECT * FROM postures") == []
    [(policy,)] = query(world, "SELECT detail FROM events WHERE kind = 'policy'")
    assert "retention" in json.loads(policy)["text"]
