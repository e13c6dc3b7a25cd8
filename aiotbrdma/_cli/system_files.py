"""The udev rule and the systemd units of `aiotbrdma setup`."""

import grp
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from aiotbrdma import _settings, thunderbolt
from aiotbrdma._cli.rings import HOPIDS, RING_FRAMES, usual_streams

RULES_DIRECTORY, RULE_FILE = Path("/etc/udev/rules.d"), "70-aiotbrdma.rules"
UNITS_DIRECTORY, UNIT_FILE = Path("/etc/systemd/system"), "aiotbrdma-setup.service"
_LAST_SYSTEM_GID = 999
_MOST_CABLES = 4

_RULE = """\
# Made by `aiotbrdma setup`, and removed by `aiotbrdma setup --undo`.
KERNEL=="tbstream[0-9]*", {access}, TAG+="uaccess"
ACTION=="add", SUBSYSTEM=="thunderbolt", ATTR{{key}}=="stream", TAG+="systemd", \\
    ENV{{SYSTEMD_WANTS}}+="aiotbrdma-setup.service"
"""
_UNIT = """\
# Save as /etc/systemd/system/aiotbrdma-setup.service, then: systemctl enable aiotbrdma-setup
# It does what `aiotbrdma setup{options}` does, which also keeps this file up to date.
[Unit]
Description=Streams for aiotbrdma on every Thunderbolt cable
After=sys-kernel-config.mount systemd-modules-load.service

[Service]
Type=oneshot
ExecStartPre=-/sbin/modprobe -a thunderbolt_stream thunderbolt_net
ExecStart=/bin/sh -c ' \\
{script}'

[Install]
WantedBy=multi-user.target
"""
_RELAY_UNIT = """\
# Save as ~/.config/systemd/user/aiotbrdma-relay.service, then:
#   systemctl --user enable --now aiotbrdma-relay && loginctl enable-linger
# It uses the secret file, and not your shell's variables. Options go at the end of ExecStart.
[Unit]
Description=Relay of aiotbrdma, which shares the cables and forwards between hosts

[Service]
ExecStart="{python}" -P -m aiotbrdma relay
Restart=always
RestartSec=1

[Install]
WantedBy=default.target
"""
# Root runs this, so it needs nothing of the package, which its user may be able to change.
# An attribute cannot be written while its stream is open, so no stream in use is removed.
_SCRIPT = """\
put() {{ [ "$(cat "$stream/$1" 2>/dev/null)" = "$2" ] || echo "$2" >"$stream/$1"; }};
cd {sysfs}/bus/thunderbolt/devices || exit 0;
for service in *-*.*; do
  grep -qsx stream "$service/key" || continue;
  domain=${{service%%-*}};
  pci=$(cat "domain$domain/../vendor"):$(cat "domain$domain/../device");
  cables=$(grep -lx DEVTYPE=thunderbolt_xdomain "$domain"-*/uevent | wc -l);
  case $pci:$cables in
{cases}
  esac;
  for hopid in {hopids}; do
    stream={configfs}/thunderbolt/stream/$service/rdma$hopid;
    if [ "$hopid" -lt $(({first} + count)) ]; then
      mkdir -p "$stream" && put in_hopid "$hopid" && put out_hopid "$hopid" &&
        put ring_size {ring_frames}{busy_poll} || failed=1;
    elif [ -d "$stream" ]; then
      echo {ring_frames} >"$stream/ring_size" && rmdir "$stream";
    fi;
  done;
done;
[ -z "$failed" ]
"""


class Choices(NamedTuple):
    # For each cable. None is as many as fit.
    streams: int | None
    busy_poll: bool


def text_of(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def rule(group: grp.struct_group) -> str:
    """Since version 258, udev may drop a whole line whose GROUP is not a system group."""
    if group.gr_gid <= _LAST_SYSTEM_GID:
        return _RULE.format(access=f'MODE="0660", GROUP="{group.gr_name}"')
    chgrp = f'RUN+="/bin/chgrp {group.gr_gid} $devnode"'
    return _RULE.format(access=f'ACTION!="remove", MODE="0660", {chgrp}')


def names_a_users_group(rule: str) -> bool:
    groups = re.findall(r'GROUP="(.*?)"', rule)
    return any(g.gr_name in groups and g.gr_gid > _LAST_SYSTEM_GID for g in grp.getgrall())


def unit(controllers: Sequence[thunderbolt.Controller], choices: Choices) -> str:
    counts = {
        f"0x{controller.pci_id.replace(':', ':0x')}:{cables}": usual_streams(controller, cables)
        for controller in (controllers if choices.streams is None else ())
        for cables in range(1, _MOST_CABLES + 1)
    }
    cases = [f"    {key}) count={count};;" for key, count in counts.items() if count]
    script = _SCRIPT.format(
        sysfs=_quoted("SYSFS"),
        configfs=_quoted("CONFIGFS"),
        cases="\n".join([*cases, f"    *) count={choices.streams or 0};;"]),
        hopids=" ".join(map(str, HOPIDS)),
        first=HOPIDS[0],
        ring_frames=RING_FRAMES,
        busy_poll=" && put busy_poll 1" * choices.busy_poll,
    )
    escaped = script.replace("%", "%%").replace("$", "$$")
    options = f" --streams {choices.streams}" * (choices.streams is not None)
    return _UNIT.format(
        options=options + " --busy-poll" * choices.busy_poll,
        script=" \\\n".join(f"  {line}" for line in escaped.splitlines()),
    )


def relay_unit() -> str:
    if re.search(r"[\"'\\\n]", sys.executable):
        raise ValueError(f"a unit cannot run {sys.executable!r}; use a path with no quotes")
    return _RELAY_UNIT.format(python=sys.executable.replace("%", "%%"))


def _quoted(directory: str) -> str:
    path = str(_settings.directory(directory))
    if shlex.quote(path) != path:
        raise ValueError(f"a unit cannot name {path!r}; use a path of plain letters")
    return path


def choices_of(unit: str) -> Choices:
    streams = re.search(r" --streams (\d)\b", unit)
    return Choices(int(streams[1]) if streams else None, " --busy-poll" in unit)


def runs_python(unit: str) -> bool:
    """As the first release's did."""
    return " -m aiotbrdma " in unit
