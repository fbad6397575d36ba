"""The command ends when it is told to, even if its supervisor has stalled."""

import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from support.terminal import Terminal
from support.world import PATIENCE, eventually, processes_with, unique_seconds

# Longer than the command waits for a silent supervisor.
SILENCE = 4


def stall(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    eventually(lambda: "T (stopped)" in Path(f"/proc/{daemon.process.pid}/status").read_text())


def start(world, script, *flags, **more):
    return world.start([world.binary, "run", *flags, "--", "sh", "-c", script], **more)


def catches_signals(process):
    blocked = Path(f"/proc/{process.pid}/status").read_text().partition("SigBlk:")[2].split()[0]
    return int(blocked, 16) >> (signal.SIGTERM - 1) & 1


def gives_up(process, status):
    return process.wait(PATIENCE / 3) == status and b"has not answered" in process.stderr.read()


def test_a_signal_ends_the_command_and_the_tool_ends_when_the_daemon_resumes(daemon, world):
    seconds = unique_seconds()
    runs = {number: start(world, f"echo ready; exec sleep {seconds}", "--space=work") for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    assert all(process.stdout.readline() == b"ready\n" for process in runs.values())
    stall(daemon)
    for number, process in runs.items():
        process.send_signal(number)
    assert all(gives_up(process, 128 + number) for number, process in runs.items())
    daemon.process.send_signal(signal.SIGCONT)
    eventually(lambda: len(world.events("run.end")) == 3 and not processes_with(seconds))


def test_a_call_that_is_never_read_ends_too(daemon, world):
    stall(daemon)
    larger_than_the_socket = {f"LARGE{number}": "x" * 100_000 for number in range(8)}
    timed = [start(world, "true", "--timeout=100ms", env=env) for env in ({}, larger_than_the_socket)]
    signalled = start(world, "true", env=larger_than_the_socket)
    patient = start(world, "echo ${#LARGE7}", env=larger_than_the_socket)
    eventually(lambda: catches_signals(signalled))
    signalled.terminate()
    assert all(gives_up(process, 124) for process in timed) and gives_up(signalled, 143)
    assert patient.poll() is None
    daemon.process.send_signal(signal.SIGCONT)
    assert patient.stdout.read() == b"100000\n" and patient.wait() == 0


def test_ctrl_c_ends_the_command_and_restores_the_terminal(daemon, world):
    terminal = Terminal(world)
    terminal.type("pinfold run -- sh -c 'echo $((6*7)); sleep 300'\n")
    terminal.expect("42")
    stall(daemon)
    terminal.type("\x03")
    assert "has not answered" in terminal.expect("host$ ")
    shown = terminal.command("echo status=$?; stty -a")
    assert "status=130" in shown and "-icanon" not in shown


def test_an_embedded_supervisor_that_waits_for_its_database_does_not_hold_the_command(world):
    world.run("true").clean()
    with closing(sqlite3.connect(world.state / "pinfold.db")) as db:
        db.execute("BEGIN IMMEDIATE")
        assert gives_up(start(world, "touch ran", "--timeout=100ms"), 124)
    assert not (world.repo / "ran").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_with_a_working_daemon_a_tool_may_handle_a_signal_and_go_on(daemon, world, number):
    process = start(world, f"trap 'echo caught' {number.value}; echo ready; until [ -e done ]; do sleep 0.05; done; exit 7")
    assert process.stdout.readline() == b"ready\n"
    process.send_signal(number)
    assert process.stdout.readline() == b"caught\n"
    time.sleep(SILENCE)
    world.write("done", "")
    assert process.wait(PATIENCE) == 7
