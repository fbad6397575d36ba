"""The asyncio client."""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncGenerator, Coroutine, Sequence
from typing import Any, Self, Unpack

from . import protocol
from .protocol import Json, Output, Result, RunOptions, Waiting, Word

_CHUNK = 1 << 16


class _Connection:
    """A bare socket, as asyncio's streams drop what is still to be read once a write fails."""

    def __init__(self) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.setblocking(False)
        self._unread = bytearray()

    async def send(self, line: bytes) -> bool:
        """False if the daemon has closed the connection."""
        try:
            await asyncio.get_running_loop().sock_sendall(self.socket, line)
        except (BrokenPipeError, ConnectionResetError):
            return False
        except BaseException:
            self.socket.close()
            raise
        return True

    async def receive(self) -> Json:
        searched = 0
        while (end := self._unread.find(b"\n", searched)) < 0:
            searched = len(self._unread)
            # A read that finds data waiting gives other tasks no turn.
            await asyncio.sleep(0)
            if not (chunk := await asyncio.get_running_loop().sock_recv(self.socket, _CHUNK)):
                break
            self._unread += chunk
        line = bytes(self._unread[: end + 1])
        del self._unread[: end + 1]
        return protocol.decode(line)


class AsyncClient(protocol.Methods[Coroutine[Any, Any, Json]]):
    """Tasks may share it: each call in progress has a connection of its own.

    Cancelling a call ends its run.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._path = os.fspath(path or protocol.default_socket())
        self._idle: list[_Connection] = []
        self._owner = os.getpid()

    async def __aenter__(self) -> Self:
        self._idle.append(await self._connect())
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().socket.close()

    async def _connect(self) -> _Connection:
        connection = _Connection()
        try:
            await asyncio.get_running_loop().sock_connect(connection.socket, self._path)
        except BaseException as error:
            connection.socket.close()
            if isinstance(error, OSError):
                raise protocol.unreachable(self._path, error) from error
            raise
        return connection

    async def _send(self, line: bytes) -> _Connection:
        """A kept connection may be to a daemon that has since been restarted, or be a forking parent's."""
        if self._owner != os.getpid():
            self.close()
            self._owner = os.getpid()
        while self._idle:
            kept = self._idle.pop()
            if await kept.send(line):
                return kept
            kept.socket.close()
        fresh = await self._connect()
        # A daemon that turns a connection away says why, and that is still to be read.
        await fresh.send(line)
        return fresh

    async def _exchange(self, method: str, params: Json) -> AsyncGenerator[Json, None]:
        connection = await self._send(protocol.encode(method, params))
        try:
            while "method" in (message := await connection.receive()):
                yield message
        except BaseException:
            # This ends the run, if it is one.
            connection.socket.close()
            raise
        # An answer to no call comes from a daemon that is about to close the connection.
        if message.get("id") is None:
            connection.socket.close()
        else:
            self._idle.append(connection)
        yield message

    async def call(self, method: str, /, **params: Any) -> Json:
        return protocol.result_of([message async for message in self._exchange(method, params)][-1])

    async def run(self, argv: Sequence[Word], **options: Unpack[RunOptions]) -> Result:
        """A tool that fails or is denied something gives a result. Only a refused call raises."""
        return protocol.finished(await self.call("run", **protocol.run_params(argv, options, stream=False)))

    async def stream(
        self, argv: Sequence[Word], **options: Unpack[RunOptions]
    ) -> AsyncGenerator[Output | Waiting | Result, None]:
        """Yields output as it comes, and the result last. Closing the generator ends the run."""
        params = protocol.run_params(argv, options, stream=True)
        async with contextlib.aclosing(self._exchange("run", params)) as messages:
            async for message in messages:
                if event := protocol.event_of(message):
                    yield event
