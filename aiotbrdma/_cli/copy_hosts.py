"""How `cp` reaches a host: by what serves there, or else by a far end that it starts itself."""

import asyncio
import contextlib
import json
import os
import secrets
import socket
import sys
from collections.abc import Sequence
from typing import NamedTuple

import aiotbrdma as rdma
from aiotbrdma import _settings
from aiotbrdma._control.life_signs import knock
from aiotbrdma._errors import explain, printable
from aiotbrdma._rails.url import parse_either
from aiotbrdma._run import remote_shell
from aiotbrdma._run.host_list import Target
from aiotbrdma.files._sharing import read_addresses

_FAR_END = "aiotbrdma.files._far_end"
_PROBE_SECONDS, _LOGIN_SECONDS, _ENDING_SECONDS = 2.0, 60.0, 2.0
_PASSED = _settings.ENCRYPT, _settings.PEER_TIMEOUT


class Options(NamedTuple):
    rails: Sequence[str] = ()
    port: int | None = None
    rsh: str = "ssh"
    follows_links: bool = False
    # Whether the copy goes into Hugging Face's cache, which no server reaches.
    needs_cache: bool = False


class Reached(NamedTuple):
    connection: rdma.Connection
    # Hugging Face's there. None if the host serves a directory.
    cache: str | None = None


class Hosts:
    """What it has opened or started ends with it."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._shells: list[asyncio.subprocess.Process] = []
        self._secret = secrets.token_hex(32)
        # For the hosts that serve, and for those that were started.
        self._endpoints: dict[bool, rdma.Endpoint] = {}
        self._login = asyncio.Lock()
        self.may_prompt = bool(sys.stdin and sys.stdin.isatty())

    async def __aenter__(self) -> "Hosts":
        return self

    async def __aexit__(self, *exception: object) -> None:
        for endpoint in self._endpoints.values():
            for connection in endpoint.connections if exception[0] else ():
                connection.abort()
            with contextlib.suppress(rdma.RdmaError, TimeoutError):  # each outcome is known
                async with asyncio.timeout(_ENDING_SECONDS):
                    await endpoint.close()
        await asyncio.gather(*(remote_shell.end(shell, _ENDING_SECONDS) for shell in self._shells))

    def _endpoint(self, *, is_started: bool) -> rdma.Endpoint:
        if is_started not in self._endpoints:
            self._endpoints[is_started] = rdma.Endpoint(secret=self._secret if is_started else None)
        return self._endpoints[is_started]

    async def _connect_to_server(self, host: str) -> Reached:
        rails, port, *_ = self._options
        places = rails or [f"{host}:{port}" if port else host]
        return Reached(await self._endpoint(is_started=False).connect(*places))

    async def reach(self, target: Target) -> Reached:
        options, host = self._options, target.name
        if options.rails or options.port:
            return await self._connect_to_server(host)
        if target.known and target.trouble:
            raise rdma.ConnectError(target.trouble)
        # Where relays do not route, that is its address on a cable.
        address = target.known.address if target.known else ""
        if "@" in host or options.needs_cache:
            return await self._start(host, address, target.is_here)
        if not (refusal := await knock(parse_either(address or host), _PROBE_SECONDS)):
            return await self._connect_to_server(host)
        try:
            return await self._start(host, address, target.is_here)
        except remote_shell.LoginError as failure:
            if isinstance(refusal, socket.gaierror):
                cause = target.trouble or f"the name is unknown ({explain(refusal)})"
                advice = str(failure).removeprefix(f"{host}: ")
                raise rdma.ConnectError(f"{host}: {cause}. If it is right: {advice}.") from None
            try:  # a server may be just starting
                return await self._connect_to_server(host)
            except rdma.ConnectError as error:
                raise rdma.ConnectError(
                    f"{failure}, or run `aiotbrdma serve` there ({error})"
                ) from None

    async def _start(self, host: str, address: str, is_here: bool) -> Reached:
        async with self._login if self.may_prompt else asyncio.timeout(_LOGIN_SECONDS):
            self._shells.append(
                shell := await remote_shell.start_here(_FAR_END)
                if is_here
                else await remote_shell.start(
                    _FAR_END, self._options.rsh, host.strip("[]"), address
                )
            )
        assert shell.stdout
        job = self._options._asdict() | {"name": host.rpartition("@")[2], "secret": self._secret}
        job["variables"] = {name: os.environ[name] for name in _PASSED if name in os.environ}
        remote_shell.send(shell, job)
        try:
            async with asyncio.timeout(_LOGIN_SECONDS):
                told = json.loads(await shell.stdout.readline() or '{"error": "it has ended"}')
            if "error" in told:
                raise rdma.ConnectError(printable(told["error"]))
            addresses, cache = read_addresses(told["addresses"]), str(told["cache"])
        except (ValueError, LookupError, TypeError, OSError) as error:
            raise rdma.ConnectError(f"{host}: aiotbrdma does not start: {explain(error)}") from None
        return Reached(await self._endpoint(is_started=True).connect(*addresses), cache)
