"""Interactive programs behave as they do without a sandbox."""

import termios

import pytest

from support.terminal import Terminal
from support.world import PYTHON, eventually


@pytest.fixture(params=["embedded", "daemon"])
def terminal(request, world):
    if request.param == "daemon":
        world.serve()
    return Terminal(world)


def test_ctrl_c(terminal):
    terminal.type(f"pinfold run -- {PYTHON} -c 'import time; print(6*7); time.sleep(30)'\n")
    terminal.expect("42")
    terminal.type("\x03")
    terminal.expect("host$ ")
    assert "status=130" in terminal.command("echo status=$?")


@pytest.mark.parametrize("streams", ["", "</dev/null"])
@pytest.mark.parametrize(("handler", "goes_on"), [("-", False), ("exit", True)])
def test_ctrl_c_stops_the_calling_script_unless_the_tool_handles_it(terminal, world, streams, handler, goes_on):
    world.write("script", f"pinfold run -- sh -c 'trap {handler} INT; echo $((6*7)); for n in $(seq 300); do sleep 0.1; done' {streams}; echo next")
    terminal.type("bash script\n")
    terminal.expect("42")
    terminal.type("\x03")
    assert ("next" in terminal.expect("host$ ")) == goes_on


def test_ctrl_z_and_fg(terminal):
    terminal.type("pinfold run -- sh -c 'echo $((6*7)); read a; echo got-$a'\n")
    terminal.expect("42")
    terminal.type("\x1a")
    terminal.expect("Stopped")
    terminal.expect("host$ ")
    terminal.type("fg\n")
    terminal.expect("got-$a")
    terminal.type("word\n")
    terminal.expect("got-word")


def test_a_resized_window(terminal):
    terminal.type("""pinfold run -- sh -c 'trap "stty size; exit" WINCH; stty size; sleep 30 & wait'\n""")
    terminal.expect("24 200")
    terminal.resize(30, 90)
    terminal.expect("30 90")


def test_a_python_prompt(terminal):
    terminal.type(f"pinfold run --mode plan -- {PYTHON} -q\n")
    terminal.expect(">>> ")
    terminal.type("6 * 7\n")
    terminal.expect("42")
    terminal.expect(">>> ")
    terminal.type("\x04")
    terminal.expect("host$ ")
    assert "-echo " not in terminal.command("stty -a")


@pytest.mark.needs("vim")
def test_vim(terminal, world):
    terminal.type("pinfold run -- vim file.txt\n")
    terminal.expect("one")
    terminal.type("Atwo\x1b:wq\r")
    terminal.expect("host$ ")
    assert world.read("file.txt") == "onetwo\n"


@pytest.mark.needs("rg")
def test_reading_a_repository_raises_no_alarm(terminal, world):
    world.host("touch file.txt; seq 100 >> src/lib.txt")
    for command in ["git status", "git log", "git diff", "git show", "git blame file.txt", "rg one"]:
        shown = terminal.command(f"pinfold run --mode plan -- {command}; echo status=$?")
        assert "status=0" in shown and "pinfold" not in shown.replace(str(world.root), ""), command


def test_a_pipeline_leaves_the_keyboard_usable(terminal):
    terminal.type("pinfold run -- sh -c 'echo $((6*7)); read a; echo $a' | tr a-z A-Z\n")
    terminal.type("word\n")
    terminal.expect("WORD")


def echoes(terminal):
    return bool(termios.tcgetattr(terminal.master)[3] & termios.ECHO)


def test_a_password_is_not_echoed_when_the_output_is_captured(terminal):
    terminal.type("x=$(pinfold run -- bash -c 'read -s a; read b; echo $a$b | tr a-z A-Z'); echo $x\n")
    eventually(lambda: not echoes(terminal))
    terminal.type("secret\n")
    eventually(lambda: echoes(terminal))
    terminal.type("plain\n")
    shown = terminal.expect("SECRETPLAIN")
    assert "secret" not in shown and shown.count("plain") == 1


def test_typing_goes_on_after_ctrl_d(terminal):
    terminal.type("pinfold run -- sh -c 'cat; echo $((6*7)) >&2; cat' | tr a-z A-Z\n")
    terminal.type("one\n\x04")
    terminal.expect("42")
    terminal.type("two\n\x04")
    terminal.expect("TWO")
    terminal.expect("host$ ")


READ_THRICE = "import os; print('got', [os.read(0, 99) for _ in range(3)], 6 * 7)"


@pytest.mark.parametrize(
    ("keys", "reads"),
    [("one\n\x04two\n", [b"one\n", b"", b"two\n"]), ("\x04one\x04\x04", [b"", b"one", b""]), ("a\nb\0\nc\n", [b"a\n", b"b\0\n", b"c\n"])],
    ids=["between lines", "within a line", "none"],
)
def test_ctrl_d_typed_before_the_run_starts(terminal, world, keys, reads):
    world.write("read.py", READ_THRICE)
    for command in ["", "pinfold run --"]:
        terminal.type(f"until [ -e go ]; do sleep 0.01; done; rm go; {command} {PYTHON} read.py\n{keys}#typed")
        terminal.expect("#typed")
        world.write("go", "")
        terminal.expect("got ")
        assert terminal.expect(" 42") == str(reads)
        terminal.expect("host$ ")
        terminal.command("")


def test_ctrl_d_that_a_tool_in_a_pipeline_reads_late(terminal, world):
    world.write("read.py", f"import time; print('waiting', flush=True); time.sleep(0.5); {READ_THRICE}")
    terminal.type(f"pinfold run -- {PYTHON} read.py | cat\n")
    terminal.expect("waiting")
    terminal.type("one\n\x04two\n")
    terminal.expect("got ")
    assert terminal.expect(" 42") == str([b"one\n", b"", b"two\n"])


def test_overlapping_runs_leave_the_terminal_as_it_was(terminal, world):
    def run(name, until):
        return f"pinfold run -- sh -c 'touch {name}; until [ -e {until} ]; do sleep 0.01; done' </dev/tty"

    world.write("script", f"{{ {run('first', 'second')}; touch ended; }} & until [ -e first ]; do sleep 0.01; done; {run('second', 'ended')}")
    terminal.command("sh script")
    assert echoes(terminal)
