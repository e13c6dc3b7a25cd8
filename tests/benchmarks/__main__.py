import os
import platform
from pathlib import Path

import click
import pytest

from benchmarks import (
    applications,
    collectives,
    copying,
    on_one_host,
    on_rails,
    queue_pairs,
    relays,
    training,
)
from benchmarks.rig import Rig, Skipped

MODULES = [on_rails, on_one_host, collectives, training, queue_pairs, relays, copying, applications]
ROWS = {row.__name__: row for module in MODULES for row in module.ROWS}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(ROWS)))
@click.option("--rounds", default=5, show_default=True, help="Runs of each contender.")
@click.option("--seconds", default=1.0, show_default=True, help="The length of one run.")
@click.option("--peers/--no-peers", default=True, help="Without, only the references run.")
@click.option("--plots", type=click.Path(exists=True, path_type=Path), help="Draw plots here.")
def main(names, rounds, seconds, peers, plots):
    """Runs the named rows, or all. Those on shaped rails need root."""
    # The virtual links stand for Thunderbolt cables, which are plain.
    os.environ["AIOTBRDMA_ENCRYPT"] = "0"
    cores = len(os.sched_getaffinity(0))
    print(f"Linux {platform.release()}, Python {platform.python_version()}, {cores} cores")
    for name in names or ROWS:
        try:
            ROWS[name](Rig(rounds, seconds, peers, plots))
        except (Skipped, pytest.skip.Exception) as reason:
            print(f"\n{name}: skipped, since {reason}")


main()
