"""pip, npm and cargo against a tiny registry."""

import base64
import hashlib
import io
import json
import subprocess
import tarfile
import zipfile

import pytest

from support.servers import Web, route
from support.world import PYTHON

URL = "https://registry.test"


def tarball(files):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return data.getvalue()


def wheel():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("tiny.py", "print('tiny')")
        archive.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        archive.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("tiny-1.0.dist-info/RECORD", "")
    return data.getvalue()


@pytest.fixture
def registry(world):
    module = tarball({"package/package.json": '{"name":"tiny","version":"1.0.0"}', "package/index.js": "console.log('tiny')"})
    crate = tarball({"tiny-1.0.0/Cargo.toml": '[package]\nname="tiny"\nversion="1.0.0"', "tiny-1.0.0/src/lib.rs": ""})
    dist = {"tarball": f"{URL}/tiny/-/tiny-1.0.0.tgz", "integrity": "sha512-" + base64.b64encode(hashlib.sha512(module).digest()).decode()}
    pages = {
        "/simple/tiny/": '<a href="/files/tiny-1.0-py3-none-any.whl">tiny</a>',
        "/files/tiny-1.0-py3-none-any.whl": wheel(),
        "/tiny": {"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": {"name": "tiny", "version": "1.0.0", "dist": dist}}},
        "/tiny/-/tiny-1.0.0.tgz": module,
        "/index/config.json": {"dl": f"{URL}/crates"},
        "/index/ti/ny/tiny": json.dumps({"name": "tiny", "vers": "1.0.0", "deps": [], "features": {}, "cksum": hashlib.sha256(crate).hexdigest()}),
        "/crates/tiny/1.0.0/download": crate,
        "/releases/notes-1.0.tar.gz": b"an ordinary archive",
    }
    server = world.mock(Web(lambda request: request.reply(pages.get(request.path, ""), 200 if request.path in pages else 404, "text/html"), "registry.test"))
    route(world, {"registry.test": server})
    world.env |= {"PIP_INDEX_URL": f"{URL}/simple", "PIP_DISABLE_PIP_VERSION_CHECK": "1", "npm_config_registry": URL}
    world.env |= {"npm_config_audit": "false", "npm_config_update_notifier": "false"}
    return server


def downloads(registry):
    return [seen.path for seen in registry.seen if seen.path.endswith((".whl", ".tgz", "/download"))]


def test_pip(world, registry):
    pip = f"{PYTHON} -m pip"
    assert "1.0" in world.sh(f"{pip} index versions tiny; curl -fs {URL}/releases/notes-1.0.tar.gz", deny="packageInstall").clean().out
    done = world.sh(f"{pip} install --target lib tiny", deny="packageInstall", flags=["--quiet"]).denied("packageInstall")
    assert "Pinfold denied packageInstall" in done.err and downloads(registry) == []
    assert world.sh(f"{pip} -q install --target lib tiny; {PYTHON} lib/tiny.py", deny="gitPush").clean().out == "tiny\n"


@pytest.mark.needs("npm")
def test_npm(world, registry):
    world.write("package.json", '{"name":"demo","version":"1.0.0"}')
    assert world.sh("npm view tiny version", deny="packageInstall").clean().out == "1.0.0\n"
    done = world.sh("npm pack tiny", deny="packageInstall", flags=["--quiet"]).denied("packageInstall")
    assert "Pinfold denied packageInstall" in done.err and downloads(registry) == []
    world.sh("npm publish --//registry.test/:_authToken=x", deny="vendorSyncWrite").denied("vendorSyncWrite")
    assert {seen.method for seen in registry.seen} == {"GET"}
    assert world.sh("npm install tiny >/dev/null; node -r tiny -e ''", deny="gitPush").clean().out == "tiny\n"


@pytest.mark.needs("npm")
def test_npm_uses_the_hosts_cache_and_leaves_it_alone(world, registry):
    world.write("package.json", "{}")
    world.sh("npm install --cache warm tiny", deny="gitPush").clean()
    world.host("mv warm ~/.npm; rm -r node_modules")
    before = world.host("find ~/.npm -printf '%p %T@\n'")
    assert world.sh("npm ci --offline >/dev/null; node -r tiny -e ''", deny="networkEgress").clean().out == "tiny\n"
    assert world.host("find ~/.npm -printf '%p %T@\n'") == before


@pytest.mark.needs("rustc")
def test_cargo(world, registry):
    world.env["PATH"] += ":" + subprocess.check_output(["rustc", "--print", "sysroot"], text=True).strip() + "/bin"
    world.env |= {"CARGO_REGISTRIES_MOCK_INDEX": f"sparse+{URL}/index/", "CARGO_NET_RETRY": "0"}
    world.write("Cargo.toml", '[package]\nname="demo"\n[dependencies]\ntiny={version="1",registry="mock"}')
    world.write("src/lib.rs", "")
    (world.home / ".cargo").mkdir()
    world.run("cargo", "generate-lockfile", deny="packageInstall").clean()
    world.run("cargo", "fetch", deny="packageInstall").denied("packageInstall")
    assert downloads(registry) == []
    world.run("cargo", "build", deny="gitPush").clean()
    assert len(downloads(registry)) == 1 and list((world.home / ".cargo").iterdir()) == []
