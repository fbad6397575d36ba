"""Surfaces, verbs, approvals and asks."""

import json
import time

import pytest

from support.rpc import Refused
from support.servers import Forge, Web, route
from support.world import PYTHON, eventually, peak_kib


def node(key, *after, **more):
    return {"key": key, "title": key.upper(), "description": "", "dependsOn": list(after), **more}


PLAN = {"goal": "Ship", "nodes": [node("c", "a", "b"), node("a"), node("b")]}
PROPOSAL = {
    "goal": "Ship",
    "roles": [{"key": "dev"}],
    "sub_tickets": [node("a", role="dev"), node("b", "a", role="dev")],
    "synthesis": "Merge",
    "budget": {"max_agents": 2},
}


@pytest.fixture
def rpc(daemon):
    return daemon.connect()


def enter(rpc, mode):
    rpc.call("space.set_mode", name="work", mode=mode)


def mode_of(rpc):
    return rpc.call("space.show", name="work")["mode"]


def waves(approval):
    return [[step["key"] for step in wave] for wave in approval["result"]["waves"]]


def test_a_harness_gets_its_own_tools_filtered(rpc, world):
    tools = [
        {"name": "grep", "tier": "read"},
        {"name": "patch", "tier": "write"},
        {"name": "shell", "tier": "exec"},
        {"name": "open_pr", "tier": "read", "effects": ["prCreate"]},
    ]
    profile = rpc.call("profile", mode="plan", tools=tools)
    names = [tool["name"] for tool in profile["tools"]]
    assert names == ["grep", "submit_plan", "exit_plan_mode", "ask_user"]
    assert all(f"- {name}" in profile["preamble"] for name in names) and "patch" not in profile["preamble"]
    assert [rpc.call("tool.check", mode="plan", tool=tool)["allowed"] for tool in tools] == [True, False, False, False]
    assert all(rpc.call("tool.check", space="work", tool=tool)["allowed"] for tool in tools)
    assert world.pinfold("profile", "plan", "--json").json() == rpc.call("profile", mode="plan")


def test_the_nudge_comes_once(rpc):
    assert rpc.call("turn.end", space="work")["nudge"] is None
    enter(rpc, "plan")
    assert "no plan is needed" in rpc.call("turn.end", space="work")["nudge"]
    assert rpc.call("turn.end", space="work")["nudge"] is None
    rpc.verb("submit_plan", **PLAN)
    assert rpc.call("turn.end", space="work")["nudge"] is None


def test_a_plan_survives_a_restart_and_compiles_to_waves(daemon, rpc, world):
    with pytest.raises(Refused, match="not offered in chat"):
        rpc.verb("submit_plan", **PLAN)
    enter(rpc, "plan")
    number = rpc.verb("submit_plan", **PLAN)["approval_id"]
    daemon.kill()
    rpc = world.serve().connect()
    shown = world.pinfold("approvals", "list").out
    assert shown.index("Wave 1") < shown.index("a: A") < shown.index("Wave 2") < shown.index("c: C  <- a, b")
    assert mode_of(rpc) == "plan"
    assert waves(world.pinfold("approvals", "approve", str(number), "--json").json()) == [["a", "b"], ["c"]]
    assert mode_of(rpc) == "chat"
    world.attempt("approvals", "reject", str(number)).refused("already approved")


@pytest.mark.parametrize(
    ("mode", "verb", "arguments", "field"),
    [
        ("plan", "submit_plan", PLAN | {"nodes": []}, "nodes:"),
        ("plan", "submit_plan", PLAN | {"nodes": [node("a"), node("a")]}, r"nodes\[1\].key"),
        ("plan", "submit_plan", PLAN | {"nodes": [node("a", "z")]}, r"nodes\[0\].dependsOn"),
        ("plan", "submit_plan", PLAN | {"nodes": [node("a", "b"), node("b", "a")]}, "cycle: a -> b -> a"),
        ("orchestrate", "propose_orchestration", PROPOSAL | {"roles": [{"key": "qa"}]}, r"sub_tickets\[0\].role"),
        ("orchestrate", "propose_orchestration", PROPOSAL | {"budget": {}}, "budget"),
        ("review", "add_review_node", {"node_type": "bug", "content": "x", "priority": "p0"}, "confidence"),
        ("review", "add_review_node", {"node_type": "bug", "content": "x", "priority": "p0", "confidence": 7}, "confidence"),
        ("review", "add_review_node", {"node_type": "bug", "content": "x", "priority": "p9", "confidence": 1}, "priority"),
    ],
)
def test_bad_arguments_name_the_field_and_store_nothing(rpc, mode, verb, arguments, field):
    enter(rpc, mode)
    with pytest.raises(Refused, match=field):
        rpc.verb(verb, **arguments)
    assert rpc.call("approvals.list", all=True)["approvals"] == rpc.call("review.list", space="work")["nodes"] == []


def test_exit_plan_mode_is_a_gate(rpc):
    enter(rpc, "plan")
    first = rpc.verb("exit_plan_mode")
    assert first["status"] == "pending" and rpc.verb("exit_plan_mode") == first
    rpc.call("approvals.decide", id=first["approval_id"], decision="reject")
    second = rpc.verb("exit_plan_mode")["approval_id"]
    rpc.call("approvals.decide", id=second, decision="approve")
    assert second != first["approval_id"] and mode_of(rpc) == "plan"
    assert rpc.verb("exit_plan_mode")["status"] == "approved" and mode_of(rpc) == "chat"
    enter(rpc, "plan")
    assert rpc.verb("exit_plan_mode")["status"] == "pending"


def test_an_orchestration_waits_for_its_operator(rpc):
    enter(rpc, "orchestrate")
    first = rpc.verb("propose_orchestration", **PROPOSAL)["approval_id"]
    with pytest.raises(Refused, match="merge"):
        rpc.verb("propose_orchestration", **PROPOSAL)
    second = rpc.verb("propose_orchestration", agent="other", **PROPOSAL)["approval_id"]
    assert rpc.call("approvals.show", id=first)["result"] is None
    one, two = (rpc.call("approvals.decide", id=number, decision="approve") for number in (first, second))
    assert one["result"] == two["result"] and waves(one) == [["a"], ["b"], ["synthesis"]]


@pytest.mark.parametrize(
    ("findings", "axes", "verdict"),
    [
        ([], [], "ship"),
        ([("p2", 1)], [("passed", True), ("failed", False)], "ship"),
        ([("p1", 0.1)], [], "hold"),
        ([("p0", 0.69)], [], "hold"),
        ([("p0", 0.7)], [("passed", True)], "block"),
        ([], [("unavailable", True)], "hold"),
        ([], [("failed", True)], "block"),
    ],
)
def test_review_verdicts(rpc, findings, axes, verdict):
    enter(rpc, "review")
    for priority, confidence in findings:
        rpc.verb("add_review_node", node_type="bug", content="x", priority=priority, confidence=confidence)
    axes = [{"name": "tests", "status": status, "gated": gated} for status, gated in axes]
    assert rpc.verb("finalize_review", axes=axes)["verdict"] == verdict


def test_a_finding_is_confirmed_by_another_agent(rpc):
    enter(rpc, "review")
    found = rpc.verb("add_review_node", agent="first", node_type="bug", content="x", priority="p1", confidence=1)
    with pytest.raises(Refused, match="never by its author"):
        rpc.verb("confirm_review_node", agent="first", **found)
    rpc.verb("confirm_review_node", agent="second", **found)
    assert rpc.call("review.list", space="work")["nodes"][0]["status"] == "consensusReady"


def pending(world):
    return eventually(lambda: world.pinfold("approvals", "list", "--json").json())[0]


def test_ask_user_waits_for_the_answer(rpc, world):
    asked = rpc.send("verb", space="work", name="ask_user", arguments={"question": "Which?", "options": ["a", "b"]})
    world.pinfold("approvals", "answer", str(pending(world)["id"]), "b")
    assert rpc.answer(asked) == {"status": "answered", "answer": "b"}


def test_a_cell_reaches_its_verbs_and_nothing_else(rpc, world):
    enter(rpc, "plan")
    world.pinfold("space", "create", "other", "--mode", "plan")

    def inside(method, **params):
        code = "import os, socket, sys; s = socket.socket(socket.AF_UNIX); s.connect(os.environ['PINFOLD_SOCKET']); s.sendall(sys.argv[1].encode() + b'\\n'); print(s.makefile().readline())"
        return world.run(PYTHON, "-c", code, json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}), space="work").clean().json()

    number = inside("verb", name="exit_plan_mode")["result"]["approval_id"]
    for refused in [
        inside("approvals.decide", id=number, decision="approve"),
        inside("verb", name="decide_approval", arguments={"approval_id": number, "decision": "approve"}),
        inside("space.set_mode", name="work", mode="chat"),
        inside("run", worktree=str(world.repo), argv=["touch", "x"]),
        inside("verb", name="exit_plan_mode", space="other"),
        inside("verb", name="exit_plan_mode", agent="someone"),
    ]:
        assert refused["error"]["code"] == -32003
    rpc.call("approvals.decide", id=number, decision="approve")
    assert "restart" in inside("verb", name="exit_plan_mode")["result"]["note"]


@pytest.fixture(params=["embedded", "daemon"])
def forge(request, world):
    forge = world.mock(Forge(world))
    route(world, {"forge.test": forge})
    if request.param == "daemon":
        world.serve()
    world.pinfold("space", "create", "work", "--ask", "gitPush")
    return forge


def test_one_grant_lets_one_push_through(world, forge):
    script = "git push -q origin main:one; git push -q origin main:two"
    pushing = world.start([world.binary, "run", "--space=work", "--", "sh", "-c", script])
    first = pending(world)
    assert first["request"]["refs"] == ["refs/heads/one"] and "forge.test/project.git" in first["request"]["target"]
    assert forge.branches() == ["main"] and f"approvals approve {first['id']}".encode() in pushing.stderr.readline()
    world.pinfold("approvals", "approve", str(first["id"]))
    world.pinfold("approvals", "reject", str(pending(world)["id"]))
    assert pushing.wait() == 1 and forge.branches() == ["main", "one"]
    assert [event["status"] for event in world.events("approval")] == ["pending", "approved", "used", "pending", "rejected"]


def test_an_ask_follows_the_autonomy_level(world, forge):
    push = ["git", "push", "origin", "main:topic"]
    route(world, {"forge.test": forge}, rest='[approvals]\ntimeout = "1s"')
    if "PINFOLD_SOCKET" in world.env:
        world.pinfold("policy", "reload")
    assert "none came within 1s" in world.run(*push, space="work").denied("gitPush").err
    world.pinfold("space", "set-autonomy", "work", "proposeOnly")
    world.run(*push, space="work").denied("gitPush")
    world.pinfold("space", "set-autonomy", "work", "actFreely")
    world.run(*push, space="work", deny="gitPush").denied("gitPush")
    assert forge.branches() == ["main"]
    world.run(*push, space="work", deny="prCreate").clean()
    assert len(world.pinfold("approvals", "list", "--all", "--json").json()) == 1


def test_the_policys_ask_stands_whatever_the_space_says(world):
    forge = world.mock(Forge(world))
    route(world, {"forge.test": forge}, rest='[effects]\ngitPush = "ask"\n[approvals]\ntimeout = "100ms"')
    assert "nobody to ask" in world.run("git", "push", "origin", "main:topic").denied("gitPush").err
    world.pinfold("space", "create", "work")
    world.pinfold("space", "set-autonomy", "work", "actFreely")
    world.run("git", "push", "origin", "main:topic", space="work").denied("gitPush")
    assert forge.branches() == ["main"]


@pytest.mark.parametrize("size", [10, 100_000, 20_000_000])
def test_an_ask_ends_with_its_tool(world, size):
    site = world.mock(Web(name="site.test"))
    route(world, {"site.test": site})
    rpc = world.serve().connect()
    rpc.call("space.create", name="work", worktree=world.repo, ask=["vendorSyncWrite"])
    world.write("body", "x" * size)
    upload = {"space": "work", "argv": ["curl", "-sHExpect:", "-Tbody", "https://site.test/a;key=1/b"]}
    given_up = rpc.send("run", **upload)
    assert pending(world)["request"]["target"] == "PUT site.test/a;[redacted]/b"
    rpc.call("run.cancel", request=given_up)
    eventually(lambda: not rpc.call("approvals.list")["approvals"])
    waiting = rpc.send("run", **upload)
    number = pending(world)["id"]
    time.sleep(1.5)
    rpc.call("approvals.decide", id=number, decision="approve")
    assert rpc.answer(waiting)["stdout"] == "hello\n" and [len(seen.body) for seen in site.seen] == [size]


def test_an_ask_says_what_it_does_not_show(world, forge):
    world.host("for n in $(seq 70); do git tag t$n; done; git -C ../forge/project.git branch old")
    world.start([world.binary, "run", "--space=work", "--", "git", "push", "--tags", "origin", ":old"])
    request = pending(world)["request"]
    assert "deletes" in request["operation"] and "more refs" in request["refs"][-1]


def test_large_plans_do_not_pile_up_in_memory(daemon, rpc):
    enter(rpc, "plan")

    def plan(dependencies):
        return {"goal": "g" * 500_000, "nodes": [{"key": "a", "title": "t"}, {"key": "b", "title": "t", "dependsOn": ["a"] * dependencies}]}

    with pytest.raises(Refused, match="at most 10000 entries of dependsOn"):
        rpc.verb("submit_plan", **plan(10_001))
    for _ in range(100):
        rpc.verb("submit_plan", **plan(10_000))
    assert peak_kib(daemon.process.pid) < 60_000
