"""`aiotbrdma bench`."""

import asyncio
import contextlib
import json
import logging
import os
import platform
import secrets
import sys
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict, dataclass

import click

import aiotbrdma as rdma
from aiotbrdma import _settings
from aiotbrdma._cli import display, workload
from aiotbrdma._cli.options import encrypt_option
from aiotbrdma._cli.signals import run_until_stopped
from aiotbrdma._cli.workload import Timing, Workload
from aiotbrdma._errors import explain
from aiotbrdma._rails import url as rail_url

_PEERS_ENDING_SECONDS = 3.0
_LISTENING = "listening on "


@dataclass(frozen=True)
class _Report:
    peer: str
    checked: list[str]
    timings: list[Timing]
    rails: list[rdma.RailStats]

    def shares(self) -> list[float]:
        moved = [display.bytes_moved(rail) for rail in self.rails]
        return [part / max(sum(moved), 1) for part in moved]


@click.command()
@click.argument("urls", metavar="[URL]...", nargs=-1)
@click.option("--listen", is_flag=True, help="Be the passive end, at these URLs or on all rails.")
@click.option("--connect", is_flag=True, help="Measure against the host, or the URLs, given.")
@click.option("--once", is_flag=True, help="With --listen, exit after one run.")
@encrypt_option
@click.option(
    "--seconds",
    type=click.FloatRange(0, 3600),
    default=0.2,
    show_default=True,
    help="How long each row is measured.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, for scripts.")
def bench(
    urls: tuple[str, ...],
    listen: bool,
    connect: bool,
    once: bool,
    seconds: float,
    as_json: bool,
) -> None:
    """Check every operation, then measure bandwidth, latency and operation rate.

    Without --listen or --connect it starts its own peer process: on the URLs given, or else on
    shared memory and then on two loopback TCP rails.

    \b
    host A:  aiotbrdma bench --listen
    host B:  aiotbrdma bench --connect A
    """
    if listen and connect:
        raise click.UsageError("give --listen on one host and --connect on the other")
    if listen:
        run_until_stopped(answer_peers(urls, once))
        return
    if connect:
        reports = [run_until_stopped(_measure(urls, None, seconds))]
    else:
        rail_url.parse_all(urls)
        defaults = [(f"shm://bench-{secrets.token_hex(4)}",), ("tcp://127.0.0.1:0",) * 2]
        reports = [
            run_until_stopped(_measure_here(rails, seconds))
            for rails in ([urls] if urls else defaults)
        ]
    (_print_json if as_json else _print_tables)(reports)


async def answer_peers(urls: Sequence[str], once: bool) -> None:
    async with rdma.Endpoint() as endpoint:
        listener = await endpoint.listen(*urls)
        click.echo(_LISTENING + json.dumps(listener.urls))
        async for connection in listener:
            try:
                await workload.serve(endpoint, connection)
            except rdma.ConnectionClosedError:
                pass
            except (rdma.RdmaError, ValueError) as error:
                logging.warning("%s", explain(error))
                connection.abort()
            if once:
                return


@contextlib.asynccontextmanager
async def _own_peer(urls: Sequence[str], secret: str) -> AsyncIterator[list[str]]:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "aiotbrdma", "bench", "--once", "--listen", *urls),
        env=os.environ | {_settings.SECRET: secret},
        stdout=asyncio.subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is ours to handle
    )
    try:
        line = (await process.stdout.readline()).decode() if process.stdout else ""
        if not line.startswith(_LISTENING):
            raise rdma.ConnectError("the peer process did not start")
        yield json.loads(line.removeprefix(_LISTENING))
    finally:
        with contextlib.suppress(ProcessLookupError, TimeoutError):
            process.terminate()
            async with asyncio.timeout(_PEERS_ENDING_SECONDS):
                await process.wait()
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


async def _measure_here(urls: Sequence[str], seconds: float) -> _Report:
    secret = secrets.token_hex(32)
    async with _own_peer(urls, secret) as resolved:
        return await _measure(resolved, secret, seconds)


async def _measure(urls: Sequence[str], secret: str | None, seconds: float) -> _Report:
    async with rdma.Endpoint(secret=secret) as endpoint:
        connection = await endpoint.connect(*urls)
        work = await Workload.start(endpoint, connection)
        async with display.watching_rails(connection, lambda: work.doing):
            checked = await work.check()
            timings = [row for size in workload.SIZES for row in await work.measure(size, seconds)]
        return _Report(connection.peer, checked, timings, connection.rails)


def _machine() -> dict[str, str | int]:
    return {
        "aiotbrdma": rdma.__version__,
        "python": platform.python_version(),
        "linux": platform.release(),
        "machine": platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
    }


def _print_json(reports: Sequence[_Report]) -> None:
    runs = [asdict(report) for report in reports]
    for run, report in zip(runs, reports, strict=True):
        for rail, share in zip(run["rails"], report.shares(), strict=True):
            rail["share"] = share
    click.echo(json.dumps({"version": 1, "host": _machine(), "runs": runs}, indent=2))


def _print_tables(reports: Sequence[_Report]) -> None:
    console = display.make_console()
    console.print(", ".join(f"{name} {value}" for name, value in _machine().items()))
    for report in reports:
        kinds = " + ".join(rail.kind for rail in report.rails)
        console.print(f"\n{kinds} to {report.peer}\n", style="bold")
        timings = (
            (
                timing.operation,
                display.size_text(timing.nbytes),
                display.rate_text(timing.bytes_per_second),
                f"{timing.latency_seconds * 1e6:,.1f} us",
                f"{timing.operations_per_second:,.0f}",
            )
            for timing in sorted(report.timings, key=lambda timing: timing.operation != "write")
        )
        console.print(display.table(("", "size", "bandwidth", "latency", "operations/s"), timings))
        console.print()
        rails = (
            (rail.url, rail.state, f"{share:.1%}", str(rail.retransmits), rail.detail)
            for rail, share in zip(report.rails, report.shares(), strict=True)
        )
        console.print(display.table(("rail", "state", "share", "resent", ""), rails, text=(0, 4)))
        console.print(f"\nAll data verified. Checked: {', '.join(report.checked)}.")
