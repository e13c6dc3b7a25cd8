"""`aiotbrdma setup`."""

import grp
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from aiotbrdma._errors import RdmaError, explain
from aiotbrdma._setup import system_files
from aiotbrdma._setup.host import Host
from aiotbrdma._setup.rings import HOPIDS
from aiotbrdma._setup.steps import Step
from aiotbrdma._setup.system_files import RULES_DIRECTORY, UNITS_DIRECTORY

_DIRECTORY = click.Path(file_okay=False, path_type=Path)


@click.command()
@click.option("--dry-run", is_flag=True, help="Say what would change, and change nothing.")
@click.option("--undo", is_flag=True, help="Take back all that it has changed.")
@click.option("--systemd", is_flag=True, help="Only print the unit that sets the cables up.")
@click.option(
    "--relay-unit", is_flag=True, help="Only print the unit that keeps the relay running."
)
@click.option(
    "--streams",
    type=click.IntRange(0, len(HOPIDS)),
    help="How many for each cable. The default leaves a DMA ring for thunderbolt-net.",
)
@click.option(
    "--busy-poll/--no-busy-poll",
    default=None,
    help="Halve small round trips, at the cost of a busy core. It needs Linux 7.3.",
)
@click.option(
    "--group", help="Who may use the streams. The default is the group of whoever ran sudo."
)
@click.option("--rules-dir", type=_DIRECTORY, default=RULES_DIRECTORY, show_default=True)
@click.option(
    "--units-dir",
    type=_DIRECTORY,
    default=UNITS_DIRECTORY,
    show_default=True,
    help="With another, nothing is started, and firewalls and network managers are left alone.",
)
def setup(
    dry_run: bool,
    undo: bool,
    systemd: bool,
    relay_unit: bool,
    streams: int | None,
    busy_poll: bool | None,
    group: str | None,
    rules_dir: Path,
    units_dir: Path,
) -> None:
    """Set this host up for good: its cables, their streams, the relay, and room in the firewall.

    Run it with sudo on every host, in any order. Running it again changes only what differs.
    """
    if relay_unit + systemd + undo > 1:
        raise click.UsageError("give only one of --relay-unit, --systemd and --undo")
    users, host = _group(group), Host(rules_dir, units_dir)
    choices = host.choices(streams, busy_poll)
    if relay_unit:
        click.echo(system_files.relay_unit(), nl=False)
    elif systemd:
        click.echo(system_files.unit(choices), nl=False)
    elif host.is_ours and os.geteuid() and not dry_run:
        words = shlex.join([sys.executable, "-m", "aiotbrdma", *sys.argv[1:]])
        raise PermissionError(f"this needs root; run: sudo {words}")
    else:
        _take(host.undo(choices) if undo else host.set_up(choices, users), dry_run)


def _take(steps: Iterator[Step], dry_run: bool) -> None:
    changes = failures = 0
    for text, action in steps:
        for line in text.splitlines():
            click.echo(f"would {line}" if action and dry_run else line)
        if action:
            changes += 1
            try:
                if not dry_run:
                    action()
            except (OSError, RdmaError) as error:
                failures += 1
                click.echo(f"  failed: {explain(error)}", err=True)
    if failures:
        raise click.ClickException(f"{failures} of {changes} steps failed; the rest are done")
    if not changes:
        click.echo("nothing to change")


def _group(name: str | None) -> grp.struct_group:
    try:
        if name:
            return grp.getgrnam(name)
        return grp.getgrgid(int(os.environ.get("SUDO_GID") or os.getgid()))
    except KeyError:
        raise click.BadParameter(
            "there is no such group; see `getent group`", param_hint="--group"
        ) from None
