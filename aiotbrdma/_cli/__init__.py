"""The `aiotbrdma` command. `import aiotbrdma` loads none of this."""

import logging
import sys

import click

from aiotbrdma._cli.bench import bench
from aiotbrdma._cli.doctor import doctor
from aiotbrdma._cli.files import cp, ls, serve
from aiotbrdma._cli.relay import relay
from aiotbrdma._cli.run import run
from aiotbrdma._cli.secret import secret
from aiotbrdma._cli.setup import setup
from aiotbrdma._cli.status import status
from aiotbrdma._errors import RdmaError, explain, printable


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="aiotbrdma")
@click.option("-v", "--verbose", is_flag=True, help="Log every change of a rail's state.")
def command(verbose: bool) -> None:
    """RDMA for asyncio over Thunderbolt and USB4 cables."""
    logging.basicConfig(format="%(message)s", level=logging.INFO if verbose else logging.WARNING)


for subcommand in (bench, cp, doctor, ls, relay, run, secret, serve, setup, status):
    command.add_command(subcommand)


def main() -> None:
    try:
        command(prog_name="aiotbrdma")
    except (RdmaError, OSError, ValueError, MemoryError, RuntimeError) as error:
        place = f"{error.filename}: " if isinstance(error, OSError) and error.filename else ""
        click.echo(f"Error: {printable(place + explain(error), 4096)}", err=True)
        sys.exit(1)
