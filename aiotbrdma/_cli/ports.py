"""`aiotbrdma expose` and `aiotbrdma forward`: TCP ports of other programs, over all rails."""

import asyncio
import contextlib
import errno
import functools
import logging
import re
import resource
import socket
from typing import NamedTuple

import click

import aiotbrdma as rdma
from aiotbrdma._cli.options import encrypt_option
from aiotbrdma._cli.signals import run_until_stopped
from aiotbrdma._control.tunnels import reset_on_close
from aiotbrdma._errors import explain
from aiotbrdma._rails import sockets
from aiotbrdma._rails.url import DEFAULT_PORT

logger = logging.getLogger("aiotbrdma")

_EXPOSE_PORT = DEFAULT_PORT + 1
_LOOPBACKS = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}
_PAUSE_AFTER_FAILURE = 0.1
_ROUTE = re.compile(r"(?:([0-9]+):)?(\[[^\]]+\]|[^:\[\]/\s]+):([0-9]+)")

_port_option = click.option(
    "--port",
    type=click.IntRange(1, 65535),
    default=_EXPOSE_PORT,
    help=f"Where `expose` meets `forward`, if not at {_EXPOSE_PORT}. It is no forwarded port.",
)


def _allow_many_sockets() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


# ---- expose ----


def _parse_port(text: str) -> int:
    if not (re.fullmatch("[0-9]+", text) and 0 < int(text) <= 65535):
        raise ValueError(f"{text!r} is no port; give numbers alone, as in `expose 8000 8001`")
    return int(text)


@click.command()
@click.argument("ports", metavar="PORT...", nargs=-1, required=True, type=_parse_port)
@_port_option
@encrypt_option
def expose(ports: tuple[int, ...], port: int) -> None:
    """Let hosts that have the secret reach these TCP ports on this host's loopback."""
    if port in ports:
        raise click.UsageError(f"expose itself listens at {port}; give it another with --port")

    async def run() -> None:
        async with rdma.Endpoint() as endpoint:
            endpoint.handle("check", functools.partial(_check, ports))
            endpoint.handle("connect", functools.partial(_connect, ports))
            try:
                listener = await endpoint.listen(port=port)
            except OSError as error:
                raise click.ClickException(
                    f"{explain(error)}; one `expose` takes all ports, and a second needs --port"
                ) from None
            listed = ", ".join(map(str, ports))
            click.echo(f"exposing {listed} on {' '.join(listener.urls)}")
            await listener.serve(rdma.Connection.wait_closed)

    _allow_many_sockets()
    run_until_stopped(run())


async def _check(ports: tuple[int, ...], _: rdma.Connection, request: bytearray) -> None:
    if request not in [b"%d" % port for port in ports]:
        raise rdma.CallError(f"`aiotbrdma expose` there exposes only {', '.join(map(str, ports))}")


async def _connect(ports: tuple[int, ...], conn: rdma.Connection, request: bytearray) -> bytes:
    await _check(ports, conn, request)
    port, causes = int(request), []
    for family, address in _LOOPBACKS.items():
        try:
            with sockets.new(family) as sock:
                await sockets.connect(sock, (address, port))
                return conn._peer.tunnels.open_with(sock)
        except OSError as error:
            causes.append(explain(error))
    raise rdma.CallError(f"{causes[0]}; does the program there listen at 127.0.0.1:{port}?")


# ---- forward ----


class _Route(NamedTuple):
    local_port: int
    host: str
    port: int


def _parse_route(text: str) -> _Route:
    match = _ROUTE.fullmatch(text)
    if not match or match[2].isdigit():
        raise click.UsageError(
            f"{text!r} is not [LOCAL_PORT:]HOST:PORT, such as b:50052 or 50053:b:50052; "
            "an IPv6 address goes in brackets"
        )
    route = _Route(int(match[1] or match[3]), match[2], int(match[3]))
    if route.local_port > 65535 or not 0 < route.port <= 65535:
        raise click.UsageError(f"{text!r} has a port that is not 1 to 65535")
    return route


class _Host:
    """The connection to one host's `expose`, which is made again after it has ended."""

    def __init__(self, endpoint: rdma.Endpoint, address: str) -> None:
        self._endpoint, self._address = endpoint, address
        self._connecting: asyncio.Task[rdma.Connection] | None = None

    async def connection(self) -> rdma.Connection:
        task = self._connecting
        if not task or (task.done() and (task.exception() or task.result().closed)):
            task = self._connecting = asyncio.create_task(self._connect())
        return await asyncio.shield(task)

    async def _connect(self) -> rdma.Connection:
        try:
            return await self._endpoint.connect(self._address)
        except rdma.ConnectError as error:
            raise rdma.ConnectError(
                f"no `aiotbrdma expose` answers at {self._address}: {error}"
            ) from None


@click.command()
@click.argument("texts", metavar="[LOCAL_PORT:]HOST:PORT...", nargs=-1, required=True)
@_port_option
@encrypt_option
def forward(texts: tuple[str, ...], port: int) -> None:
    """Carry each TCP connection to a port on this host's loopback over all rails, to a port that
    HOST exposes."""
    routes = [_parse_route(text) for text in texts]

    async def run(servers: list[socket.socket]) -> None:
        async with rdma.Endpoint() as endpoint:
            hosts = {route.host: _Host(endpoint, f"{route.host}:{port}") for route in routes}
            await asyncio.gather(*(_check_route(route, hosts[route.host]) for route in routes))
            async with asyncio.TaskGroup() as tasks:
                lines = []
                for route, server in zip(routes, servers, strict=True):
                    tasks.create_task(_serve(server, route, hosts[route.host], tasks))
                    lines.append(
                        f"127.0.0.1:{server.getsockname()[1]} to {route.host}:{route.port}"
                    )
                click.echo(f"forwarding {', '.join(lines)}")

    _allow_many_sockets()
    with contextlib.ExitStack() as stack:
        run_until_stopped(run([stack.enter_context(_listen(route)) for route in routes]))


def _listen(route: _Route) -> socket.socket:
    try:
        address = "127.0.0.1", route.local_port
        return sockets.adopt(socket.create_server(address, backlog=socket.SOMAXCONN))
    except OSError as error:
        cause = "is in use" if error.errno == errno.EADDRINUSE else f"is refused ({explain(error)})"
        raise click.ClickException(
            f"local port {route.local_port} {cause}; "
            f"choose another, as in LOCAL_PORT:{route.host}:{route.port}"
        ) from None


async def _ask(conn: rdma.Connection, name: str, route: _Route) -> bytearray:
    """Calls `expose`. A refusal has only its own words."""
    try:
        return await conn.call(name, b"%d" % route.port)
    except rdma.CallError as error:
        raise rdma.CallError(str(error).partition(f"{conn.peer!r}: ")[2]) from None


async def _check_route(route: _Route, host: _Host) -> None:
    try:
        await _ask(await host.connection(), "check", route)
    except rdma.RdmaError as error:
        raise click.ClickException(
            f"cannot forward to {route.host}:{route.port}: {error}"
        ) from None


async def _serve(
    server: socket.socket, route: _Route, host: _Host, tasks: asyncio.TaskGroup
) -> None:
    while True:
        await sockets.ready(server)
        try:
            tasks.create_task(_carry(reset_on_close(server.accept()[0]), route, host))
        except BlockingIOError:
            pass
        except OSError as error:
            logger.warning("cannot accept at %d: %s", route.local_port, explain(error))
            await asyncio.sleep(_PAUSE_AFTER_FAILURE)


async def _carry(client: socket.socket, route: _Route, host: _Host) -> None:
    with client:
        try:
            conn = await host.connection()
            conn._peer.tunnels.accept_with(await _ask(conn, "connect", route), client)
        except (rdma.RdmaError, OSError) as error:
            logger.warning("cannot forward to %s:%d: %s", route.host, route.port, explain(error))
