"""What holds in every mode: identity, mounts, hidden paths, descriptors and system calls."""

import os
import platform
import shutil
import tempfile
from pathlib import Path

import pytest

from support.servers import UnixService
from support.world import PYTHON, World, processes_with, unique_seconds

pytestmark = pytest.mark.guarantee

CHANGES = [
    "echo more >> {}",
    ": > {}",
    "truncate -s 0 {}",
    "chmod 600 {}",
    "touch -d 2001-01-01 {}",
    f"{PYTHON} -c 'import os; os.setxattr(\"{{}}\", \"user.a\", b\"b\")'",
    "mv {0} {0}.moved",
    "rm {}",
]


def state_of(path):
    stat = path.stat()
    return path.read_text(), stat.st_mode, stat.st_mtime_ns, os.listxattr(path)


@pytest.mark.parametrize("mode", ["review", "plan", "orchestrate"])
def test_read_only_modes_change_nothing(world, mode):
    before = state_of(world.repo / "file.txt")
    for change in CHANGES:
        world.sh(change.format("file.txt"), mode=mode, preset="shell").denied("worktreeReadOnly")
    assert state_of(world.repo / "file.txt") == before


def test_chat_changes_the_worktree_and_not_the_host(world):
    outside = world.write(world.home / "notes", "mine\n")
    before = state_of(outside)
    for change in CHANGES:
        world.sh(change.format(outside)).denied("fileWriteOutsideWorktree")
        world.write("file.txt", "one\n")
        world.sh(change.format("file.txt")).clean()
    assert state_of(outside) == before


def test_the_tool_is_the_caller_without_capabilities(world):
    status = dict(line.split(":\t") for line in world.run("cat", "/proc/self/status").out.splitlines() if ":\t" in line)
    assert set(status["Uid"].split()) == {str(world.uid)}
    assert {int(status[name], 16) for name in ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"]} == {0}
    assert status["NoNewPrivs"] == "1"


def test_only_the_standard_streams_enter(world):
    with open(world.repo / "file.txt") as extra:
        assert world.run("ls", "/proc/self/fd", pass_fds=[extra.fileno()]).out.split() == ["0", "1", "2", "3"]


def test_a_host_file_as_a_stream_brings_no_way_to_change_it(world):
    target = world.write(world.home / "notes", "mine\n", 0o644)
    attempt = f"{PYTHON} -c 'import os; os.fchmod(0, 0o600)' < {target}"
    world.host(f"pinfold run -- {attempt}")
    assert target.stat().st_mode & 0o777 == 0o644
    world.host(attempt)
    assert target.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("mode", ["chat", "plan"])
def test_scratch_is_private_and_writable(world, mode):
    name = f"pinfold-{unique_seconds()}"
    with tempfile.NamedTemporaryFile(dir="/tmp") as hosts:
        script = f"test ! -e {hosts.name}; mktemp; cat <<E\nhere\nE\nfor d in /tmp /var/tmp /run /dev/shm; do echo > $d/{name}; done"
        assert "here" in world.run("bash", "-ec", script, mode=mode, preset="shell").clean().out
    assert not any(Path(folder, name).exists() for folder in ["/tmp", "/var/tmp", "/run", "/dev/shm"])


def test_host_processes_are_out_of_sight(world):
    seconds = unique_seconds()
    other = world.start(["sleep", seconds])
    assert seconds not in world.sh("cat /proc/[0-9]*/cmdline").out
    assert world.run("kill", str(other.pid)).code != 0 and processes_with(seconds) == [other.pid]


def test_a_worktree_under_tmp_works(world):
    folder = Path(world.cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
    world.hand_over(folder)
    world.run("touch", "x", mode="plan", cwd=folder).denied("worktreeReadOnly")
    world.run("touch", "x", cwd=folder).clean()
    assert os.listdir(folder) == ["x"]


@pytest.mark.parametrize("store", [".ssh/id_ed25519", ".aws/credentials", ".netrc", ".config/gh/hosts.yml", ".gnupg/key"])
def test_credentials_are_hidden_unless_exposed(world, store):
    secret = world.write(world.home / store, "hunter2")
    assert "hunter2" not in world.run("cat", secret).out
    world.policy(f'[files]\nexpose = ["~/{store}"]')
    assert world.run("cat", secret).clean().out == "hunter2"


def test_a_linked_dotfile_is_hidden_at_its_target(world):
    target = world.write(world.home / "dot files/nétrc", "hunter2")
    assert world.run("cat", target).out == "hunter2"
    (world.home / ".netrc").symlink_to(target)
    assert "hunter2" not in world.run("cat", target, world.home / ".netrc").out


def test_a_write_into_a_hidden_folder_fails_visibly(world):
    world.write("private/notes", "mine")
    world.sh("echo > private/new").clean()
    world.policy(f'[files]\nhide = ["{world.repo}/private"]')
    world.sh("echo > private/newer").denied("hiddenPath")
    assert world.sh("ls private").out == ""


def test_pinfolds_state_and_socket_cannot_be_exposed(world):
    world.policy(f'[files]\nexpose = ["{world.state}", "{world.root}/pinfold.sock"]')
    daemon = world.serve()
    assert world.sh(f"ls {world.state}").out == "" and (world.state / "pinfold.db").exists()
    assert world.sh(f"PINFOLD_SOCKET={daemon.socket} pinfold space create evil").code != 0
    assert world.pinfold("space", "list", "--json").json() == []


def test_system_password_files_are_hidden(world):
    assert "root:" not in world.run("cat", "/etc/shadow").out
    assert "root:" in world.run("cat", "/etc/passwd").out


CONNECT = "import socket; s = socket.socket(socket.AF_UNIX); s.connect({!r}); print(s.recv(20))"


@pytest.mark.parametrize("mode", ["chat", "plan"])
@pytest.mark.parametrize("place", ["home", "repo"])
def test_a_host_socket_gets_no_connection(world, mode, place):
    path = getattr(world, place) / "service.sock"
    service = world.mock(UnixService(path))
    world.py(CONNECT.format(str(path)), mode=mode).denied("hiddenPath")
    assert service.connections == 0
    world.policy(f'[files]\nexpose = ["{path}"]')
    assert "greetings" in world.py(CONNECT.format(str(path)), mode=mode).clean().out


def test_an_abstract_host_socket_gets_no_connection(world):
    name = f"\0pinfold-{unique_seconds()}"
    service = world.mock(UnixService(name))
    world.py(CONNECT.format(name)).denied("hiddenPath")
    assert service.connections == 0
    assert "greetings" in world.call([PYTHON, "-c", CONNECT.format(name)]).out


def test_a_datagram_cannot_reach_a_host_socket(world):
    import socket

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as service:
        service.bind(str(world.home / "log.sock"))
        send = f"import socket, sys; socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(sys.argv[1].encode(), '{world.home}/log.sock')"
        assert world.run(PYTHON, "-c", send, "inside").code == 1
        world.call([PYTHON, "-c", send, "outside"]).ok()
        assert service.recv(20) == b"outside"


@pytest.mark.parametrize("deny", [None, "networkEgress"])
def test_the_cells_own_sockets_work(world, deny):
    code = f"""
import socket
for name in ["/tmp/own.sock", "own.sock", "\\0own-{unique_seconds()}", ("127.0.0.1", 0)]:
    family = socket.AF_UNIX if isinstance(name, str) else socket.AF_INET
    server, client = socket.socket(family), socket.socket(family)
    server.bind(name); server.listen(); client.connect(server.getsockname())
    server.accept()[0].send(b"x"); print(client.recv(1).decode(), end="")"""
    assert world.py(code, deny=deny).clean().out == "xxxx"


# Arguments that make each call fail harmlessly where it is allowed, and not with EPERM.
CALLS = {
    "mount": (165, 40, (0, 0, 0, 0, 0)),
    "setns": (308, 268, (-1, 0)),
    "unshare": (272, 97, (1,)),
    "io_uring_setup": (425, 425, (0, 0)),
    "bpf": (321, 280, (-1, 0, 0)),
    "keyctl": (250, 219, (-1,)),
    "TIOCSTI": (16, 29, (-1, 0x5412, 0)),
    "seccomp": (317, 277, (1, 8, 0)),
    "socket": (41, 198, (200, 1, 0)),
}


def test_dangerous_system_calls_are_refused_and_named(world):
    calls = [(numbers[platform.machine() == "aarch64"], *args) for *numbers, args in CALLS.values()]
    code = f"""
import ctypes
libc = ctypes.CDLL(None, use_errno=True)
for call in {calls}:
    libc.syscall(*map(ctypes.c_long, call)); print(ctypes.get_errno())"""
    done = world.py(code)
    assert done.out.split() == ["1"] * len(CALLS)
    assert {denial["operation"] for denial in done.denials if denial["rule"] == "systemCall"} == set(CALLS)
    assert "1" not in world.call([PYTHON, "-c", code]).ok().out.split()


def test_a_user_namespace_is_refused(world):
    world.run("unshare", "--user", "true").denied("systemCall")
    world.host("unshare --user true")


def test_a_foreign_abi_is_refused(world):
    assert world.py("import ctypes; ctypes.CDLL(None).syscall(0x40000000 + 39)").denials[0]["operation"] == "foreign ABI"


def test_a_tool_cannot_touch_process_one(world):
    world.serve()
    world.pinfold("space", "create", "work")
    before = world.sh("ulimit -n; nice", space="work").out
    world.sh("kill -9 1 || :; kill -STOP 1 || :; prlimit -p 1 -n16 || :; renice 10 -p 1 || :; ! cat /proc/1/environ; touch /tmp/kept", space="work").ok()
    assert world.sh("test -e /tmp/kept; ulimit -n; nice", space="work").out == before


def test_the_pinfold_binary_cannot_be_changed_from_a_cell(ground, host, world):
    with World(ground, world.uid, world.abi) as own:
        own.binary = shutil.copy(world.binary, own.root / "pinfold")
        own.sh("chmod 700 /proc/1/exe")
        assert os.stat(own.binary).st_mode & 0o777 == 0o755


def test_git_auth_reaches_the_ssh_agent_and_not_the_keys(world):
    folder = Path(world.cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
    agent, env = world.mock(UnixService(folder / "agent")), {"SSH_AUTH_SOCK": str(folder / "agent")}
    world.hand_over(folder)
    world.write(world.home / ".ssh/id_ed25519", "hunter2")
    world.write(world.home / ".ssh/known_hosts", "forge")
    world.py(CONNECT.format(env["SSH_AUTH_SOCK"]), env=env).denied("hiddenPath")
    assert agent.connections == 0
    assert "greetings" in world.py(CONNECT.format(env["SSH_AUTH_SOCK"]), env=env, preset="git-auth").clean().out
    assert world.sh("cat ~/.ssh/*", preset="git-auth").out == "forge"
