"""The Python package."""

import asyncio
import contextlib
import json
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import pinfold
from support.servers import Web
from support.world import SOURCE, eventually, processes_with, unique_seconds


@pytest.fixture
def client(daemon):
    with pinfold.Client(daemon.socket) as client:
        yield client


def test_blocking_calls(client, world):
    client.create_space("reading", world.repo, mode="plan")
    done = client.run(["touch", "x"], space="reading")
    assert (done.status, done.denials[0].rule) == (1, "worktreeReadOnly") and "read-only" in done.explanation
    done = client.run(["cat", "-", world.repo / "file.txt"], worktree=world.repo, stdin=b"\xff")
    assert (done.stdout_bytes, done.stdout) == (b"\xffone\n", "\ufffdone\n")
    assert "submit_plan" in client.end_turn("reading")["nudge"]
    with pytest.raises(pinfold.PinfoldError, match='did you mean "reading"') as refused:
        client.run(["true"], space="raeding")
    assert refused.value.code == -32001
    with pytest.raises(TypeError, match="list of words"):
        client.run("ls -l", space="work")


def test_threads_share_a_client_and_it_outlasts_a_restart(client, daemon, world):
    with ThreadPoolExecutor(8) as pool:
        echoed = pool.map(lambda number: int(client.run(["echo", str(number)], space="work").stdout), range(64))
        assert list(echoed) == list(range(64))
    daemon.stop()
    with pytest.raises(ConnectionError, match="pinfold serve"):
        client.run(["true"], space="work")
    world.serve()
    assert client.run(["true"], space="work").status == 0


def test_forked_workers_get_their_own_answers(daemon, world):
    code = """
import multiprocessing, os, pinfold
client = pinfold.Client()
def echo(word): return client.run(["echo", "-n", word], space=word if word == "none" else "work").stdout_bytes
with multiprocessing.get_context("fork").Pool(4) as pool:
    assert pool.map(echo, map(str, range(100)), 1) == [b"%d" % n for n in range(100)]
    assert pool.apply(echo, [os.fsdecode(b"caf\\xe9")]) == b"caf\\xe9"
    try: pool.apply(echo, ["none"])
    except pinfold.PinfoldError as error: print(error.code)"""
    assert world.call([sys.executable, "-c", code], env={"PYTHONPATH": str(SOURCE / "client/python")}).ok().out == "-32001\n"


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_client_outlasts_its_event_loop(daemon):
    client = pinfold.AsyncClient(daemon.socket)
    assert [asyncio.run(client.run(["true"], space="work")).status for _ in range(2)] == [0, 0]
    client.close()


def test_streaming_and_giving_up(client):
    *pieces, done = client.stream(["sh", "-c", "echo a; echo b >&2; exit 3"], space="work")
    assert {piece.stream: piece.data for piece in pieces} == {"stdout": b"a\n", "stderr": b"b\n"} and done.status == 3
    seconds = unique_seconds()
    stream = client.stream(["sh", "-c", f"sleep {seconds} & echo; wait"], space="work")
    next(stream)
    eventually(lambda: processes_with(seconds))
    stream.close()
    eventually(lambda: not processes_with(seconds))


def test_asyncio(daemon):
    seconds = unique_seconds()

    async def use():
        async with pinfold.AsyncClient(daemon.socket) as client:
            done = await asyncio.gather(*(client.run(["seq", str(count)], space="work") for count in (1, 100_000)))
            assert [len(it.stdout.split()) for it in done] == [1, 100_000]
            assert [event async for event in client.stream(["echo"], space="work")][0].data == b"\n"
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.run(["sleep", seconds], space="work"), 0.2)
            await asyncio.to_thread(eventually, lambda: not processes_with(seconds))
            assert (await client.set_mode("work", "plan"))["mode"] == "plan"

    asyncio.run(use())


@pytest.mark.parametrize("size", [0, 1 << 20], ids=["small", "larger than the socket"])
def test_asyncio_says_when_it_is_over_the_connection_quota(world, size):
    world.policy("[per_user]\nconnections = 1")
    daemon = world.serve()
    holder = daemon.connect()
    holder.call("hello")

    async def use():
        async with pinfold.AsyncClient(daemon.socket) as client:
            for _ in range(20):
                with pytest.raises(pinfold.PinfoldError, match="already have 1 connections"):
                    await client.run(["wc", "-c"], worktree=world.repo, stdin="x" * size)

    async def succeeds():
        client = pinfold.AsyncClient(daemon.socket)
        with contextlib.closing(client), contextlib.suppress(pinfold.PinfoldError):
            return int((await client.run(["wc", "-c"], worktree=world.repo, stdin="x" * size)).stdout) == size

    asyncio.run(use())
    holder.close()
    eventually(lambda: asyncio.run(succeeds()))


def test_the_package_installs_with_its_types(tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", tmp_path, SOURCE / "client/python"], check=True)
    assert (tmp_path / "pinfold/py.typed").exists()
    subprocess.run([sys.executable, "-S", "-c", "import pinfold; pinfold.Client"], cwd=tmp_path, check=True)


def test_the_agent_framework_example(daemon, world):
    import agents
    import openai

    def respond(request):
        call = {"type": "shell_call", "id": "s", "call_id": "c", "status": "completed", "action": {"commands": ["cat file.txt | wc -l", "touch x"]}}
        text = {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": [{"type": "output_text", "text": "done", "annotations": []}]}
        request.reply({"id": "r", "object": "response", "status": "completed", "output": [call if len(model.seen) == 1 else text]})

    model = world.mock(Web(respond))
    confined_agent = runpy.run_path(SOURCE / "client/python/examples/openai_agents_shell.py")["confined_agent"]

    async def converse():
        async with pinfold.AsyncClient(daemon.socket) as client:
            await client.set_mode("work", "plan")
            mock = agents.OpenAIResponsesModel("mock", openai.AsyncOpenAI(base_url=f"http://{model.address}", api_key="none"))
            return await agents.Runner.run(confined_agent(client, "work"), "go", run_config=agents.RunConfig(model=mock, tracing_disabled=True))

    assert asyncio.run(converse()).final_output == "done"
    counted, touched = json.loads(model.seen[1].body)["input"][-1]["output"]
    assert counted["stdout"] == "1\n" and "worktreeReadOnly" in touched["stderr"] and not (world.repo / "x").exists()
