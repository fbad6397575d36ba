"""Runs tools through a Pinfold daemon.

with pinfold.Client() as client:
    print(client.run(["git", "status"], worktree=".", mode="plan").stdout)
"""

from .asynchronous import AsyncClient
from .blocking import Client
from .protocol import Denial, Mode, Output, PinfoldError, Result, RunOptions, Waiting

__all__ = ["AsyncClient", "Client", "Denial", "Mode", "Output", "PinfoldError", "Result", "RunOptions", "Waiting"]
