"""`run --hosts`: a rank on each host, which all end when one fails."""

import asyncio
import contextlib
import json
import os
import re
import signal
import sys
from asyncio.subprocess import Process
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from aiotbrdma import _settings
from aiotbrdma._errors import ConnectError, RdmaError, printable
from aiotbrdma._rails.paths import INTERFACE
from aiotbrdma._run import rank as far_end
from aiotbrdma._run import remote_shell
from aiotbrdma._run.host_list import Target

_OUR_VARIABLES = _settings.SECRET, _settings.ENCRYPT, _settings.PEER_TIMEOUT, _settings.INTERFACES
_PASSED_PREFIXES = "NCCL_", "RCCL_", "GLOO_", "UCX_", "TORCH_"
_ENDING_SECONDS = 2 * far_end.GRACE_SECONDS + 5
# All but the tab.
_CONTROLS = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]|\xc2[\x80-\x9f]")


class RankError(RdmaError):
    """It carries the status with which the job ends."""

    def __init__(self, text: str, status: int) -> None:
        super().__init__(text)
        self.status = status


def _text_of(word: str) -> str:
    """A letter for each of its bytes."""
    return os.fsencode(word).decode("latin-1")


class _Rank:
    def __init__(self, target: Target, process: Process) -> None:
        self.target, self.process = target, process

    def order(self, **fields: object) -> None:
        remote_shell.send(self.process, fields)

    async def hear(self, topic: str) -> dict[str, Any]:
        """Shows its output until it reports on this topic."""
        assert self.process.stdout
        with contextlib.suppress(ValueError):  # the line is too long, or no JSON
            while line := await self.process.stdout.readline():
                kind, text = line[:1], line[1:].removesuffix(b"\n")
                if kind != far_end.REPORT:
                    self._show(1 if kind == far_end.OUTPUT else 2, text)
                elif isinstance(report := json.loads(text), dict) and topic in report:
                    return report
        raise ConnectError(f"{self.target.name}: the connection is lost")

    def _show(self, fd: int, text: bytes) -> None:
        stream = sys.stdout if fd == 1 else sys.stderr
        text = _CONTROLS.sub(b"?", text) if stream.isatty() else text
        stream.buffer.write(b"%s: %s\n" % (self.target.name.encode(), text))
        stream.buffer.flush()

    async def show_rest(self) -> None:
        with contextlib.suppress(OSError):
            await self.hear("")


def _variables(targets: Sequence[Target], rank: int, port: int) -> dict[str, str]:
    """The PET_ ones are torchrun's, which then needs no options."""
    given = {
        name: value
        for name, value in os.environ.items()
        if name in _OUR_VARIABLES or name.startswith(_PASSED_PREFIXES)
    }
    master = targets[0].address or targets[0].name.rpartition("@")[2]
    own = [at for at, target in enumerate(targets) if target == targets[rank]]
    port = int(os.environ.get("MASTER_PORT") or port)
    values = {
        "RANK": rank,
        "WORLD_SIZE": len(targets),
        "MASTER_ADDR": master,
        "MASTER_PORT": port,
        "LOCAL_RANK": own.index(rank),
        "LOCAL_WORLD_SIZE": len(own),
        "PYTHONUNBUFFERED": 1,
        "PET_NODE_RANK": rank,
        "PET_NNODES": len(targets),
        "PET_MASTER_ADDR": master,
        "PET_MASTER_PORT": port,
    }
    if all(target.address for target in targets):
        values |= {"NCCL_SOCKET_IFNAME": INTERFACE, "GLOO_SOCKET_IFNAME": INTERFACE}
    return {_text_of(name): _text_of(str(value)) for name, value in (values | given).items()}


def _directories() -> list[str]:
    here = Path.cwd()
    at_home = [f"~/{here.relative_to(Path.home())}"] if here.is_relative_to(Path.home()) else []
    return [_text_of(place) for place in (str(here), *at_home)]


class Job:
    def __init__(self, targets: Sequence[Target], rsh: str) -> None:
        self._targets, self._rsh = targets, rsh
        self._ranks: dict[int, _Rank] = {}
        # What the ranks get, if they are stopped.
        self._signal = signal.SIGTERM

    async def run(self, options: Sequence[str], command: Sequence[str]) -> None:
        """`options` are aiotbrdma's own words before the command."""
        work = asyncio.create_task(self._work(options, command))

        def stop(number: signal.Signals) -> None:
            self._signal = signal.SIGINT if number == signal.SIGINT else signal.SIGTERM
            work.cancel()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, stop, number)
        await asyncio.wait([work])
        is_done = not work.cancelled() and not work.exception()
        await asyncio.gather(*(self._end(rank, is_done) for rank in self._ranks.values()))
        if work.cancelled():
            raise RankError("the job was stopped", 128 + self._signal)
        work.result()

    async def _work(self, options: Sequence[str], command: Sequence[str]) -> None:
        await self._connect()
        ranks = [self._ranks[number] for number in range(len(self._targets))]
        port, *_ = [(await rank.hear("port"))["port"] for rank in ranks]
        job = {"options": options, "command": [*map(_text_of, command)]}
        for number, rank in enumerate(ranks):
            variables = _variables(self._targets, number, port)
            rank.order(**job, variables=variables, directories=_directories())
        lacking = [
            rank.target.name
            for rank in ranks
            if not (await rank.hear("has_command"))["has_command"]
        ]
        if lacking:
            text = f"there is no command {printable(command[0])} on {', '.join(lacking)}"
            raise RankError(f"{text}; install or copy it there, or give its full path", 127)
        for rank in ranks:
            rank.order(start=True)
        await self._watch(ranks)

    async def _connect(self) -> None:
        """On a terminal one at a time, since each may ask for a password."""
        turns = asyncio.Semaphore(1 if sys.stdin and sys.stdin.isatty() else len(self._targets))

        async def connect(number: int, target: Target) -> None:
            async with turns:
                process = await (
                    remote_shell.start_here(far_end.__name__)
                    if target.is_here
                    else remote_shell.start(
                        far_end.__name__, self._rsh, target.name, target.address
                    )
                )
            self._ranks[number] = _Rank(target, process)

        connecting = (connect(*each) for each in enumerate(self._targets))
        if errors := list(filter(None, await asyncio.gather(*connecting, return_exceptions=True))):
            raise ConnectError(". ".join(dict.fromkeys(map(str, errors))))

    async def _watch(self, ranks: Sequence[_Rank]) -> None:
        """A rank that has ended may leave processes that go on writing."""
        statuses = asyncio.Queue[tuple[int, int] | OSError]()

        async def follow(number: int, rank: _Rank) -> None:
            try:
                statuses.put_nowait((number, int((await rank.hear("status"))["status"])))
                await rank.hear("")
            except OSError as error:
                statuses.put_nowait(error)

        tasks = [asyncio.create_task(follow(*each)) for each in enumerate(ranks)]
        try:
            for _ in ranks:
                if isinstance(outcome := await statuses.get(), OSError):
                    raise outcome
                if outcome[1]:
                    raise _failure(ranks[outcome[0]].target.name, *outcome)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _end(self, rank: _Rank, is_done: bool) -> None:
        """After a success, daemons that the command has started stay."""
        rank.order(**{"leave": True} if is_done else {"signal": self._signal})
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if is_done else _ENDING_SECONDS):
                await rank.show_rest()
        await remote_shell.end(rank.process, 1)


def _failure(host: str, number: int, status: int) -> RankError:
    how = f"has exited with {status}" if status > 0 else f"was ended by signal {-status}"
    text = f"rank {number}, on {host}, {how}, so the others were stopped"
    return RankError(text, status if status > 0 else 128 - status)
