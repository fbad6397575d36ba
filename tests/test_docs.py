"""The manual's examples run, and its links and lists are true."""

import re
import sys

import pytest

from support.world import SOURCE

PAGES = [*SOURCE.glob("*.md"), *SOURCE.glob("docs/*.md")]


def blocks(language):
    found = {page.name: re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S) for page in sorted(PAGES)}
    return [pytest.param(texts, id=name) for name, texts in found.items() if texts]


@pytest.mark.parametrize("host", [("user", None)], indirect=True)
@pytest.mark.parametrize("texts", blocks("sh"))
def test_shell_examples(world, texts):
    assert world.host("".join(texts), env={"TMPDIR": str(world.home)})


@pytest.mark.parametrize("texts", blocks("python"))
def test_python_examples(daemon, world, texts):
    assert world.call([sys.executable, "-c", "".join(texts)], env={"PYTHONPATH": str(SOURCE / "client/python")}).ok().out


@pytest.mark.parametrize("texts", blocks("toml"))
def test_policy_examples(world, texts):
    for text in texts:
        assert "ok" in world.pinfold("policy", "check", world.write("example.toml", text)).out


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            assert not anchor or f"# {anchor.replace('-', ' ')}\n" in target.read_text().lower(), (page, anchor)


def test_every_method_is_documented():
    methods = re.findall(r'^    "([a-z_.]+)": \w+ =>', (SOURCE / "protocol/src/api/mod.rs").read_text(), re.M)
    assert len(methods) > 30 and all(f"`{method}`" in (SOURCE / "docs/protocol.md").read_text() for method in methods)
