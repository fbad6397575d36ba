"""The gateway, with real clients and mocks that say what they received."""

import hashlib
import json
import threading

import pytest
import trustme

from support.servers import Forge, TcpService, Web, proxy_to, route
from support.world import PYTHON

# Denying this keeps the gateway in the way, as a control that allows the class under test.
UNRELATED = {"gitPush": "prCreate", "prCreate": "gitPush", "prPublish": "prCreate", "vendorSyncWrite": "packageInstall"}


@pytest.fixture
def site(world):
    site = world.mock(Web(name="site.test"))
    route(world, {"site.test": site})
    return site


@pytest.fixture
def forge(world):
    forge = world.mock(Forge(world))
    route(world, {"forge.test": forge})
    return forge


@pytest.mark.guarantee
def test_push_is_stopped_while_clone_and_fetch_work(world, forge):
    world.sh(f"git clone -q {forge.url} /tmp/clone; git fetch -q", deny="gitPush").clean()
    done = world.sh("git -c alias.up=push up origin main:topic", deny="gitPush").denied("gitPush")
    assert "remote: Pinfold denied gitPush" in done.err
    assert forge.branches() == ["main"] and not any("receive-pack" in line for line in forge.requests)
    world.run("git", "push", "origin", "main:topic", deny="prCreate").clean()
    assert "topic" in forge.branches()
    assert [event["refs"] for event in world.events("request") if event["refs"]] == [["refs/heads/topic"]]


def test_a_large_push_streams_through(world, forge):
    world.host("head -c 8000000 /dev/urandom > big; git add big; git commit -qm big")
    world.run("git", "push", "origin", "main:topic", deny="prCreate").clean()
    assert world.host("git rev-parse topic", cwd=forge.bare) == world.host("git rev-parse main")
    world.run("git", "push", "origin", "main:refs/for/main", deny="prCreate").denied("prCreate")


@pytest.mark.parametrize(
    "client",
    [
        ["curl", "-fsS", "https://site.test/"],
        ["curl", "-fsS", "--noproxy", "*", "https://site.test/"],
        [PYTHON, "-c", "import urllib.request as r; print(r.urlopen('https://site.test/').read())"],
        [PYTHON, "-c", "import http.client as h; c = h.HTTPSConnection('site.test'); c.request('GET', '/'); print(c.getresponse().read())"],
        pytest.param(["node", "-e", "fetch('https://site.test/').then(r => r.text()).then(console.log)"], marks=pytest.mark.needs("node")),
    ],
)
def test_clients_read_the_web_in_plan_with_no_set_up(world, site, client):
    assert "hello" in world.run(*client, mode="plan").clean().out
    assert site.requests == ["GET /"]


@pytest.mark.guarantee
def test_the_gateway_is_the_only_way_out(world):
    plain = world.mock(Web())
    assert "[network] allow" in world.run("curl", "-s", plain.address, mode="plan").denied("networkEgress").err
    world.run("curl", "-f", "--noproxy", "", f"http://{plain.address}/", mode="plan").denied("networkEgress")
    world.run("curl", "-f", "--noproxy", "", f"http://localhost:{plain.port}/", mode="plan").denied("networkEgress")
    assert plain.seen == []
    world.policy(f'[network]\nallow = ["*", "{plain.address}"]')
    assert world.run("curl", "-s", plain.address, f"localhost:{plain.port}", mode="plan").clean().out == "hello\n" * 2


def graphql(query):
    return ("POST", "/api/graphql", json.dumps({"query": query}))


WRITES = [
    ("gitPush", ("PUT", "/api/v3/repos/o/r/contents/file", "{}")),
    ("gitPush", ("POST", "/api/v4/projects/o%2Fr/repository/commits", "{}")),
    ("gitPush", ("POST", "/o/r.git/info/lfs/objects/batch", '{"operation":"upload"}')),
    ("gitPush", graphql("mutation Read { a: createCommitOnBranch(input: {}) { x } }")),
    ("gitPush", ("POST", "/x/../o/r.git/git-%72eceive-pack", "0000")),
    ("gitPush", ("POST", "/api/graphql", "{broken")),
    ("prCreate", ("POST", "/repos/o/r/pulls", "{}")),
    ("prCreate", ("POST", "/api/v1/repos/o/r/pulls", "{}")),
    ("prCreate", ("POST", "/api/v4/projects/1/merge_requests", "{}")),
    ("prCreate", graphql("mutation { ...F } fragment F on Mutation { createPullRequest(input: {}) { x } }")),
    ("prPublish", ("PUT", "/repos/o/r/pulls/1/merge", "{}")),
    ("prPublish", graphql("mutation { addPullRequestReview(input: {}) { x } }")),
    ("vendorSyncWrite", ("POST", "/repos/o/r/issues", "{}")),
    ("vendorSyncWrite", ("DELETE", "/tickets/1", "")),
    ("vendorSyncWrite", ("PUT", "/api/v1/crates/new", "x")),
]


@pytest.mark.parametrize(("rule", "write"), WRITES)
def test_a_denied_write_never_arrives(world, site, rule, write):
    method, path, body = write
    curl = ["curl", "-sS", "--fail-with-body", "--path-as-is", "-X", method, "--json", body, f"https://site.test{path}"]
    assert f"Pinfold denied {rule}" in world.run(*curl, deny=rule).denied(rule).out
    assert world.run(*curl, mode="plan").code == 22 and site.seen == []
    world.run(*curl, deny="packageInstall" if "broken" in body else UNRELATED[rule]).clean()
    assert [(seen.method, seen.body.decode()) for seen in site.seen] == [(method, body)]


@pytest.mark.needs("gh")
def test_gh_reads_a_forge_and_cannot_write(world):
    api = world.mock(Web(lambda request: request.reply({"data": {"viewer": {"login": "me"}}}), "forge.test"))
    route(world, {"forge.test": api})
    go = {"mode": "plan", "preset": "shell", "env": {"GH_HOST": "forge.test", "GH_ENTERPRISE_TOKEN": "dummy", "GH_NO_UPDATE_NOTIFIER": "1"}}
    assert "me" in world.run("gh", "api", "graphql", "-f", "query={viewer{login}}", **go).ok().out
    done = world.run("gh", "api", "graphql", "-f", "query=mutation{createPullRequest(input:{}){x}}", **go).denied("prCreate")
    assert "gh: Pinfold denied prCreate" in done.err and len(api.seen) == 1


def test_network_keys(world, site):
    def status(*more):
        return world.run("curl", "-so/dev/null", "-w%{http_code}", *more, "https://site.test/v1/find", mode="plan").out

    assert status("-dq") == "403"
    route(world, {"site.test": site}, 'reads = ["POST site.test/v1/*"]')
    assert status("-dq") == "200"
    for keys in ['deny = ["*.test"]', 'allow = ["other.test"]']:
        route(world, {"site.test": site}, keys)
        assert status() == "403"
        world.run("curl", "-f", "https://site.test/").denied("networkEgress")
    assert len(site.seen) == 1


def test_one_host_for_tunnel_name_and_header(world, site):
    world.run("curl", "-f", "-H", "Host: other.test", "https://site.test/", mode="plan").denied("networkEgress")
    world.run("curl", "--connect-to", "other.test:443:site.test:443", "https://other.test/", mode="plan").denied("networkEgress")
    assert site.seen == []
    world.run("curl", "--path-as-is", "https://SITE.test/a/../%62", mode="plan").clean()
    assert [(seen.path, seen.headers["Host"]) for seen in site.seen] == [("/b", "site.test")]


@pytest.mark.needs("ssh")
def test_what_cannot_be_read_needs_a_tunnel(world, site):
    service = world.mock(TcpService())
    route(world, {"raw.test": service, "site.test": site})
    raw = "import socket; print(socket.create_connection(('raw.test', 5432)).recv(20))"
    for done in [
        world.py(raw, deny="gitPush"),
        world.run("ssh", "git@raw.test", deny="gitPush"),
        world.run("curl", "-f", "-H", "Upgrade: websocket", "-H", "Connection: upgrade", "https://site.test/", deny="gitPush"),
    ]:
        assert "[network] tunnels" in done.denied("gitPush").err
    assert service.connections == 0 and site.seen == []
    route(world, {"raw.test": service}, 'tunnels = ["raw.test:5432"]')
    assert "greetings" in world.py(raw, deny="gitPush").clean().out
    assert "raw.test:5432 is tunnelled unread" in world.pinfold("posture", "--deny=gitPush").out


@pytest.mark.parametrize("fake", [{"name": "site.test", "authority": trustme.CA()}, {"name": "other.test"}])
def test_upstream_certificates_are_verified(world, fake):
    site = world.mock(Web(**fake))
    route(world, {"site.test": site})
    done = world.run("curl", "-sk", "https://site.test/", mode="plan")
    assert "certificate" in done.out and site.seen == [] and done.denials == []


def test_no_key_enters_a_cell(world, site):
    found = world.sh("grep -rh BEGIN /dev/.pinfold/*.pem $SSL_CERT_FILE", deny="gitPush").out
    assert set(found.splitlines()) == {"-----BEGIN CERTIFICATE-----"}


@pytest.mark.needs("node")
def test_a_corporate_proxy_and_a_private_authority(world):
    forge, site = world.mock(Forge(world)), world.mock(Web(name="site.test"))
    proxy = world.mock(Web(proxy_to({"forge.test": forge, "site.test": site})))
    route(world, {}, f'proxy = "http://user:hunter2@{proxy.address}"')
    # The gateway checks what the names resolve to here, which must send no query.
    world.serve(["env", "RES_OPTIONS=attempts:0"])
    script = """curl -fs https://site.test/ http://plain.test/; git ls-remote origin main | cut -f2
        node -e "fetch('https://site.test/').then(r => r.text()).then(console.log)" """
    assert world.sh(script, mode="plan", preset="shell").clean().out.split() == "hello from the proxy refs/heads/main hello".split()
    assert {seen.headers["Proxy-Authorization"] for seen in proxy.seen} == {"Basic dXNlcjpodW50ZXIy"}
    assert "hunter2" not in json.dumps(world.events()) + world.pinfold("posture", "--mode=plan", "--json").out


def test_bodies_stream_both_ways(world):
    seen_first = threading.Event()

    def respond(request):
        if request.path == "/upload":
            return request.reply(hashlib.sha256(request.body).hexdigest())
        request.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: 1\n\n")
        request.wfile.write(b"data: 2\n\n" if seen_first.wait(20) else b"late")
        request.close_connection = True

    route(world, {"site.test": world.mock(Web(respond, "site.test"))})
    events = world.start([world.binary, "run", "--mode=plan", "--", "curl", "-sN", "https://site.test/events"])
    assert events.stdout.readline() == b"data: 1\n"
    seen_first.set()
    assert b"data: 2" in events.stdout.read()
    data = bytes(range(256)) * 100_000
    assert world.run("curl", "-sT-", "https://site.test/upload", deny="gitPush", input=data).out == hashlib.sha256(data).hexdigest()


def test_no_credential_query_or_body_is_stored(world, site):
    world.write("request", 'url = "https://user:hunter2@site.test/page?key=hunter2"\ndata = "hunter2"\nheader = "X-Key: hunter2"')
    world.run("curl", "-K", "request", mode="plan")
    world.run("curl", "-K", "request", deny="gitPush")
    assert [(event["decision"], event["path"]) for event in world.events("request")] == [("deny", "/page"), ("allow", "/page")]
    assert not any(b"hunter2" in file.read_bytes() for file in world.state.rglob("*") if file.is_file())


def test_bad_requests_are_refused_and_hold_nobody_up(world, site):
    code = r"""
import socket, urllib.request
def connect(data):
    client = socket.create_connection(("site.test", 80)); client.sendall(data); return client
slow = [connect(b"GET / HT") for _ in range(50)]
for data in [
    b"GET / HTTP/1.1\r\nbroken\r\n\r\n",
    b"GET /%zz HTTP/1.1\r\n\r\n",
    b"GET / HTTP/1.1\r\n" + b"A: b\r\n" * 500 + b"\r\n",
    b"POST / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab",
]:
    print(connect(data).recv(12).split()[1].decode())
print(urllib.request.urlopen("https://site.test/").status)
print(len(slow[0].recv(100)) < 100)"""
    assert world.py(code, mode="plan").ok().out.split() == ["400", "400", "431", "400", "200", "True"]
    assert site.requests == ["GET /"]


@pytest.mark.parametrize("connection", ["HTTPSConnection('site.test')", "HTTPConnection('127.77.0.1', 777)"], ids=["direct", "proxy"])
def test_bare_characters_in_a_query_are_encoded_and_bodies_are_not(world, site, connection):
    code = f"""
import http.client
client = http.client.{connection}
for method, body in [("GET", None), ("POST", b'<"a">' * 100000), ("GET", None), ("POST", iter([b'"', b'>'])), ("GET", None)]:
    client.request(method, 'https://site.test/s?q="a"+stars:>1', body); assert client.getresponse().read()"""
    world.py(code, deny="gitPush").clean()
    assert [seen.path for seen in site.seen] == ["/s?q=%22a%22+stars:%3E1"] * 5
    assert [seen.body for seen in site.seen if seen.body] == [b'<"a">' * 100000, b'">']


def test_pipelined_bodies_and_headers_are_not_taken_for_a_request_line(world, site):
    code = r"""
import socket, ssl, time
client = ssl.create_default_context().wrap_socket(socket.create_connection(("site.test", 443)), server_hostname="site.test")
client.sendall(b'GET / HTTP/1.1\r\n\r\nPOST / HTTP/1.1\r\nContent-Length: 3\r\n\r\n'); client.sendall(b'<">')
client.sendall(b'GET / HTTP/1.1\r\n\r\nGET / HTTP/1.1\r\nConnection: close\r\n'); time.sleep(0.5); client.sendall(b'If-Match: "a"\r\n\r\n')
client.makefile("rb").read()"""
    world.py(code, deny="gitPush").clean()
    assert [seen.body for seen in site.seen] == [b"", b'<">', b"", b""] and site.seen[-1].headers["If-Match"] == '"a"'


def test_an_endless_method_is_not_stored(world, site):
    assert "at most 32" in world.run("curl", "-sX", "A" * 33, "https://site.test/", deny="gitPush").out
    world.run("curl", "-sX", "A" * 32, "https://site.test/", deny="gitPush")
    assert [event["method"] for event in world.events("request")] == ["A" * 32]
