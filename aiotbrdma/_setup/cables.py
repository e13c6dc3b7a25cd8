"""The script that brings the cables up. `setup` and its unit run the same."""

import re
import shlex
import subprocess
from collections.abc import Iterable, Iterator
from ipaddress import IPv4Network
from pathlib import Path
from typing import NamedTuple

from aiotbrdma import _settings, thunderbolt
from aiotbrdma._devices import close_stream
from aiotbrdma._setup import rings

# A user's PATH may lack these, or lead to programs that the user can change.
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Choices(NamedTuple):
    # For each cable. None is as many as fit.
    streams: int | None
    busy_poll: bool
    # The cluster's addresses. With None, firewalls are left alone.
    network: IPv4Network | None


def script(choices: Choices) -> list[str]:
    """Its lines, to be joined by spaces."""
    variables = {
        **{name: _plain_path(name) for name in ("SYSFS", "CONFIGFS", "DEV")},
        "COUNT": "" if choices.streams is None else choices.streams,
        "BUSY_POLL": int(choices.busy_poll),
        "NETWORK": choices.network or "",
        "HOPIDS": " ".join(map(str, rings.HOPIDS)),
        "MTU": rings.MTU,
        "RING_FRAMES": rings.RING_FRAMES,
        "MOST_STREAMS": rings.MOST_STREAMS,
        "INTEL_RINGS": rings.INTEL_RINGS,
        "OTHER_RINGS": rings.OTHER_RINGS,
        "DOCK_RINGS": rings.DOCK_RINGS,
    }
    lines = Path(__file__).with_name("cables.sh").read_text().splitlines()
    code = [line for line in lines if line.strip() and not line.lstrip().startswith("#")]
    return [f'{name}="{value}";' for name, value in variables.items()] + code


def _plain_path(directory: str) -> str:
    path = str(_settings.directory(directory))
    if shlex.quote(path) != path:
        raise ValueError(f"a unit cannot name {path!r}; use a path of plain letters")
    return path


def run(
    choices: Choices, *, undo: bool, dry_run: bool, in_use: Iterable[str] = ()
) -> tuple[list[str], str]:
    """Returns what it has said, and why it has failed, if it has."""
    switches = {"UNDO": "1" if undo else "", "DRY_RUN": "1" if dry_run else ""}
    switches |= {"PATH": SYSTEM_PATH, "IN_USE": " ".join(in_use)}
    command = ["/bin/sh", "-c", " ".join(script(choices))]
    result = subprocess.run(command, env=switches, capture_output=True, text=True, errors="replace")
    failure = "; ".join(result.stderr.splitlines()) or "a command has failed"
    return result.stdout.splitlines(), failure if result.returncode else ""


def close_streams(planned: list[str]) -> Iterator[tuple[str, OSError]]:
    """Has the keepers let go of those that a dry run would change. Yields each refusal."""
    names = re.findall(r"would (?:change|remove) the stream ([^\s,]+)", "\n".join(planned))
    for stream in thunderbolt.read_topology().streams:
        if (name := f"{stream.service}/{stream.name}") in names:
            try:
                close_stream(stream.device)
            except OSError as error:
                yield name, error
