"""The asyncio client."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, Coroutine, Sequence
from typing import Any, Self, Unpack

from . import protocol
from .protocol import Json, Output, Result, RunOptions, Waiting, Word

_Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]

# Both streams at the largest `max_output`, with every byte escaped.
_LONGEST_LINE = 1 << 30


class AsyncClient(protocol.Methods[Coroutine[Any, Any, Json]]):
    """Tasks may share it: each call in progress has a connection of its own.

    Cancelling a call ends its run.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._path = os.fspath(path or protocol.default_socket())
        self._idle: list[_Connection] = []
        self._loop: asyncio.AbstractEventLoop | None = None

    async def __aenter__(self) -> Self:
        self._idle.append(await self._connection())
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._idle:
            # Its event loop may have been closed already.
            with contextlib.suppress(RuntimeError):
                self._idle.pop()[1].close()

    async def _connection(self) -> _Connection:
        """A kept connection may be to a daemon that has since been restarted, or be an earlier event loop's."""
        if self._loop is not asyncio.get_running_loop():
            self.close()
            self._loop = asyncio.get_running_loop()
        while self._idle:
            reader, writer = self._idle.pop()
            if not reader.at_eof():
                return reader, writer
            writer.close()
        try:
            return await asyncio.open_unix_connection(self._path, limit=_LONGEST_LINE)
        except OSError as error:
            raise protocol.unreachable(self._path, error) from error

    async def _exchange(self, method: str, params: Json) -> AsyncGenerator[Json, None]:
        line = protocol.encode(method, params)
        reader, writer = await self._connection()
        try:
            writer.write(line)
            while "method" in (message := protocol.decode(await reader.readline())):
                yield message
        except BaseException:
            writer.transport.abort()
            raise
        self._idle.append((reader, writer))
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
