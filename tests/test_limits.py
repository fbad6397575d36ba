"""Memory, processes and CPU, through cgroups beneath the test's own."""

import pytest

from support.world import PYTHON

pytestmark = pytest.mark.root


def test_memory(world):
    allocate = "b'x' * (150 << 20)"
    assert world.py(allocate).clean().report["peak_memory_bytes"] > 150 << 20
    [denial] = world.py(allocate, flags=["--memory", "64M"]).denied("limit").denials
    assert denial["target"] == "memory (64M)"


def test_scratch_counts_as_memory(world):
    fill = "dd if=/dev/zero of=/tmp/big bs=4k count=40000"
    world.sh(fill, flags=["--processes", str(2**32 - 1)]).clean()
    world.sh(fill, flags=["--memory", "64M"]).denied("limit")


def test_a_request_can_only_lower_a_limit(world):
    forks = "for i in $(seq 20); do sleep 1 & done"
    world.sh(forks, flags=["--processes", "50"]).clean()
    world.policy("[limits]\nprocesses = 10")
    assert world.sh(forks, flags=["--processes", "50"]).denied("limit").denials[0]["target"] == "processes (10)"


def test_cpu(world):
    spin = "import time\nwhile time.process_time() < 0.4: pass"
    report = world.py(spin, flags=["--cpu-percent", "20"]).clean().report
    assert report["cpu_us"] >= 400_000 and report["duration_us"] > 3 * report["cpu_us"]


def test_a_cell_outlasts_a_tool_that_ran_out_of_memory(daemon):
    rpc, limits = daemon.connect(), {"memory": "64M"}
    assert rpc.sh(f"touch /tmp/kept; {PYTHON} -c \"b'x' * (150 << 20)\"", limits=limits)["denials"][0]["rule"] == "limit"
    done = rpc.sh("ls /tmp", limits=limits)
    assert (done["stdout"], done["denials"]) == ("kept\n", [])


@pytest.mark.parametrize("host", [("user", None)], indirect=True)
def test_a_limit_that_cannot_be_enforced_refuses_the_run(world):
    assert world.run("echo", "ran", flags=["--memory", "1G"]).refused("cannot be enforced").out == ""
    assert "Delegate=yes" in world.pinfold("doctor").out
