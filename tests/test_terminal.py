"""Interactive programs behave as they do without a sandbox."""

import pytest

from support.terminal import Terminal
from support.world import PYTHON


@pytest.fixture(params=["embedded", "daemon"])
def terminal(request, world):
    if request.param == "daemon":
        world.serve()
    return Terminal(world)


def test_ctrl_c(terminal):
    terminal.type(f"pinfold run -- {PYTHON} -c 'import time; print(6*7); time.sleep(30)'; echo status=$?\n")
    terminal.expect("42")
    terminal.type("\x03")
    terminal.expect("status=130")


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
