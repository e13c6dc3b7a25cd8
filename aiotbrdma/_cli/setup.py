"""`aiotbrdma setup`."""

import contextlib
import functools
import grp
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

import click

from aiotbrdma import _settings, thunderbolt
from aiotbrdma._cli.rings import rings_of, streams_for_each_cable

# 8 is thunderbolt-net's, and every controller allows up to 15.
_HOPIDS = range(9, 16)
_NAMES = {f"rdma{hopid}" for hopid in _HOPIDS}
_SYSTEM_RULES = Path("/etc/udev/rules.d")
_RULE_FILE = "70-aiotbrdma.rules"
_RULE = """\
# Made by `aiotbrdma setup`, and removed by `aiotbrdma setup --undo`.
KERNEL=="tbstream[0-9]*", MODE="0660", GROUP="{group}", TAG+="uaccess"
ACTION=="add", SUBSYSTEM=="thunderbolt", ATTR{{key}}=="stream", TAG+="systemd", \\
    ENV{{SYSTEMD_WANTS}}+="aiotbrdma-setup.service"
"""
_UNIT = """\
# Save as /etc/systemd/system/aiotbrdma-setup.service, then: systemctl enable aiotbrdma-setup
[Unit]
Description=Streams for aiotbrdma on every Thunderbolt cable
After=sys-kernel-config.mount systemd-modules-load.service

[Service]
Type=oneshot
ExecStart={command}

[Install]
WantedBy=multi-user.target
"""

# What it is called, and what does it. Without the second, it is only said.
_Step: TypeAlias = tuple[str, Callable[[], object] | None]


@click.command()
@click.option("--dry-run", is_flag=True, help="Say what would change, and change nothing.")
@click.option("--undo", is_flag=True, help="Remove the streams and the rule that this made.")
@click.option(
    "--systemd", is_flag=True, help="Print a unit that repeats this at each boot and plug."
)
@click.option(
    "--streams",
    type=click.IntRange(0, len(_HOPIDS)),
    help="How many for each cable, if the guess is wrong.",
)
@click.option(
    "--group", help="Who may use the streams. The default is the group of whoever ran sudo."
)
@click.option(
    "--rules-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default=_SYSTEM_RULES,
    show_default=True,
)
def setup(
    dry_run: bool,
    undo: bool,
    systemd: bool,
    streams: int | None,
    group: str | None,
    rules_dir: Path,
) -> None:
    """Make the streams for every cable, and a udev rule for using them without root.

    Run it with sudo on both hosts. Running it again changes only what differs.
    """
    group = _group_name(group)
    if systemd:
        options = ["--group", group, *(["--streams", str(streams)] * (streams is not None))]
        command = shlex.join([sys.executable, "-m", "aiotbrdma", "setup", *options])
        click.echo(_UNIT.format(command=command.replace("%", "%%")), nl=False)
        return
    rule = rules_dir / _RULE_FILE
    changes = 0
    for text, action in _undoing(rule) if undo else _doing(rule, group, streams):
        click.echo(f"would {text}" if action and dry_run else text)
        changes += bool(action)
        if action and not dry_run:
            try:
                action()
            except PermissionError as error:
                raise PermissionError(f"{error.strerror}; run this with sudo") from None
    if not changes:
        click.echo("nothing to change")


def _group_name(given: str | None) -> str:
    try:
        if given:
            return grp.getgrnam(given).gr_name
        return grp.getgrgid(int(os.environ.get("SUDO_GID") or os.getgid())).gr_name
    except KeyError:
        raise click.BadParameter(
            "there is no such group; see `getent group`", param_hint="--group"
        ) from None


def _run(*command: str) -> None:
    """A failure shows in what is read next, and is explained there."""
    if shutil.which(command[0]):
        subprocess.run(command, check=False, capture_output=True)


def _removal(stream: thunderbolt.Stream) -> _Step:
    action = functools.partial(thunderbolt.remove_stream, stream.service, stream.name)
    return f"remove the stream {stream.service}/{stream.name}", action


def _undoing(rule: Path) -> Iterator[_Step]:
    yield from (_removal(s) for s in thunderbolt.read_topology().streams if s.name in _NAMES)
    if rule.exists():
        yield f"remove {rule}", rule.unlink


def _doing(rule: Path, group: str, count: int | None) -> Iterator[_Step]:
    topology = thunderbolt.read_topology()
    if not topology.controllers:
        yield "this host has no Thunderbolt or USB4 controller; other rails need no set-up", None
        return
    if not topology.has_stream_driver and _settings.is_kernels("CONFIGFS"):
        yield "load thunderbolt_stream", lambda: _run("modprobe", "thunderbolt_stream")
        topology = thunderbolt.read_topology()
    if not topology.has_stream_driver:
        raise click.ClickException(
            "thunderbolt_stream is not loaded. It needs root, and Linux 7.2 or newer built with "
            "CONFIG_USB4_STREAM. Until then, cables work as tcp:// rails through thunderbolt-net."
        )
    yield from _rule_steps(rule, _RULE.format(group=group))
    plugged = {stream for cable in topology.cables for stream in cable.streams}
    yield from (_removal(s) for s in topology.streams if s.name in _NAMES and s not in plugged)
    if not topology.cables:
        yield "no cable leads to another host; plug one in, and run this again", None
    for controller in topology.controllers:
        for cable in controller.cables:
            yield from _cable_steps(controller, cable, count)


def _rule_steps(rule: Path, text: str) -> Iterator[_Step]:
    def write() -> None:
        rule.parent.mkdir(parents=True, exist_ok=True)
        rule.write_text(text)
        if rule.parent == _SYSTEM_RULES:
            _run("udevadm", "control", "--reload")
            _run("udevadm", "trigger", "--sysname-match=tbstream*")

    with contextlib.suppress(OSError, ValueError):
        if rule.read_text() == text:
            return
    yield f"write {rule}", write


def _cable_steps(
    controller: thunderbolt.Controller, cable: thunderbolt.Cable, count: int | None
) -> Iterator[_Step]:
    if not cable.stream_service:
        peer = cable.peer_name or "the peer"
        yield f"cable {cable.name}: run `sudo aiotbrdma setup` on {peer}, and then again here", None
        return
    others = [stream for stream in cable.streams if stream.name not in _NAMES]
    taken = {hopid for stream in others for hopid in (stream.in_hopid, stream.out_hopid)}
    if count is None:
        count = max(streams_for_each_cable(controller) - len(others), 0)
    hopids = [hopid for hopid in _HOPIDS if hopid not in taken and hopid <= cable.max_hopid][:count]
    wanted = {f"rdma{hopid}": hopid for hopid in hopids}
    yield from (_removal(s) for s in cable.streams if s.name in _NAMES - wanted.keys())
    present = {(stream.name, stream.in_hopid, stream.out_hopid) for stream in cable.streams}
    for name, hopid in wanted.items():
        if (name, hopid, hopid) not in present:
            action = functools.partial(
                thunderbolt.create_stream, cable.stream_service, name, hopid=hopid
            )
            yield f"make the stream {cable.stream_service}/{name}, with HopID {hopid}", action
    if not wanted and not others:
        advice = "".join(
            f"; `sudo ip link set {name} down` frees one"
            for name in rings_of(controller).networks[:1]
        )
        yield f"cable {cable.name}: no DMA ring is left for a stream{advice}", None
