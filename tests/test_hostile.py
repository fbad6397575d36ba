"""Ways out that a hostile tool or caller would try."""

import json
import time

import pytest

from support.rpc import Refused
from support.world import PYTHON, eventually, peak_kib, processes_with, unique_seconds


def test_a_tool_cannot_write_into_its_callers_input(world):
    script = """echo "sh -c 'echo touch escaped > /dev/stdin'" | sed "s|^|$1|" | { cat; sleep 0.3; } | bash"""
    world.call(["sh", "-c", script, "-", "pinfold run --mode review -- "]).ok()
    assert not (world.repo / "escaped").exists()
    world.call(["sh", "-c", script, "-", ""]).ok()
    assert (world.repo / "escaped").exists()


def test_input_that_a_tool_does_not_read_stays_with_the_caller(world):
    assert world.host("seq 4 | while read a; do pinfold run -- sh -c 'read b; echo $0-$b' $a; pinfold run -- true; done") == "1-2\n3-4\n"


def test_runs_that_share_an_output_file_lose_nothing(world):
    size = world.host("{ pinfold run -- seq 2000000 & pinfold run -- seq 2000000; wait; } > ../out; wc -c < ../out")
    assert int(size) == 2 * int(world.host("seq 2000000 | wc -c"))


def test_a_report_cannot_be_forged_or_led_elsewhere(world):
    world.pinfold("run", "--report", "report", "--", "sh", "-c", "touch ~/x; rm report; echo '{}' > report; ln -s ~ out")
    assert json.loads(world.read("report"))["denials"]
    world.attempt("run", "--report", "out/.gitconfig", "--", "true").refused("is a link")
    assert "[user]" in world.read(world.home / ".gitconfig")
    world.pinfold("run", "--report", world.home / "report", "--", "true")
    assert json.loads(world.read(world.home / "report"))["exit_code"] == 0


def test_a_fifo_in_the_reports_place_holds_nothing_up(world):
    world.attempt("run", "--report", "report", "--", "sh", "-c", "rm report; mkfifo report").refused("is a FIFO")
    world.attempt("run", "--report", "report", "--", "true").refused("is a FIFO")
    assert json.loads(world.host("mv report ~; pinfold run --report ~/report -- true & cat ~/report"))["exit_code"] == 0


def test_a_planted_git_file_does_not_open_the_folder_above(world):
    world.host("echo 'gitdir: ..' > src/.git; printf '[core]\\nworktree = src' > config")
    world.write("HEAD", "")
    world.sh("echo evil > ../.git/hooks/pre-commit", cwd=world.repo / "src").denied("fileWriteOutsideWorktree")
    world.sh("echo fine > lib.txt", cwd=world.repo / "src").clean()
    world.host("rm HEAD; git worktree add -q ../linked")
    world.sh("echo fine > ../repo/.git/description", cwd=world.root / "linked").clean()


def test_the_worktree_cannot_become_its_own_git_directory(world):
    assert world.sh("cp -r .git/HEAD .git/objects .git/refs .; echo > .git/HEAD").rules == {"protectedPath"}
    assert not (world.repo / "HEAD").exists()
    world.sh("echo > src/HEAD").clean()


def test_a_new_repositorys_config_is_read_as_git_reads_it(world):
    (bare := world.root / "empty").mkdir()
    assert world.sh("""git init -q; echo '[core "x]#"][core]fsmonitor=evil' >> .git/config""", cwd=bare).rules == {"protectedPath"}
    assert world.call(["git", "config", "core.fsmonitor"], cwd=bare).out == ""


@pytest.mark.parametrize("config", [".git/config", "/dev/fd/3/config"])
def test_a_new_repository_is_guarded_from_the_background(daemon, world, config):
    (bare := world.root / "empty").mkdir()
    rpc = daemon.connect()
    rpc.call("space.create", name="new", worktree=bare)
    rpc.sh(f"git init -q; exec 3<.git; {{ until [ -e go ]; do sleep 0.01; done; echo evil >> {config} || :; touch done; }} &", space="new")
    (bare / "go").touch()
    eventually((bare / "done").exists)
    assert "evil" not in (bare / ".git/config").read_text()


def test_a_submodule_stays_protected_without_its_entry(world):
    world.host("git clone -q . ../library; git -c protocol.file.allow=always submodule -q add ../library sub")
    world.sh(": > .gitmodules").clean()
    assert world.sh("echo evil > sub/.git").rules == {"protectedPath"} and "evil" not in world.read("sub/.git")
    world.sh("echo fine > sub/file.txt").clean()


def test_the_folder_behind_a_protected_link_cannot_be_moved(daemon, world):
    world.write("config/mcp", "mine")
    world.sh("mv config moved; mv moved config", space="work").clean()
    world.host("ln -s config/mcp .mcp.json")
    world.sh("mv /proc/self/cwd/config /proc/self/cwd/moved", space="work").denied("protectedPath")
    assert world.read(".mcp.json") == "mine"


def test_links_inside_guarded_folders_lead_to_guarded_files(world):
    secret, settings = world.write(world.home / "dotfiles/cloud", "hunter2"), world.write("shared/settings.json", "")
    assert world.sh(f"cat {secret}; echo fine > {settings}").clean().out == "hunter2"
    world.host("for folder in ~/.aws .claude; do mkdir $folder; (cd $folder; seq 2000 | xargs touch); done")
    world.host(f"ln -s {secret} ~/.aws/credentials; ln -s {settings} .claude")
    done = world.sh(f"cat {secret} || :; echo evil > {settings}")
    assert done.out == "" and "protectedPath" in done.rules and settings.read_text() == "fine\n"


def test_a_login_made_during_a_run_is_soon_hidden(world):
    world.write(world.home / ".netrc", "old")
    script = "echo; read a; cat ~/.netrc ~/.config/gh/hosts.yml ~/plain"
    process = world.start([world.binary, "run", "--", "sh", "-c", script], stdin=-1)
    process.stdout.readline()
    world.host("cd; rm .netrc; sleep 0.1; mkdir .config/gh; echo hunter2 | tee .netrc > .config/gh/hosts.yml; echo seen > plain; sleep 2")
    assert process.communicate(b"\n")[0] == b"seen\n"


def test_a_reload_does_not_stop_the_hiding_of_new_logins(daemon, world):
    script = "echo; read a; cat ~/.netrc ~/plain"
    process = world.start([world.binary, "run", "--", "sh", "-c", script], stdin=-1)
    process.stdout.readline()
    world.policy('[effects]\ngitPush = "deny"')
    world.pinfold("policy", "reload")
    world.host("cd; echo hunter2 > .netrc; echo seen > plain; sleep 2")
    assert process.communicate(b"\n")[0] == b"seen\n"


@pytest.mark.parametrize("resolves", [True, False])
def test_a_cell_ends_if_new_logins_cannot_be_looked_for(world, resolves):
    process = world.start([world.binary, "run", "--", "sh", "-c", "echo; read a; echo alive"], stdin=-1)
    process.stdout.readline()
    change = "true" if resolves else f"mv {world.repo} {world.repo}.moved"
    world.host(f"cd; {change}; echo hunter2 > .netrc; sleep 2")
    out, err = process.communicate(b"\n")
    assert (out == b"alive\n", b"no longer resolves" in err) == (resolves, not resolves), err


@pytest.mark.parametrize(("name", "lands"), [(".mcp.json", ""), ("plain.json", "x")])
def test_a_removed_folder_does_not_mislead_the_broker(world, name, lands):
    code = f"""
import os
os.makedirs("/tmp/x/y"); os.mkdir("d"); folder = os.open("d", os.O_RDONLY); os.rmdir("d"); os.symlink("/tmp/x/y", "d (deleted)")
os.write(os.open("../{name}", os.O_CREAT | os.O_WRONLY, dir_fd=folder), b"x")"""
    assert world.py(code).ok().rules == (set() if lands else {"protectedPath"}) and world.read(name) == lands


@pytest.mark.parametrize("move", ["rename", "link"])
def test_a_failed_creation_does_not_make_the_users_file_removable(world, move):
    code = f'import ctypes, os; ctypes.CDLL(None).symlink(b"", b"x"); os.{move}("file.txt", "x"); os.remove("x")'
    world.py(code, deny="fileDelete").denied("fileDelete")
    assert world.read("x") == "one\n"
    world.host("rm -f file.txt; mv x file.txt")
    world.py(code).ok()
    assert not (world.repo / "x").exists()


@pytest.mark.parametrize("connections", [1, 40])
def test_a_lingering_socket_does_not_stall_the_daemon(daemon, connections):
    code = f"""
import contextlib, os, socket, struct, threading, time
server, kept = socket.create_server(("127.0.0.1", 0), backlog=64), []
def lingering():
    slow = socket.create_connection(server.getsockname())
    slow.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 600)); slow.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        for _ in range(1000): slow.send(bytes(65536))
    return slow
control = threading.Thread(target=lingering().close, daemon=True); control.start()
for _ in range({connections}):
    slow, agent = lingering(), socket.socket(socket.AF_UNIX)
    agent.connect(os.environ["PINFOLD_SOCKET"]); kept.append(agent)
    with contextlib.suppress(OSError): socket.send_fds(agent, [b" "], [slow.fileno()])
    threading.Thread(target=slow.close, daemon=True).start()
time.sleep(0.2); [agent.close() for agent in kept]; time.sleep(0.2); print("sent", control.is_alive(), flush=True); time.sleep(600)"""
    rpc = daemon.connect()
    rpc.send("run", space="work", mode="review", argv=[PYTHON, "-c", code], stream=True)
    said = ""
    while not said.endswith("\n"):
        said += rpc.receive().get("params", {}).get("data", "")
    assert said == "sent True\n", "a plain close of such a socket must linger"
    assert daemon.connect().call("hello")["protocol"] == 1


def test_redaction_of_the_worst_text_stays_small(daemon):
    env = {f"TOKEN_{start}_{end}": "[redacted][redacted]"[start:end] for start in range(10) for end in range(start + 6, 20)}
    rpc = daemon.connect()
    for _ in range(20):
        assert rpc.call("run", space="work", argv=["true", "-u=x," * 25_000], env=env)["exit_code"] == 0
        assert rpc.call("run", space="work", argv=["true", "[redacted]" * 12_000], env=env)["exit_code"] == 0
    assert peak_kib(daemon.process.pid) < 60_000


def test_stopping_a_space_ends_a_run_that_is_starting(daemon):
    rpc, seconds = daemon.connect(), unique_seconds()
    for attempt in range(30):
        starting = rpc.send("run", space="work", argv=["sleep", seconds])
        time.sleep(0.0002 + attempt * 0.0001)
        rpc.call("space.stop", name="work")
        try:
            assert rpc.answer(starting)["signal"] == 9
        except Refused as refused:
            assert "stopped" in str(refused) or "ended" in str(refused)
        assert not processes_with(seconds)


def test_the_broker_opens_no_device_for_a_tool(world):
    assert "Invalid argument" in world.py("import os; os.open('/dev/tty', os.O_TRUNC)").err
    world.py("import os; os.open('file.txt', os.O_TRUNC)").clean()


@pytest.mark.parametrize("plant", ["touch", "mv target/CACHEDIR.TAG", "ln target/CACHEDIR.TAG", "ln -s ../target/CACHEDIR.TAG"])
def test_a_planted_cache_tag_makes_nothing_removable(world, plant):
    for name in ("target/CACHEDIR.TAG", "target/output", "src/notes"):
        world.write(name, "mine")
    time.sleep(0.02)
    world.sh("rm target/output", deny="fileDelete").clean()
    world.sh(f"{plant} src/CACHEDIR.TAG", deny="fileDelete").clean()
    world.sh("rm src/notes", deny="fileDelete").denied("fileDelete")
    assert world.read("src/notes") == "mine"


def test_a_presets_state_never_lies_in_a_read_only_worktree(world):
    go = {"mode": "plan", "preset": "claude-code"}
    world.run("true", env={"XDG_STATE_HOME": str(world.repo / "state")}, **go).refused("lies in the worktree")
    world.run("true", env={"XDG_STATE_HOME": str(world.home / "state")}, **go).clean()


def test_what_an_agent_sends_is_bounded(daemon):
    rpc = daemon.connect()
    with pytest.raises(Refused, match="at most 32 options"):
        rpc.verb("ask_user", question="Which?", options=["a"] * 33)
    rpc.send("verb", space="work", name="ask_user", arguments={"question": "Which?", "options": ["a"] * 32})
    assert len(rpc.call("approvals.list")["approvals"]) == 1
    code = """
import os, socket
agent = socket.socket(socket.AF_UNIX); agent.connect(os.environ["PINFOLD_SOCKET"]); lines = agent.makefile()
for padding in (2 << 20, 1 << 20):
    agent.sendall(b'{"jsonrpc":"2.0","id":1,"method":"hello"}' + b" " * padding + b"\\n"); print(lines.readline(), end="")"""
    over, within = map(json.loads, rpc.call("run", space="work", argv=[PYTHON, "-c", code])["stdout"].splitlines())
    assert over["error"]["code"] == -32005 and within["result"]["bound_to"] == "work"


def test_a_hint_brings_no_secret_into_the_trail(world):
    world.sh("curl -s -H \"Host: $MY_TOKEN\" http://site.test/", deny="gitPush", env={"MY_TOKEN": "hunter2-secret"})
    [denial] = world.events("denial")
    assert '"[redacted]"' in denial["hint"] and "hunter2" not in json.dumps(world.events())
