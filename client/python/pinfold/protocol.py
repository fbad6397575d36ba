"""Messages and their types, for both clients."""

import base64
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypedDict, TypeVar

Json = dict[str, Any]
Mode = Literal["chat", "review", "plan", "orchestrate"]
Word = str | bytes | os.PathLike[str]

SYSTEM_SOCKET = "/run/pinfold/pinfold.sock"


class PinfoldError(Exception):
    """The daemon refused a call. `code` is one of the protocol's stable error codes."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code

    def __reduce__(self) -> tuple[type["PinfoldError"], tuple[int, str]]:
        return type(self), (self.code, str(self))


class RunOptions(TypedDict, total=False):
    """Give either `space` or `worktree`."""

    space: str
    worktree: str | os.PathLike[str]
    mode: Mode
    deny: Sequence[str]
    presets: Sequence[str]
    protect: Sequence[str]
    limits: Mapping[str, str | int]
    cwd: Word
    env: Mapping[str, Word]
    stdin: str | bytes
    timeout_ms: int | None
    max_output: int | None


@dataclass(slots=True)
class Denial:
    rule: str
    operation: str
    target: str
    count: int
    hint: str

    def __str__(self) -> str:
        if outcome := {"hold": "held", "removed": "removed", "staged": "staged"}.get(self.operation):
            return f"{outcome} {self.rule}: {self.target}. {self.hint}"
        return f"denied {self.rule}: {self.operation} {self.target}. {self.hint}"


@dataclass(slots=True)
class Result:
    run: str
    mode: Mode
    posture: str
    exit_code: int | None
    signal: int | None
    timed_out: bool
    error: str | None
    denials: list[Denial]
    duration_us: int
    cpu_us: int
    peak_memory_bytes: int
    stdout_bytes: bytes
    stderr_bytes: bytes
    stdout_truncated: bool
    stderr_truncated: bool

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    @property
    def status(self) -> int:
        """The exit status that `pinfold run` would have."""
        if self.timed_out:
            return 124
        return self.exit_code if self.exit_code is not None else 128 + (self.signal or 0)

    @property
    def explanation(self) -> str:
        """What did not start or was denied, and what to do: pass it on to the model."""
        return "".join(f"pinfold: {line}\n" for line in (self.error, *self.denials) if line)


@dataclass(slots=True)
class Output:
    stream: Literal["stdout", "stderr"]
    data: bytes


@dataclass(slots=True)
class Waiting:
    """The gateway holds a request until this approval is decided."""

    approval_id: int
    summary: str


def default_socket() -> str:
    if named := os.environ.get("PINFOLD_SOCKET"):
        return named
    own = os.path.join(os.environ.get("XDG_RUNTIME_DIR", "/run"), "pinfold/pinfold.sock")
    return own if os.path.exists(own) and not os.path.lexists(SYSTEM_SOCKET) else SYSTEM_SOCKET


def unreachable(path: str, cause: OSError) -> ConnectionError:
    return ConnectionError(f"cannot reach Pinfold at {path} ({cause.strerror or cause}); start it with `pinfold serve`")


def _bytes(text: str | Json) -> bytes:
    return text.encode() if isinstance(text, str) else base64.b64decode(text["base64"])


def _plain(value: object) -> object:
    if isinstance(value, bytes | os.PathLike):
        return {"base64": base64.b64encode(os.fsencode(value)).decode()}
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a {type(value).__name__} cannot be sent to Pinfold")


_ENCODER = json.JSONEncoder(separators=(",", ":"), default=_plain)


def encode(method: str, params: Json) -> bytes:
    return _ENCODER.encode({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode() + b"\n"


def decode(line: bytes) -> Json:
    if not line.endswith(b"\n"):
        raise ConnectionError("Pinfold closed the connection")
    message: Json = json.loads(line)
    return message


def result_of(message: Json) -> Json:
    if "error" in message:
        raise PinfoldError(**message["error"])
    result: Json = message["result"]
    return result


def _word(word: Word) -> Word:
    """A name that is not UTF-8 comes from `os` as a string that JSON cannot hold."""
    return word.encode(errors="surrogateescape") if isinstance(word, str) and not word.isascii() else word


def run_params(argv: Sequence[Word], options: RunOptions, stream: bool) -> Json:
    if isinstance(argv, str | bytes):
        raise TypeError('argv is a list of words; for a shell command use ["bash", "-c", command]')
    params: Json = {"argv": list(map(_word, argv)), "exact": True, "stream": stream, **options}
    if env := options.get("env"):
        params["env"] = {name: _word(value) for name, value in env.items()}
    if cwd := options.get("cwd"):
        params["cwd"] = _word(cwd)
    if "worktree" in options:
        params["worktree"] = os.fsencode(os.path.abspath(options["worktree"]))
    return params


def finished(answer: Json) -> Result:
    answer["denials"] = [Denial(*map(denial.get, Denial.__slots__)) for denial in answer["denials"]]
    answer["stdout_bytes"], answer["stderr_bytes"] = _bytes(answer["stdout"]), _bytes(answer["stderr"])
    return Result(*map(answer.__getitem__, Result.__slots__))


def event_of(message: Json) -> Output | Waiting | Result | None:
    params = message.get("params", {})
    match message.get("method"):
        case None:
            return finished(result_of(message))
        case "run.output":
            return Output(params["stream"], _bytes(params["data"]))
        case "run.waiting":
            return Waiting(params["approval_id"], params["summary"])
    return None


Answer = TypeVar("Answer")


class Methods(ABC, Generic[Answer]):
    """The calls that a harness makes most. `call` reaches every method of the protocol."""

    @abstractmethod
    def call(self, method: str, /, **params: Any) -> Answer: ...

    def create_space(
        self,
        name: str,
        worktree: str | os.PathLike[str],
        mode: Mode = "chat",
        deny: Sequence[str] = (),
        ask: Sequence[str] = (),
        protect: Sequence[str] = (),
    ) -> Answer:
        folder = os.fsencode(os.path.abspath(worktree))
        return self.call("space.create", name=name, worktree=folder, mode=mode, deny=deny, ask=ask, protect=protect)

    def set_mode(self, space: str, mode: Mode) -> Answer:
        return self.call("space.set_mode", name=space, mode=mode)

    def delete_space(self, space: str) -> Answer:
        return self.call("space.delete", name=space)

    def profile(self, space: str, tools: Sequence[Json] | None = None) -> Answer:
        """The surface and the preamble, for your own tools if you list them."""
        return self.call("profile", space=space, tools=tools)

    def check_tool(self, space: str, tool: Json) -> Answer:
        return self.call("tool.check", space=space, tool=tool)

    def verb(self, space: str, name: str, arguments: Json, agent: str | None = None) -> Answer:
        return self.call("verb", space=space, name=name, arguments=arguments, agent=agent)

    def end_turn(self, space: str, agent: str | None = None) -> Answer:
        return self.call("turn.end", space=space, agent=agent)

    def decide(self, approval_id: int, decision: Literal["approve", "reject"]) -> Answer:
        return self.call("approvals.decide", id=approval_id, decision=decision)

    def list_held(self, space: str) -> Answer:
        """The tools' own versions of protected files, which the host does not have."""
        return self.call("held.list", space=space)

    def diff_held(self, space: str, paths: Sequence[Word] = ()) -> Answer:
        return self.call("held.diff", space=space, paths=list(map(_word, paths)))

    def accept_held(self, space: str, paths: Sequence[Word] = (), *, all: bool = False) -> Answer:
        return self.call("held.accept", space=space, paths=list(map(_word, paths)), all=all)

    def drop_held(self, space: str, paths: Sequence[Word] = (), *, all: bool = False) -> Answer:
        return self.call("held.drop", space=space, paths=list(map(_word, paths)), all=all)
