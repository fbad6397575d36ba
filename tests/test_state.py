"""The state under stress: removed files, crashes, full disks, retention and floods."""

import os
import shutil
import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from support.rpc import Refused
from support.world import PATIENCE, eventually

WAIT = "echo ready; until [ -e done ]; do sleep 0.02; done"


def start(world, script=WAIT, *flags):
    process = world.start([world.binary, "run", *flags, "--", "sh", "-c", script])
    assert process.stdout.readline() == b"ready\n"
    return process


def query(world, select):
    with closing(sqlite3.connect(world.state / "pinfold.db")) as db:
        return db.execute(select).fetchall()


def serve_on_a_disk_of(world, size):
    """Returns the daemon, and the state folder as it sees it."""
    world.state.mkdir()
    mounted = f'mount -t tmpfs -o size={size},mode=700 none "$PINFOLD_STATE_DIR" && exec "$@"'
    daemon = world.serve(["unshare", "--mount", *["--map-root-user"] * (os.getuid() != 0), "sh", "-c", mounted, "-"])
    return daemon, Path(f"/proc/{daemon.process.pid}/root{world.state}")


CHANGES = {
    "folder removed": ("rm -r state", "removed"),
    "folder moved": ("mv state moved", "removed"),
    "folder replaced": ("cp -a state copy; mv state moved; mv copy state", "replaced"),
    "database removed": ("rm state/pinfold.db", "removed"),
    "database replaced": ("cp state/pinfold.db copy; mv copy state/pinfold.db", "replaced"),
}


@pytest.mark.parametrize(("change", "how"), CHANGES.values(), ids=CHANGES)
def test_runs_are_refused_once_the_state_has_gone(daemon, world, change, how):
    world.run("true", space="work").clean()
    world.host(change, cwd=world.root)
    world.run("touch", "ran", space="work").refused(f"pinfold.db was {how}")
    assert not (world.repo / "ran").exists()
    for command in [("space", "create", "other"), ("audit", "list"), ("audit", "verify")]:
        world.attempt(*command).refused(f"pinfold.db was {how}")


def test_a_daemon_leaves_the_state_that_replaced_its_own_alone(daemon, world):
    for _ in range(3):
        world.run("true", space="work").clean()
    shutil.rmtree(world.state)
    del world.env["PINFOLD_SOCKET"]
    run = world.run("true").clean().report["run"]
    daemon.stop()
    assert "was replaced" in daemon.log.read_text()
    assert [event["run"] for event in world.events("run.end")] == [run]
    world.pinfold("audit", "verify")


def test_the_records_in_a_removed_log_are_saved(daemon, world):
    run = world.run("true", space="work").clean().report["run"]
    (world.state / "pinfold.db-wal").unlink()
    eventually(lambda: "pinfold.db-wal was removed" in daemon.log.read_text())
    world.run("true", space="work").refused("pinfold.db-wal was removed")
    daemon.kill()
    world.serve()
    assert [event["run"] for event in world.events("run.end")] == [run]
    world.pinfold("audit", "verify")


def test_a_run_that_a_crash_cut_off_gets_one_end(daemon, world):
    world.run("true", space="work").clean()
    start(world, WAIT, "--space=work")
    assert len(world.events("run.end")) == 1
    daemon.kill()
    daemon = world.serve()
    finished, cut = eventually(lambda: world.events("run.end")[1:] and world.events("run.end"))
    assert finished["error"] is None and "cut_off" not in finished
    assert (cut["run"], cut["space"], cut["mode"]) == (world.events("run.start")[1]["run"], "work", "chat")
    assert cut["cut_off"] and cut["exit_code"] is None
    assert "cut off" in world.pinfold("audit", "show", cut["run"]).out
    world.pinfold("audit", "report", "--out", "../report.html")
    assert "Cut off" in world.read("../report.html")
    daemon.stop()
    assert not list(world.state.glob("supervisor-*"))
    world.serve()
    assert world.events("run.end") == [finished, cut]
    world.pinfold("audit", "verify")


def test_only_the_run_of_a_supervisor_that_has_gone_is_cut_off(world):
    stopped, working, killed = (start(world) for _ in range(3))
    stopped.send_signal(signal.SIGSTOP)
    runs = [event["run"] for event in world.events("run.start")]
    assert world.events("run.end") == []
    killed.kill()
    assert [event["run"] for event in eventually(lambda: world.events("run.end"))] == runs[2:]
    stopped.send_signal(signal.SIGCONT)
    world.write("done", "")
    assert stopped.wait(PATIENCE) == working.wait(PATIENCE) == 0
    ends = sorted((runs.index(event["run"]), event["exit_code"]) for event in world.events("run.end"))
    assert ends == [(0, 0), (1, 0), (2, None)]


def test_a_run_is_still_known_to_be_open_after_many_others(daemon, world):
    start(world, WAIT, "--space=work")
    rpc = daemon.connect()
    for _ in range(150):
        rpc.call("run", space="work", argv=["true"])
    assert len(world.events("run.end")) == 150
    daemon.kill()
    world.serve()
    [cut] = eventually(lambda: world.events("run.end")[150:])
    assert cut["cut_off"] and cut["run"] == world.events("run.start")[0]["run"]


def test_an_end_that_met_a_full_disk_is_recorded_when_there_is_room(world):
    _, state = serve_on_a_disk_of(world, "2M")
    process = start(world, f"{WAIT}; exit 3")
    with pytest.raises(OSError, match="No space"):
        (state / "filler").write_bytes(bytes(3 << 20))
    world.write("done", "")
    assert process.wait(PATIENCE) == 125 and b"could not be recorded" in process.stderr.read()
    (state / "filler").unlink()
    [end] = eventually(lambda: world.events("run.end"))
    assert end["exit_code"] == 3 and "recorded late" in end["error"] and "full" in end["error"]
    world.run("true").clean()
    assert world.events("run.end")[1]["error"] is None
    world.pinfold("audit", "verify")


@pytest.mark.parametrize("garbage", [b"garbage\n", b"", b"\xff\xfe", b"3:abcd\n", b"-1:" + b"0" * 64, b"0:" + b"1" * 64])
def test_a_damaged_head_file_is_an_error_and_is_kept(world, garbage):
    world.run("true").clean()
    assert "intact" in world.pinfold("audit", "verify").out
    head = world.state / "head"
    head.write_bytes(garbage)
    world.run("true").clean()
    assert "intact" not in world.attempt("audit", "verify").refused(f"{head} is damaged").out
    assert head.read_bytes() == garbage
    head.unlink()
    world.run("true").clean()
    assert "intact" in world.pinfold("audit", "verify").out


def prune_all(world):
    """Has a supervisor of its own drop every event so far, with the policy unchanged."""
    last = query(world, "SELECT max(seq) FROM events")[0][0]
    time.sleep(2.1)
    world.pinfold("space", "list", env={"PINFOLD_SOCKET": ""})
    assert query(world, "SELECT min(seq) FROM events")[0][0] > last


def test_retention_drops_unnamed_postures_and_keeps_the_policy_in_force(world):
    world.policy('[audit]\nretention = "2s"')
    world.serve()
    world.pinfold("space", "create", "work")
    [policy] = world.events("policy")
    for _ in range(2):
        digest = world.run("true", space="work").clean().report["posture"]
        world.pinfold("audit", "verify")
        prune_all(world)
        assert (digest,) not in query(world, "SELECT digest FROM postures")
        [kept] = world.events("policy")
        assert (kept["text"], kept["digest"]) == (policy["text"], policy["digest"])
        assert kept["since"] == policy.get("since", policy["time"])
        world.pinfold("audit", "verify")


def test_retention_keeps_a_posture_that_a_later_run_names(daemon, world):
    old = [world.run("true", space="work", mode=mode).report["posture"] for mode in ("chat", "plan")]
    time.sleep(3)
    began = time.time()
    later = world.run("true", space="work").report
    world.policy(f'[audit]\nretention = "{int((time.time() - began + 2) * 1000)}ms"')
    world.pinfold("space", "list", env={"PINFOLD_SOCKET": ""})
    named = {event["posture"] for event in world.events("run.start")}
    assert later["posture"] == old[0] and old[1] not in named
    assert {digest for (digest,) in query(world, "SELECT digest FROM postures")} == named
    world.pinfold("audit", "verify")


def test_what_one_user_adds_to_the_trail_is_bounded(world):
    """On this disk, the allowance is 1 MiB."""
    daemon, _ = serve_on_a_disk_of(world, "64M")
    world.pinfold("space", "create", "work")
    rpc, words = daemon.connect(), ["x" * 3000] * 10

    def kinds():
        run = rpc.sh("/bin/true; /bin/true; mkdir x || true", mode="plan", presets=["shell"])["run"]
        return {event["kind"]: event for event in rpc.call("audit.show", run=run)["events"]}

    assert kinds().keys() == {"run.start", "program", "denial", "run.end"}
    for _ in range(50):
        with pytest.raises(Refused, match="missing"):
            rpc.call("run", space="missing", argv=words)
    recorded = len(world.events("run.refused"))
    assert 30 < recorded < 40
    assert kinds().keys() == {"run.start", "folded", "denial", "run.end"}

    with pytest.raises(Refused, match="to the trail within an hour"):
        for _ in range(120):
            rpc.call("run", space="work", argv=["true", *words])
    assert len(world.pinfold("audit", "export").out) < 4.2 * 2**20
    rpc.call("space.set_mode", name="work", mode="plan")
    with pytest.raises(Refused, match="to the trail within an hour"):
        rpc.verb("exit_plan_mode")
    if os.getuid() == 0:
        other = world.root / "other"
        (other / "repo").mkdir(parents=True)
        world.host(f"chown -R 61002:61002 {other}")
        world.sh("/bin/true; /bin/true", uid=61002, cwd=other / "repo", env={"HOME": str(other)}).ok()
        assert 61002 in {event["uid"] for event in world.events("program")}
    # The refused run is among them.
    eventually(lambda: sum(event["events"] for event in world.events("folded") if not event["run"]) == 51 - recorded)
    world.pinfold("audit", "verify")
