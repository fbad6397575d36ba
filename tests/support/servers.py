"""Loopback servers that remember what reached them."""

import contextlib
import http.server
import json
import os
import select
import socket
import socketserver
import ssl
import subprocess
import threading
from dataclasses import dataclass
from email.message import Message
from urllib.parse import urlsplit

import trustme

AUTHORITY = trustme.CA()


@dataclass
class Seen:
    method: str
    path: str
    headers: Message
    body: bytes


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = bytearray()
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return bytes(body)

    def reply(self, body=b"", status=200, kind="text/plain", headers=()):
        if isinstance(body, dict | list):
            body, kind = json.dumps(body), "application/json"
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for name, value in {"Content-Type": kind, "Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def serve(self):
        self.body = self.read_body()
        self.server.seen.append(Seen(self.command, self.path, self.headers, self.body))
        self.server.respond(self)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_CONNECT = serve


class Served(socketserver.ThreadingMixIn):
    daemon_threads = True
    request_queue_size = 128

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass


class Web(Served, socketserver.TCPServer):
    """With a name it speaks TLS, under a certificate for that name."""

    def __init__(self, respond=lambda request: request.reply("hello\n"), name=None, authority=AUTHORITY):
        super().__init__(("127.0.0.1", 0), Handler)
        self.respond, self.seen, self.port = respond, [], self.server_address[1]
        self.address = f"127.0.0.1:{self.port}"
        if name:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert(name).configure_cert(context)
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)

    @property
    def requests(self):
        return [f"{seen.method} {seen.path}" for seen in self.seen]


class Greeter(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.connections += 1
        self.request.sendall(b"greetings\n")


class UnixService(Served, socketserver.UnixStreamServer):
    def __init__(self, path):
        super().__init__(str(path), Greeter)
        self.connections = 0


class TcpService(Served, socketserver.TCPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Greeter)
        self.connections, self.port = 0, self.server_address[1]
        self.address = f"127.0.0.1:{self.port}"


def route(world, servers, network="", rest=""):
    """Has the gateway dial a mock for each name, and trust the mocks' authority."""
    authority = world.write(world.root / "authority.pem", AUTHORITY.cert_pem.bytes().decode())
    names = "".join(f'"{name}" = "{server.address}"\n' for name, server in servers.items())
    world.policy(f'{rest}\n[network]\nca_files = ["{authority}"]\n{network}\n[network.resolve]\n{names}')


def git_backend(root, login=None):
    def respond(request):
        if login and request.headers["Authorization"] != login:
            return request.reply(status=401, headers={"WWW-Authenticate": 'Basic realm="git"'})
        url = urlsplit(request.path)
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "test",
            "REQUEST_METHOD": request.command,
            "PATH_INFO": url.path,
            "QUERY_STRING": url.query,
            "CONTENT_TYPE": request.headers["Content-Type"] or "",
            "HTTP_CONTENT_ENCODING": request.headers["Content-Encoding"] or "",
            "HTTP_GIT_PROTOCOL": request.headers["Git-Protocol"] or "",
        }
        owner = root.stat().st_uid
        output = subprocess.run(["git", "http-backend"], env=env, input=request.body, capture_output=True, user=owner, cwd=root)
        head, body = output.stdout.split(b"\r\n\r\n", 1)
        headers = dict(line.split(": ", 1) for line in head.decode().split("\r\n"))
        request.reply(body, int(headers.pop("Status", "200")[:3]), headers=headers)

    return respond


class Forge(Web):
    """Serves the world's repository as its remote `origin`."""

    def __init__(self, world, login=None, tls=True):
        self.world, self.bare = world, world.root / "forge/project.git"
        world.host(f"git clone -q --bare . {self.bare}")
        super().__init__(git_backend(self.bare.parent, login), "forge.test" if tls else None)
        self.url = "https://forge.test/project.git" if tls else f"http://{self.address}/project.git"
        world.host(f"git remote add origin {self.url}")

    def branches(self):
        return self.world.host("git branch --format='%(refname:short)'", cwd=self.bare).split()


def proxy_to(servers):
    """A corporate proxy that knows only these names."""

    def respond(request):
        if request.command != "CONNECT":
            return request.reply("from the proxy\n")
        with socket.create_connection(servers[request.path.split(":")[0]].server_address) as far:
            request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            near, request.close_connection = request.connection, True
            with contextlib.suppress(OSError):
                while ready := select.select([near, far], [], [], 10)[0]:
                    if not (data := ready[0].recv(65536)):
                        break
                    (far if ready[0] is near else near).sendall(data)

    return respond
