"""`aiotbrdma relay`."""

import re
import resource
import socket

import click

from aiotbrdma._cli.signals import run_until_stopped
from aiotbrdma._control.routing.map import NAME
from aiotbrdma._relay import relay as relay_process
from aiotbrdma._relay.hosts import Hosts


@click.command()
@click.option("--name", help="What programs call this host. The default is the host's name.")
@click.option("--encrypt", is_flag=True, help="Encrypt all that passes to other relays.")
def relay(name: str | None, encrypt: bool) -> None:
    """Share this host's streams among your programs, and forward between its neighbours.

    Run one on every host. They find each other, and programs find them.
    """
    if name is None:
        name = re.sub(r"[^\w.-]", "-", socket.gethostname(), flags=re.ASCII).strip(".-")[:63]
    if not NAME.fullmatch(name) or re.fullmatch(r"[0-9]+(\.[0-9]+){3}", name):
        raise click.BadParameter(
            f"{name!r} is no host name; write up to 63 letters, digits, dots, - and _, "
            "and no address",
            param_hint="--name",
        )
    # Each rail that begins or ends here takes a descriptor.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    def say_ready(hosts: Hosts) -> None:
        map = hosts.map
        names = sorted(map.label(id) for id in hosts.own.links if map.rate(map.here, id))
        click.echo(f"relay {name} is ready; its neighbours so far: {', '.join(names) or 'none'}")

    run_until_stopped(relay_process.run(name, encrypt=encrypt, on_ready=say_ready))
