"""The blocking client."""

import contextlib
import io
import os
import socket
from collections.abc import Generator, Sequence
from typing import Any, Self, Unpack

from . import protocol
from .protocol import Json, Output, Result, RunOptions, Waiting, Word

_Connection = tuple[socket.socket, io.BufferedReader]


def _close(connection: _Connection) -> None:
    for part in connection:
        part.close()


class Client(protocol.Methods[Json]):
    """Threads may share it: each call in progress has a connection of its own."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._path = os.fspath(path or protocol.default_socket())
        self._idle, self._owner = [self._connect()], os.getpid()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._idle:
            _close(self._idle.pop())

    def _connect(self) -> _Connection:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(self._path)
        except OSError as error:
            connection.close()
            raise protocol.unreachable(self._path, error) from error
        return connection, connection.makefile("rb")

    def _send(self, line: bytes) -> _Connection:
        """A kept connection may be to a daemon that has since been restarted, or be a forking parent's."""
        if self._owner != os.getpid():
            self.close()
            self._owner = os.getpid()
        with contextlib.suppress(IndexError):
            while True:
                kept = self._idle.pop()
                with contextlib.suppress(BrokenPipeError):
                    kept[0].sendall(line)
                    return kept
                _close(kept)
        fresh = self._connect()
        # A daemon that turns a connection away says why, and that is still to be read.
        with contextlib.suppress(BrokenPipeError):
            fresh[0].sendall(line)
        return fresh

    def _exchange(self, method: str, params: Json) -> Generator[Json, None, None]:
        connection = self._send(protocol.encode(method, params))
        try:
            while "method" in (message := protocol.decode(connection[1].readline())):
                yield message
        except BaseException:
            # This ends the run, if it is one.
            _close(connection)
            raise
        self._idle.append(connection)
        yield message

    def call(self, method: str, /, **params: Any) -> Json:
        *_, answer = self._exchange(method, params)
        return protocol.result_of(answer)

    def run(self, argv: Sequence[Word], **options: Unpack[RunOptions]) -> Result:
        """A tool that fails or is denied something gives a result. Only a refused call raises."""
        return protocol.finished(self.call("run", **protocol.run_params(argv, options, stream=False)))

    def stream(
        self, argv: Sequence[Word], **options: Unpack[RunOptions]
    ) -> Generator[Output | Waiting | Result, None, None]:
        """Yields output as it comes, and the result last. Closing the generator ends the run."""
        with contextlib.closing(self._exchange("run", protocol.run_params(argv, options, stream=True))) as messages:
            yield from filter(None, map(protocol.event_of, messages))
