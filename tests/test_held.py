"""Reviewing held copies, and choosing what is protected."""

import hashlib
import os

import pytest

import pinfold
from support.world import ORDINARY_UID, World

NOT_FOUND, CONFLICT, INVALID_PARAMS = -32001, -32002, -32602
TASKS, HOOK = ".vscode/tasks.json", ".git/hooks/pre-commit"
EDIT = f"echo tool > {TASKS}; echo hook > {HOOK}; chmod 755 {HOOK}"


@pytest.fixture
def world(world):
    world.write(TASKS, "mine\n", 0o644)
    return world


@pytest.fixture(params=["embedded", "daemon"])
def space(request, world):
    """Through the daemon, the runs of a test share one cell."""
    if request.param == "daemon":
        request.getfixturevalue("daemon")
        return "work"


@pytest.fixture
def client(daemon):
    with pinfold.Client(daemon.socket) as client:
        yield client


def held(world, *args, **more):
    return [copy["path"] for copy in world.pinfold("held", "list", "--json", *args, **more).json()]


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


@pytest.mark.guarantee
def test_copies_are_reported_listed_compared_and_accepted(world, space):
    done = world.sh(EDIT, space=space).ok()
    run = done.report["run"]
    assert (
        f"pinfold: held protectedPath: {world.repo / TASKS}" in done.err and "pinfold held diff" in done.err
    )
    assert [line.split() for line in world.pinfold("held", "list").out.splitlines()] == [
        ["CHANGE", "RUN", "PATH"],
        ["added", run, HOOK],
        ["modified", run, TASKS],
    ]
    assert world.pinfold("held", "diff").out == (
        f"diff --git a/{HOOK} b/{HOOK}\nnew file mode 100755\n--- /dev/null\n+++ b/{HOOK}\n@@ -0,0 +1 @@\n+hook\n"
        f"diff --git a/{TASKS} b/{TASKS}\n--- a/{TASKS}\n+++ b/{TASKS}\n@@ -1 +1 @@\n-mine\n+tool\n"
    )
    assert (world.read(TASKS), world.read(HOOK)) == ("mine\n", "")

    assert world.pinfold("held", "accept", "--all").out == f"accepted {HOOK}\naccepted {TASKS}\n"
    assert (world.read(TASKS), world.read(HOOK), held(world)) == ("tool\n", "hook\n", [])
    hook = (world.repo / HOOK).stat()
    assert (hook.st_mode & 0o777, hook.st_uid) == (0o755, world.uid)
    assert world.sh(f"cat {TASKS}; echo again > {TASKS}", space=space).ok().out == "tool\n"
    assert (world.read(TASKS), held(world)) == ("tool\n", [TASKS])


@pytest.mark.guarantee
def test_dropping_gives_cells_the_hosts_files_again(world, space):
    world.sh(EDIT, space=space).ok()
    assert world.pinfold("held", "drop", ".vscode").out == f"dropped {TASKS}\n"
    assert world.run("cat", TASKS, HOOK, space=space).clean().out == "mine\nhook\n"
    world.pinfold("held", "drop", "--all")
    world.run("test", "!", "-e", HOOK, space=space).clean()
    assert held(world) == [] and not (world.repo / HOOK).exists()


def test_a_copy_lasts_and_each_version_is_reported_once(world, space):
    world.sh(EDIT, space=space).ok()
    again = world.sh(f"cat {TASKS}; echo tool > {TASKS}", space=space).clean()
    assert (again.out, again.err) == ("tool\n", "")
    assert len(world.sh(f"echo 1 >> {TASKS}; echo 2 >> {TASKS}", space=space).denials) == 1
    assert world.run("cat", TASKS, mode="plan").clean().out == "tool\n1\n2\n"
    world.sh(f"echo mine > {TASKS}; rm {HOOK}", space=space).clean()
    assert held(world) == [] and not (world.repo / HOOK).exists()


@pytest.mark.parametrize("save", ["echo newer > $f", "echo newer > x; mv x $f"])
def test_a_copy_ends_when_the_host_changes_its_file(world, space, save):
    world.sh(EDIT, space=space).ok()
    world.host(f"for f in {TASKS} {HOOK}; do {save}; done")
    assert world.run("cat", TASKS, HOOK, space=space).clean().out == "newer\nnewer\n"
    world.attempt("held", "accept", TASKS).refused("no copy")
    assert world.pinfold("held", "drop", "--all").out == "" and world.read(HOOK) == "newer\n"


def test_a_copy_that_changed_since_it_was_compared_is_not_accepted(world, space):
    world.sh(EDIT, space=space).ok()
    world.pinfold("held", "diff")
    world.sh(f"echo more >> {TASKS}", space=space).ok()
    world.attempt("held", "accept", "--all").refused(f"a tool has changed {TASKS} since you compared it")
    assert (world.read(TASKS), world.read(HOOK)) == ("mine\n", "")
    assert "+more\n" in world.pinfold("held", "diff", TASKS).out
    world.pinfold("held", "accept", "--all")
    assert world.read(TASKS) == "tool\nmore\n"


def test_copies_outlast_the_daemon_and_belong_to_the_worktree(daemon, world):
    world.sh(EDIT, space="work").ok()
    daemon.stop()
    del world.env["PINFOLD_SOCKET"]
    assert world.run("cat", TASKS).clean().out == "tool\n"
    world.serve()
    world.pinfold("space", "create", "second")
    assert world.run("cat", TASKS, space="second").clean().out == "tool\n"
    world.pinfold("space", "delete", "work")
    assert held(world) == [HOOK, TASKS]
    world.host("git init -q ../other")
    assert held(world, cwd=world.root / "other") == []


def test_the_trail_has_who_wrote_a_copy_and_who_settled_it(world, space):
    run = world.sh(EDIT, space=space).ok().report["run"]
    world.pinfold("held", "diff")
    world.pinfold("held", "accept", TASKS)
    world.pinfold("held", "drop", HOOK)
    keys = ("action", "path", "digest", "written_by", "actor")
    assert [tuple(event[key] for key in keys) for event in world.events("held")] == [
        ("accept", str(world.repo / TASKS), digest("tool\n"), run, world.uid),
        ("drop", str(world.repo / HOOK), digest("hook\n"), run, world.uid),
    ]
    holds = [(event["rule"], event["operation"], event["target"]) for event in world.events("denial")]
    assert holds == [("protectedPath", "hold", str(world.repo / path)) for path in (HOOK, TASKS)]
    world.pinfold("audit", "verify")


def test_paths_start_from_the_current_folder_or_the_named_worktree(daemon, world):
    world.sh(EDIT, space="work").ok()
    assert held(world, "tasks.json", cwd=world.repo / ".vscode") == [TASKS]
    assert held(world, "../.git/", cwd=world.repo / "src") == [HOOK]
    assert held(world, world.repo / TASKS) == [TASKS]
    assert held(world, "--space=work", ".vscode", cwd=world.home) == [TASKS]
    assert held(world, "--worktree=../repo", ".git", cwd=world.home) == [HOOK]


def test_bad_input_changes_nothing(world):
    world.sh(EDIT).ok()
    for args, words in [
        (["accept"], "required"),
        (["drop"], "required"),
        (["accept", "--all", TASKS], "cannot be used with"),
        (["accept", TASKS, "file.txt"], "no copy of"),
        (["accept", ".vs"], "no copy of"),
        (["drop", "../home"], "no copy of"),
        (["diff", "absent"], "pinfold held list"),
        (["accept", "--all", "--space=none"], "unknown space"),
        (["accept", "--all", "--worktree=absent"], "absent"),
        (["accept", ""], "PATH"),
    ]:
        done = world.attempt("held", *args)
        assert done.code != 0 and words in done.err and done.out == "", (args, done)
    assert held(world) == [HOOK, TASKS] and world.read(TASKS) == "mine\n"


def test_odd_names_and_content_are_shown_safely_and_accepted_exactly(world):
    names = [
        ".vscode/" + name for name in ("a b", "-x", "line\nbreak", "\x1b[2J", "caf\udce9", "é", "n" * 255)
    ]
    done = world.run("sh", "-ec", r'for f; do printf "\033[2K\r\377" > "$f"; done', "-", *names).ok()
    listed, diff = (world.pinfold("held", action).out for action in ("list", "diff"))
    assert len(done.denials) == len(listed.splitlines()) - 1 == diff.count("diff --git") == len(names)
    assert not {"\x1b", "\r"} & set(done.err + listed + diff)
    for name in names:
        world.pinfold("held", "accept", "--", name)
        assert (world.repo / name).read_bytes() == b"\x1b[2K\r\xff"
    assert held(world) == []


def test_links_large_files_and_unreadable_files_are_accepted(world):
    world.sh(
        "ln -s file.txt .envrc; head -c 20M /dev/zero > .vscode/large; echo x > .mcp.json; chmod 0 .mcp.json"
    ).ok()
    diff = world.pinfold("held", "diff").out
    assert "new file mode 120000" in diff and "too large to compare" in diff and "+x\n" in diff
    world.pinfold("held", "accept", "--all")
    assert os.readlink(world.repo / ".envrc") == "file.txt"
    assert [(world.repo / name).stat().st_size for name in (".vscode/large", ".mcp.json")] == [20 << 20, 2]


def test_copies_move_with_their_project(world):
    world.sh("mkdir app; echo tool > app/.envrc").ok()
    assert world.sh("mv app web; cat web/.envrc").ok().out == "tool\n"
    assert held(world) == ["web/.envrc"] and world.read("web/.envrc") == ""


def test_a_tool_cannot_accept_its_own_copy(world, space):
    world.sh(EDIT, space=space).ok()
    world.run("pinfold", "held", "accept", "--all", space=space).refused("inside a cell")
    assert held(world) == [HOOK, TASKS] and world.read(TASKS) == "mine\n"
    world.pinfold("held", "accept", "--all")
    assert world.read(TASKS) == "tool\n"


@pytest.mark.root
def test_only_the_owner_and_the_administrator_settle_a_copy(daemon, ground, world):
    owner, other = (world.cleanup.enter_context(World(ground, ORDINARY_UID + n)) for n in (1, 2))
    for user in (owner, other):
        user.env["PINFOLD_SOCKET"] = str(daemon.socket)
    owner.pinfold("space", "create", "work")
    owner.sh("echo tool > .envrc", space="work").ok()
    theirs = f"--space={owner.uid}/work"
    other.attempt("held", "accept", "--all", theirs).refused("only the administrator")
    assert held(other, "--worktree", owner.repo) == [] and owner.read(".envrc") == ""
    world.pinfold("held", "accept", "--all", theirs)
    assert owner.read(".envrc") == "tool\n" and (owner.repo / ".envrc").stat().st_uid == owner.uid
    assert [event["actor"] for event in owner.events("held")] == [0]


def test_the_python_client(client, world):
    done = client.run(["sh", "-ec", EDIT], space="work")
    assert done.status == 0 and str(done.denials[1]).startswith(f"held protectedPath: {world.repo / TASKS}")
    assert client.list_held("work")["held"] == [
        {"path": HOOK, "change": "added", "run": done.run, "digest": digest("hook\n")},
        {"path": TASKS, "change": "modified", "run": done.run, "digest": digest("tool\n")},
    ]
    [copy] = client.diff_held("work", [".vscode"])["held"]
    assert copy["diff"].endswith("-mine\n+tool\n")
    client.run(["sh", "-c", f"echo more >> {TASKS}"], space="work")
    with pytest.raises(pinfold.PinfoldError) as refused:
        client.accept_held("work", [TASKS])
    assert refused.value.code == CONFLICT
    client.diff_held("work")
    assert [copy["path"] for copy in client.accept_held("work", [world.repo / TASKS])["held"]] == [TASKS]
    assert [copy["path"] for copy in client.drop_held("work", all=True)["held"]] == [HOOK]
    assert world.read(TASKS) == "tool\nmore\n" and client.call("held.list", worktree=world.repo) == {
        "held": []
    }


def test_the_methods_refuse_bad_input(client, world):
    world.sh(EDIT, space="work").ok()
    for params, code in [
        ({"space": "work"}, INVALID_PARAMS),
        ({"space": "work", "all": True, "paths": [TASKS]}, INVALID_PARAMS),
        ({"space": "work", "path": TASKS}, INVALID_PARAMS),
        ({"space": "work", "paths": TASKS}, INVALID_PARAMS),
        ({"space": "work", "worktree": world.repo, "all": True}, INVALID_PARAMS),
        ({"all": True}, INVALID_PARAMS),
        ({"space": "work", "paths": ["file.txt"]}, NOT_FOUND),
        ({"space": "none", "all": True}, NOT_FOUND),
        ({"worktree": world.root / "absent", "all": True}, NOT_FOUND),
    ]:
        for method in ("held.accept", "held.drop"):
            with pytest.raises(pinfold.PinfoldError) as refused:
                client.call(method, **params)
            assert refused.value.code == code, params
    assert held(world) == [HOOK, TASKS]


def test_unprotect_lifts_a_built_in_name_and_never_gits_own_files(world):
    world.policy('[files]\nunprotect = [".vscode"]')
    assert world.sh(f"echo tool > {TASKS}; mkdir a; cp -r .vscode a").clean().err == ""
    assert world.read(TASKS) == world.read(f"a/{TASKS}") == "tool\n"
    world.sh(f"echo more >> {TASKS}", flags=["--protect=.vscode"]).denied("protectedPath")
    world.sh("echo tool > .envrc").ok()
    world.policy('[files]\nunprotect = ["*"]')
    world.sh(f"echo tool | tee .mcp.json > {HOOK}; git config core.fsmonitor x").ok()
    assert held(world) == [".envrc", ".git/config", HOOK] and world.read(".mcp.json") == "tool\n"
    world.policy('[files]\nunprotect = [".git/hooks"]')
    world.run("true").refused("always protected")


PATTERNS = ["*.pem", "!public.pem", "/deploy/", "apps/*/secrets"]
CHANGES = """
import errno, os, sys
def replace(path): open("new", "w").close(); os.rename("new", path)
for change in [lambda it: open(it, "a").close(), lambda it: os.chmod(it, 0o700), replace, os.remove]:
    for path in sys.argv[1:]:
        try: change(path); print("done")
        except OSError as error: print(errno.errorcode[error.errno])"""


@pytest.mark.guarantee
@pytest.mark.parametrize("source", ["policy", "run", "space"])
def test_patterns_protect_at_any_depth(world, source):
    flags = [f"--protect={pattern}" for pattern in PATTERNS]
    protected = [
        "key.pem",
        "a/b/c/d/key.pem",
        "node_modules/x/key.pem",
        "deploy/a/run",
        "apps/web/secrets/token",
    ]
    others = ["a/public.pem", "a/deploy/run", "apps/web/x/secrets", "key.pem.txt"]
    for path in protected + others:
        world.write(path, "mine")
    if source == "policy":
        world.policy(f"[files]\nprotect = {PATTERNS}")
    elif source == "space":
        world.pinfold("space", "create", "work", *flags)
    go = {"policy": {}, "run": {"flags": flags}, "space": {"space": "work"}}[source]
    done = world.run("python3", "-c", CHANGES, *protected, "a/b/new.pem", **go)
    assert done.rules == {"protectedPath"} and "done" not in done.out
    assert set(done.out.split()) - {"ENOENT"} == {"EROFS"}
    assert {world.read(path) for path in protected} == {"mine"} and not (world.repo / "a/b/new.pem").exists()
    assert world.run("python3", "-c", CHANGES, *others, **go).clean().out == "done\n" * 16
    assert held(world) == []


@pytest.mark.parametrize(
    "move",
    [
        "mv apps/web web",
        "mv spare apps/new",
        "ln -s ../spare apps/new",
        "ln apps/web/secrets link",
        "rm -r apps",
    ],
)
def test_a_pattern_holds_when_folders_move(world, move):
    world.write("apps/web/secrets", "mine")
    world.write("spare/secrets", "other")
    world.sh(move, flags=["--protect=apps/*/secrets"]).denied("protectedPath")
    assert world.host("cat apps/*/secrets") == "mine"
    world.sh(move).clean()


def test_a_bad_pattern_refuses_the_run(world):
    for pattern in ["../x", "~/x", "/", "a\\b"]:
        done = world.attempt("run", f"--protect={pattern}", "--", "touch", "ran")
        assert done.code != 0 and "--protect" in done.err
    assert not (world.repo / "ran").exists()
    world.run("touch", "ran", flags=["--protect=app/[id]/*"]).clean()


def test_an_empty_path_does_not_stand_for_every_copy(client, world):
    world.sh(EDIT, space="work").ok()
    with pytest.raises(pinfold.PinfoldError):
        client.accept_held("work", [""])
    assert held(world) == [HOOK, TASKS]


def test_a_list_of_patterns_is_bounded(world):
    patterns = [f"--protect=name{number}" for number in range(1025)]
    world.run("true", flags=patterns[1:]).clean()
    world.run("true", flags=patterns).refused("1024")


def test_an_unreadable_config_refuses_a_writing_run(ground):
    with World(ground, ORDINARY_UID if os.getuid() == 0 else os.getuid()) as world:
        world.run("true").clean()
        world.host("chmod 0 .git/config")
        world.run("true").refused("cannot look at")
        world.run("true", mode="plan").clean()
