"""The JSON-RPC socket, spaces and kept cells."""

import base64
import json
import os
import signal
import socket
import time

import pytest

from support.rpc import Refused
from support.world import PYTHON, eventually, processes_with, unique_seconds


def test_a_run_answers_with_its_report_and_output(daemon, world):
    rpc = daemon.connect()
    assert rpc.call("hello")["protocol"] == 1
    done = rpc.sh("cat; pwd; echo $A >&2; ls > /dev/null; exit 4", stdin="in\n", cwd="src", env={"A": "b"})
    assert (done["stdout"], done["stderr"], done["exit_code"]) == (f"in\n{world.repo}/src\n", "b\n", 4)
    assert (done["mode"], done["denials"], done["stdout_truncated"]) == ("chat", [], False)
    assert rpc.call("run", worktree=world.repo, mode="plan", argv=["touch", "x"])["denials"][0]["rule"] == "worktreeReadOnly"


def test_output_is_capped_or_exact_or_streamed(daemon):
    rpc = daemon.connect()
    capped = rpc.sh("printf 'aé'; head -c 3000000 /dev/zero", max_output=2)
    assert (capped["stdout"], capped["stdout_truncated"], capped["exit_code"]) == ("a", True, 0)
    assert rpc.sh(r"printf '\377'")["stdout"] == "\ufffd"
    assert rpc.sh("cat", stdin={"base64": "/w=="}, exact=True)["stdout"] == {"base64": base64.b64encode(b"\xff").decode()}
    assert rpc.sh("seq 200000", stream=True)["stdout"] == ""
    pieces = [message["params"]["data"] for message in rpc.heard if message["method"] == "run.output"]
    assert "".join(pieces).split() == [str(number) for number in range(1, 200001)]


def test_a_run_takes_input_signals_and_cancelling(daemon):
    rpc = daemon.connect()
    cat = rpc.send("run", space="work", argv=["cat"], keep_stdin=True)
    signalled, cancelled = (rpc.send("run", space="work", argv=["sleep", "30"]) for _ in range(2))
    rpc.call("run.input", request=cat, data="a")
    rpc.call("run.input", request=cat, data="b", end=True)
    rpc.call("run.signal", request=signalled, signal=signal.SIGTERM)
    rpc.call("run.cancel", request=cancelled)
    assert rpc.answer(cat)["stdout"] == "ab"
    assert rpc.answer(signalled)["signal"] == signal.SIGTERM
    assert rpc.answer(cancelled)["cancelled"]


def test_a_terminal_over_the_socket(daemon):
    assert daemon.connect().sh("stty size", terminal={"rows": 11, "columns": 77})["stdout"] == "11 77\r\n"


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        (b"{nonsense", -32700, "not JSON"),
        (b"\xff\xfe", -32700, "not JSON"),
        (b"[]", -32600, "batches"),
        (b'{"id":1,"method":"hello"}', -32600, "jsonrpc"),
        (b'{"jsonrpc":"2.0","id":1,"method":"space.lst"}', -32601, "space.list"),
        (b'{"jsonrpc":"2.0","id":1,"method":"run","params":{"agrv":[]}}', -32602, '"argv"'),
        (b'{"jsonrpc":"2.0","id":1,"method":"run","params":{"space":"work","argv":[]}}', -32602, "argv"),
        (b'{"jsonrpc":"2.0","id":1,"method":"run","params":{"space":"work","argv":["a\\u0000"]}}', -32602, "NUL"),
        (b'{"jsonrpc":"2.0","id":1,"method":"run","params":{"space":"wrk","argv":["a"]}}', -32001, '"work"'),
        (b'{"jsonrpc":"2.0","id":1,"method":"run","params":{"mode":"Plan"}}', -32602, '"plan"'),
        pytest.param(b'{"jsonrpc":"2.0","id":' + b"[" * 100000, -32700, "not JSON", id="nested"),
        pytest.param(b'{"jsonrpc":"2.0","method":"hello","id":[' + b"0," * 100000 + b"0]}", -32600, "256 bytes", id="long id"),
        pytest.param(b"x" * (9 << 20), -32005, "8 MiB", id="oversized"),
    ],
)
def test_a_bad_message_is_named_and_the_connection_carries_on(daemon, line, code, words):
    rpc = daemon.connect()
    rpc.socket.sendall(line + b"\n")
    error = rpc.receive()["error"]
    assert error["code"] == code and words in error["message"]
    assert rpc.sh("echo fine")["stdout"] == "fine\n"


def test_a_last_line_needs_no_newline_and_may_have_a_mark(daemon):
    rpc = daemon.connect()
    rpc.socket.sendall(b'\xef\xbb\xbf{"jsonrpc":"2.0","id":"a","method":"run","params":{"space":"work","argv":["echo"]}}\r')
    rpc.socket.shutdown(socket.SHUT_WR)
    assert rpc.answer("a")["stdout"] == "\n"


def test_a_descriptor_for_a_host_file_is_refused(daemon, world):
    rpc = daemon.connect()
    call = {"jsonrpc": "2.0", "id": 1, "method": "run", "params": {"space": "work", "argv": ["true"], "stdio": ["descriptor", "null", "null"]}}
    with open(world.repo / "file.txt") as file:
        socket.send_fds(rpc.socket, [json.dumps(call).encode() + b"\n"], [file.fileno()])
    with pytest.raises(Refused, match="only an unnamed pipe"):
        rpc.answer(1)


@pytest.mark.parametrize("deny", [[], ["networkEgress"], ["gitPush"]])
def test_scratch_and_servers_last_between_runs(daemon, deny):
    rpc = daemon.connect()
    rpc.sh(f"cd /tmp; echo kept > page; {PYTHON} -um http.server -b 127.0.0.1 0 > log & until grep -q port log; do sleep 0.02; done", deny=deny)
    assert rpc.sh("curl -s 127.0.0.1:$(cut -d' ' -f6 /tmp/log)/page", deny=deny)["stdout"] == "kept\n"


def test_a_timeout_spares_other_runs_processes(daemon):
    rpc, kept, doomed = daemon.connect(), unique_seconds(), unique_seconds()
    rpc.sh(f"sleep {kept} &")
    assert rpc.sh(f"setsid sleep {doomed} & wait", timeout_ms=200)["timed_out"]
    assert processes_with(kept) and not processes_with(doomed)


def test_a_change_of_mode_applies_from_the_next_run(daemon, world):
    rpc, left = daemon.connect(), unique_seconds()
    rpc.sh(f"sleep {left} &")
    busy = rpc.send("run", space="work", argv=["sh", "-c", "touch begun; read a; touch late"], keep_stdin=True)
    eventually((world.repo / "begun").exists)
    rpc.call("space.set_mode", name="work", mode="plan")
    assert not processes_with(left)
    assert rpc.call("run", space="work", argv=["touch", "next"])["exit_code"] == 1
    rpc.call("run.input", request=busy, end=True)
    assert rpc.answer(busy)["mode"] == "chat" and (world.repo / "late").exists()


def test_spaces_outlast_the_daemon_and_stop_on_demand(daemon, world):
    world.pinfold("space", "set-mode", "work", "review")
    daemon.stop()
    rpc, seconds = world.serve().connect(), unique_seconds()
    assert rpc.call("space.show", name="work")["mode"] == "review"
    rpc.sh(f"sleep {seconds} &", presets=["shell"])
    assert world.pinfold("space", "stop", "work", "--json").json()["cells"] == 0 and not processes_with(seconds)
    world.attempt("space", "create", "work").refused("already have")
    world.attempt("space", "create", "../up").refused("letters, digits")
    world.pinfold("space", "delete", "work")
    world.run("true", space="work").refused("unknown space")


def test_a_kept_cell_sees_what_the_host_replaces(daemon, world):
    rpc, env = daemon.connect(), {"HOME": str(world.home)}
    world.write(world.home / "settings", "old")
    assert rpc.sh("cat ~/settings", env=env)["stdout"] == "old"
    world.host("cd; printf new > draft; mv draft settings; mkdir .ssh; echo hunter2 > .ssh/key")
    assert rpc.sh("cat ~/settings ~/.ssh/key", env=env)["stdout"] == "new"
    world.host("cd; mv .ssh old; mkdir .ssh; echo hunter2 > .ssh/key; mv ../repo ../before; mkdir ../repo")
    assert rpc.sh("ls; cat ~/.ssh/key", env=env)["stdout"] == ""


def test_a_stalled_supervisor_lets_nothing_mediated_through(daemon, world):
    rpc = daemon.connect()
    code = "import os, time\nprint(flush=True)\nwhile not os.path.exists('go'): time.sleep(0.01)\nos.remove('file.txt')"
    rpc.send("run", space="work", argv=[PYTHON, "-c", code], deny=["fileDelete"], stream=True)
    while rpc.receive()["method"] != "run.output":
        pass
    daemon.process.send_signal(signal.SIGSTOP)
    os.waitpid(daemon.process.pid, os.WUNTRACED)
    world.write("go", "")
    [tool] = processes_with(code)
    eventually(lambda: "seccomp" in open(f"/proc/{tool}/wchan").read())
    daemon.kill()
    eventually(lambda: not processes_with(code))
    assert world.read("file.txt") == "one\n"


@pytest.mark.parametrize(
    "change",
    [
        "mkdir ~/.ssh; echo hunter2 > ~/.ssh/key",
        "mkdir -p ~/.config/gh; echo hunter2 > ~/.config/gh/key",
        "mv ~ ../before; mkdir -p ~/.ssh; echo hunter2 > ~/.ssh/key",
        "printf '[core]\\nhooksPath = src' >> .git/config",
    ],
)
def test_a_change_after_a_quiet_spell_counts_for_the_very_next_run(daemon, world, change):
    rpc, env = daemon.connect(), {"HOME": str(world.home)}
    time.sleep(0.05)
    [before] = {rpc.sh("true", env=env)["posture"] for _ in range(5)}
    world.host(change)
    done = rpc.sh("cat ~/.ssh/key ~/.config/gh/key", env=env)
    assert done["posture"] != before and done["stdout"] == ""
