"""`pinfold mcp`, through the official client."""

import asyncio
import re

import pytest
from mcp import Client, StdioServerParameters

from support.servers import Web, route
from support.world import eventually, processes_with, unique_seconds

READING = {"read_file", "list_files", "search", "fetch", "ask_user"}


def connect(world, *flags, **more):
    return Client(StdioServerParameters(command=world.binary, args=["mcp", *flags], env=world.env, cwd=world.repo), read_timeout_seconds=30, **more)


def in_session(test):
    """Runs an asynchronous test against a server for the space `work`."""

    @pytest.mark.parametrize("has_daemon", [False, True], ids=["embedded", "daemon"])
    def run(world, has_daemon):
        if has_daemon:
            world.serve()
        world.pinfold("space", "create", "work")

        async def session():
            async with connect(world, "--space", "work") as client:
                await test(world, client)

        asyncio.run(session())

    return run


async def names(client):
    return {tool.name for tool in (await client.list_tools()).tools}


async def text(client, tool, fails=False, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error == fails, result
    return result.content[0].text


@in_session
async def test_the_surface_follows_the_mode(world, client):
    assert await names(client) == READING | {"write_file", "edit_file", "bash"} and "Agent mode" in client.instructions
    async with client.listen(tools_list_changed=True) as changes:
        world.pinfold("space", "set-mode", "work", "plan")
        await asyncio.wait_for(anext(aiter(changes)), 10)
    assert await names(client) == READING | {"submit_plan", "exit_plan_mode"}
    assert "not offered in plan" in await text(client, "bash", fails=True, command="touch x")
    assert "not offered in plan" in await text(client, "write_file", fails=True, path="x", content="")
    assert "not offered" in await text(client, "decide_approval", fails=True, approval_id=1, decision="approve")
    assert await text(client, "read_file", path="file.txt") == "one\n" and not (world.repo / "x").exists()
    assert await text(client, "search", pattern="lib.ary") == "src/lib.txt:1:library\n"
    assert (await client.call_tool("exit_plan_mode", {})).structured_content["status"] == "pending"


@in_session
async def test_file_tools(world, client):
    await text(client, "write_file", path="new/dos.txt", content="a\r\nb\r\na\r\n")
    assert "occurs 2 times" in await text(client, "edit_file", fails=True, path="new/dos.txt", old_string="a", new_string="c")
    await text(client, "edit_file", path="new/dos.txt", old_string="a\nb", new_string="c\nd")
    assert (world.repo / "new/dos.txt").read_bytes() == b"c\r\nd\r\na\r\n"
    assert (await text(client, "read_file", path="new/dos.txt", offset=2, limit=1)).startswith("d\r\n[there is more")
    world.write(".gitignore", "new\n")
    assert (await text(client, "list_files", glob="*.txt")).split() == ["file.txt", "src/lib.txt"]
    assert await text(client, "list_files", glob="./src/*.txt") == "src/lib.txt\n"
    assert "lib.txt" not in await text(client, "list_files", glob="!src")
    world.write("long", "é" * 1000 + "needle" + "é" * 1000)
    assert re.fullmatch(r"long:1:\[…\]é+needleé+\[…\]\n", await text(client, "search", pattern="needle"))
    assert "No such file" in await text(client, "read_file", fails=True, path="missing")
    assert 'did you mean "path"' in await text(client, "read_file", fails=True, pth="file.txt")
    assert "pattern" in await text(client, "search", fails=True, pattern="(")


@in_session
async def test_file_tools_meet_the_same_rules_as_the_shell(world, client):
    world.write(world.home / ".ssh/key", "hunter2")
    assert "hunter2" not in await text(client, "read_file", fails=True, path=f"{world.home}/.ssh/key")
    assert "denied fileWriteOutsideWorktree" in await text(client, "write_file", fails=True, path=f"{world.home}/new", content="x")
    assert "denied fileWriteOutsideWorktree" in await text(client, "bash", fails=True, command="echo x > ~/new")
    assert "held protectedPath" in await text(client, "write_file", fails=True, path=".mcp.json", content="x")
    assert "held protectedPath" in await text(client, "bash", command="echo x > .envrc")
    assert world.read(".mcp.json") == world.read(".envrc") == ""
    await text(client, "write_file", path="/tmp/shared", content="kept")
    assert await text(client, "bash", command="cat /tmp/shared") == "kept"


@in_session
async def test_a_call_that_is_given_up_ends_its_run(world, client):
    seconds = unique_seconds()
    call = asyncio.create_task(client.call_tool("bash", {"command": f"sleep {seconds}"}))
    await asyncio.to_thread(eventually, lambda: processes_with(seconds))
    assert await text(client, "bash", command="echo beside") == "beside\n"
    call.cancel()
    await asyncio.to_thread(eventually, lambda: not processes_with(seconds))


def test_older_clients_hear_of_changes_and_fetch_works_in_plan(world):
    route(world, {"site.test": world.mock(Web(name="site.test"))})

    async def session():
        heard = asyncio.Queue()
        async with connect(world, mode="legacy", message_handler=heard.put) as client:
            await names(client)
            [space] = world.pinfold("space", "list", "--json").json()
            world.pinfold("space", "set-mode", space["name"], "plan")
            assert "tools/list_changed" in str(await asyncio.wait_for(heard.get(), 10))
            assert await text(client, "fetch", url="https://site.test/?q=a stars:>1") == "hello\n"

    asyncio.run(session())


def test_only_the_operators_surface_decides_and_never_an_orchestration(daemon, world):
    proposal = {"goal": "g", "roles": [{"key": "r"}], "sub_tickets": [{"key": "a", "title": "t", "role": "r"}], "synthesis": "s", "budget": {"max_agents": 1}}

    async def session():
        async with connect(world, "--space", "work", "--agent", "lead") as agent, connect(world, "--operator") as operator:
            for mode, verb, arguments in [("orchestrate", "propose_orchestration", proposal), ("plan", "exit_plan_mode", {})]:
                world.pinfold("space", "set-mode", "work", mode)
                number = (await agent.call_tool(verb, arguments)).structured_content["approval_id"]
                await text(operator, "decide_approval", fails=mode == "orchestrate", approval_id=number, decision="approve")

    asyncio.run(session())
    approvals = world.pinfold("approvals", "list", "--all", "--json").json()
    assert [(it["agent"], it["status"]) for it in approvals] == [("lead", "pending"), ("lead", "approved")]


def test_inside_a_cell_it_serves_only_the_verbs(daemon, world):
    world.pinfold("space", "set-mode", "work", "plan")
    inside = StdioServerParameters(command=world.binary, args=["run", "--space=work", "--", "pinfold", "mcp"], env=world.env, cwd=world.repo)

    async def session():
        async with Client(inside, read_timeout_seconds=30) as client:
            assert await names(client) == {"submit_plan", "exit_plan_mode", "ask_user"}
            assert (await client.call_tool("exit_plan_mode", {})).structured_content["status"] == "pending"

    asyncio.run(session())
