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
from aiotbrdma._cli.signals import run_until_stopped
from aiotbrdma._control.status import ask_all
from aiotbrdma._errors import printable
from aiotbrdma._rails.wire import Fields

_REFRESH_SECONDS = 1.0
_HEADINGS = ("rail", "state", "rate when busy", "sent", "received", "resent", "")


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, for scripts.")
@click.option("--watch", is_flag=True, help="Again every second, until Ctrl-C.")
def status(as_json: bool, watch: bool) -> None:
    """Show each of your processes that has an endpoint, with its peers and their rails."""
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
                if as_json:
                    click.echo(json.dumps({"version": 1, "endpoints": endpoints}))
                elif live:
                    live.update(_picture(endpoints), refresh=True)
                else:
                    console.print(_picture(endpoints))
                if not watch:
                    return
                await asyncio.sleep(_REFRESH_SECONDS)

    with contextlib.suppress(KeyboardInterrupt):
        run_until_stopped(show())


def _command(pid: int) -> str:
    with contextlib.suppress(psutil.Error):
        return " ".join(psutil.Process(pid).cmdline())
    return ""


def _picture(endpoints: list[Fields]) -> RenderableType:
    parts = [part for endpoint in endpoints for part in _describe(endpoint)]
    return Group(*parts) if parts else "none of your processes has an endpoint"


def _describe(endpoint: Fields) -> Iterator[RenderableType]:
    yield Text(f"process {endpoint['pid']}: {printable(endpoint['command'], 100)}", "bold")
    if "peers" not in endpoint:
        yield "  it does not answer: it is stopped, or its event loop is busy"
        return
    listening = f", on {' '.join(endpoint['listening'])}" * bool(endpoint["listening"])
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
