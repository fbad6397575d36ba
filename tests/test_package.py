"""The Debian package under a real systemd, and the guarantees on Debian's own kernel."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.world import BINARY, SOURCE, TOOLS, eventually, unavailable

pytestmark = [pytest.mark.root, pytest.mark.xdist_group("package")]


@pytest.fixture(scope="module")
def debian():
    """Makes copies of the system that tests/fetch prepared."""
    if not (TOOLS / "debian").exists():
        unavailable("there is no Debian system; run tests/fetch as root")
    with tempfile.TemporaryDirectory(dir=TOOLS) as folder:
        yield lambda name: subprocess.run(["cp", "-a", TOOLS / "debian", f"{folder}/{name}"], check=True) and Path(folder, name)


class Container:
    def __init__(self, init):
        self.init = init

    def attempt(self, script, user="root"):
        enter = ["nsenter", "--target", self.init, "--mount", "--uts", "--ipc", "--net", "--pid", "--cgroup"]
        return subprocess.run([*enter, "runuser", "--login", user, "-c", f"set -e; {script}"], capture_output=True, text=True, timeout=120)

    def sh(self, script, user="root"):
        done = self.attempt(script, user)
        assert done.returncode == 0, done.stderr + self.attempt("journalctl -u pinfold -n 20").stdout
        return done.stdout

    def show(self, name):
        return self.sh(f"systemctl show --value -p {name} pinfold").strip()


@pytest.fixture(scope="module")
def container(debian):
    root = debian("container")
    shutil.copy(subprocess.check_output([SOURCE / "packaging/build-deb"], text=True).split()[-1], root / "pinfold.deb")
    calls = "landlock_create_ruleset landlock_add_rule landlock_restrict_self seccomp"
    nspawn = f"systemd-nspawn -qbD {root} --register=no --keep-unit --private-network --console=passive --system-call-filter='{calls}'"
    # Its own /run keeps the container's bookkeeping off the host.
    with subprocess.Popen(["unshare", "--mount", "sh", "-c", f"mount -t tmpfs none /run && exec {nspawn}"], stdin=subprocess.DEVNULL) as booted:
        try:
            children = Path(f"/proc/{booted.pid}/task/{booted.pid}/children")
            is_init = lambda pid: Path(f"/proc/{pid}/root/run/systemd/private").exists()  # noqa: E731
            container = Container(eventually(lambda: next(filter(is_init, children.read_text().split()), None)))
            container.attempt("systemctl is-system-running --wait")
            container.sh("dpkg -i /pinfold.deb; for user in first second; do useradd -m $user; chmod 700 /home/$user; done")
            for user in ["first", "second"]:
                container.sh("git init -q project", user)
            yield container
        finally:
            booted.terminate()


def test_the_socket_starts_the_daemon_for_two_users(container):
    container.sh("systemctl stop pinfold.service")
    for user in ["first", "second"]:
        script = "cd project; pinfold space create work >/dev/null; pinfold run --space work --deny gitPush,fileDelete -- sh -c 'touch new; rm new; id -un'"
        assert container.sh(script, user) == f"{user}\n"
        container.sh("cd project; pinfold posture --mode plan --prove; pinfold doctor", user)
    assert container.show("ActiveState") == "active" and container.show("WatchdogTimestamp")
    assert "Permission denied" in container.attempt("cd project; pinfold run -- ls /home/first", "second").stderr
    assert "first" not in container.sh("pinfold space list; pinfold audit list --kind space", "second")
    assert "first" in container.sh("usermod -aG pinfold-audit second") + container.sh("pinfold audit list --kind space", "second")


def test_the_daemon_holds_only_its_capabilities_and_logs_fields(container):
    container.sh("systemctl restart pinfold")
    held = container.sh(f"grep CapPrm /proc/{container.show('MainPID')}/status").split()[1]
    assert int(held, 16).bit_count() == 12
    assert container.sh(f"head -c 18 /proc/{container.show('MainPID')}/exe | tail -c 2") == "\3\0", "it is not position-independent"
    entries = map(json.loads, container.sh("journalctl --sync; journalctl -u pinfold -o json").splitlines())
    assert any(entry["MESSAGE"] == "ready" and int(entry["PINFOLD_LANDLOCK_ABI"]) >= 2 for entry in entries)


def test_a_reload_keeps_the_old_policy_if_the_new_one_is_bad(container):
    spawn = "cd project; pinfold run -- sh -c 'true | true'"
    container.sh("cd /etc/pinfold; cp policy.toml kept; printf '[effects]\\nprocessSpawn = \"deny\"\\n' >> policy.toml; systemctl reload-or-restart pinfold")
    assert container.attempt("echo broken >> /etc/pinfold/policy.toml; systemctl reload pinfold").returncode != 0
    assert "The policy denies processSpawn" in container.attempt(spawn, "first").stderr
    container.sh("cd /etc/pinfold; mv kept policy.toml; systemctl reload pinfold")
    container.sh(spawn, "first")


def test_an_installed_daemon_is_never_bypassed(container):
    container.sh("systemctl stop pinfold.socket; rm /run/pinfold/pinfold.sock")
    assert "cannot reach the daemon" in container.attempt("cd project; pinfold run -- true", "first").stderr
    container.sh("systemctl start pinfold.socket")


def test_the_package_brings_its_manual_and_leaves_the_trail(container):
    files = container.sh("dpkg -L pinfold")
    for name in ["man1/pinfold-run.1", "completions/pinfold", "_pinfold", "pinfold.fish", "pinfold/apparmor", "doc/pinfold/docs/policy.md"]:
        assert name in files
    container.sh("pinfold space list; dpkg -r pinfold; test -e /var/lib/pinfold/pinfold.db; dpkg -i /pinfold.deb; pinfold audit verify")
    assert "daemon" in container.sh("pinfold doctor", "first")


ON_OLD_KERNEL = ["test_confinement.py", "test_classes.py", "test_protected.py", "test_limits.py", "test_gateway.py::test_push_is_stopped_while_clone_and_fetch_work"]


@pytest.mark.needs("qemu-system-x86_64", "mke2fs")
def test_guarantees_hold_on_linux_6_1_with_cgroups_2(debian):
    root = debian("machine")
    shutil.copytree(SOURCE / "tests", root / "src/tests")
    shutil.copy(SOURCE / "pyproject.toml", root / "src")
    shutil.copy(BINARY, root / "src/pinfold")
    (root / "src/init").write_text(f"""#!/bin/sh
        mkdir -p /dev/shm; ip link set lo up; modprobe -a overlay unix_diag
        mount -t cgroup2 none /sys/fs/cgroup
        echo +cpu +memory +pids > /sys/fs/cgroup/cgroup.subtree_control
        echo "kernel $(uname -r)"; cd /src/tests
        CI=true PINFOLD_BINARY=/src/pinfold pytest-3 -q --tb=short --own-abi -k 'not user-abi or postures or socket' {" ".join(ON_OLD_KERNEL)}
        echo "status $?"; echo o > /proc/sysrq-trigger; sleep 60""")
    (root / "src/init").chmod(0o755)
    disk = root.with_suffix(".img")
    subprocess.run(["mke2fs", "-qt", "ext4", "-d", root, disk, "2G"], check=True, capture_output=True)
    [kernel], [initrd] = root.glob("boot/vmlinuz-*"), root.glob("boot/initrd.img-*")
    machine = ["qemu-system-x86_64", "-accel", "tcg", "-m", "1G", "-nographic", "-nic", "none", "-no-reboot", "-drive", f"file={disk},format=raw,if=virtio"]
    boot = ["-kernel", kernel, "-initrd", initrd, "-append", "root=/dev/vda rw quiet console=ttyS0 panic=-1 mitigations=off init=/src/init"]
    shown = subprocess.run(machine + boot, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=1800).stdout
    assert "kernel 6.1." in shown and " passed" in shown and "status 0" in shown, shown
