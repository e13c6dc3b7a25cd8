"""`aiotbrdma hosts`."""

import asyncio
import json
import re
from collections.abc import Sequence
from pathlib import Path

import click

from aiotbrdma._cli import display
from aiotbrdma._control.discovery.cluster import KnownHost, read_cluster, read_report, this_host

_FILE = Path("/etc/hosts")
_BEGIN = "# Begin of the hosts that `aiotbrdma hosts --write` keeps.\n"
_END = "# End of aiotbrdma's hosts.\n"


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print a list of objects, for scripts.")
@click.option("--write", is_flag=True, help="Keep them in /etc/hosts, as NAME.tb. It needs root.")
def hosts(as_json: bool, write: bool) -> None:
    """List the hosts that the relay knows, with their addresses, in the order of the cables."""
    report = asyncio.run(read_report())
    known = read_cluster(report).hosts
    if report.get("trouble"):
        click.echo(report["trouble"], err=True)
    if write:
        _write([host for host in known if host.cluster_address])
        click.echo(f"{_FILE} now has these hosts, as NAME.tb", err=True)
    if as_json:
        objects = [
            {"name": host.name, "address": host.cluster_address or None, "id": host.id}
            | {"is_this_host": host.id == this_host(), "is_reached": not host.cut}
            for host in known
        ]
        click.echo(json.dumps(objects, indent=2))
    else:
        rows = [
            (
                host.name,
                host.cluster_address or "none",
                "this host" if host.id == this_host() else host.cut,
            )
            for host in known
        ]
        display.make_console().print(display.table(("host", "address", ""), rows, text=(0, 1, 2)))


def _write(known: Sequence[KnownHost]) -> None:
    if not known:
        raise click.ClickException(f"no host has an address, so {_FILE} stays as it is")
    names = [f"{host.name.lower().partition('.')[0]}.tb" for host in known]
    if twins := sorted({name for name in names if names.count(name) > 1}):
        raise click.ClickException(f"two hosts would be {twins[0]}; give each relay its own --name")
    lines = [f"{host.address} {name}\n" for host, name in zip(known, names, strict=True)]
    block = "".join([_BEGIN, *lines, _END]).encode()
    ours = re.escape(_BEGIN) + r"(?:\S+ \S+\.tb\n)*" + re.escape(_END)
    try:
        # In place, since a container's is a mount.
        with _FILE.open("r+b") as file:
            text, count = re.subn(ours.encode(), block, before := file.read(), count=1)
            if not count:
                text += block if text[-1:] in (b"", b"\n") else b"\n" + block
            if text != before:
                file.seek(0)
                file.write(text)
                file.truncate()
    except PermissionError:
        raise click.ClickException(f"writing {_FILE} needs root; run this with sudo") from None
