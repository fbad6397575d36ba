"""The README's ways to get Pinfold."""

import subprocess

import pytest

from support.world import SOURCE

pytestmark = [pytest.mark.needs("cargo"), pytest.mark.xdist_group("package")]


def test_the_demo(world):
    shown = subprocess.run([SOURCE / "demo"], capture_output=True, text=True, check=True).stdout
    for words in ["Start the project", "Finished", "The trail is intact"]:
        assert words in shown
    assert shown.count("pinfold: denied") == 4, shown


@pytest.mark.parametrize("source", [["--path", "client"], ["--git", SOURCE.as_uri(), "pinfold"]], ids=["path", "git"])
def test_cargo_install_gives_a_working_command(world, source):
    install = ["cargo", "install", "--quiet", "--locked", "--debug", "--target-dir", "target/install", "--root", world.root]
    subprocess.run([*install, *source], cwd=SOURCE, check=True)
    world.binary = str(world.root / "bin/pinfold")
    world.run("touch", "x", mode="plan").denied("worktreeReadOnly")
    world.run("touch", "x").clean()
