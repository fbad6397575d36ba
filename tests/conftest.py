import os
import shutil
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")

from support.world import BINARY, IS_ROOT, ORDINARY_UID, World, remove_tree, unavailable  # noqa: E402

# Who runs Pinfold, and the Landlock ABI that it may use at most.
HOSTS = [("root", None), ("user", None), ("root", 2), ("user", 4), ("root", 6)]


def pytest_addoption(parser):
    parser.addoption("--own-abi", action="store_true", help="run guarantees at this kernel's ABI only")


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("guarantee"):
        hosts = HOSTS[:2] if metafunc.config.getoption("--own-abi") else HOSTS
        if not IS_ROOT:
            hosts = list(dict.fromkeys(("user", abi) for _, abi in hosts))
        metafunc.parametrize("host", hosts, ids=[f"{who}-abi{abi or ''}" for who, abi in hosts], indirect=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("root") and not IS_ROOT:
        unavailable("it needs root")
    for mark in item.iter_markers("needs"):
        for program in mark.args:
            if not shutil.which(program):
                unavailable(f"{program} is not installed")


@pytest.fixture(scope="session")
def ground():
    """Holds every fixture. It is not under /tmp, of which each cell has its own."""
    folder = Path(tempfile.mkdtemp(prefix="pinfold-test-", dir="/srv" if IS_ROOT else Path.home())).resolve()
    folder.chmod(0o755)
    (folder / "bin").mkdir()
    shutil.copy(BINARY, folder / "bin/pinfold")
    yield folder
    remove_tree(folder)


@pytest.fixture
def host(request):
    return getattr(request, "param", ("root", None))


@pytest.fixture
def world(ground, host):
    who, abi = host
    with World(ground, ORDINARY_UID if IS_ROOT and who == "user" else os.getuid(), abi) as world:
        yield world


@pytest.fixture
def daemon(world):
    """A daemon with the space `work`, in chat."""
    daemon = world.serve()
    world.pinfold("space", "create", "work")
    return daemon
