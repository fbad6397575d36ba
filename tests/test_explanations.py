"""Denials are explained, and nothing else is blamed on Pinfold."""

import pytest

from support.world import PYTHON


@pytest.mark.guarantee
def test_a_swallowed_error_of_a_grandchild_is_reported(world):
    done = world.sh("sh -c 'sh -c \"echo > ~/new\"' 2>/dev/null || true").ok()
    [denial] = done.denials
    assert (denial["rule"], denial["operation"], denial["target"]) == ("fileWriteOutsideWorktree", "create", f"{world.home}/new")
    assert "/tmp" in denial["hint"] and denial["hint"] in done.err


def test_a_hint_offers_no_setting_that_cannot_help(world):
    [denial] = world.sh("echo name > /proc/sys/kernel/hostname").denials
    assert "read-only in every mode" in denial["hint"] and "writable" not in denial["hint"]


def test_repeats_are_folded_and_the_list_is_capped(world):
    code = "import os\nfor name in ['same'] * 100 + list(map(str, range(500))):\n try: open(name, 'w')\n except OSError: pass"
    done = world.py(code, mode="plan").ok()
    assert done.denials[0]["count"] == 100 and len(done.denials) == 51
    assert sum(denial["count"] for denial in done.denials) == 600
    assert len(done.err.splitlines()) < 10 and world.events("folded")


@pytest.mark.guarantee
def test_other_failures_are_not_blamed_on_pinfold(world):
    world.write("locked", "", 0o444)
    world.write(world.home / "locked", "", 0o444)
    for failure in ["rm missing", "echo > missing/file", "echo > locked", "echo > ~/locked", "mkdir src", "rmdir .git", "mkdir ~", "rm ~/missing", "no-such-program", "curl -s 127.0.0.1:1"]:
        done = world.sh(failure, deny="fileDelete,networkEgress")
        assert done.code != 0 and done.denials == [], failure


def test_denials_go_to_the_run_that_caused_them(daemon, world):
    rpc = daemon.connect()
    quiet = rpc.send("run", space="work", argv=["cat"], keep_stdin=True)
    assert len(rpc.sh(f"echo > {world.home}/new")["denials"]) == 1
    rpc.call("run.input", request=quiet, end=True)
    assert rpc.answer(quiet)["denials"] == []


@pytest.mark.guarantee
def test_the_process_tree_is_recorded(world):
    run = world.sh(f"{PYTHON} -c 'import subprocess; subprocess.run([\"uname\", \"-s\"])'; id -u; true").report["run"]
    tree = world.pinfold("audit", "show", run).out.split("Processes:\n")[1].splitlines()
    assert [(len(line) - len(line.lstrip()), line.split()[0]) for line in tree] == [(2, "sh"), (4, PYTHON), (6, "uname"), (4, "id")]


def test_a_tools_text_cannot_drive_the_terminal(world):
    done = world.py("open('\\x1b]0;x\\x07\\u202e', 'w')", mode="plan")
    world.run("echo", "\x1b[2J")
    for text in [done.err, world.pinfold("audit", "list").out, world.pinfold("audit", "show", done.report["run"]).out]:
        assert "\\u{1b}" in text and not set(text) & set("\x1b\x07\u202e")
