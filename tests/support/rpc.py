"""The socket protocol, with nothing between the test and the bytes."""

import json
import socket


class Refused(Exception):
    def __init__(self, error):
        super().__init__(error["message"])
        self.code = error["code"]


class Connection:
    def __init__(self, path, patience):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(str(path))
        self.socket.settimeout(patience)
        self.lines = self.socket.makefile("rb")
        self.last_id = 0
        self.heard = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.lines.close()
        self.socket.close()

    def send(self, method, /, **params):
        self.last_id += 1
        message = {"jsonrpc": "2.0", "id": self.last_id, "method": method, "params": params}
        self.socket.sendall(json.dumps(message, default=str).encode() + b"\n")
        return self.last_id

    def receive(self):
        line = self.lines.readline()
        if not line.endswith(b"\n"):
            raise ConnectionResetError
        return json.loads(line)

    def answer(self, id):
        while not (found := [message for message in self.heard if message.get("id") == id]):
            self.heard.append(self.receive())
        self.heard.remove(found[0])
        if "error" in found[0]:
            raise Refused(found[0]["error"])
        return found[0]["result"]

    def call(self, method, /, **params):
        return self.answer(self.send(method, **params))

    def sh(self, script, space="work", **params):
        return self.call("run", space=space, argv=["sh", "-ec", script], **params)

    def verb(self, name, /, agent=None, **arguments):
        return self.call("verb", space="work", name=name, agent=agent, arguments=arguments)
