"""Work that must simply succeed."""

import os
import shutil
import subprocess

import pytest

from support.servers import Forge
from support.world import PYTHON, eventually


def snapshot(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.guarantee
@pytest.mark.parametrize("deny", [None, "networkEgress"])
def test_python_pools_and_asyncio(world, deny):
    world.write(
        "pools.py",
        """
import asyncio, multiprocessing, time
if __name__ == "__main__":
    for method in ["fork", "spawn", "forkserver"]:
        with multiprocessing.get_context(method).Pool(2) as pool:
            print(sum(pool.map(abs, [-1, -2])))
    asyncio.run(asyncio.to_thread(time.sleep, 0.2))""",
    )
    assert world.run(PYTHON, "pools.py", deny=deny).clean().out.split() == ["3"] * 3


@pytest.mark.guarantee
@pytest.mark.parametrize("mode", ["chat", "plan"])
def test_devices_and_proc(world, mode):
    script = f"""echo > /dev/null; head -c1 /dev/urandom > /dev/null; {PYTHON} -c 'import os; os.openpty()'
        echo e > /dev/stderr; echo o > /dev/stdout; echo d > /proc/$$/fd/1; cat <(echo p); sh -c 'sh -c "cat /proc/self/comm"'"""
    done = world.run("bash", "-ec", script, mode=mode, preset="shell").clean()
    assert (done.out, done.err) == ("o\nd\np\ncat\n", "e\n")


def test_thousands_of_pipelines_in_dash(world):
    script = "i=0; while [ $i -lt 2000 ]; do true & echo $i | cat > out; echo $i >> log; i=$((i+1)); done; wait; wc -l < log"
    assert world.run("dash", "-ec", script).clean().out == "2000\n"


@pytest.mark.parametrize("deny", [None, "fileDelete"])
def test_a_trapped_call_happens_once_under_a_stream_of_signals(world, deny):
    world.write(
        "calls.c",
        """
        #include <signal.h>
        #include <stdio.h>
        #include <sys/stat.h>
        #include <sys/time.h>
        #include <unistd.h>
        static void tick(int number) {}
        int main(void) {
            sigaction(SIGALRM, &(struct sigaction){.sa_handler = tick, .sa_flags = SA_RESTART}, 0);
            setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, 0);
            int failed = 0;
            for (int i = 0; i < 5000; i++) failed += mkdir("d", 0755) || rmdir("d");
            printf("%d", failed);
        }""",
    )
    assert world.host("cc calls.c -o calls; ./calls") == "0"
    assert world.run("./calls", deny=deny).clean().out == "0"


@pytest.mark.guarantee
def test_push_sets_the_upstream(world):
    forge = world.mock(Forge(world, tls=False))
    assert world.sh("git switch -qc topic; git push -qu origin topic").clean().err == ""
    assert "topic" in forge.branches()
    assert world.host("git rev-parse --abbrev-ref @{u}") == "origin/topic\n"


def test_git_auth_makes_an_authenticated_push_work(world):
    forge = world.mock(Forge(world, login="Basic dXNlcjpodW50ZXIy", tls=False))
    world.write(world.home / ".git-credentials", f"http://user:hunter2@{forge.address}\n")
    world.host("git config --global credential.helper store")
    assert world.run("git", "push", "origin", "main:topic").code != 0 and forge.branches() == ["main"]
    world.run("git", "push", "origin", "main:topic", preset="git-auth").ok()
    assert "topic" in forge.branches()


@pytest.fixture
def rust(world):
    """The real toolchain, with a cache of the world's own."""
    sysroot = subprocess.check_output(["rustc", "--print", "sysroot"], text=True).strip()
    world.env["PATH"] += f":{sysroot}/bin"
    world.write("Cargo.toml", '[package]\nname = "demo"\nedition = "2021"\n')
    world.write("src/main.rs", 'fn main() { println!("built") }\n#[test] fn works() {}\n')
    world.write(world.home / ".cargo/registry/CACHEDIR.TAG", "")
    return world


@pytest.mark.needs("rustc")
@pytest.mark.parametrize("deny", [None, "fileDelete", "gitCommit,packageInstall,networkEgress,secretAccess"])
def test_cargo_builds_cleanly(rust, deny):
    before = snapshot(rust.home)
    script = "cargo run -q; sed -i s/built/again/ src/main.rs; cargo run -q; cargo test -q >/dev/null; git status >/dev/null"
    assert rust.sh(script, deny=deny).clean().out == "built\nagain\n"
    assert snapshot(rust.home) == before


@pytest.mark.needs("chromium")
def test_headless_chromium(world):
    page = world.write("page.html", "<script>document.write(6 * 7)</script>")
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-background-networking",
        "--user-data-dir=/tmp/profile",
        "--dump-dom",
        page,
    ]
    assert "42" in world.run("chromium", "--no-sandbox", *flags, deny="networkEgress").out
    if os.getuid() != 0:
        assert "--no-sandbox" in world.run("chromium", *flags, deny="networkEgress").err


@pytest.mark.needs("strace")
def test_starting_a_cell_does_not_walk_the_tree(world):
    def calls():
        world.host(
            "strace -f -e trace=%file,getdents64 -o ../trace pinfold run --deny secretAccess,gitCommit -- true"
        )
        return len(world.read("../trace").splitlines())

    def grow(start, end):
        for number in range(start, end):
            shutil.copytree(world.repo / "src", world.repo / f"tree/{number % 100}/{number}")
            world.write(f".git/worktrees/{number % 300}/HEAD", "")

    grow(0, 400)
    before = calls()
    grow(400, 4000)
    assert calls() < before + 100 * 36 + 100


@pytest.mark.needs("rustc")
def test_a_build_clears_older_output_away_with_deletion_denied(rust):
    rust.host("cargo build -q; sed -i s/built/again/ src/main.rs")
    assert rust.sh("cargo run -q", deny="fileDelete").clean().out == "again\n"


def test_only_what_follows_a_builds_own_tag_counts_as_output(world):
    born = world.write("out/notes", "mine").stat().st_ctime_ns
    # File times advance in ticks.
    eventually(lambda: world.write("out/CACHEDIR.TAG", "").stat().st_ctime_ns > born)
    world.write("out/deep/object", "")
    world.sh("rm -r out/deep; touch src/CACHEDIR.TAG", deny="fileDelete").clean()
    world.write("src/later", "mine")
    for path in ["out/notes", "src/later"]:
        world.run("rm", path, deny="fileDelete").denied("fileDelete")
        assert world.read(path) == "mine"
        world.run("rm", path).clean()


@pytest.mark.needs("rustc")
def test_doctests_run_with_installs_denied(rust):
    rust.write(
        "src/lib.rs", "//! ```\n//! assert_eq!(demo::ANSWER, 42);\n//! ```\npub const ANSWER: u8 = 42;\n"
    )
    assert "1 passed" in rust.run("cargo", "test", "-q", "--doc", deny="packageInstall").clean().out


@pytest.mark.guarantee
def test_a_program_built_in_the_temporary_folder_runs_with_installs_denied(world):
    script = "echo $TMPDIR; cp /bin/echo $TMPDIR/echo; $TMPDIR/echo ran"
    assert world.sh(script, deny="packageInstall").clean().out == "/var/tmp\nran\n"


@pytest.mark.guarantee
def test_a_bundler_keeps_its_caches_with_installs_denied(world):
    """The file calls of `tsc -b` and Vite, in a workspace whose packages lie at the top."""
    world.write("node_modules/vite/index.js", "")
    world.write("apps/web/package.json", "{}")
    script = """for top in . apps/web; do for cache in .cache .tmp .vite .vite-temp .vitest .astro .nitro; do
        d=$top/node_modules/$cache; mkdir -p $d/deps_temp; echo x > $d/deps_temp/a.js; mv $d/deps_temp $d/deps
        echo x > $d/config.mjs; rm $d/config.mjs; done; done"""
    assert world.sh(script, deny="packageInstall").clean().err == ""
    assert world.read("apps/web/node_modules/.vite/deps/a.js") == "x\n"
    for install in ["mv node_modules/.vite/deps node_modules/new", "mkdir apps/web/node_modules/new"]:
        world.sh(install, deny="packageInstall").denied("packageInstall")
        world.sh(install).clean()


@pytest.mark.parametrize(
    "folder",
    [
        "node_modules",
        "/proc/self/cwd/node_modules",
        "/proc/self/root$PWD/node_modules",
        "/dev/fd/3",
        "link",
        "src/../node_modules/.",
    ],
)
def test_an_install_is_refused_by_any_spelling_of_its_path(world, folder):
    world.host("mkdir node_modules; ln -s node_modules link")
    script = f"mkdir {folder}/x 3< node_modules"
    world.sh(script, deny="packageInstall").denied("packageInstall")
    assert not (world.repo / "node_modules/x").exists()
    world.sh(script).clean()
    assert (world.repo / "node_modules/x").is_dir()


def test_an_environment_is_locked_and_used_with_installs_denied(world):
    """As `uv run pytest` does, which finds nothing to install and then imports what has no bytecode yet."""
    world.host(
        f"{PYTHON} -m venv --without-pip .venv; cd .venv/lib/*/site-packages; echo 'print(42)' > runner.py"
    )
    script = "touch .venv/.tmpAb12; mv .venv/.tmpAb12 .venv/.lock; flock .venv/.lock true; .venv/bin/python -m runner"
    done = world.sh(script, deny="packageInstall").clean()
    assert (done.out, done.err) == ("42\n", "")
    world.run("touch", ".venv/bin/tool", deny="packageInstall").denied("packageInstall")
    world.run("touch", ".venv/bin/tool").clean()


HUSKY = """
const fs = require("fs");
require("child_process").execFileSync("git", ["config", "core.hooksPath", ".husky/_"]);
fs.rmSync(".husky/_/husky.sh", { force: true });
fs.mkdirSync(".husky/_", { recursive: true });
fs.writeFileSync(".husky/_/.gitignore", "*");
fs.copyFileSync("runner", ".husky/_/h");
for (const hook of ["pre-commit", "pre-push"])
    fs.writeFileSync(`.husky/_/${hook}`, '#!/usr/bin/env sh\\n. "$(dirname "$0")/h"', { mode: 0o755 });"""


@pytest.mark.needs("npm")
def test_hooks_that_npm_installs_run_in_cells_and_on_the_host_once_accepted(world):
    """The script makes the calls that husky makes."""
    world.write("husky.js", HUSKY)
    world.write("runner", 'sh -e "$(dirname "$(dirname "$0")")/$(basename "$0")"')
    world.write(".husky/pre-commit", "echo checked")
    world.write("package.json", '{"scripts": {"prepare": "node husky.js"}}')
    world.write("package-lock.json", '{"lockfileVersion": 3, "packages": {"": {}}}')
    world.host("git add .; git commit -qm husky")
    done = world.sh("npm ci --offline --no-audit --no-update-notifier", deny="networkEgress").ok()
    assert {denial["operation"] for denial in done.denials} == {"hold"}
    commit = "git commit -qm x --allow-empty 2>&1; git status -s"
    assert world.sh(commit).clean().out == "checked\n"
    assert world.host(commit) == ""
    world.pinfold("held", "accept", "--all")
    assert world.host(commit) == "checked\n"


OPENING = """
import ctypes, errno, fcntl, itertools, os, socket
os.chdir(os.environ["FOLDER"]); os.mkdir("folder"); os.symlink("old", "link"); os.symlink("new", "dangling")
def show(name, call):
    with open("old", "w") as old: old.write("old content")
    try:
        fd = call()
        state = [fcntl.fcntl(fd, fcntl.F_GETFL) & ~os.O_NOFOLLOW, os.get_inheritable(fd), oct(os.fstat(fd).st_mode)]
        try: os.write(fd, b"x")
        finally: os.close(fd)
    except OSError as error: state = errno.errorcode[error.errno]
    print(name, state, [open(file).read() for file in ("old", "new") if os.path.exists(file)])
    if os.path.exists("new"): os.remove("new")
show("creat", lambda: ctypes.CDLL(None).creat(b"old", 0o600))
held = os.open("old", os.O_WRONLY | os.O_CREAT)
for name in ["old", "new", "link", "dangling", "folder", "old/", "new/", "none/new", "/dev/null", f"/dev/fd/{held}"]:
    for flags in itertools.product([0, os.O_WRONLY, os.O_RDWR], *[[0, it] for it in (os.O_CREAT, os.O_EXCL, os.O_TRUNC, os.O_APPEND, os.O_NOFOLLOW)]):
        if flags[0] or not flags[3]: show((name, flags), lambda: os.open(name, sum(flags), 0o640))
for address in ["socket", "socket", "old", "none/socket", ""]:
    show(address, lambda: socket.socket(socket.AF_UNIX).bind(address) or os.open("/dev/null", os.O_WRONLY))"""


@pytest.mark.parametrize("deny", [None, "fileDelete"])
def test_opening_and_binding_behave_as_without_a_sandbox(world, deny):
    world.host("mkdir outside inside")
    outside = world.call([PYTHON, "-c", OPENING], env={"FOLDER": "outside"}).ok().out
    assert (
        world.py(OPENING, env={"FOLDER": "inside"}, deny=deny).clean().out.splitlines()
        == outside.splitlines()
    )
    assert len(outside.splitlines()) > 800


@pytest.mark.needs("git-lfs")
def test_git_compares_large_files_in_a_read_only_mode(world):
    world.host(
        "git lfs install; git lfs track '*.bin'; echo one > large.bin; git add .; git commit -qm large; echo two > large.bin"
    )
    assert world.run("git", "status", "-s", mode="plan", preset="shell").clean().out == " M large.bin\n"
    world.sh("git commit -qam changed; rm large.bin; git checkout -q large.bin; grep two large.bin").clean()
