"""The trail: what it holds, what it never holds, and how edits show."""

import hashlib
import json
import re
import sqlite3
import time
from contextlib import closing

import pytest

from support.rpc import Refused
from support.servers import Web, route
from support.terminal import Terminal
from support.world import IS_ROOT, eventually


def edit(world, script):
    with closing(sqlite3.connect(world.state / "pinfold.db")) as db:
        db.executescript(script)


def chain(lines):
    """The documented check, with nothing but a hash function."""
    previous = bytes(32)
    for line in lines:
        previous = hashlib.sha256(previous + line.rpartition(',"hash":')[0].encode() + b"}").digest()
        yield previous.hex()


@pytest.fixture
def busy(world):
    """A trail with every usual kind of event."""
    route(world, {"site.test": world.mock(Web(name="site.test"))})
    world.pinfold("space", "create", "work", "--mode", "plan")
    world.sh("curl -s https://site.test/; curl -sd x https://site.test/; unshare -U id; touch '<script>document.title=1</script>'", space="work", preset="shell")
    world.sh("id | cat", space="work")
    world.run("unshare", "-U", "id", space="work")
    world.run("touch", "<img src=x onerror=document.title=1>", space="work")
    world.pinfold("space", "set-mode", "work", "chat")
    world.run("true", space="work")
    world.run("true", space="wrok")
    return world


def test_a_run_leads_back_to_its_whole_posture(world):
    report = world.run("true", mode="plan").report
    record = world.pinfold("audit", "show", report["run"], "--json").json()
    assert hashlib.sha256(json.dumps(record["posture"], separators=(",", ":")).encode()).hexdigest() == report["posture"]
    assert record["posture"]["platform"].keys() == {"kernel", "landlock_abi", "pinfold"}
    assert [(event["kind"], event["uid"]) for event in record["events"]] == [("run.start", world.uid), ("run.end", world.uid)]
    assert world.pinfold("posture", "--mode=plan", "--json").json()["digest"] == report["posture"]


def test_the_record_comes_before_the_tool(world):
    world.run("true")
    edit(world, "CREATE TRIGGER full BEFORE INSERT ON events BEGIN SELECT raise(FAIL, 'no room'); END")
    world.run("touch", "ran").refused("no room")
    assert not (world.repo / "ran").exists()


def test_secrets_and_output_are_never_stored(world):
    token = "ghp_" + "a1" * 18
    world.write("data", "printed-text")
    script = f"cat data; /bin/echo $MY_TOKEN https://me:url-password@site.test/ {token} --password flag-password; set -a; . ./.env; /bin/true $API_TOKEN"
    world.write(".env", "API_TOKEN=sourced-secret")
    world.sh(script, env={"MY_TOKEN": "variable-secret", "PLAIN": "plain-value"}).clean()
    stored = b"".join(file.read_bytes() for file in world.state.rglob("*") if file.is_file())
    assert b"site.test" in stored
    for secret in [token, "variable-secret", "sourced-secret", "plain-value", "url-password", "flag-password", "printed-text"]:
        assert secret.encode() not in stored


def test_an_export_can_be_checked_on_its_own(busy):
    lines = busy.pinfold("audit", "export").out.splitlines()
    assert not any("mangled" in line for line in lines)
    assert list(chain(lines)) == [json.loads(line)["hash"] for line in lines]
    assert all("run" in json.loads(line) for line in lines)
    verdict = busy.pinfold("audit", "verify", "--json").json()
    assert verdict["signed"] == verdict["events"] == len(lines)


@pytest.mark.parametrize(
    ("tampering", "event"),
    [
        ("UPDATE events SET uid = 5 WHERE seq = 4", 4),
        ("UPDATE events SET detail = '{}' WHERE seq = 3", 3),
        ("UPDATE events SET time = 'noon' WHERE seq = 2", 2),
        ("DELETE FROM events WHERE seq = 5", 5),
        ("DELETE FROM events WHERE seq < 3", 1),
        ("DELETE FROM events WHERE seq > 6; DELETE FROM checkpoints", 7),
        ("UPDATE postures SET json = replace(json, 'deny', 'allow')", 3),
    ],
)
def test_verify_names_the_first_bad_event(busy, tampering, event):
    edit(busy, tampering)
    done = busy.attempt("audit", "verify")
    assert done.code == 1 and f"damaged at event {event}:" in done.out


def rewrite(world, script):
    edit(world, script)
    hashes = chain(world.pinfold("audit", "export").out.splitlines())
    edit(world, "".join(f"UPDATE events SET hash = x'{it}' WHERE seq = {seq};" for seq, it in enumerate(hashes, 1)))


@pytest.mark.parametrize("cover", ["", "UPDATE meta SET value = 'other' WHERE key = 'trail'"])
def test_a_rewrite_of_the_database_alone_shows_and_is_never_signed(busy, cover):
    rewrite(busy, f"UPDATE events SET uid = 5 WHERE seq = 4; DELETE FROM checkpoints; {cover}")
    busy.run("true").clean()
    verdict = busy.attempt("audit", "verify", "--json").json()
    assert "kept beside" in verdict["fault"]["reason"] and verdict["signed"] == 0
    (busy.state / "head").unlink()
    busy.run("true").clean()
    assert busy.pinfold("audit", "verify", "--json").json()["signed"] > 0


@pytest.mark.parametrize("column", ["rule", "posture"])
def test_a_column_cannot_be_hidden_in_the_detail(busy, column):
    busy.pinfold("audit", "verify")
    edit(busy, f"""UPDATE events SET detail = '{{"{column}":"' || {column} || '",' || substr(detail, 2), {column} = NULL WHERE {column} IS NOT NULL""")
    assert "it was changed" in busy.attempt("audit", "verify").out


def test_a_rewritten_chain_shows_against_a_saved_head(busy):
    saved = busy.pinfold("audit", "verify", "--json").json()
    rewrite(busy, "UPDATE events SET uid = 5 WHERE seq = 4")
    assert "rewritten" in busy.attempt("audit", "verify").out
    edit(busy, "DELETE FROM checkpoints")
    (busy.state / "head").unlink()
    done = busy.attempt("audit", "verify", "--head", saved["head"], "--key", saved["key"])
    assert done.code == 1 and "differs from the saved head" in done.out


def test_the_signed_head_goes_to_the_log(daemon, world):
    world.run("true", space="work")
    head = world.pinfold("audit", "verify", "--json").json()["head"]
    daemon.stop()
    assert head in daemon.log.read_text()


def test_retention_prunes_and_leaves_the_chain_verifiable(busy):
    old = len(busy.events())
    time.sleep(2)
    busy.policy('[audit]\nretention = "2s"')
    busy.run("true")
    busy.policy("")
    events = busy.events()
    assert events[0]["seq"] > old and "pruned" in [event["kind"] for event in events]
    busy.pinfold("audit", "verify")
    edit(busy, f"DELETE FROM events WHERE seq = {events[0]['seq']}")
    assert busy.attempt("audit", "verify").code == 1


def test_list_filters(busy):
    def listed(*flags):
        return [json.loads(line) for line in busy.pinfold("audit", "list", "--json", *flags).out.splitlines()]

    assert [event["target"] for event in listed("--class", "vendorSyncWrite", "--kind", "denial")] == ["POST site.test/"]
    assert {event["space"] for event in listed("--space", "work")} == {"work"}
    assert [event["argv"] for event in listed("--mode", "chat", "--kind", "run.start")] == [["true"]]
    assert listed("--user", str(busy.uid), "--since", "1h") == listed() and len(listed("-n", "2")) == 2
    assert listed("--user", "54321") == listed("--until", "2001-01-01") == []
    assert "set-mode from plan to chat" in busy.pinfold("audit", "list").out


def test_searches_agree_with_the_export_across_blocks(daemon, world):
    rpc = daemon.connect()
    for number in range(2500):
        rpc.call("run", space="work", argv=["touch", ".git/config" if number % 500 == 7 else "x"], mode="plan" if number % 700 == 0 else "chat")
    time.sleep(0.7)
    expected = [event for event in world.events() if event.get("mode") == "plan"]
    assert rpc.call("audit.list", mode="plan")["events"] == expected and len(expected) >= 12
    world.pinfold("audit", "verify")
    edit(world, "DELETE FROM slices WHERE mode = 'plan'")
    assert "slices hide it" in world.attempt("audit", "verify").out


def test_list_follows(daemon, world):
    following = world.start([world.binary, "audit", "list", "--follow", "--json", "--kind", "run.start"])
    for word in ["one", "two"]:
        world.run("echo", word)
        assert json.loads(following.stdout.readline())["argv"] == ["echo", word]


def test_export_resumes_from_its_cursor(busy):
    def shipped():
        return busy.pinfold("audit", "export", "--cursor", "../cursor").out

    first = shipped()
    assert shipped() == ""
    busy.run("true")
    assert first + shipped() == busy.pinfold("audit", "export").out


def test_ocsf_is_valid(busy):
    import jsonschema
    from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema

    schemas = OcsfJsonSchemaEmbedded(get_ocsf_schema(version="1.8.0"))
    events = [json.loads(line) for line in busy.pinfold("audit", "export", "--format", "ocsf").out.splitlines()]
    for event in events:
        name = schemas.lookup_class_name_from_uid(event["class_uid"])
        jsonschema.Draft202012Validator(schemas.get_class_schema(name, event["metadata"]["profiles"])).validate(event)
    assert "unshare -U id" in [event.get("process", {}).get("cmd_line") for event in events]
    assert {event["class_uid"] for event in events} >= {1001, 1007, 4001, 4002}
    assert {(event["action_id"], event["disposition_id"]) for event in events if event["unmapped"]["kind"] == "denial"} == {(2, 2)}


@pytest.mark.needs("chromium")
def test_the_report_renders_and_runs_no_tools_text(busy):
    busy.pinfold("audit", "report", "--out", "../report.html")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    page = busy.call(["chromium", *flags, *["--no-sandbox"] * IS_ROOT, "--user-data-dir=../profile", "--dump-dom", (busy.root / "report.html").as_uri()]).out
    assert "<title>Pinfold audit report" in page and '<b id="runs">5</b>' in page
    assert "&lt;img src=x" in page and not re.search(r"<(script|img|link)", page)
    for words in ["worktreeReadOnly", "mediated", "preset shell", "from plan to chat"]:
        assert words in page


def test_a_finished_run_survives_a_kill(daemon, world):
    run = daemon.connect().sh("true")["run"]
    daemon.kill()
    world.serve()
    eventually(lambda: run in [event["run"] for event in world.events("run.end")])
    world.pinfold("audit", "verify")


@pytest.mark.needs("strace")
def test_the_trail_is_synced_with_no_further_call(world):
    trace = world.root / "trace"
    daemon = world.serve(["strace", "-Dfy", "-etrace=fdatasync", "-o", trace])
    time.sleep(1)
    before = trace.read_text().count("pinfold.db-wal")
    daemon.connect().call("run", worktree=world.repo, argv=["true"])
    eventually(lambda: trace.read_text().count("pinfold.db-wal") > before)


def test_long_commands_show_progress_on_a_terminal(daemon, world):
    rpc = daemon.connect()
    for _ in range(600):
        for refused in [rpc.send("run", argv=[]) for _ in range(100)]:
            with pytest.raises(Refused):
                rpc.answer(refused)
    terminal = Terminal(world)
    assert "Checked 50000 of " in terminal.command("pinfold audit verify")
    assert "Exported 5000 of " in terminal.command("pinfold audit export > /dev/null")
