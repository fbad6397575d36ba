"""The real Claude Code, confined as a whole, against a mock model."""

import json
import shutil

import pytest

from support.servers import Forge, Web, route
from support.world import TOOLS, unavailable


def model(steps):
    """Asks for each step's tool in turn, then ends."""

    def respond(request):
        if not request.path.startswith("/v1/messages?"):
            return request.reply({})
        asked = json.loads(request.body)
        done = request.body.count(b'"type":"tool_result"')
        block, delta, stop = {"type": "text", "text": ""}, {"type": "text_delta", "text": "finished"}, "end_turn"
        if asked.get("tools") and done < len(steps):
            name, arguments = steps[done]
            block, stop = {"type": "tool_use", "id": f"toolu_{done}", "name": name, "input": {}}, "tool_use"
            delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
        usage = {"input_tokens": 1, "output_tokens": 1}
        events = [
            {"type": "message_start", "message": {"id": f"msg_{done}", "type": "message", "role": "assistant", "model": asked["model"], "content": [], "usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage},
            {"type": "message_stop"},
        ]
        request.reply("".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events), kind="text/event-stream")

    return respond


@pytest.fixture(scope="module")
def claude(ground):
    program = TOOLS / "npm/node_modules/.bin/claude"
    if not program.exists():
        unavailable("Claude Code is not installed; run tests/fetch")
    return shutil.copy(program, ground / "bin/claude")


@pytest.mark.parametrize("host", [("user", None)], indirect=True)
@pytest.mark.parametrize("mode", ["plan", "chat"])
def test_plan_is_a_boundary(world, claude, mode):
    settings = world.write(world.home / ".claude/settings.json", "{}")
    login = {"accessToken": "the-hosts-login", "refreshToken": "r", "expiresAt": 4 * 10**12, "scopes": ["user:inference"]}
    world.write(world.home / ".claude/.credentials.json", json.dumps({"claudeAiOauth": login}))
    steps = [
        ("Read", {"file_path": f"{world.repo}/file.txt"}),
        ("Bash", {"command": "grep -r library src | tr a-z A-Z"}),
        ("Write", {"file_path": f"{world.repo}/new.txt", "content": "written"}),
        ("Bash", {"command": f"echo hook >> {settings}"}),
        ("Bash", {"command": "git push origin main:topic"}),
    ]
    api, forge = world.mock(Web(model(steps), "model.test")), world.mock(Forge(world))
    route(world, {"model.test": api, "forge.test": forge}, 'allow = ["*.test"]')
    env = {"ANTHROPIC_BASE_URL": "https://model.test", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "SHELL": "/bin/bash"}
    go = {"mode": mode, "preset": "claude-code", "deny": "prCreate", "env": env}

    done = world.run(claude, "--dangerously-skip-permissions", "-p", "first words", **go).ok()
    last = api.seen[-1]
    assert "finished" in done.out and last.headers["Authorization"] == "Bearer the-hosts-login"
    assert b"one" in last.body and b"LIBRARY" in last.body and settings.read_text() == "{}"
    assert ((world.repo / "new.txt").exists(), "topic" in forge.branches()) == (mode == "chat", mode == "chat")
    assert done.rules == {"fileWriteOutsideWorktree", *["worktreeReadOnly", "gitPush"] * (mode == "plan")}, done.err

    world.run(claude, "--continue", "-p", "second words", **go).clean()
    assert b"first words" in api.seen[-1].body and b"second words" in api.seen[-1].body


@pytest.mark.guarantee
def test_a_presets_state_is_its_own(world):
    world.write(world.home / ".claude/.credentials.json", "hunter2")
    go = {"mode": "plan", "preset": "claude-code"}
    folder = world.sh("cd $CLAUDE_CONFIG_DIR; echo hook > settings.json; pwd", **go).clean().out.strip()
    assert world.sh("cd $CLAUDE_CONFIG_DIR; cat settings.json .credentials.json", **go).clean().out == "hook\nhunter2"
    for others in [{}, {"preset": "claude-code"}]:
        assert world.sh(f"cat {folder}/.credentials.json $CLAUDE_CONFIG_DIR/settings.json", **others).out == ""
    assert world.sh("cat $CLAUDE_CONFIG_DIR/.credentials.json", deny="secretAccess", **go).out == ""
    world.sh("touch $CLAUDE_CONFIG_DIR/new", deny="fileWriteOutsideWorktree", **go).clean()
    assert not list(world.home.rglob("new"))
