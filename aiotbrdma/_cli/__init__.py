"""The `aiotbrdma` command. `import aiotbrdma` loads none of this."""

import difflib
import gc
import importlib
import logging
import sys
from typing import cast

import click

from aiotbrdma import __version__, _settings
from aiotbrdma._errors import RdmaError, describe

# Each one's module, and its line in the help.
_COMMANDS = {
    "bench": ("bench", "Check every operation, and measure the rails."),
    "cp": ("files", "Copy files, trees or a model from a host, or to many."),
    "doctor": ("doctor", "Show what is wrong with this host and the cluster."),
    "expose": ("ports", "Let other hosts reach TCP ports of this one's loopback."),
    "forward": ("ports", "Carry a TCP port over all rails, to a host that exposes it."),
    "hosts": ("hosts", "List the hosts and their addresses."),
    "ls": ("files", "List what a host serves."),
    "pair": ("pair", "Give this host's secret to the others, by a short code."),
    "relay": ("relay", "Give this host one address that all the others reach."),
    "run": ("run", "Run a program on every rail, here or on many hosts."),
    "secret": ("secret", "Show where the secret is kept, or replace it."),
    "serve": ("serve", "Let `aiotbrdma cp` reach a folder."),
    "setup": ("setup", "Set this host up: its cables, the relay and the firewall."),
    "status": ("status", "Show the cluster, and your processes' rails."),
}


class _Commands(click.Group):
    """Imports only the command that runs."""

    def list_commands(self, _context: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, _context: click.Context, name: str) -> click.Command | None:
        if name not in _COMMANDS:
            similar = difflib.get_close_matches(name, _COMMANDS, 1)
            if similar and not _context.resilient_parsing:
                raise click.UsageError(f"No such command {name!r}. Did you mean {similar[0]}?")
            return None
        module = importlib.import_module(f"{__name__}.{_COMMANDS[name][0]}")
        return cast(click.Command, getattr(module, name))

    def format_commands(self, _context: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, line) for name, (_, line) in _COMMANDS.items()])


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__)
@click.option("-v", "--verbose", is_flag=True, help="Log every change of a rail's state.")
def command(verbose: bool) -> None:
    """RDMA for asyncio over Thunderbolt and USB4 cables."""
    if not gc.isenabled():
        gc.freeze()
        gc.enable()
    if click.get_current_context().invoked_subcommand != "doctor":  # which reports it
        _settings.check_names()
    logging.basicConfig(format="%(message)s", level=logging.INFO if verbose else logging.WARNING)


def main() -> None:
    gc.disable()  # until the command's modules have loaded, since those stay
    try:
        command(prog_name="aiotbrdma")
    except (RdmaError, OSError, ValueError, MemoryError, RuntimeError) as error:
        click.echo(f"Error: {describe(error)}", err=True)
        sys.exit(1)
