"""`aiotbrdma status`."""

import asyncio
import contextlib
import json
from collections.abc import Iterator

import click
import psutil
from rich.console import Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.text import Text

from aiotbrdma._cli import display
from aiotbrdma._cli.relay_checks import describe_links, map_of
from aiotbrdma._cli.signals import run_until_stopped
from aiotbrdma._control.discovery.cluster import read_report
from aiotbrdma._control.status import ask_all
from aiotbrdma._errors import printable
from aiotbrdma._rails.wire import Fields
from aiotbrdma._relay.map import Map

_REFRESH_SECONDS = 1.0
_HEADINGS = ("rail", "state", "rate when busy", "sent", "received", "resent", "")


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, for scripts.")
@click.option("--watch", is_flag=True, help="Again every second, until Ctrl-C.")
def status(as_json: bool, watch: bool) -> None:
    """Show the cluster's links, and each of your processes here, with its peers and rails."""
    console = display.make_console()

    async def show() -> None:
        is_live = watch and console.is_terminal and not as_json
        with (
            Live(console=console, auto_refresh=False)
            if is_live
            else contextlib.nullcontext() as live
        ):
            while True:
                endpoints = [
                    report | {"command": _command(report["pid"])} for report in await ask_all()
                ]
                known = await _read_map()
                if as_json:
                    cluster = _fields_of(known) if known else None
                    click.echo(
                        json.dumps({"version": 1, "endpoints": endpoints, "cluster": cluster})
                    )
                elif live:
                    live.update(_picture(known, endpoints), refresh=True)
                else:
                    console.print(_picture(known, endpoints))
                if not watch:
                    return
                await asyncio.sleep(_REFRESH_SECONDS)

    with contextlib.suppress(KeyboardInterrupt):
        run_until_stopped(show())


def _command(pid: int) -> str:
    with contextlib.suppress(psutil.Error):
        return " ".join(psutil.Process(pid).cmdline())
    return ""


async def _read_map() -> Map | None:
    with contextlib.suppress(OSError):
        return map_of(await read_report())
    return None


def _fields_of(known: Map) -> Fields:
    hosts = [
        {"name": host.name, "address": host.address or None, "is_reached": id in known.reached}
        for id in known.in_cable_order()
        for host in [known.hosts[id]]
    ]
    links = [
        {
            "hosts": [known.label(end.host) for end in (hop.near, hop.far)],
            "interfaces": [known.interface(end) for end in (hop.near, hop.far)],
            "is_up": hop.is_up,
            "rate": hop.rate,
        }
        for hop in known.hops
        if known.label(hop.near.host) < known.label(hop.far.host)
    ]
    return {"hosts": hosts, "links": links}


def _picture(known: Map | None, endpoints: list[Fields]) -> RenderableType:
    links = [finding.__rich__() for finding in describe_links(known)] if known else []
    parts = [part for endpoint in endpoints for part in _describe(endpoint)]
    return Group(*links, *(parts or ["none of your processes has an endpoint"]))


def _describe(endpoint: Fields) -> Iterator[RenderableType]:
    yield Text(f"process {endpoint['pid']}: {printable(endpoint['command'], 100)}", "bold")
    if "peers" not in endpoint:
        yield "  it does not answer: it is stopped, or its event loop is busy"
        return
    listening = f", on {' '.join(endpoint['listening'])}" if endpoint["listening"] else ""
    yield printable(f"  endpoint {endpoint['name']}{listening}", 1024)
    for peer in endpoint["peers"]:
        yield f"  peer {printable(peer['name'])}"
        rows = [
            (
                printable(rail["url"]),
                rail["state"],
                display.rate_text(rail["rate"]) if rail["rate"] else "-",
                display.size_text(rail["bytes_sent"]),
                display.size_text(rail["bytes_received"]),
                str(rail["retransmits"]),
                printable(rail["detail"]),
            )
            for rail in peer["rails"]
        ]
        yield Padding(display.table(_HEADINGS, rows, text=(0, 1, 6)), (0, 0, 0, 4), expand=False)
