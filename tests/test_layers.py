"""Each lock holds without the other, and a lock that cannot be set stops the run."""

import pytest

from support.world import PYTHON

pytestmark = pytest.mark.needs("strace")


def tampered(world, *injections):
    """Under strace, named system calls are skipped and given a result."""
    calls = ",".join(injection.split(":")[0] for injection in injections)
    return ["strace", "-fqq", "-o/dev/null", f"-etrace={calls}", *(f"-einject={it}" for it in injections), world.binary]


NO_MOUNTS, NO_LANDLOCK = "mount_setattr:retval=0", "landlock_restrict_self:retval=0"


def change(world, missing, code):
    return world.call([*tampered(world, *missing), "run", "--mode=plan", "--", PYTHON, "-c", f"import os; {code}"])


@pytest.mark.parametrize(
    ("missing", "error"),
    [([NO_LANDLOCK], "Read-only file system"), ([NO_MOUNTS], "Permission denied"), ([NO_MOUNTS, NO_LANDLOCK], None)],
)
def test_either_layer_alone_keeps_the_worktree(world, missing, error):
    done = change(world, missing, "open('file.txt', 'a').write('two')")
    assert world.read("file.txt") == ("one\n" if error else "one\ntwo")
    assert (error or "") in done.err


@pytest.mark.parametrize("code", ["os.truncate('file.txt', 0)", "os.open('file.txt', os.O_TRUNC)", "os.open('file.txt', os.O_TRUNC | 3)"])
def test_truncating_has_a_second_lock_too(world, code):
    assert "worktreeReadOnly" in change(world, [NO_MOUNTS], code).err and world.read("file.txt") == "one\n"
    world.py(f"import os; {code}; os.umask(0o27); os.open('new', os.O_CREAT | os.O_TRUNC, 0o666)").clean()
    assert world.read("file.txt") == "" and (world.repo / "new").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("landlock_create_ruleset", "Landlock ABI 0 is too old"),
        ("landlock_restrict_self", "Landlock"),
        ("seccomp", "seccomp"),
        ("unshare", "namespace"),
        ("mount_setattr", "cannot build the cell"),
        ("move_mount", "cannot build the cell"),
    ],
)
def test_a_missing_mechanism_stops_the_run(world, call, words):
    assert world.call([*tampered(world, f"{call}:error=ENOSYS"), "run", "--", "echo", "ran"]).refused(words).out == ""


def test_a_proof_fails_when_a_layer_is_really_missing(world):
    done = world.call([*tampered(world, NO_MOUNTS), "posture", "--mode=plan", "--prove"])
    assert done.code == 1 and "GOT THROUGH" in done.out and "does NOT hold" in done.out


@pytest.mark.parametrize(
    ("injection", "check", "fix"),
    [
        ("landlock_create_ruleset:error=ENOSYS", "landlock", "5.19"),
        ("seccomp:error=EBUSY", "seccomp", "Another seccomp listener"),
        ("unshare:error=EPERM", "namespaces", "container"),
        ("fsmount:error=EPERM", "proc", "unconfined"),
    ],
)
def test_doctor_gives_the_fix_for_each_lack(world, injection, check, fix):
    assert "fail" not in [found["status"] for found in world.pinfold("doctor", "--json").json()]
    done = world.call([*tampered(world, injection), "doctor", "--json"])
    [found] = [found for found in done.json() if found["name"] == check]
    assert done.code == 1 and found["status"] == "fail" and fix in found["fix"]
