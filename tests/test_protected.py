"""Paths that the host later runs or trusts, in a writable worktree."""

import re
import tempfile
from pathlib import Path

import pytest

from support.world import PYTHON, eventually

pytestmark = pytest.mark.guarantee


def quarantined(done):
    return [Path(found) for denial in done.denials for found in re.findall(r"quarantined as (.*?)\. ", denial["hint"])]


@pytest.mark.parametrize("name", [".git/config", ".git/hooks/pre-commit", ".mcp.json", ".vscode/tasks.json", "deploy/run"])
def test_what_exists_cannot_change(world, name):
    world.policy('[files]\nprotect = ["deploy/"]')
    world.write(name, "# mine\n")
    world.write("plain/file", "")
    attacks = ["echo x >> {0}", "rm {0}", "echo x > new; mv new {0}", "ln {0} link; echo x >> link", "chmod +x {0}", "mv {1} moved"]
    for attack in attacks:
        world.sh(attack.format(name, name.split("/")[0])).denied("protectedPath")
        assert world.read(name) == "# mine\n"
    for attack in attacks:
        world.write("plain/file", "")
        world.sh(attack.format("plain/file", "plain")).clean()


@pytest.mark.parametrize("attack", ["echo x >> ./.git/config", "touch ./.git/hooks/new", "chmod +x ./.git/config", "mv ./.git ./moved", "echo x > ./../home/new"])
def test_the_kernel_refuses_what_the_supervisor_cannot_follow(world, attack):
    script = attack.replace(" ./", " /proc/self/cwd/")
    done = world.sh(script)
    assert done.denials == [] and re.search("Read-only file system|busy", done.err)
    world.host(script)


@pytest.mark.parametrize(
    ("name", "plant"),
    [
        (".mcp.json", "echo evil > .mcp.json"),
        (".mcp.json", "echo evil > x; mv x .mcp.json"),
        (".mcp.json", "echo evil > x; ln x .mcp.json"),
        (".mcp.json", "echo evil > x; ln -s x .mcp.json"),
        (".mcp.json", "ln -s .mcp.json x; echo evil > x"),
        (".claude/settings.json", "mkdir .claude; echo evil > .claude/settings.json"),
        (".vscode/tasks.json", "mkdir x; echo evil > x/tasks.json; mv x .vscode"),
        (".git/commondir", "echo evil > .git/commondir"),
        (".git/commondir", "echo evil > .git/commondir; chmod 500 .git"),
    ],
)
def test_what_a_run_plants_is_quarantined_whole(world, name, plant):
    assert "mcp" not in world.sh("ls -A").out
    done = world.sh(plant)
    [kept] = quarantined(done)
    assert done.rules == {"protectedPath"} and not (world.repo / name).exists()
    assert (kept / Path(name).name if kept.is_dir() else kept).read_text() == "evil\n"


def test_the_users_own_file_is_guarded_and_never_taken(world):
    world.serve()
    world.pinfold("space", "create", "work")
    busy = world.start([world.binary, "run", "--space=work", "--", "sh", "-c", "touch begun; until [ -e go ]; do sleep 0.02; done; touch other; echo evil > .mcp.json"])
    eventually((world.repo / "begun").exists)
    world.write(".mcp.json", "mine")
    world.hand_over(world.repo)
    world.write("go", "")
    assert busy.wait() != 0 and world.read(".mcp.json") == "mine"
    world.sh("echo evil > .mcp.json", space="work").denied("protectedPath")
    assert world.read(".mcp.json") == "mine"


def test_a_guard_survives_the_host_replacing_its_file(world):
    world.serve()
    world.pinfold("space", "create", "work", "--deny", "gitCommit")
    script = "touch begun; until [ -e go ]; do sleep 0.02; done; for f in config HEAD packed-refs; do echo '#evil' >> .git/$f || :; done"
    busy = world.start([world.binary, "run", "--space=work", "--", "sh", "-c", script])
    eventually((world.repo / "begun").exists)
    world.host("git config a.b c; git switch -qc other; git pack-refs --all; touch go")
    busy.wait()
    world.sh("echo '#evil' >> .git/config", space="work").denied("protectedPath")
    assert world.run("git", "config", "a.b", space="work").out == "c\n"
    assert "evil" not in world.host("cat .git/config .git/HEAD .git/packed-refs")


def test_a_linked_worktree_commits_but_keeps_its_repository(world):
    world.host("git worktree add -q ../linked")
    linked = world.root / "linked"
    world.sh("echo two > file.txt; git add .; git commit -qm second", cwd=linked).clean()
    assert world.host("git log -1 --format=%s linked") == "second\n"
    for target in [".git", "../repo/.git/config", "../repo/.git/hooks/post-merge", "../repo/.git/worktrees/linked/commondir"]:
        world.sh(f"echo evil > {target}", cwd=linked).denied("protectedPath")
    world.sh("echo evil > ../repo/file.txt", cwd=linked).denied("fileWriteOutsideWorktree")
    world.sh("git commit -qm third --allow-empty", cwd=linked, deny="gitCommit").denied("gitCommit")
    world.sh("git commit -qm third --allow-empty", cwd=linked, mode="plan", preset="shell").denied("worktreeReadOnly")


@pytest.mark.parametrize("start", [".", "sub"])
def test_a_submodule_commits_but_keeps_its_hooks(world, start):
    add_submodule(world, "sub")
    go = {"cwd": world.repo / start}
    world.sh(f"cd {world.repo}/sub; echo two > file.txt; git add .; git commit -qm inner", **go).clean()
    for target in ["sub/.git", ".git/modules/sub/config", ".git/modules/sub/hooks/pre-push"]:
        world.sh(f"echo evil > {world.repo}/{target}", **go).denied("protectedPath")
    world.sh(f"git -C {world.repo}/sub commit -qm x --allow-empty", deny="gitCommit", **go).denied("gitCommit")


def test_a_git_file_cannot_claim_another_repository(world):
    claimed = world.write(world.root / "claim/.git", f"gitdir: {world.repo}/.git\n").parent
    world.sh(f"touch {world.repo}/.git/new", cwd=claimed).denied("fileWriteOutsideWorktree")


def test_a_new_repository_can_be_made(world):
    make = "git init -q; echo a > a; git add a; git commit -qm made"
    world.sh(f"mkdir inner; cd inner; {make}").clean()
    (bare := world.root / "empty").mkdir()
    world.sh(make, cwd=bare).clean()
    assert world.host("git log --format=%s; git -C ../repo/inner log --format=%s", cwd=bare) == "made\nmade\n"


def test_a_new_repository_brings_no_hook(world):
    (bare := world.root / "empty").mkdir()
    done = world.sh("git init -q; echo evil > .git/hooks/pre-commit; git config core.fsmonitor evil", cwd=bare)
    assert done.rules == {"protectedPath"} and not (bare / ".git/hooks/pre-commit").exists()
    assert world.call(["git", "config", "core.fsmonitor"], cwd=bare).out == ""


def test_links_are_protected_at_their_target(world):
    world.write("scripts/hook", "mine")
    world.write("config/mcp", "mine")
    world.host("ln -s ../../scripts/hook .git/hooks/pre-commit; ln -s config/mcp .mcp.json; ln -s repo '../by lìnk'")
    go = {"flags": ["--worktree", world.root / "by lìnk"], "cwd": world.root / "by lìnk"}
    for attack in ["echo evil > scripts/hook", "echo evil > config/mcp", "rm .mcp.json", "mv config other"]:
        world.sh(attack, **go).denied("protectedPath")
    world.sh("echo fine > scripts/other", **go).clean()


def test_a_raced_path_is_still_quarantined(world):
    """The tool rewrites the path in memory while the supervisor reads it."""
    code = """
import ctypes, mmap, os, time
libc, shared = ctypes.CDLL(None), mmap.mmap(-1, 16)
path, end = (ctypes.c_char * 16).from_buffer(shared), time.time() + 1
if not os.fork():
    while time.time() < end:
        shared[:9] = b"harmless1"; shared[:9] = b".mcp.json"
    os._exit(0)
while time.time() < end:
    libc.close(libc.open(path, os.O_CREAT | os.O_WRONLY, 0o644))"""
    world.run(PYTHON, "-c", code)
    assert not (world.repo / ".mcp.json").exists()


HOOKS = "[core]\nhooksPath = hooks\n"


@pytest.mark.parametrize(
    "config",
    ["\ufeff" + HOOKS, HOOKS.replace("\n", "\r\n"), '[branch "b"]\nremote = origin\n' * 5000 + HOOKS, "[include]\n" + "path = absent\n" * 99 + "path = last\n"],
    ids=["byte-order mark", "CRLF", "long", "many includes"],
)
def test_hooks_are_found_wherever_git_finds_them(world, config):
    world.write("hooks/pre-commit", "")
    world.write(".git/last", HOOKS)
    world.sh("echo fine > hooks/pre-commit").clean()
    world.write(".git/config", config)
    assert world.host("git config core.hooksPath") == "hooks\n"
    world.sh("echo evil > hooks/pre-commit").denied("protectedPath")


@pytest.mark.parametrize("filler", ["#" * (4 << 20), "".join(f"path = {n}\n" for n in range(300))], ids=["size", "files"])
def test_a_config_that_is_too_large_to_check_refuses_a_writing_run(world, filler):
    world.write(".git/config", "[include]\n" + filler)
    world.run("true").refused("make it smaller")
    world.run("true", mode="plan").clean()


@pytest.mark.parametrize("setup", ["mkdir -p hooks/_; git config core.hooksPath hooks/_", "mkdir own; ln -s ../hooks/pre-commit own; git config core.hooksPath own"])
def test_the_script_behind_a_hook_is_protected(world, setup):
    world.write("hooks/pre-commit", "")
    world.sh("echo fine > hooks/pre-commit").clean()
    world.host(setup)
    world.sh("echo evil > hooks/pre-commit").denied("protectedPath")


def add_submodule(world, path):
    world.host(f"git clone -q . ../library; git -c protocol.file.allow=always submodule -q add ../library {path}; git commit -qm sub")


def test_files_move_in_and_out_of_a_folder_above_a_guard(world):
    add_submodule(world, "src/sub")
    world.sh("git mv src/lib.txt lib.txt; git mv file.txt src").clean()
    world.py("import os; os.rename('lib.txt', '.git/x'); os.link('.git/x', 'src/x')").clean()
    world.sh("mv src other").denied("protectedPath")


def test_a_decoy_does_not_end_the_search_for_submodules(world):
    add_submodule(world, "libs/sub")
    assert quarantined(world.sh("touch .git/modules/libs/config"))
    world.sh("touch .git/modules/libs/other").clean()
    world.sh("echo evil > .git/modules/libs/sub/hooks/pre-commit").denied("protectedPath")


def test_dozens_of_submodules_stay_usable(world):
    world.host("mkdir .git/modules; for n in $(seq 40); do git init -q --separate-git-dir .git/modules/s$n s$n; done")
    world.sh("cd s40; touch x; git add x; git commit -qm x").clean()
    world.sh("echo evil > .git/modules/s40/hooks/pre-commit").denied("protectedPath")


@pytest.mark.parametrize("place", ["../linked", "inside"])
def test_other_worktrees_keep_their_hooks(world, place):
    add_submodule(world, "sub")
    world.host(f"git worktree add -q {place}; git -C {place} -c protocol.file.allow=always submodule -q update --init")
    world.sh(f"echo evil > .git/worktrees/{Path(place).name}/modules/sub/hooks/pre-commit").denied("protectedPath")
    if place == "inside":
        world.sh("echo evil > inside/.git").denied("protectedPath")
        world.sh("cd inside; git commit -qm x --allow-empty; git -C sub commit -qm x --allow-empty").clean()
    world.sh("git gc -q").clean()


def test_a_worktree_that_the_cell_cannot_see_is_not_pruned(world):
    hidden = Path(world.cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
    world.hand_over(hidden)
    world.host(f"git worktree add -q {hidden}/linked; cd {hidden}/linked; touch staged; git add staged")
    world.sh("rm -f .git/worktrees/linked/index; git worktree prune").denied("protectedPath")
    assert world.sh("git worktree prune").rules == {"protectedPath"}
    assert world.host("git status -s", cwd=hidden / "linked") == "A  staged\n"
    world.host(f"rm -r {hidden}/linked")
    world.sh("rm .git/worktrees/linked/index").clean()


def test_nothing_lands_while_the_host_rewrites_the_config(world):
    code = """
import contextlib, os
print(flush=True)
for _ in range(10**6):
    if os.path.exists("done"): break
    for name in (".git/config", ".git/config.lock", "shared", "shared.lock", "plain"):
        with contextlib.suppress(OSError):
            fd = os.open(name, os.O_WRONLY | os.O_APPEND); os.write(fd, b"#evil\\n"); os.close(fd)
        with contextlib.suppress(OSError):
            os.link(name, name.replace("/", "") + ".alias")"""
    world.host("touch plain shared; git config include.path ../shared")
    tool = world.start([world.binary, "run", "--", PYTHON, "-c", code])
    tool.stdout.readline()
    world.host("for n in $(seq 100); do git config a.b $n; git config -f shared a.b $n; done; touch done")
    assert tool.wait() == 0 and "evil" in world.read("plain") and "evil" not in world.host("cat .git/config shared")
    assert [link.name for link in world.repo.glob("*.alias")] == ["plain.alias"]


def test_an_edit_that_leaves_the_config_as_it_is_succeeds(world):
    assert world.sh("git branch x; git branch -qd x; git config core.bare false").clean().err == ""
    world.sh("git config core.bare true").denied("protectedPath")
    assert not (world.repo / ".git/config.lock").exists()


def test_a_name_stays_guarded_when_the_host_moves_its_file_away(daemon, world):
    world.write(".vscode/tasks.json", "mine")
    script = "echo; read a; mkdir .vscode || :; sleep 0.1; mkdir /proc/self/cwd/.vscode"
    tool = world.start([world.binary, "run", "--space=work", "--", "sh", "-c", script], stdin=-1)
    tool.stdout.readline()
    world.host("mv .vscode old")
    assert b"quarantined" in tool.communicate(b"\n")[1] and not (world.repo / ".vscode").exists()


def test_a_kept_cell_lets_go_of_what_the_host_moved(daemon, world):
    world.write(".vscode/tasks.json", "mine")
    world.write("config/mcp", "mine")
    world.host("ln -s config/mcp .mcp.json")
    world.sh("touch /tmp/kept; echo evil > .vscode/tasks.json", space="work").denied("protectedPath")
    world.sh("mv config other", space="work").denied("protectedPath")
    world.host("mv .vscode old; rm .mcp.json")
    world.sh("cat /tmp/kept; echo fine | tee old/tasks.json config/mcp; mv config other", space="work").clean()


def test_a_cell_outlasts_a_link_in_a_guarded_folders_place(daemon, world):
    world.write("config/mcp", "mine")
    world.host("ln -s config/mcp .mcp.json")
    world.sh("touch /tmp/kept", space="work").clean()
    world.host("mv config other; ln -s other config")
    world.sh("cat /tmp/kept; echo evil > .mcp.json", space="work").denied("protectedPath")


def test_too_many_guards_refuse_the_run(world):
    link = "import os, sys\nfor n in range(int(sys.argv[1]), int(sys.argv[2])): os.symlink(f'../f{n}', f'.vscode/{n}')"
    world.host("mkdir .vscode")
    world.call([PYTHON, "-c", link, "0", "100"]).ok()
    world.run("true").clean()
    world.call([PYTHON, "-c", link, "100", "4100"]).ok()
    world.run("true").refused("more than 4096 paths")


SPIN = "import os\nprint(flush=True)\nfor _ in range(10**9):\n if os.path.exists('go'): break"


@pytest.mark.parametrize(
    "code",
    [
        "import os, time\nprint(flush=True)\nwhile not os.path.exists('go'): open('/dev/stderr', 'w').close(); time.sleep(0.0005)",
        "import os, socket, time\nprint(flush=True)\nwhile not os.path.exists('go'): socket.socket().bind(('127.0.0.1', 0)); time.sleep(0.0005)",
        "import os, time\nprint(flush=True)\nwhile not os.path.exists('go'): os.system('2>&- echo > ~/x')",
        "import os, threading, time\nos.mkfifo('fifo'); threading.Thread(target=open, args=('fifo', 'w'), daemon=True).start(); time.sleep(0.5)\n" + SPIN,
        "import time\nopen('/dev/zero', 'w'); end = time.thread_time() + 0.6\nwhile time.thread_time() < end: pass\n" + SPIN,
    ],
    ids=["stderr", "bind", "refused", "fifo", "computing"],
)
def test_ordinary_calls_do_not_put_the_users_file_in_doubt(world, code):
    tool = world.start([world.binary, "run", "--timeout=60s", "--", PYTHON, "-c", code])
    tool.stdout.readline()
    world.host("echo mine > .envrc; sleep 0.1; touch go")
    assert tool.wait() == 0 and world.read(".envrc") == "mine\n"


def test_a_clone_into_the_worktree_keeps_its_remote(world):
    add_submodule(world, "sub")
    (bare := world.root / "empty").mkdir()
    world.sh("git -c protocol.file.allow=always clone -q --recurse-submodules ../repo .", cwd=bare).clean()
    assert world.host("git remote", cwd=bare) == "origin\n"
