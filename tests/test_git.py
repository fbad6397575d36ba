"""Daily git, in a repository that tracks protected files, beside the same commands outside a cell."""

import os

import pytest

guarantee = pytest.mark.guarantee

SETTINGS = [".claude/settings.json", ".devcontainer/devcontainer.json", ".vscode/settings.json"]
# `other` changes each of the settings. `topic` and `plain` change none.
HISTORY = f"""
for f in {" ".join(SETTINGS)}; do mkdir $(dirname $f); echo main > $f; done; git add .; git commit -qm settings
git switch -qc other; for f in {" ".join(SETTINGS)} src/lib.txt; do echo other > $f; done; git commit -qam other
git switch -qc topic main; for f in a b; do echo $f > $f; git add $f; git commit -qm $f; done
git switch -qc plain main; echo plain > file.txt; git commit -qam plain; git switch -q main
git clone -q --bare . ~/remotes/origin.git; git remote add origin ~/remotes/origin.git; git fetch -q
git config --global protocol.file.allow always"""
STATE = """git status -sb; git show-ref --head; git stash list; git ls-files -s; git config --local -l
git worktree list; git submodule status; git fsck --no-dangling
find . -name .git -prune -o -type f -print0 | sort -z | xargs -0 grep -H ''"""


@pytest.fixture
def world(world):
    """With fixed dates, the same commands make the same commits."""
    date = "2020-01-01T00:00:00Z"
    world.env |= {"GIT_AUTHOR_DATE": date, "GIT_COMMITTER_DATE": date}
    world.host(HISTORY)
    world.policy('[files]\nwritable = ["~/remotes"]')
    return world


def reported(world, done):
    return {os.path.relpath(denial["target"], world.repo): denial["operation"] for denial in done.denials}


def both_ways(world, script):
    """Runs a script outside, puts everything back, and runs it in a cell, where it must print the same."""
    script = f"exec 2>&1\n{script}"
    world.host("mkdir saved; cp -a repo home/remotes saved", cwd=world.root)
    outside, state = world.host(script), world.host(STATE)
    world.host("rm -rf repo home/remotes; mv saved/repo .; mv saved/remotes home", cwd=world.root)
    world.host("git update-index -q --refresh")
    done = world.sh(script).ok()
    assert done.out == outside
    return done, state


REORDER = "GIT_SEQUENCE_EDITOR='sed -i 2s/pick/fixup/'"
UNNOTICED = {
    "switch there and back": "git switch other; cat .vscode/*; git status -s; git switch main",
    "rebase": "git rebase plain topic",
    "rebase -i": f"git switch topic; {REORDER} git rebase -i plain",
    "cherry-pick": "git cherry-pick main..topic plain",
    "stash": "echo two > file.txt; touch new; git stash -u; git status -s; git stash pop",
    "stash of a setting": "echo two > .vscode/settings.json; git stash; git stash drop",
    "restore of a setting": "rm -r .claude; echo two > .vscode/settings.json; git restore .",
    "merge": "git merge topic; git merge --no-edit plain",
    "push -u": "git switch -c new topic; git push -qu origin new; git ls-remote origin",
    "pull": "git branch -u origin/topic; git pull --rebase",
    "branches": "git branch -t x origin/topic; git branch -m x y; git branch -c y z; git branch -D y",
    "config": "git config user.name Other; git config pull.rebase true; git config --unset pull.rebase",
    "remote add": "git remote add fork ~/remotes/origin.git; git fetch fork",
    "init": "git init inner; cd inner; touch a; git add a; git commit -m a; git config --local -l",
    "worktree add and remove": "git worktree add in topic; git -C in commit -m x --allow-empty; git worktree remove in",
    "sparse-checkout": "git sparse-checkout set .claude .devcontainer .vscode; ls",
    "sparse-checkout and back": "git sparse-checkout set src; git status -s; git sparse-checkout disable",
    "rebase with a command": "git rebase -x true plain topic",
    "am and revert": "git format-patch -1 --stdout other | git am; git revert --no-edit @",
    "bisect": "git bisect start other main~1; git bisect run true; git bisect reset",
    "gc": "git gc -q --prune=now; git count-objects; cat .git/packed-refs",
}


@pytest.mark.parametrize("script", UNNOTICED.values(), ids=UNNOTICED)
def test_git_does_what_it_does_outside_and_nothing_is_reported(world, script):
    done, outside = both_ways(world, script)
    assert done.clean().err == "" and world.host(STATE) == outside
    assert world.pinfold("held", "list").out == ""


ACROSS = {
    "switch": "git switch other",
    "rebase": "git rebase origin/other topic",
    "rebase -i": f"git switch topic; {REORDER} git rebase -i other",
    "cherry-pick": "git cherry-pick other plain",
    "merge": "git merge plain; git merge --no-edit other",
    "reset": "git reset --hard other",
    "stash pop": "git restore -s other .; git stash; git stash pop",
}


@pytest.mark.parametrize("script", ACROSS.values(), ids=ACROSS)
def test_git_completes_across_a_change_of_settings_which_is_held(world, script):
    done, outside = both_ways(world, f"{script}; git status -s")
    assert reported(world, done) == dict.fromkeys(SETTINGS, "hold")
    assert {world.read(path) for path in SETTINGS} == {"main\n"}
    assert world.sh(STATE).clean().out == outside
    world.pinfold("held", "accept", "--all")
    assert world.host(STATE) == outside


@guarantee
@pytest.mark.parametrize("space", [None, "work"])
def test_a_day_on_a_branch_with_other_settings(world, space):
    if space:
        world.serve()
        world.pinfold("space", "create", space)
    done = world.sh("git switch -q topic; git rebase -q origin/other", space=space).ok()
    assert reported(world, done) == dict.fromkeys(SETTINGS, "hold") and "git diff HEAD" in done.err
    world.sh(
        "echo two > file.txt; git add -A; git commit -qm mine; git push -qfu origin topic", space=space
    ).clean()
    assert (
        world.host("git show --format= --name-only origin/topic; git config branch.topic.remote")
        == "file.txt\norigin\n"
    )
    assert {world.read(path) for path in SETTINGS} == {"main\n"}
    assert world.sh("git switch -q main", space=space).clean().err == ""
    assert world.host("git status -s") == world.pinfold("held", "list").out == ""


def test_a_branch_adds_and_removes_settings(world):
    world.host("git switch -qc moved; git mv .vscode .zed; git commit -qm moved; git switch -q main")
    done = world.sh("git switch -q moved; git status -s").ok()
    assert reported(world, done) == {".vscode/settings.json": "removed", ".zed/settings.json": "hold"}
    assert done.out == world.read(".zed/settings.json") == ""
    world.sh("git switch -q main").clean()
    assert world.host("git status -s") == "" and not (world.repo / ".zed/settings.json").exists()


def test_a_conflict_in_a_setting_is_resolved_over_several_runs(world):
    world.host("echo mine > .claude/settings.json; git commit -qam mine")
    assert world.run("git", "rebase", "other").code == 1
    assert "<<<<<<<" in world.run("cat", ".claude/settings.json").clean().out
    world.sh("echo both > .claude/settings.json; git add -u; GIT_EDITOR=true git rebase --continue").ok()
    assert world.host("git show main:.claude/settings.json; cat .claude/settings.json") == "both\nmine\n"


def test_the_host_continues_a_tools_rebase_but_without_its_commands(world):
    start = (
        "git switch -q topic; GIT_SEQUENCE_EDITOR=\"sed -i -e 1s/pick/edit/ -e '1a {}'\" git rebase -qi plain"
    )
    world.sh(start.format("# nothing")).clean()
    assert world.host("git rebase --continue >&2; git log --format=%s -3").split() == ["b", "a", "plain"]
    done = world.sh(start.format("exec touch ran")).ok()
    assert reported(world, done) == {".git/rebase-merge/git-rebase-todo": "hold"}
    assert "touch ran" not in world.read(".git/rebase-merge/git-rebase-todo")
    world.sh("git rebase --continue; test -e ran").clean()


@pytest.mark.parametrize(
    "change",
    [
        "config core.fsmonitor ./x",
        "config alias.st status",
        "config unknown.key 1",
        "config core.symlinks false",
        "config branch.main.remote https://forge.test/x",
        "remote set-url origin https://forge.test/x",
        "remote add helper helper::x",
    ],
)
def test_a_setting_that_runs_or_redirects_something_is_held(world, change):
    before = world.read(".git/config")
    done, _ = both_ways(world, f"git {change}; cat .git/config")
    assert reported(world, done) == {".git/config": "hold"}
    assert world.read(".git/config") == before != done.out and not (world.repo / ".git/config.lock").exists()
    world.pinfold("held", "accept", ".git/config")
    assert world.read(".git/config") == done.out


def test_a_held_config_lands_once_only_harmless_changes_are_left(world):
    world.sh("git config core.fsmonitor ./x; git config user.name Other").ok()
    assert world.host("git config user.name") == "Test\n"
    world.sh("git config --unset core.fsmonitor").clean()
    assert world.host("git config user.name") == "Other\n" and world.pinfold("held", "list").out == ""


def test_tracking_a_remote_that_a_tool_added_is_held(world):
    world.sh("git remote add fork ~/remotes/origin.git; git push -qu origin main").clean()
    assert reported(world, world.sh("git push -qu fork main").ok()) == {".git/config": "hold"}
    assert world.host("git config branch.main.remote") == "origin\n"


@guarantee
def test_a_clone_into_the_worktree_completes_and_keeps_its_remote(world):
    (empty := world.root / "empty").mkdir()
    script = "git clone -q ~/remotes/origin.git .; touch new; git add -A; git commit -qm new; git status -s"
    done = world.sh(script, cwd=empty).ok()
    assert done.out == "" and reported(world, done) == {f"../empty/{path}": "hold" for path in SETTINGS}
    seen = world.host(
        f"git show --format= --name-only @; git rev-parse --abbrev-ref @{{u}}; cat {' '.join(SETTINGS)}",
        cwd=empty,
    )
    assert seen == "new\norigin/main\n"
    world.pinfold("held", "accept", "--all", cwd=empty)
    assert world.host("git status -s", cwd=empty) == ""


def test_a_scaffolder_makes_a_repository_with_settings(world):
    (empty := world.root / "empty").mkdir()
    script = (
        "mkdir .vscode; echo new > .vscode/tasks.json; touch a; git init -q; git add -A; git commit -qm made"
    )
    assert reported(world, world.sh(script, cwd=empty).ok()) == {"../empty/.vscode/tasks.json": "hold"}
    assert (
        world.host("git ls-files; git show @:.vscode/tasks.json", cwd=empty) == ".vscode/tasks.json\na\nnew\n"
    )


def test_submodules_are_set_up_as_outside(world):
    world.host("""git init -q ~/remotes/library; (cd ~/remotes/library; echo a > a; git add a; git commit -qm a)
        git submodule -q add ~/remotes/library libs/sub; git commit -qm sub
        git submodule -q deinit --all; rm -rf .git/modules""")
    done, outside = both_ways(world, "git submodule update --init; git -C libs/sub config --local -l")
    assert done.clean().err == "" and world.host(STATE) == outside and "libs/sub/a:a" in outside


def test_a_clone_brings_its_submodules(world):
    world.host(
        "git switch -qc outer main~1; git submodule -q add -b plain ~/remotes/origin.git sub; git commit -qm sub"
    )
    (empty := world.root / "empty").mkdir()
    done = world.sh("git clone -q --recurse-submodules ../repo .", cwd=empty).ok()
    assert reported(world, done) == {f"../empty/sub/{path}": "hold" for path in SETTINGS}
    assert (
        world.host("git remote; git -C sub log -1 --format=%s; cat sub/file.txt", cwd=empty)
        == "origin\nplain\nplain\n"
    )


def test_a_worktree_for_an_agent_is_ordinary_but_for_its_own_settings(world):
    inner = ".claude/worktrees/x"
    done, outside = both_ways(
        world, f"git worktree add {inner} topic; cd {inner}; echo two > a; git commit -am two"
    )
    assert reported(world, done) == {f"{inner}/{path}": "hold" for path in SETTINGS}
    assert world.read(f"{inner}/a") == "two\n" and world.sh(STATE).clean().out == outside
    world.sh(f"git worktree remove {inner}").clean()
    assert world.pinfold("held", "list").out == "" and not (world.repo / inner).exists()


def test_a_setting_that_is_only_staged_is_reported(world):
    world.sh("git restore --staged -s other src").clean()
    done = world.sh("git restore --staged -s other .vscode").ok()
    assert reported(world, done) == {".vscode/settings.json": "staged"} and "git diff HEAD" in done.err


@guarantee
def test_with_deletion_denied_a_switch_replaces_files_and_keeps_those_that_would_vanish(world):
    world.host("git switch -q topic")
    done = world.sh("git switch -q plain", deny="fileDelete").ok()
    assert done.rules == {"fileDelete"} and reported(world, done) == {"a": "remove", "b": "remove"}
    assert world.host("git status -s; cat file.txt a") == "?? a\n?? b\nplain\na\n"
    assert world.sh("git switch -q main", deny="fileDelete").clean().err == ""
    world.sh("rm file.txt", deny="fileDelete").denied("fileDelete")
    world.host("git switch -qf topic")
    world.sh("git switch -q plain").clean()
    assert world.host("git status -s") == ""


def test_git_checks_out_what_a_pattern_protects_and_the_host_keeps_it(world):
    world.host("git switch -q topic")
    done = world.sh("git switch -q plain; cat file.txt", flags=["--protect=*.txt", "--protect=/a"]).ok()
    assert done.out == "plain\n" and reported(world, done) == {"file.txt": "hold", "a": "remove"}
    assert world.host("cat file.txt a; test ! -e b") == "one\na\n"


@guarantee
def test_with_commits_denied_no_ref_moves_in_any_repository(world):
    world.host("git clone -q . nested")
    refs = "git show-ref --head; git -C nested show-ref --head; git status -s"
    before = world.host(refs)
    changes = [
        "commit -qm x --allow-empty",
        "-C nested commit -qm x --allow-empty",
        "branch -qD plain",
        "tag v1",
    ]
    for change in changes:
        world.sh(f"git {change}", deny="gitCommit").denied("gitCommit")
    world.sh("git init -q new; git -C new commit -qm x --allow-empty", deny="gitCommit").denied("gitCommit")
    assert world.host(f"rm -rf new; {refs}; find . -name '*.lock'") == before
    world.sh(
        "git fetch -q; echo two > file.txt; git add file.txt; git restore -SW file.txt", deny="gitCommit"
    ).clean()
    world.sh("; ".join(f"git {change}" for change in changes)).clean()
    assert world.host(refs) != before
