"""`aiotbrdma setup`."""

import functools
import grp
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

import click

from aiotbrdma import _settings, thunderbolt
from aiotbrdma._cli import system_files
from aiotbrdma._cli.rings import HOPIDS, OUR_NAMES, RING_FRAMES, room_for_streams, usual_streams
from aiotbrdma._cli.system_files import RULES_DIRECTORY, UNITS_DIRECTORY, Choices, text_of
from aiotbrdma._errors import explain
from aiotbrdma._rails.stream_device import check_unused

# What it is called, and what does it. Without the second, it is only said.
_Step: TypeAlias = tuple[str, Callable[[], object] | None]
_DIRECTORY = click.Path(file_okay=False, path_type=Path)


@click.command()
@click.option("--dry-run", is_flag=True, help="Say what would change, and change nothing.")
@click.option("--undo", is_flag=True, help="Remove the streams, the rule and the unit.")
@click.option(
    "--systemd", is_flag=True, help="Print a unit that repeats this at each boot and plug."
)
@click.option(
    "--relay-unit", is_flag=True, help="Print a unit that keeps `aiotbrdma relay` running for you."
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
@click.option("--units-dir", type=_DIRECTORY, default=UNITS_DIRECTORY, show_default=True)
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
    """Make the streams for every cable, and a udev rule for using them without root.

    Run it with sudo on both hosts. Running it again changes only what differs.
    """
    if relay_unit:
        if undo or systemd:
            raise click.UsageError("--relay-unit only prints a unit; give it alone")
        click.echo(system_files.relay_unit(), nl=False)
        return
    users, topology = _group(group), thunderbolt.read_topology()
    rule, unit = rules_dir / system_files.RULE_FILE, units_dir / system_files.UNIT_FILE
    saved = system_files.choices_of(text_of(unit))
    if busy_poll is None:
        ours = [stream for stream in topology.streams if stream.name in OUR_NAMES]
        busy_poll = saved.busy_poll or any(stream.busy_poll for stream in ours)
    choices = Choices(saved.streams if streams is None else streams, busy_poll)
    if systemd:
        click.echo(system_files.unit(topology.controllers, choices), nl=False)
    else:
        _take(_undoing(rule, unit) if undo else _doing(rule, unit, users, choices), dry_run)


def _take(steps: Iterator[_Step], dry_run: bool) -> None:
    changes = failures = 0
    for text, action in steps:
        click.echo(f"would {text}" if action and dry_run else text)
        changes += bool(action)
        try:
            if action and not dry_run:
                action()
        except PermissionError as error:
            if os.geteuid():
                raise PermissionError(f"{error.strerror}; run this with sudo") from None
            raise
        except OSError as error:
            failures += 1
            click.echo(f"  failed: {explain(error)}", err=True)
    if failures:
        raise click.ClickException(f"{failures} of {changes} changes failed; the rest are made")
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


def _run(*command: str) -> None:
    """A failure shows in what is read next, and is explained there."""
    if shutil.which(command[0]):
        subprocess.run(command, check=False, capture_output=True)


# ---- The rule and the unit ----


def _change_file(path: Path, text: str | None) -> None:
    # A new file, since the old one may be a link, or belong to the user who saved it.
    path.unlink(missing_ok=True)
    if text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o644)
    if path.parent == RULES_DIRECTORY:
        _run("udevadm", "control", "--reload")
        _run("udevadm", "trigger", "--sysname-match=tbstream*")
    elif path.parent == UNITS_DIRECTORY:
        _run("systemctl", "daemon-reload")


def _writing(path: Path, text: str) -> Iterator[_Step]:
    if text_of(path) != text:
        yield f"write {path}", functools.partial(_change_file, path, text)


def _undoing(rule: Path, unit: Path) -> Iterator[_Step]:
    yield from (_removal(s) for s in thunderbolt.read_topology().streams if s.name in OUR_NAMES)
    for path in (rule, *unit.parent.glob(f"*.wants/{unit.name}"), unit):
        if os.path.lexists(path):
            yield f"remove {path}", functools.partial(_change_file, path, None)


def _doing(rule: Path, unit: Path, users: grp.struct_group, choices: Choices) -> Iterator[_Step]:
    topology = thunderbolt.read_topology()
    if unit.exists():
        yield from _writing(unit, system_files.unit(topology.controllers, choices))
    if not topology.controllers:
        yield "this host has no Thunderbolt or USB4 controller; other rails need no set-up", None
        return
    if _settings.is_kernels("CONFIGFS"):
        for module in ("thunderbolt_net", "thunderbolt_stream"):
            if not Path("/sys/module", module).exists():
                yield f"load {module}", functools.partial(_run, "modprobe", module)
        topology = thunderbolt.read_topology()
    if not topology.has_stream_driver:
        raise click.ClickException(
            "thunderbolt_stream is not loaded. It needs root, and Linux 7.2 or newer built with "
            "CONFIG_USB4_STREAM. Until then, cables work as tcp:// rails through thunderbolt-net."
        )
    yield from _writing(rule, system_files.rule(users))
    plugged = {stream for cable in topology.cables for stream in cable.streams}
    yield from (_removal(s) for s in topology.streams if s.name in OUR_NAMES and s not in plugged)
    if not topology.cables:
        yield "no cable leads to another host; plug one in, and run this again", None
    for controller in topology.controllers:
        for cable in controller.cables:
            yield from _cable_steps(controller, cable, choices)


# ---- The streams ----


def _removal(stream: thunderbolt.Stream) -> _Step:
    def remove() -> None:
        if stream.device.exists():
            check_unused(stream.device)
        thunderbolt.remove_stream(stream.service, stream.name)

    return f"remove the stream {stream.service}/{stream.name}", remove


def _create(service: str, name: str, hopid: int, busy_poll: bool) -> None:
    thunderbolt.create_stream(service, name, hopid=hopid, ring_size=RING_FRAMES)
    try:
        thunderbolt.create_stream(service, name, hopid=hopid, busy_poll=busy_poll)
    except OSError as error:
        cause = f"{explain(error)}. It needs Linux 7.3; the stream works without" * busy_poll
        raise OSError(cause or explain(error)) from None


def _cable_steps(
    controller: thunderbolt.Controller, cable: thunderbolt.Cable, choices: Choices
) -> Iterator[_Step]:
    if not (service := cable.stream_service):
        peer = cable.peer_name or "the peer"
        yield f"cable {cable.name}: run `sudo aiotbrdma setup` on {peer}, and then again here", None
        return
    others = [stream for stream in cable.streams if stream.name not in OUR_NAMES]
    taken = {hopid for stream in others for hopid in (stream.in_hopid, stream.out_hopid)}
    count, cables = choices.streams, len(controller.cables)
    if count is None:
        count = max(usual_streams(controller, cables) - len(others), 0)
    hopids = [hopid for hopid in HOPIDS if hopid not in taken and hopid <= cable.max_hopid][:count]
    wanted = {f"rdma{hopid}": hopid for hopid in hopids}
    yield from (_removal(s) for s in cable.streams if s.name in OUR_NAMES - wanted.keys())
    present = {s.name: (s.in_hopid, s.out_hopid, s.ring_size, s.busy_poll) for s in cable.streams}
    for name, hopid in wanted.items():
        if present.get(name) != (hopid, hopid, RING_FRAMES, choices.busy_poll):
            verb, polling = "change" if name in present else "make", ", busy_poll"
            text = f"{verb} the stream {service}/{name}, with HopID {hopid}"
            yield (
                f"{text}, {RING_FRAMES} frames{polling * choices.busy_poll}",
                functools.partial(_create, service, name, hopid, choices.busy_poll),
            )
    if wanted and len(wanted) + len(others) > room_for_streams(controller, cables):
        yield (
            f"cable {cable.name}: these streams may leave no DMA ring for thunderbolt-net, so the "
            "hosts need another network to meet on",
            None,
        )
    elif not wanted and not others and choices.streams is None:
        yield f"cable {cable.name}: its one DMA ring is kept for thunderbolt-net", None
