"""The policy file: as people save it, with mistakes, and reloaded."""

import signal

import pytest

from support.world import SOURCE, eventually

GOOD = 'version = 1\n[effects]\ngitPush = "deny"\n'


@pytest.mark.parametrize("saved", [GOOD, GOOD.replace("\n", "\r\n"), "\ufeff" + GOOD, GOOD.rstrip(), "# é\n\n\t" + GOOD])
def test_files_as_people_save_them_load(world, saved):
    world.policy_file.write_bytes(saved.encode())
    stance = world.pinfold("posture", "--json").json()["classes"]["gitPush"]
    assert (stance["decision"], stance["source"], stance["strength"]) == ("deny", "policy", "partial")


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("version = 1\n[efects]", 2, 'did you mean "effects"'),
        ('version = 1\n[effects]\nGitPush = "deny"', 3, 'did you mean "gitPush"'),
        ('version = 1\n[effects]\ngitPush = "Deny"', 3, 'did you mean "deny"'),
        ('version = 1\n[effects]\n\nfileDelete = "ask"', 4, 'cannot be "ask"'),
        ('version = 1\n[files]\nhide = ["~/*.pem"]', 3, "wildcards"),
        ('version = 1\n[files]\nhide = ["private"]', 3, "must begin with /"),
        ('version = 1\n[files]\nhide = ["/home/$USER/x"]', 3, "not expanded"),
        ('version = 1\n[files]\nprotect = ["{a,b}"]', 3, "not expanded"),
        ('version = 1\n[audit]\nretention = "6m"', 3, "would be minutes"),
        ('version = 1\n[audit]\nretention = "0s"', 3, "keep no event"),
        ("version = 1\n[per_user]\nconnections = 0", 3, "above 0"),
        ('version = 1\n[network]\ndeny = ["https://site.test"]', 3, "without scheme"),
        ('version = 1\n[network]\nreads = ["PSOT a.test/"]', 3, '"POST"'),
        ('version = 1\n[limits]\nmemory = "8 gigs"', 3, "not a size"),
        ("version\xa0= 1", 1, "version\\u{a0}= 1"),
        ("version = 2", 1, "version 1"),
        ("", 1, "version = 1"),
        (GOOD.encode("utf-16"), 1, "UTF-8"),
        pytest.param("version = 1\n" + "#" * (1 << 20), 1, "1 MiB", id="oversized"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_nothing_runs(world, text, line, words):
    world.policy_file.write_bytes(text.encode() if isinstance(text, str) else text)
    for done in [world.attempt("policy", "check", world.policy_file), world.run("echo", "ran")]:
        assert f"policy.toml:{line}:" in done.refused(words).err and done.out == ""


def test_a_missing_policy_or_one_in_the_worktree_is_refused(world):
    world.run("true", flags=["--policy", "../missing.toml"]).refused("cannot read the policy")
    world.run("true", flags=["--policy", world.write("policy.toml", GOOD)]).refused("lies in the worktree")


def test_the_packaged_policy_loads_with_every_comment_lifted(world):
    lines = (SOURCE / "packaging/policy.toml").read_text().splitlines()
    lifted = "\n".join(line.removeprefix("#") if line[1:2] not in (" ", "") else line for line in lines)
    authority = "/etc/ssl/certs/ca-certificates.crt"
    world.policy_file.write_text(lifted.replace("/etc/corp/ca.pem", authority).replace("pinfold-audit", "root"))
    assert lifted.count("\n[") > 8 and "ok" in world.pinfold("policy", "check", world.policy_file).out


def test_a_reload_applies_from_the_next_run_and_a_bad_one_does_not(daemon, world):
    world.sh("true | true", space="work").clean()
    world.policy('[effects]\nprocessSpawn = "deny"')
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: "reloaded" in daemon.log.read_text())
    world.sh("true | true", space="work").denied("processSpawn")
    world.policy("broken")
    world.attempt("policy", "reload").refused("policy.toml:2")
    world.sh("true | true", space="work").denied("processSpawn")
    assert ["processSpawn" in event["text"] for event in world.events("policy")] == [False, True]
