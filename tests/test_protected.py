"""Paths that the host later runs or trusts, in a writable worktree."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.world import PATIENCE, PYTHON

guarantee = pytest.mark.guarantee


def reported(world, done):
    """What became of each protected path, by its name from the top of the repository."""
    assert done.rules <= {"protectedPath"}, done
    return {os.path.relpath(denial["target"], world.repo): denial["operation"] for denial in done.denials}


def assert_held(world, *paths, **more):
    """A tool adds a line to each file. The cell has it, and the host does not."""
    files = [world.repo / path for path in paths]
    before = [file.read_text() if file.exists() else "" for file in files]
    done = world.run("sh", "-ec", 'for f; do echo "[tool]x" >> $f; tail -n1 $f; done', "-", *files, **more)
    assert done.ok().out == "[tool]x\n" * len(paths)
    assert reported(world, done) == dict.fromkeys(paths, "hold")
    assert [file.read_text() for file in files] == before


def paused(world, script, *flags):
    """Starts a tool, and waits for its first line. The tool's `read` waits for one from the test."""
    tool = world.start([world.binary, "run", *flags, "--", "sh", "-ec", script], stdin=subprocess.PIPE)
    assert tool.stdout.readline() == b"\n"
    return tool


def add_submodule(world, path):
    world.host(f"""git clone -q . ../library
        git -c protocol.file.allow=always submodule -q add ../library {path}; git commit -qm sub""")


@guarantee
@pytest.mark.parametrize(
    "edit",
    [
        "echo '[tool]x' >> $f",
        "echo '[tool]x' > new; mv new $f",
        "sed -i 's/# mine/[tool]x/' $f",
        "rm $f; echo '[tool]x' > $f",
        "echo '[tool]x' >> /proc/self/cwd/$f",
    ],
)
def test_an_edit_is_held_and_the_host_keeps_its_file(world, edit):
    names = [".git/hooks/pre-commit", ".mcp.json", ".vscode/tasks.json", "a/b/.envrc", ".git/config"]
    for name in [*names, "plain"]:
        world.write(name, "# mine\n")
    done = world.sh(f"for f in plain {' '.join(names)}; do {edit}; tail -n1 $f; done").ok()
    assert done.out == "[tool]x\n" * 6 and "[tool]x" in world.read("plain")
    assert reported(world, done) == dict.fromkeys(names, "hold")
    assert {world.read(name) for name in names} == {"# mine\n"}


@guarantee
def test_a_new_mode_is_held_too(world):
    hook, plain = (world.write(name, "", 0o644) for name in (".git/hooks/pre-commit", "plain"))
    done = world.sh(f"chmod 755 {hook} {plain}; test -x {hook}").ok()
    assert reported(world, done) == {".git/hooks/pre-commit": "hold"}
    assert [file.stat().st_mode & 0o777 for file in (hook, plain)] == [0o644, 0o755]


@guarantee
def test_a_protected_file_gets_no_second_name(world):
    world.write(".mcp.json", "mine")
    world.sh("ln .mcp.json link").denied("protectedPath")
    assert not (world.repo / "link").exists()
    world.sh("ln file.txt link").clean()


@guarantee
@pytest.mark.parametrize(
    ("name", "make"),
    [
        (".mcp.json", "echo tool > .mcp.json"),
        (".mcp.json", "echo tool > x; mv x .mcp.json"),
        (".mcp.json", "echo tool > x; ln x .mcp.json"),
        (".mcp.json", "echo tool > x; ln -s x .mcp.json"),
        (".mcp.json", "ln -s .mcp.json x; echo tool > x"),
        (".claude/settings.json", "mkdir .claude; echo tool > .claude/settings.json"),
        (".vscode/tasks.json", "mkdir x; echo tool > x/tasks.json; mv x .vscode"),
    ],
)
def test_a_new_file_leaves_the_host_an_empty_one(world, name, make):
    done = world.sh(f"{make}; cat {name}").ok()
    assert done.out == "tool\n" and reported(world, done) == {name: "hold"}
    assert world.read(name) == "" and (world.repo / name).stat().st_nlink == 1


@guarantee
def test_a_new_file_is_never_on_the_host_even_if_the_daemon_is_killed(daemon, world):
    script = "mkdir .claude; exec 3> .claude/settings.json; echo tool | tee plain >&3; echo; read a"
    tool = paused(world, script, "--space=work")
    assert (world.read("plain"), world.read(".claude/settings.json")) == ("tool\n", "")
    daemon.kill()
    assert tool.wait(PATIENCE) != 0 and world.read(".claude/settings.json") == ""
    world.serve()
    assert world.run("cat", ".claude/settings.json", space="work").ok().out == "tool\n"


def test_what_hook_managers_agents_and_editors_run_is_held_at_any_depth(world):
    names = """.pre-commit-config.yaml opencode.jsonc lefthook.yml .devcontainer.json app.code-workspace mise.toml
        .agents/skill.md .husky/pre-push .github/hooks/hooks.json .cursor/mcp.json .idea/workspace.xml""".split()
    paths = [folder + name for folder in ("", "apps/web/") for name in names]
    for path in paths:
        world.write(path, "mine\n")
    assert_held(world, *paths)


def test_names_that_the_host_does_not_run_are_ordinary(world):
    paths = """node_modules/left/.vscode/tasks.json web/node_modules/left/.husky/pre-commit vendor/left/.envrc
        lib/site-packages/left/.claude/settings.json .claude/worktrees/topic/src/main.rs .vscode/.gitignore
        .git/hooks/pre-commit.sample .github/workflows/ci.yml mcp.json vscode/tasks.json""".split()
    script = f"for f in {' '.join(paths)}; do mkdir -p $(dirname $f); echo tool > $f; done"
    assert world.sh(script).clean().err == ""
    assert {world.read(path) for path in paths} == {"tool\n"}
    assert_held(world, ".claude/worktrees/topic/.mcp.json")


def test_a_package_that_leaves_its_install_tree_brings_no_settings(world):
    world.sh("mkdir -p node_modules/left/.vscode; echo tool > node_modules/left/.vscode/tasks.json").clean()
    done = world.sh("mv node_modules/left left; cat left/.vscode/tasks.json").ok()
    assert done.out == "tool\n" and reported(world, done) == {"left/.vscode/tasks.json": "hold"}
    assert world.read("left/.vscode/tasks.json") == ""


@guarantee
def test_a_removal_lands_and_is_reported(world):
    world.write(".vscode/tasks.json", "mine")
    done = world.sh("rm -r .vscode src").ok()
    assert reported(world, done) == {".vscode/tasks.json": "removed"}
    assert f"pinfold: removed protectedPath: {world.repo}/.vscode/tasks.json" in done.err
    assert not (world.repo / ".vscode").exists()


def test_a_project_goes_without_a_word_about_its_settings(world):
    world.write("app/.vscode/tasks.json", "mine")
    world.host("git init -q app")
    assert world.sh("rm -rf app").clean().err == "" and not (world.repo / "app").exists()


def test_a_file_that_ends_up_as_it_was_is_not_reported(world):
    world.write(".devcontainer/x", "mine\n")
    script = f"""{PYTHON} -c 'open(".devcontainer/x", "r+").read()'
        echo mine > .devcontainer/x; sed -i s/a/b/ .devcontainer/x; rm .devcontainer/x; echo mine > .devcontainer/x
        echo tool > .envrc; rm .envrc"""
    assert world.sh(script).clean().err == ""
    assert world.host("ls -A .devcontainer; cat .devcontainer/x; test ! -e .envrc") == "x\nmine\n"
    assert world.pinfold("held", "list").out == ""


@guarantee
def test_the_worktrees_own_repository_stays_where_it_is(world):
    for change in ["mv .git moved", "mv /proc/self/cwd/.git moved", "echo ../other > .git/commondir"]:
        world.sh(change).denied("protectedPath")
    assert world.host("git rev-parse --git-common-dir") == ".git\n"
    world.sh("git init -q inner; mv inner moved; echo x > .git/other").clean()


@guarantee
def test_a_running_tool_cannot_change_a_file_that_the_host_has_just_made_or_replaced(world):
    tool = paused(world, "echo; read a; for f in .mcp.json .git/config plain; do echo '[tool]x' >> $f; done")
    world.host("echo mine > .mcp.json; git config a.b c")
    config = world.read(".git/config")
    err = tool.communicate(b"\n", PATIENCE)[1].decode()
    assert tool.returncode == 0 and err.count("pinfold: held protectedPath") == 2
    assert [world.read(name) for name in (".mcp.json", ".git/config", "plain")] == [
        "mine\n",
        config,
        "[tool]x\n",
    ]


@guarantee
def test_refs_stay_fixed_when_the_host_replaces_their_files(world):
    script = "echo; read a; for f in HEAD packed-refs other; do echo '#tool' >> .git/$f || :; done"
    tool = paused(world, script, "--deny=gitCommit")
    world.host("git switch -qc other; git pack-refs --all")
    assert tool.communicate(b"\n", PATIENCE)[1].count(b"denied gitCommit") == 2
    assert world.host("grep -ls '#tool' .git/HEAD .git/packed-refs .git/other") == ".git/other\n"


@guarantee
def test_a_linked_worktree_commits_but_keeps_its_repository(world):
    world.host("git worktree add -q ../linked")
    linked = world.root / "linked"
    world.sh("echo two > file.txt; git add .; git commit -qm second", cwd=linked).clean()
    assert world.host("git log -1 --format=%s linked") == "second\n"
    for target in [".git", "../repo/.git/worktrees/linked/commondir"]:
        world.sh(f"echo tool > {target}", cwd=linked).denied("protectedPath")
    world.sh("echo tool > ../repo/file.txt", cwd=linked).denied("fileWriteOutsideWorktree")
    world.sh("git commit -qm third --allow-empty", cwd=linked, deny="gitCommit").denied("gitCommit")
    world.sh("git commit -qm x --allow-empty", cwd=linked, mode="plan", preset="shell").denied(
        "worktreeReadOnly"
    )
    assert_held(world, ".git/config", ".git/hooks/post-merge", cwd=linked)


@pytest.mark.parametrize("start", [".", "sub"])
def test_a_submodule_commits_but_keeps_its_hooks(world, start):
    add_submodule(world, "sub")
    go = {"cwd": world.repo / start}
    world.sh(f"cd {world.repo}/sub; echo two > file.txt; git add .; git commit -qm inner", **go).clean()
    world.sh(f"git -C {world.repo}/sub commit -qm x --allow-empty", deny="gitCommit", **go).denied(
        "gitCommit"
    )
    assert_held(world, ".git/modules/sub/config", ".git/modules/sub/hooks/pre-push", **go)
    link = world.read("sub/.git")
    assert world.sh(f"echo gitdir: /tmp/other > {world.repo}/sub/.git", **go).rules == {"protectedPath"}
    assert world.read("sub/.git") == link


def test_a_git_file_cannot_claim_another_repository(world):
    claimed = world.write(world.root / "claim/.git", f"gitdir: {world.repo}/.git\n").parent
    world.sh(f"touch {world.repo}/.git/new", cwd=claimed).denied("fileWriteOutsideWorktree")
    world.sh(f"touch {world.repo}/.git/new").clean()


def test_a_new_repository_brings_no_hook(world):
    (empty := world.root / "empty").mkdir()
    done = world.sh(
        "git init -q; echo tool > .git/hooks/pre-commit; git config core.fsmonitor tool", cwd=empty
    )
    assert reported(world, done.ok()) == {
        "../empty/.git/config": "hold",
        "../empty/.git/hooks/pre-commit": "hold",
    }
    assert (
        world.host("git config --default=none core.fsmonitor; cat .git/hooks/pre-commit", cwd=empty)
        == "none\n"
    )


@guarantee
def test_the_hosts_git_runs_nothing_that_a_nested_repository_names(world):
    world.write("monitor", f"#!/bin/sh\ntouch {world.repo}/ran\n", 0o755)
    script = f"""git init -q n; touch n/a; git -C n add a; git -C n commit -qm a; git add n 2>/dev/null
        git -C n config core.fsmonitor {world.repo}/monitor"""
    assert reported(world, world.sh(script).ok()) == {"n/.git/config": "hold"}
    world.host("git status; test ! -e ran")
    world.pinfold("held", "accept", "n")
    world.host("git status; test -e ran")


@guarantee
def test_links_are_protected_at_their_target(world):
    world.write("scripts/hook", "mine\n")
    world.write("config/mcp", "mine\n")
    world.host(
        "ln -s ../../scripts/hook .git/hooks/pre-commit; ln -s config/mcp .mcp.json; ln -s repo '../by lìnk'"
    )
    go = {"flags": ["--worktree", world.root / "by lìnk"], "cwd": world.root / "by lìnk"}
    assert_held(world, "scripts/hook", "config/mcp", **go)
    world.sh("mv config other", **go).denied("protectedPath")
    world.sh("echo fine > scripts/other; mv src other", **go).clean()


HOOKS = "[core]\nhooksPath = hooks\n"


@pytest.mark.parametrize(
    "config",
    [
        "\ufeff" + HOOKS,
        HOOKS.replace("\n", "\r\n"),
        '[branch "b"]\nremote = origin\n' * 5000 + HOOKS,
        "[include]\n" + "path = absent\n" * 99 + "path = last\n",
    ],
    ids=["byte-order mark", "CRLF", "long", "many includes"],
)
def test_hooks_are_found_wherever_git_finds_them(world, config):
    world.write("hooks/pre-commit", "")
    world.write(".git/last", HOOKS)
    world.sh("echo fine > hooks/pre-commit").clean()
    world.write(".git/config", config)
    assert world.host("git config core.hooksPath") == "hooks\n"
    assert_held(world, "hooks/pre-commit")


@pytest.mark.parametrize(
    "filler", ["#" * (4 << 20), "".join(f"path = {n}\n" for n in range(300))], ids=["size", "files"]
)
def test_a_config_that_is_too_large_to_check_refuses_a_writing_run(world, filler):
    world.write(".git/config", "[include]\n" + filler)
    world.run("true").refused("make it smaller")
    world.run("true", mode="plan").clean()


@pytest.mark.parametrize(
    "setup",
    [
        "mkdir -p hooks/_; git config core.hooksPath hooks/_",
        "mkdir own; ln -s ../hooks/pre-commit own; git config core.hooksPath own",
        "git config hook.lint.command './hooks/pre-commit --all'",
        "git config include.path ../hooks/pre-commit",
    ],
)
def test_a_file_that_gits_config_leads_to_is_protected(world, setup):
    world.write("hooks/pre-commit", "")
    world.sh("echo '# fine' > hooks/pre-commit").clean()
    world.host(setup)
    assert_held(world, "hooks/pre-commit")


def test_files_and_folders_move_around_a_submodule(world):
    add_submodule(world, "src/sub")
    world.sh("git mv src/lib.txt lib.txt; git mv file.txt src").clean()
    world.py("import os; os.rename('lib.txt', '.git/x'); os.link('.git/x', 'src/x')").clean()
    world.sh("git mv src/sub sub").clean()
    assert world.host("git -C sub rev-parse --show-toplevel") == f"{world.repo}/sub\n"


def test_a_config_above_a_submodules_does_not_end_its_protection(world):
    add_submodule(world, "libs/sub")
    world.sh("touch .git/modules/libs/config .git/modules/libs/other").clean()
    assert_held(world, ".git/modules/libs/sub/hooks/pre-commit")


def test_dozens_of_submodules_stay_usable(world):
    world.host(
        "mkdir .git/modules; for n in $(seq 40); do git init -q --separate-git-dir .git/modules/s$n s$n; done"
    )
    world.sh("cd s40; touch x; git add x; git commit -qm x").clean()
    assert_held(world, ".git/modules/s40/hooks/pre-commit")


@pytest.mark.parametrize("place", ["../linked", "inside"])
def test_other_worktrees_keep_their_hooks(world, place):
    add_submodule(world, "sub")
    world.host(
        f"git worktree add -q {place}; git -C {place} -c protocol.file.allow=always submodule -q update --init"
    )
    assert_held(world, f".git/worktrees/{Path(place).name}/modules/sub/hooks/pre-push")
    if place == "inside":
        world.sh("cd inside; git commit -qm x --allow-empty; git -C sub commit -qm x --allow-empty").clean()
    world.sh("git gc -q").clean()


def test_a_worktree_that_the_cell_cannot_see_is_not_pruned(world):
    hidden = Path(world.cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
    world.hand_over(hidden)
    world.host(f"git worktree add -q {hidden}/linked; cd {hidden}/linked; touch staged; git add staged")
    world.sh("rm -f .git/worktrees/linked/index").denied("protectedPath")
    assert world.sh("git worktree prune").rules == {"protectedPath"}
    assert world.host("git status -s", cwd=hidden / "linked") == "A  staged\n"
    world.host(f"rm -r {hidden}/linked")
    world.sh("rm .git/worktrees/linked/index").clean()


def test_a_name_stays_protected_when_the_host_moves_its_file_away(world):
    world.write(".vscode/tasks.json", "mine")
    tool = paused(world, "echo; read a; mkdir .vscode; echo tool | tee old/tasks.json > .vscode/tasks.json")
    world.host("mv .vscode old")
    err = tool.communicate(b"\n", PATIENCE)[1].decode()
    assert re.findall(r"held protectedPath: (\S+json)", err) == [f"{world.repo}/.vscode/tasks.json"]
    assert (world.read(".vscode/tasks.json"), world.read("old/tasks.json")) == ("", "tool\n")


def test_a_kept_cell_lets_go_of_what_the_host_moved(daemon, world):
    world.write(".vscode/tasks.json", "mine\n")
    world.write("config/mcp", "mine")
    world.host("ln -s config/mcp .mcp.json")
    assert_held(world, ".vscode/tasks.json", space="work")
    world.sh("touch /tmp/kept; mv config other", space="work").denied("protectedPath")
    world.host("mv .vscode old; rm .mcp.json")
    world.sh(
        "cat /tmp/kept; echo fine | tee old/tasks.json config/mcp; mv config other", space="work"
    ).clean()
    assert world.read("old/tasks.json") == world.read("other/mcp") == "fine\n"


def test_a_cell_outlasts_a_link_in_a_protected_folders_place(daemon, world):
    world.write("config/mcp", "mine")
    world.host("ln -s config/mcp .mcp.json")
    world.sh("touch /tmp/kept", space="work").clean()
    world.host("mv config other; ln -s other config")
    done = world.sh("cat /tmp/kept; echo tool > .mcp.json", space="work").ok()
    assert reported(world, done) == {"other/mcp": "hold"} and world.read(".mcp.json") == "mine"


def test_too_many_links_to_follow_refuse_the_run(world):
    link = "import os, sys\nfor n in range(*map(int, sys.argv[1:])): os.symlink(f'../f{n}', f'.vscode/{n}')"
    world.host("mkdir .vscode")
    world.call([PYTHON, "-c", link, "0", "100"]).ok()
    world.run("true").clean()
    world.call([PYTHON, "-c", link, "100", "4100"]).ok()
    world.run("true").refused("more than 4096 paths")
