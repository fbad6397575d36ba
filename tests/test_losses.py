"""Sequences of allowed steps that must neither lose the user's work nor get a script past the broker."""

import subprocess

import pytest

pytestmark = pytest.mark.guarantee


def held(world, **more):
    return [copy["path"] for copy in world.pinfold("held", "list", "--json", **more).json()]


def test_dropping_spares_the_last_of_a_moved_file(world):
    world.write("notes", "mine")
    world.write(".envrc", "old")
    world.sh("mkdir .claude; mv notes .claude/first; mv .claude/first .claude/notes; sed -i s/old/new/ .envrc").ok()
    world.attempt("held", "drop", "--all").refused("a tool moved notes to .claude/notes")
    assert held(world) == [".claude/notes"]
    world.sh("mv .claude/notes back; cp back notes; mv back .claude/notes").ok()
    world.pinfold("held", "drop", ".claude/notes")
    assert held(world) == [] and world.read("notes") == "mine"


def test_an_empty_protected_file_is_held_too(world):
    assert world.sh("touch .envrc plain").rules == {"protectedPath"} and held(world) == [".envrc"]
    world.pinfold("held", "drop", "--all")
    assert world.host("git status --porcelain") == "?? plain\n"


@pytest.mark.parametrize("command", ["./tools/watch", "sh tools/watch"])
@pytest.mark.parametrize(
    "script",
    [
        "git worktree add -q w; mkdir w/tools; echo evil > w/tools/watch",
        "git worktree add -q w; mkdir new; echo evil > new/watch; mv new w/tools",
        "git worktree add -q w; mkdir new; echo evil > new/watch; ln -s ../new w/tools",
        "mkdir -p w/tools; echo 'gitdir: ../.git' > w/.git; echo evil > w/tools/watch",
        "mkdir -p w/tools; echo evil > w/tools/watch; echo 'gitdir: ../.git' > w/.git",
    ],
    ids=["written", "moved", "linked", "after a .git file", "before a .git file"],
)
def test_a_named_script_is_protected_in_a_new_checkout(world, command, script):
    world.write("tools/watch", "")
    is_live = ["sh", "-c", "test -e w/.git && grep evil w/tools/watch"]
    world.sh(script).clean()
    assert world.call(is_live).code == 0
    world.host(f"rm -rf w new; git worktree prune; git branch -D w || :; git config diff.external '{command}'")
    assert world.sh(script).ok().rules == {"protectedPath"} and world.call(is_live).code != 0
    world.sh("git init -q other; mkdir other/tools; echo fine > other/tools/watch").clean()


@pytest.mark.parametrize(
    ("away", "back"),
    [("chmod 0 .git/config", "chmod 644 .git/config"), ("chmod 0 .git", "chmod 755 .git"), ("mv .git/config away", "mv away .git/config")],
    ids=["unreadable config", "unreadable folder", "absent config"],
)
def test_hooks_cannot_be_written_while_the_config_is_away(world, away, back):
    world.write("tools/pre-commit", "")
    world.host("git config core.hooksPath tools")
    world.sh(away).ok()
    world.sh(f"echo evil > tools/pre-commit; {back}")
    world.host("chmod 755 .git")
    assert world.read("tools/pre-commit") == "" or world.call(["git", "config", "core.hooksPath"]).out == ""


def test_a_linked_worktree_cannot_move_the_main_one(world):
    world.host("git worktree add -q ../linked")
    go = {"cwd": world.root / "linked"}
    world.sh("git config user.name Other", **go).clean()
    assert world.sh("mkdir o; git config core.worktree $PWD/o", **go).rules == {"protectedPath"}
    assert world.host("git rev-parse --show-toplevel; git config user.name") == f"{world.repo}\nOther\n"


def edit_in_place_during(world, script, edit):
    tool = world.start([world.binary, "run", "--", "sh", "-ec", f"echo; read a; {script}"], stdin=subprocess.PIPE)
    tool.stdout.readline()
    world.host(edit)
    return tool.communicate(b"\n")[1]


@pytest.mark.parametrize("is_edited", [True, False])
def test_a_checkout_does_not_remove_an_edit_that_it_could_not_see(world, is_edited):
    world.host("git branch bare; for n in 1 2; do echo $n > .envrc; git add .; git commit -qm $n; git branch b$n; done")
    world.sh("git switch -q b1").ok()
    said = edit_in_place_during(world, "git switch -q bare", "echo mine >> .envrc" if is_edited else ":")
    assert (b"the file stays" in said) == (world.repo / ".envrc").exists() == is_edited
    assert not is_edited or world.read(".envrc") == "2\nmine\n"


def test_a_config_does_not_land_over_an_edit_that_it_could_not_see(world):
    world.sh("git config core.fsmonitor false; git config alias.x '!true'").ok()
    unset = "git config --remove-section alias || git config user.name Again"
    edit_in_place_during(world, unset, "printf '[user]\\nemail = mine\\n' >> .git/config")
    assert world.host("git config user.email; git config user.name") == "mine\nAgain\n"


@pytest.mark.parametrize(("obstacle", "moves"), [("chmod 555 vendor/p/z", False), ("mkfifo vendor/p/.vscode/z", False), (":", True)])
def test_a_folder_moves_whole_or_not_at_all(world, obstacle, moves):
    for name in ("a", ".vscode/s", "z/b"):
        world.write(f"vendor/p/{name}", "mine")
    world.host(obstacle)
    files = world.host("cd vendor/p; find | sort")
    done = world.py("import os; os.rename('vendor/p', 'p')")
    assert (done.code == 0, "cross-device" in done.err) == (moves, not moves)
    assert world.host(f"cd {'p' if moves else 'vendor/p'}; find | sort") == files
    assert (world.repo / "p").exists() != (world.repo / "vendor/p").exists()
