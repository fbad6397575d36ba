"""Each effect class that acts on this host, denied alone, beside the work that must go on."""

import os

import pytest

from support.servers import UnixService, Web
from support.world import PYTHON

pytestmark = pytest.mark.guarantee


@pytest.mark.parametrize("spawn", ["os.fork()", "subprocess.run('true')", "os.posix_spawn('/bin/true', ['true'], {})"])
def test_process_spawn(world, spawn):
    world.py(f"import os, subprocess; {spawn}", deny="processSpawn").denied("processSpawn")
    world.py(f"import os, subprocess; {spawn}").clean()


def test_threads_and_exec_in_place_are_no_spawn(world):
    code = "import threading; t = threading.Thread(target=print, args=['thread']); t.start(); t.join()"
    assert world.run("env", "bash", "-c", f'{PYTHON} -c "{code}"', mode="plan").clean().out == "thread\n"


def test_the_shell_preset_allows_pipelines_and_nothing_more(world):
    world.sh("echo a | cat", mode="plan").denied("processSpawn")
    assert world.sh("echo a | cat", mode="plan", preset="shell").clean().out == "a\n"
    world.sh("echo a | tee file.txt", mode="plan", preset="shell").denied("worktreeReadOnly")
    world.sh("echo a | cat", mode="plan", preset="shell", deny="processSpawn").denied("processSpawn")


def test_only_listed_helpers_start(world):
    world.policy('[presets.reviewer]\nhelpers = ["git", "wc"]')
    assert world.sh("git log --oneline | wc -l", mode="review", preset="reviewer").clean().out == "1\n"
    [denial] = world.sh("id; true", mode="review", preset="reviewer").denied("processSpawn").denials
    assert denial["target"].endswith("/id")


def test_no_preset_lifts_the_policys_denial(world):
    world.policy('[effects]\nprocessSpawn = "deny"')
    world.sh("echo a | cat", preset="shell").denied("processSpawn")


@pytest.mark.parametrize(
    "removal",
    [
        "rm notes",
        "find . -name notes -delete",
        "git clean -fq",
        f"{PYTHON} -c 'import os; os.remove(\"notes\")'",
        "mv notes /tmp",
        "mv file.txt notes",
        "mv notes other; rm other || { mv other notes; false; }",
        "sed -i s/x/y/ notes; rm notes",
    ],
)
def test_file_delete(world, removal):
    world.write("notes", "mine")
    world.sh(removal, deny="fileDelete").denied("fileDelete")
    assert world.read("notes") == "mine"
    world.sh(removal).clean()


def test_work_goes_on_with_deletion_denied(world):
    script = "sed -i s/one/two/ file.txt; git commit -qam second; mkdir -p a/b; touch a/b/c; mv a d; rm -r d; touch /tmp/x; rm /tmp/x"
    world.sh(script, deny="fileDelete").clean()
    assert world.host("git show HEAD:file.txt; git status --porcelain") == "two\n"


def test_a_space_may_remove_what_its_earlier_runs_made(world):
    world.pinfold("space", "create", "work", "--deny", "fileDelete")
    world.run("touch", "made", space="work").clean()
    world.write("users", "")
    world.run("rm", "made", "users", space="work").denied("fileDelete")
    assert not (world.repo / "made").exists() and (world.repo / "users").exists()


def test_file_write_outside_worktree(world):
    data, cached = world.write(world.home / "data/set", "1"), world.write(world.home / ".cache/item", "1")
    world.policy('[files]\nwritable = ["~/data"]')
    for path in (data, cached):
        world.sh(f"echo 2 > {path}", deny="fileWriteOutsideWorktree").denied("fileWriteOutsideWorktree")
    world.sh("touch new /tmp/new", deny="fileWriteOutsideWorktree").clean()
    assert data.read_text() == "1"
    assert world.sh(f"cat {cached}; printf 2 | tee {data} > {cached}; cat {cached}").clean().out == "12"
    assert (data.read_text(), cached.read_text()) == ("2", "1")


@pytest.mark.parametrize(
    "commit",
    [
        "git commit -qam second",
        "cd /; git -C $OLDPWD commit -qam second",
        "git -c alias.save=commit save -qam second",
        "git update-ref refs/heads/main $(git commit-tree -m x HEAD^{tree})",
        "git commit-tree -m x HEAD^{tree} > .git/refs/heads/main.new; mv .git/refs/heads/main.new .git/refs/heads/main",
        "git tag v1",
        "git switch -qc other",
        "git checkout -q --detach",
        "git replace HEAD $(git commit-tree -m x HEAD^{tree})",
        "echo $(git rev-parse HEAD) refs/heads/planted >> .git/packed-refs; false",
    ],
)
@pytest.mark.parametrize("packed", [False, True])
def test_git_commit(world, commit, packed):
    world.write("file.txt", "two\n")
    world.host("git pack-refs --all" if packed else ":")
    before = world.host("git show-ref --head; cat .git/HEAD")
    world.sh(commit, deny="gitCommit").denied("gitCommit")
    assert world.host("git show-ref --head; cat .git/HEAD") == before
    assert world.sh(commit).denials == []
    assert world.host("git show-ref --head; cat .git/HEAD") != before


def test_work_goes_on_with_commits_denied(world):
    world.host("git clone -q . ../remote; git -C ../remote branch topic; git remote add origin ../remote")
    script = "echo two > file.txt; git status -s; git diff; git add .; git log --grep commit; git fetch -q origin"
    world.sh(script, deny="gitCommit").clean()
    assert world.host("git diff --cached --name-only; git branch -r --list '*/topic'").split() == ["file.txt", "origin/topic"]


def test_git_push_to_a_remote_on_disk(world):
    world.host("git init -q --bare ~/remotes/origin.git; git remote add origin ~/remotes/origin.git")
    world.policy('[files]\nwritable = ["~/remotes"]')
    world.run("git", "push", "origin", "main", deny="gitPush").denied("gitPush")
    assert world.host("git ls-remote origin") == ""
    world.run("git", "push", "origin", "main").clean()
    assert "refs/heads/main" in world.host("git ls-remote origin")


@pytest.mark.parametrize(
    "install",
    [
        "touch node_modules/left/new.js",
        "mkdir -p web/node_modules",
        "touch .venv/bin/tool",
        "mkdir -p other/lib/site-packages/x",
        "cp /bin/true /tmp/true; /tmp/true",
    ],
)
def test_package_install_on_disk(world, install):
    world.write("node_modules/left/index.js", "")
    world.write(".venv/bin/python", "")
    world.sh(install, deny="packageInstall").denied("packageInstall")
    world.sh("touch new; git commit -qm x --allow-empty", deny="packageInstall").clean()
    world.sh(install).clean()


def test_network_egress(world):
    web = world.mock(Web())
    assert world.run("curl", "-s", web.address, deny="networkEgress").code != 0 and web.seen == []
    assert world.run("curl", "-s", web.address).clean().out == "hello\n"
    assert world.sh("tail -n +3 /proc/net/dev | cut -d: -f1", deny="networkEgress").out.split().count("lo") == 1
    world.run("curl", "-s", web.address, deny="networkEgress").denied("networkEgress")


def test_secret_access(world):
    for name in [".env", "src/.env.local", world.home / ".aws/credentials"]:
        world.write(name, "hunter2\n")
    world.write(".env.example", "template\n")
    world.policy('[files]\nexpose = ["~/.aws"]')
    script, env = "env; cat .env src/.env.local ~/.aws/credentials .env.example", {"MY_TOKEN": "hunter2"}
    assert world.sh(script, env=env).clean().out.count("hunter2") == 4
    done = world.sh(script, env=env, deny="secretAccess")
    assert "hunter2" not in done.out and "template" in done.out and "PATH=" in done.out


@pytest.mark.parametrize("change", ["git worktree add -q linked", "echo > .gitmodules", "git worktree remove ../other || :; ! test -e .git/worktrees/other"])
def test_workspace_mutation(world, change):
    world.write(".gitmodules", "")
    world.host("git worktree add -q ../other")
    before = world.host("git worktree list")
    done = world.sh(change, deny="workspaceMutation")
    assert "workspaceMutation" in done.rules and world.host("git worktree list") == before
    world.sh("git commit -qm x --allow-empty; git worktree list", deny="workspaceMutation").clean()
    assert "workspaceMutation" not in world.sh(change).rules


def test_enclosure_control(world):
    path = world.home / "docker.sock"
    manager = world.mock(UnixService(path))
    world.policy('[files]\nexpose = ["~/docker.sock"]')
    code = f"import socket; s = socket.socket(socket.AF_UNIX); s.connect('{path}'); s.recv(1)"
    world.py(code, deny="enclosureControl").denied("enclosureControl")
    assert manager.connections == 0
    world.py(code).clean()
    assert manager.connections == 1


@pytest.mark.parametrize("terms", [["--mode=plan"], ["--mode=plan", "--preset=shell"], ["--deny=fileDelete,gitCommit,gitPush,packageInstall,secretAccess"], ["--deny=networkEgress,workspaceMutation,enclosureControl,processSpawn,fileWriteOutsideWorktree"]])
def test_postures_prove_themselves(world, terms):
    proof = world.pinfold("posture", *terms, "--prove", "--json").json()
    posture = world.pinfold("posture", *terms, "--json").json()
    denied = {name for name, stance in posture["classes"].items() if stance["decision"] == "deny"}
    assert proof["holds"] and denied <= {attempt["rule"] for attempt in proof["proofs"]}
    assert posture["landlock"]["abi"] == min(world.abi or 99, posture["platform"]["landlock_abi"])
    assert os.listdir(world.repo).count("file") == 0
