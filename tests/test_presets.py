"""What a policy may call a preset's parts."""

import json

import pytest


def with_variable(world, name):
    world.policy(f"[presets.tool.state]\nvariable = {json.dumps(name)}")


def test_a_state_variable_names_the_folder(world):
    with_variable(world, "TOOL_HOME")
    assert "pinfold-presets" in world.run("printenv", "TOOL_HOME", preset="tool").ok().out


@pytest.mark.parametrize("name", ["", "A=B", "$TOOL_HOME", "TOOL HOME", "A\0B"])
def test_a_state_variable_must_be_a_name(world, name):
    with_variable(world, name)
    assert "policy.toml:3" in world.run("true", preset="tool").refused("is not the name of a variable").err
