"""The broker makes a tool's file calls. Each must behave as the kernel's own does outside."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest

from support.world import PYTHON, SOURCE, eventually

SEEDS = int(os.environ.get("PINFOLD_TEST_SEEDS", 2))


def outside(world, *argv, **more):
    """As in a cell, even root has no capabilities."""
    return world.call([*["setpriv", "--bounding-set=-all", "--inh-caps=-all"] * (world.uid == 0), *argv], **more)


def both_ways(world, code, **more):
    """The output of Python code in a cell, which must be the same as outside."""
    world.host("mkdir inside outside")
    expected = outside(world, PYTHON, "-c", code, cwd=world.repo / "outside").ok().out
    assert world.py(code, cwd=world.repo / "inside", **more).clean().out == expected
    return expected


def compare_sequences(world, top, seed, kind, **more):
    program = shutil.copy(SOURCE / "tests/support/file_calls.py", world.home)
    expected = outside(world, PYTHON, program, top / f"outside{seed}", str(seed), "1500", kind).ok().out.splitlines()
    done = world.run(PYTHON, program, top / f"in-cell{seed}", str(seed), "1500", kind, cwd=top, **more).ok()
    for number, (found, line) in enumerate(zip(done.out.splitlines(), expected, strict=False)):
        assert found == line, f"seed {seed}, line {number}"
    assert len(done.out.splitlines()) == len(expected) and sum(line.endswith(" 0") for line in expected) > 400
    return done


@pytest.mark.guarantee
@pytest.mark.parametrize("deny", [None, "fileDelete"])
def test_random_calls_give_the_kernels_results(world, deny):
    for seed in range(SEEDS):
        assert compare_sequences(world, world.repo, f"{seed}{deny}{world.abi}{world.uid}", "plain", deny=deny).denials == []


def test_random_calls_give_the_kernels_results_in_a_worktree_under_tmp(world):
    folder = Path(world.cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
    assert compare_sequences(world, folder, 0, "plain").denials == []


@pytest.mark.parametrize("host", [("user", None), ("root", 2)], indirect=True)
def test_random_calls_on_protected_names_do_too_and_leave_the_host_nothing(world):
    for seed in range(SEEDS):
        done = compare_sequences(world, world.repo, f"{seed}{world.uid}", "protected")
        assert done.rules == {"protectedPath"}
    held = [path for path in world.repo.glob("in-cell*/**/*") if {".vscode", ".envrc"} & set(path.parts)]
    assert held and all(not path.is_symlink() and (path.is_dir() or path.read_bytes() == b"") for path in held)


@pytest.mark.root
@pytest.mark.parametrize("host", [("user", None)], indirect=True)
@pytest.mark.parametrize("modules", ["os posix fileio file fcntl", "shutil pathlib tempfile glob mmap zipapp", "subprocess"])
def test_cpythons_own_tests_pass_as_they_do_outside(world, modules):
    def failures(done):
        assert "Ran " in done.out, done
        return set(re.findall(r"^(?:ERROR|FAIL): (\w+) \(test\.(\w+)", done.out, re.M))

    world.host("mkdir inside outside")
    argv = ["sh", "-c", f'TMPDIR=$PWD exec {PYTHON} -m test -v "$@"', "-", *(f"test_{name}" for name in modules.split())]
    alone = ["unshare", "--net", "--map-current-user"]
    expected = failures(world.call([*alone, *argv], cwd=world.repo / "outside", timeout=600))
    found = failures(world.run(*argv, cwd=world.repo / "inside", deny="networkEgress", timeout=600))
    assert found <= expected


@pytest.mark.guarantee
def test_a_closed_file_is_closed(world):
    code = """
import fcntl, os, shutil, subprocess
open("lock", "w").close()
for _ in range(2000):
    for fd in (os.open("lock", os.O_CREAT | os.O_RDWR), os.open("lock", os.O_RDONLY)):
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB); os.close(fd)
for number in range(200):
    shutil.copy("/bin/true", f"p{number}"); subprocess.run(f"./p{number}", check=True)
print("done")"""
    assert both_ways(world, code) == "done\n"


@pytest.mark.guarantee
def test_limits_and_own_settings_are_the_tools(world):
    code = """
import errno, os, resource, signal, threading
def show(call, *args):
    try: print(call(*args) and "ok", os.listdir("."), open("f").read())
    except OSError as error: print(errno.errorcode[error.errno])
with open("f", "w") as file: file.write("content")
reading = os.open("f", os.O_RDONLY)
show(os.truncate, f"/proc/self/fd/{reading}", 5)
signal.signal(signal.SIGXFSZ, lambda *_: print("signal")); resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
show(os.truncate, "f", 101)
def rename(name):
    with open(name, "w") as comm: comm.write("mine")
    print(open(name).read())
rename("/proc/self/comm"); thread = threading.Thread(target=rename, args=["/proc/thread-self/comm"]); thread.start(); thread.join()
limit = resource.getrlimit(resource.RLIMIT_NOFILE); resource.setrlimit(resource.RLIMIT_NOFILE, (reading + 1, limit[1]))
show(open, "f", "w"); show(open, "new", "w")
resource.setrlimit(resource.RLIMIT_NOFILE, limit); show(bool, 1)
show(os.rename, "f", "x/" * 2048 + "g"); show(os.rename, "f", "./" * 2047 + "gg"); show(os.mkdir, "n" * 256)"""
    lines = both_ways(world, code).splitlines()
    assert lines[-6:] == ["EMFILE", "EMFILE", "ok ['f'] conte", *["ENAMETOOLONG"] * 3] and "EFBIG" in lines


@pytest.mark.guarantee
def test_a_tool_removes_its_own_files_however_they_are_named(world):
    code = """
import os
top = os.open(".", os.O_PATH)
unnamed = os.open(".", os.O_TMPFILE | os.O_WRONLY); os.link(f"/proc/self/fd/{unnamed}", "a", dst_dir_fd=top); os.remove("a")
open("b", "w").close(); os.remove(f"/dev/fd/{top}/b")
os.mkdir("x (deleted)"); os.chdir("x (deleted)"); open("c", "w").close(); os.remove("c"); os.fchdir(top); os.rmdir("x (deleted)")
os.makedirs("p/q"); inner = os.open("p/q", os.O_PATH); os.chmod("p", 0)
os.close(os.open("d", os.O_CREAT, dir_fd=inner)); os.remove("d", dir_fd=inner); os.chmod("p", 0o700); os.removedirs("p/q")
for _ in range(25): os.mkdir("n" * 200); os.chdir("n" * 200)
open("e", "w").close(); os.chmod("e", 0o600); os.rename("e", "f"); os.remove("f")
for _ in range(25): os.chdir(".."); os.rmdir("n" * 200)
print(os.listdir(".")); print(os.path.samestat(os.stat("."), os.fstat(top)))"""
    assert both_ways(world, code, deny="fileDelete") == "[]\nTrue\n"


@pytest.mark.parametrize("mode", ["chat", "plan"])
def test_openat2_reads_and_keeps_its_limits(world, mode):
    code = """
import ctypes, os, struct
libc = ctypes.CDLL(None, use_errno=True)
def open2(path, flags, limits=0, start=-100):
    fd = libc.syscall(437, ctypes.c_long(start), path, struct.pack("QQQ", flags, 0, limits), ctypes.c_long(24))
    return fd if fd >= 0 else -ctypes.get_errno()
top = open2(b"../src", os.O_PATH | os.O_DIRECTORY)
print(os.read(open2(b"lib.txt", 0, 8, top), 9), os.read(open2(b"/lib.txt", 0, 16, top), 9), open2(b"../file.txt", 0, 8, top))
print(os.read(open2(b"/proc/self/comm", 0), 20), open2(b"/proc/1/environ", 0) < 0, open2(b"/proc/1/fd/0", 0) < 0, open2(b"x", 0, 1 << 20))"""
    assert both_ways(world, code, mode=mode).splitlines()[0] == "b'library\\n' b'library\\n' -18"


SIGNALLED = {
    "ruby": ["ruby", "-e", 'kids = Thread.new { 300.times { Process.wait(spawn("true")) } }; n = 0; (File.write("f", "x"); File.rename("f", "g"); File.delete("g"); n += 1) while kids.alive?; puts n > 0'],
    "perl": ["perl", "-e", '$SIG{CHLD} = sub { 1 while waitpid(-1, 1) > 0 }; for (1..300) { fork or exit; for (1..10) { mkdir "d" or die $!; rmdir "d" or die $! } } print "true\n"'],
    "python": [PYTHON, "-c", """
import os, signal, threading
def work(name):
    for _ in range(3000): os.mkdir(name); os.chmod(name, 0o700); os.rmdir(name); os.mkdir("/tmp/d" + name); os.rmdir("/tmp/d" + name)
thread = threading.Thread(target=work, args=["early"]); thread.start()
signal.signal(signal.SIGALRM, lambda *_: None)
child = os.fork()
signal.setitimer(signal.ITIMER_REAL, 0.0001, 0.0001); work(str(child)); signal.setitimer(signal.ITIMER_REAL, 0)
if not child: os._exit(0)
thread.join(); print(str(os.wait()[1] == 0).lower())"""],
}


@pytest.mark.needs("ruby", "perl")
@pytest.mark.parametrize("host", [("user", None), ("root", 2)], indirect=True)
@pytest.mark.parametrize("argv", SIGNALLED.values(), ids=SIGNALLED)
def test_no_signal_fails_a_file_call(world, argv):
    done = world.run(*argv).clean()
    assert (done.out, done.err) == ("true\n", "")


@pytest.mark.guarantee
@pytest.mark.parametrize("folder", [".", "/tmp"])
def test_a_call_that_really_blocks_is_interrupted_and_holds_up_no_other(world, folder):
    code = f"""
import os, signal, tempfile, threading
fifo = tempfile.mkdtemp(dir="{folder}") + "/fifo"; os.mkfifo(fifo)
def alarm(*_): raise TimeoutError
signal.signal(signal.SIGALRM, alarm); signal.setitimer(signal.ITIMER_REAL, 0.1)
try: open(fifo, "w")
except TimeoutError: print("interrupted")
writers = [threading.Thread(target=lambda: os.write(os.open(fifo, os.O_WRONLY), b"x")) for _ in range(8)]
for writer in writers: writer.start()
for _ in range(200): os.mkdir("d"); os.rename("d", "e"); os.rmdir("e")
reader = os.open(fifo, os.O_RDONLY)
for writer in writers: writer.join()
print(os.read(reader, 20)); os.remove(fifo); os.rmdir(os.path.dirname(fifo))"""
    assert both_ways(world, code) == "interrupted\nb'xxxxxxxx'\n"


def test_a_traced_process_stops_goes_on_and_ignores_signals_as_outside(world):
    code = """
import ctypes, os, select, signal, time
signal.signal(signal.SIGUSR1, lambda *_: None)
child = os.fork()
if not child: time.sleep(60)
os.kill(child, signal.SIGSTOP); print(os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1]))
os.kill(child, signal.SIGCONT); print(os.WIFCONTINUED(os.waitpid(child, os.WCONTINUED)[1]))
os.kill(child, signal.SIGTERM); print(os.waitpid(child, 0)[1])
if not os.fork(): time.sleep(0.1); os._exit(0)
waiter = select.epoll(); print(ctypes.CDLL(None).epoll_wait(waiter.fileno(), ctypes.create_string_buffer(64), 1, 400))"""
    assert both_ways(world, code) == "True\nTrue\n15\n0\n"


@pytest.mark.needs("gdb", "strace", "cc")
@pytest.mark.parametrize("host", [("user", None), ("root", 2)], indirect=True)
def test_debuggers_and_sanitizers_work(world):
    world.write("leak.c", """
        #include <signal.h>
        #include <stdlib.h>
        static void handle(int number) {}
        void *volatile lost;
        int main(void) { sigaction(SIGCHLD, &(struct sigaction){.sa_handler = handle}, 0); lost = malloc(42); lost = 0; }""")
    script = f"""cc -g leak.c -o plain; cc -fsanitize=address leak.c -o checked
        gdb -nx -batch -ex 'break main' -ex run -ex 'print 6 * 7' ./plain 2>&1 | grep -c '= 42'
        strace -f -e trace=mkdir,mkdirat sh -c 'mkdir d; rmdir d' 2>&1 | grep -c '"d"'
        ./checked 2>&1 | grep -c 'Direct leak of 42'
        {PYTHON} -c 'import time; open("up", "w"); time.sleep(60)' & until [ -e up ]; do sleep 0.01; done; rm up
        gdb -nx -batch -p $! -ex 'print 6 * 7' 2>&1 | grep -c '= 42\\|Inferior 1.*detached'; kill $!"""
    assert world.sh(script, deny="networkEgress").clean().out.split() == ["1", "1", "1", "2"]


def test_a_slow_call_holds_up_no_other(world):
    """Opening a file that the host has a lease on waits for the host."""
    hold = "import fcntl, os, signal; signal.signal(signal.SIGIO, lambda *_: print(flush=True)); fcntl.fcntl(os.open('file.txt', 0), fcntl.F_SETLEASE, fcntl.F_RDLCK); print(flush=True); input()"
    holder = world.start([PYTHON, "-c", hold], stdin=-1)
    holder.stdout.readline()
    tool = world.start([world.binary, "run", "--", "sh", "-c", "echo two >> file.txt & read a; mkdir d; mv d done; wait"], stdin=-1)
    holder.stdout.readline()
    tool.stdin.write(b"\n")
    tool.stdin.flush()
    eventually((world.repo / "done").exists)
    assert world.read("file.txt") == "one\n"
    holder.communicate(b"\n")
    assert tool.wait() == 0 and world.read("file.txt") == "one\ntwo\n"


def test_a_tools_own_landlock_is_absent_where_it_would_not_bind_the_broker(world):
    code = "import ctypes; print(ctypes.CDLL(None).syscall(444, None, ctypes.c_long(0), 1) > 0)"
    assert [world.py(code, mode=mode).clean().out for mode in ("chat", "plan")] == ["False\n", "True\n"]
