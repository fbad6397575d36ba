"""Many users on one daemon."""

import json

import pytest

from support.rpc import Refused
from support.world import PYTHON, SOURCE, World, eventually, processes_with, unique_seconds

pytestmark = pytest.mark.root
AUDITORS, TEAM = 61100, 61101


@pytest.fixture
def users(ground, world):
    world.policy(f'[audit]\ngroup = "{AUDITORS}"\n[users.61003.effects]\ngitCommit = "deny"\n[groups.{TEAM}.effects]\nprocessSpawn = "deny"')
    socket = world.serve().socket
    users = [world.cleanup.enter_context(World(ground, uid)) for uid in (61002, 61003)]
    for user in users:
        user.env["PINFOLD_SOCKET"] = str(socket)
        user.root.chmod(0o700)
    return users


def test_a_tool_has_its_callers_rights_and_no_more(users, world):
    first, second = users
    assert first.sh("id -u; id -G; touch new; echo >/dev/stderr", groups=[61200]).clean().out == "61002\n61002 61200\n"
    assert (first.repo / "new").stat().st_uid == first.uid
    for secret in [second.repo / "file.txt", world.write(world.root / "roots", "one", 0o600)]:
        assert "Permission denied" in first.run("cat", secret).err
    first.run("true", flags=["--worktree", second.repo]).refused("no permission")
    first.attempt("space", "create", "theirs", "--worktree", second.repo).refused("no permission")


def test_roots_streams_can_be_reopened_in_a_users_space(users, world):
    users[0].pinfold("space", "create", "work")
    assert world.sh("id -u > /dev/stdout", space="61002/work", cwd=users[0].repo).clean().out == "61002\n"


@pytest.mark.parametrize("link", [".cache", ".claude.json", ".local/state"])
def test_a_link_in_the_home_folder_opens_nothing(users, link):
    first, second = users
    first.host(f"mkdir -p ~/.local; ln -s {second.repo}{'/file.txt' * link.endswith('json')} ~/{link}")
    done = first.sh("cat ~/.cache/file.txt $CLAUDE_CONFIG_DIR/.claude.json", preset="claude-code")
    assert "one" not in done.out and second.host("git status --porcelain") == ""


def test_spaces_runs_and_trails_are_each_users_own(users, world):
    first, second = users
    seconds = unique_seconds()
    first.pinfold("space", "create", "work", "--mode", "plan")
    run = first.sh(f"sleep {seconds} &", space="work", preset="shell").report["run"]
    approval = world.call([PYTHON, "-c", "import pinfold; print(pinfold.Client().verb('61002/work', 'exit_plan_mode', {})['approval_id'])"], env={"PYTHONPATH": str(SOURCE / "client/python")}).ok().out.strip()
    [pid] = eventually(lambda: processes_with(seconds))

    assert second.pinfold("space", "list", "--json").json() == second.pinfold("approvals", "--json").json() == second.events() == []
    second.run("true", space="work").refused("unknown space")
    second.attempt("space", "stop", "61002/work").refused("only the administrator")
    second.attempt("approvals", "approve", approval).refused("you have no approval")
    second.attempt("audit", "show", run).refused("no run")
    second.attempt("audit", "verify").refused("only an auditor")
    second.attempt("policy", "reload").refused("only the administrator")
    assert second.pinfold("audit", "list", "--user", "61002", "--json").out == ""
    second.pinfold("audit", "report", "--out", "page.html")
    assert str(first.repo) not in second.read("page.html")
    second.pinfold("space", "create", "work")
    assert second.run("kill", str(pid), space="work").code != 0 and processes_with(seconds)

    assert run in json.dumps(second.events(groups=[AUDITORS]))
    second.pinfold("audit", "verify", groups=[AUDITORS])
    second.attempt("approvals", "approve", approval, groups=[AUDITORS]).refused("you have no approval")
    assert world.run("id", "-u", space="61002/work", cwd=first.repo, input="").out == "61002\n"
    world.pinfold("space", "set-mode", "61002/work", "chat")
    assert first.events("space")[-1]["actor"] == 0 and not processes_with(seconds)


def test_floors_for_a_user_and_a_group(users):
    first, second = users
    commit = "git commit -qm x --allow-empty; true"
    first.sh(commit).clean()
    second.sh(commit).denied("gitCommit")
    first.sh(commit, groups=[TEAM]).denied("processSpawn")


def test_caps_for_each_user(ground, world):
    world.policy('[per_user]\nconnections = 2\nruns = 3\ncells = 2\nspaces = 1\nscratch = "1M"')
    daemon = world.serve()
    rpc, idle = daemon.connect(), daemon.connect()
    rpc.call("space.create", name="work", worktree=world.repo)
    assert "No space left" in rpc.sh("head -c 2M /dev/zero > /tmp/x")["stderr"]

    def over(what, method, **params):
        with pytest.raises(Refused, match=rf"\[per_user\] {what}"):
            rpc.call(method, **params)

    over("spaces", "space.create", name="more", worktree=world.repo)
    for deny in [[], ["gitCommit"]]:
        rpc.send("run", space="work", argv=["cat"], keep_stdin=True, deny=deny, stream=True)
        rpc.receive()
    over("cells", "run", worktree=world.repo, argv=["true"])
    rpc.send("run", space="work", argv=["cat"], keep_stdin=True)
    over("runs", "run", space="work", argv=["true"])
    assert idle.call("hello")["uid"] == 0
    world.run("true").refused("[per_user] connections")
    with World(ground, 61002) as other:
        other.run("true", env={"PINFOLD_SOCKET": str(daemon.socket)}).clean()
