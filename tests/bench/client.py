"""Prints the median seconds of a warm run over a raw socket, the blocking client and the asyncio client."""

import asyncio
import json
import os
import socket
import statistics
import time

import pinfold


async def main() -> None:
    raw = socket.socket(socket.AF_UNIX)
    raw.connect(os.environ["PINFOLD_SOCKET"])
    lines, blocking, awaited = raw.makefile("rb"), pinfold.Client(), pinfold.AsyncClient()
    call = {"jsonrpc": "2.0", "id": 1, "method": "run", "params": {"space": "chat", "argv": ["/bin/true"]}}
    rounds = []
    for _ in range(2000):
        marks = [time.perf_counter()]
        raw.sendall(json.dumps(call).encode() + b"\n")
        status = json.loads(lines.readline())["result"]["exit_code"]
        marks.append(time.perf_counter())
        status |= blocking.run(["/bin/true"], space="chat").status
        marks.append(time.perf_counter())
        status |= (await awaited.run(["/bin/true"], space="chat")).status
        marks.append(time.perf_counter())
        assert status == 0
        rounds.append([end - start for start, end in zip(marks, marks[1:], strict=False)])
    print(*map(statistics.median, zip(*rounds, strict=True)))


asyncio.run(main())
