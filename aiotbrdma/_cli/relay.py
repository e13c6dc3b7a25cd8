"""`aiotbrdma relay`."""

import asyncio
import ctypes
import re
import resource
import socket
from ipaddress import IPv4Network

import click

from aiotbrdma import thunderbolt
from aiotbrdma._cli.options import encrypt_option
from aiotbrdma._cli.signals import run_until_stopped
from aiotbrdma._devices import close_stream
from aiotbrdma._rails.paths import PREFIX
from aiotbrdma._relay.addresses import DEFAULT_NETWORK
from aiotbrdma._relay.map import Map
from aiotbrdma._relay.records import NAME

# The arguments of prctl that keep a process's capabilities from the programs that it starts.
_CLEAR_AMBIENT = 47, 4, 0, 0, 0


def _network(text: str) -> IPv4Network:
    network = IPv4Network(text.strip())
    is_reserved = network.is_loopback or network.is_link_local or network.is_reserved
    if network.prefixlen != PREFIX or not network.is_private or is_reserved or not int(network[0]):
        raise ValueError(f"{text} is no private /{PREFIX}; write one such as 10.172.0.0/{PREFIX}")
    return network


@click.command()
@click.option("--name", help="What programs call this host. The default is the host's name.")
@click.option(
    "--network",
    type=_network,
    default=str(DEFAULT_NETWORK),
    metavar="A.B.0.0/16",
    show_default=True,
    help="The range of the hosts' addresses. It must be the same on all.",
)
@click.option("--undo", is_flag=True, help="Remove the address and routes, and close the streams.")
@encrypt_option
def relay(name: str | None, network: IPv4Network, undo: bool) -> None:
    """Give this host one address that all the others reach, and keep its streams open.

    Run one on every host. They find each other, and programs find them. With --encrypt, all
    your programs on this host encrypt too, while it runs.
    """
    from aiotbrdma._relay import relay as process  # its netlink library is slow to load

    if undo:
        asyncio.run(process.undo())
        for stream in thunderbolt.read_topology().streams:
            close_stream(stream.device)
        click.echo("the relay's address, routes and rules are gone, and the streams are closed")
        return
    if name is None:
        name = re.sub(r"[^\w.-]", "-", socket.gethostname(), flags=re.ASCII).strip(".-")[:63]
    if not NAME.fullmatch(name) or re.fullmatch(r"[0-9]+(\.[0-9]+){3}", name):
        raise click.BadParameter(
            f"{name!r} is no host name; write up to 63 letters, digits, dots, - and _, "
            "and no address",
            param_hint="--name",
        )
    ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, _CLEAR_AMBIENT))
    # Each program that follows the map takes a descriptor.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    def say_ready(known: Map) -> None:
        near = {
            known.label(h.far.host) for h in known.hops if h.near.host == known.here and h.is_up
        }
        at = f" at {address}" if (address := known.hosts[known.here].address) else ""
        others = ", ".join(sorted(near)) or "none"
        click.echo(f"relay {name} is ready{at}; its neighbours so far: {others}")

    # uvloop cannot watch a netlink socket for pyroute2.
    run_until_stopped(process.run(name, network, say_ready), on_uvloop=False)
