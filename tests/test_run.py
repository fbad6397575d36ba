"""The life of a run through the command: streams, status, signals and time."""

import json
import os
import signal
import socket
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.world import PYTHON, eventually, processes_with, unique_seconds


@pytest.fixture(params=["embedded", "daemon"])
def either(request, world):
    if request.param == "daemon":
        world.serve()
    return world


def test_plan_reads_but_neither_writes_nor_spawns(either):
    assert "first" in either.run("git", "log", "-3", mode="plan").clean().out
    done = either.run("touch", "x", mode="plan").denied("worktreeReadOnly")
    assert "pinfold: denied worktreeReadOnly" in done.err and not (either.repo / "x").exists()
    done = either.py("import os; os.system('id')", mode="plan")
    assert "uid=" not in done.out and "processSpawn" in done.err
    assert "uid=" in either.py("import os; os.system('id'); open('x', 'w')", mode="chat").clean().out
    assert (either.repo / "x").exists()


def test_exit_status(either):
    assert either.sh("exit 7").code == 7
    killed = either.sh("kill -TERM $$")
    assert (killed.code, killed.report["signal"], killed.report["exit_code"]) == (143, 15, None)
    assert either.run("./file.txt").code == 126
    missing = either.run("no-such-program")
    assert missing.code == 127 and "no-such-program: command not found" in missing.err


def test_streams_carry_exact_bytes(either):
    data = os.urandom(3 << 20)
    done = either.sh("cat; echo problem >&2", input=data).clean()
    assert done.out.encode(errors="surrogateescape") == data and done.err == "problem\n"


def test_files_as_streams_keep_their_order_and_position(either):
    either.host("""
        seq 3 > ../in
        { pinfold run -- sh -c 'read a; echo $a; echo e >/dev/stderr; echo o >/dev/stdout'; cat; } <../in >../out 2>&1
        pinfold run -- echo last >> ../out""")
    assert either.read("../out").split() == ["1", "e", "o", "2", "3", "last"]


def test_sockets_as_streams_carry_exact_bytes_and_hold_up_no_timeout(either):
    data = os.urandom(3 << 20)
    for argv, flags, sent, status in [(["cat"], [], data, 0), (["yes"], ["--timeout=300ms"], b"", 124)]:
        ours, theirs = socket.socketpair()
        with ours, theirs, ThreadPoolExecutor(1) as pool:
            process = either.start([either.binary, "run", *flags, "--", *argv], stdin=theirs, stdout=theirs)
            theirs.close()
            pool.submit(lambda ours=ours, sent=sent: (ours.sendall(sent), ours.shutdown(socket.SHUT_WR)))
            if flags:
                [_, end] = eventually(lambda: len(ends := either.events("run.end")) == 2 and ends)
                assert end["timed_out"] and end["error"] is None
            assert ours.makefile("rb").read().startswith(sent) and process.wait() == status


def test_output_that_cannot_be_written_is_a_failure(either):
    assert either.call(["sh", "-c", "pinfold run -- seq 9 > /dev/full"]).refused("No space")
    either.host("pinfold run -- seq 9 > /dev/zero")


def test_runs_that_append_to_one_file_tear_no_line(world):
    world.write("lines.py", "import os, sys\nfor _ in range(100000): os.write(1, sys.argv[1].encode() * 99 + b'\\n')")
    world.host(f"for n in 1 2 3; do pinfold run -- {PYTHON} lines.py $n >> ../out & done; wait")
    assert Counter(world.read("../out").splitlines()) == {digit * 99: 100_000 for digit in "123"}


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/3"])
def test_a_report_to_a_descriptor_keeps_what_is_there(world, name):
    world.host(f"echo earlier > ../out; pinfold run --report {name} -- echo output >> ../out 3>&1")
    earlier, output, report = world.read("../out").splitlines()
    assert (earlier, output, json.loads(report)["exit_code"]) == ("earlier", "output", 0)


def test_a_closed_reader_ends_the_tool(either):
    assert either.host("pinfold run -- yes | head -1") == "y\n"


def test_folder_environment_and_umask_are_the_callers(either):
    done = either.sh("pwd; echo $GREETING; umask", cwd=either.repo / "src", env={"GREETING": "a b"}, umask=0o027)
    assert done.out.splitlines() == [str(either.repo / "src"), "a b", "0027"]


def test_arguments_and_paths_need_not_be_text(either):
    folder = either.root / os.fsdecode(b"caf\xe9 \xff")
    folder.mkdir()
    either.run("touch", b"\xfe\x01", cwd=folder).clean()
    assert os.listdir(bytes(folder)) == [b"\xfe\x01"]


def test_a_timeout_leaves_no_descendant(either):
    either.pinfold("space", "create", "work")
    seconds = unique_seconds()
    done = either.sh(f"(setsid sh -c 'sleep {seconds} &' &); sleep {seconds}", space="work", flags=["--timeout", "300ms"])
    assert done.code == 124 and done.report["timed_out"]
    eventually(lambda: not processes_with(seconds))


def test_a_background_process_does_not_hold_the_call(either):
    either.pinfold("space", "create", "work")
    assert either.host(f"echo $(pinfold run --space work -- sh -c 'sleep {unique_seconds()} & echo back')") == "back\n"


def test_a_run_without_a_space_leaves_nothing(either):
    seconds = unique_seconds()
    either.sh(f"setsid sleep {seconds} & sleep 0.05").clean()
    assert not processes_with(seconds)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signals_reach_the_tool(either, number):
    script = f"trap 'echo caught; exit 3' {number.value}; echo ready; sleep 30 & wait"
    process = either.start([either.binary, "run", "--", "sh", "-c", script])
    assert process.stdout.readline() == b"ready\n"
    process.send_signal(number)
    assert process.stdout.read() == b"caught\n" and process.wait() == 3


def test_the_tool_ends_when_its_caller_is_killed(either):
    either.pinfold("space", "create", "work")
    seconds = unique_seconds()
    process = either.start([either.binary, "run", "--space=work", "--", "sh", "-c", f"setsid sleep {seconds} & wait"])
    eventually(lambda: processes_with(seconds))
    process.kill()
    eventually(lambda: not processes_with(seconds))
    assert either.host("git status --porcelain --ignored") == ""
    assert str(either.root) not in open("/proc/self/mountinfo").read()


def test_a_quiet_command_outlasts_every_internal_timer(daemon, world):
    began = time.monotonic()
    world.run("sleep", "12", space="work").clean()
    assert time.monotonic() - began >= 12


def test_embedded_calls_share_one_state(world):
    with ThreadPoolExecutor(12) as pool:
        runs = [done.clean().report["run"] for done in pool.map(lambda _: world.run("true"), range(48))]
    assert sorted(runs) == sorted(event["run"] for event in world.events("run.end")) and len(set(runs)) == 48
    world.pinfold("audit", "verify")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--mode", "plam"], 'did you mean "plan"'),
        (["--deny", "gitpush"], 'did you mean "gitPush"'),
        (["--space", "wrok"], 'did you mean "work"'),
        (["--preset", "shel"], 'did you mean "shell"'),
        (["--worktree", "missing"], "it does not exist"),
        (["--worktree", "file.txt"], "it is not a folder"),
        (["--worktree", "/"], "may not be writable"),
        (["--worktree", "/etc"], "system folder"),
        (["--worktree", ".."], "contains the home folder"),
        (["--memory", "lots"], "is not a size"),
        (["--timeout", "soon"], "--timeout"),
        (["--space", "work", "--mode", "chat"], "may only tighten"),
    ],
)
def test_bad_input_is_named_and_nothing_runs(either, flags, words):
    either.pinfold("space", "create", "work", "--mode", "plan")
    assert either.run("echo", "ran", flags=flags).refused(words).out == ""
    assert either.run("echo", "ran").out == "ran\n"


def test_a_named_daemon_is_never_bypassed(world):
    world.run("true", env={"PINFOLD_SOCKET": str(world.root / "gone.sock")}).refused("cannot reach the daemon")
    world.serve()
    world.run("true", flags=["--policy", world.policy_file]).refused("the daemon")


def test_quiet_keeps_the_report(world):
    done = world.run("touch", "x", mode="plan", flags=["--quiet"]).denied("worktreeReadOnly")
    assert "pinfold" not in done.err
    assert {"run", "mode", "posture", "exit_code", "signal", "timed_out", "denials"} <= done.report.keys()
    assert done.denials[0].keys() == {"rule", "operation", "target", "count", "hint"}


def test_every_command_has_help_with_an_example(world):
    def check(*words):
        text = world.pinfold(*words, "--help").out
        assert "Example" in text, words
        listed = text.partition("Commands:\n")[2].partition("\n\n")[0]
        return 1 + sum(check(*words, line.split()[0]) for line in listed.splitlines() if line.split()[0] != "help")

    assert check() > 25
    assert subprocess.run([world.binary], capture_output=True).returncode == 125


def test_cells_do_not_nest(world):
    assert world.run("pinfold", "run", "--", "true").refused("already inside a cell").denials == []


def test_closed_standard_streams_are_harmless(world):
    world.host("pinfold run -- sh -c 'cat; echo lost; touch ran' <&- >&- 2>&-; test -e ran; pinfold audit verify")


@pytest.mark.parametrize("host", [("user", None)], indirect=True)
def test_the_root_of_a_user_namespace_can_run_tools(world):
    done = world.call(["unshare", "--map-root-user", "--mount", "pinfold", "run", "--mode=plan", "--", "touch", "x"])
    assert done.code == 1 and "denied worktreeReadOnly" in done.err
