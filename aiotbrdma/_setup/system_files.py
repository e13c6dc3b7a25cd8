"""The files that `aiotbrdma setup` writes for udev, systemd and the network managers."""

import grp
import os
import pwd
import re
import shlex
import stat
import sys
from ipaddress import IPv4Network
from pathlib import Path

from aiotbrdma._relay.addresses import DEFAULT_NETWORK
from aiotbrdma._setup import cables
from aiotbrdma._setup.rings import MTU

RULES_DIRECTORY, RULE_FILE = Path("/etc/udev/rules.d"), "70-aiotbrdma.rules"
UNITS_DIRECTORY = Path("/etc/systemd/system")
UNIT_FILE, PLUG_UNIT_FILE = "aiotbrdma-setup.service", "aiotbrdma-plug@.service"
RELAY_UNIT_FILE = "aiotbrdma-relay.service"
PROFILE_FILE = Path("/etc/NetworkManager/system-connections/aiotbrdma.nmconnection")
NETWORK_FILE = Path("/etc/systemd/network/70-aiotbrdma.network")
MARK = "Made by `aiotbrdma setup`, and removed by `aiotbrdma setup --undo`."
_LAST_SYSTEM_GID = 999

_RULE = """\
# {mark}
KERNEL=="tbstream[0-9]*", {access}, TAG+="uaccess"
KERNEL=="cpu_dma_latency", {access}
ACTION=="add", SUBSYSTEM=="thunderbolt", ATTR{{key}}=="stream", {plug}
ACTION=="add", SUBSYSTEM=="net", KERNEL=="thunderbolt*", {plug}
"""
_UNIT = """\
# {mark}
# It does what `aiotbrdma setup{options}` does to the cables.
[Unit]
Description=Interfaces and streams for aiotbrdma on every Thunderbolt cable
After=sys-kernel-config.mount systemd-modules-load.service firewalld.service
StartLimitIntervalSec=0

[Service]
Type=oneshot
SuccessExitStatus=SIGTERM
ExecStartPre=-/sbin/modprobe -a thunderbolt_stream thunderbolt_net
ExecStart=/bin/sh -c ' \\
{script}'

[Install]
WantedBy=multi-user.target
"""
PLUG_UNIT = f"""\
# {MARK}
[Unit]
Description=Set-up of a Thunderbolt cable that was plugged in

[Service]
Type=oneshot
Slice=system.slice
# A mere start would do nothing while the unit still runs for another cable.
ExecStart=/bin/systemctl --no-block restart {UNIT_FILE}
"""
_RELAY_UNIT = """\
# {mark}
# It uses the secret file, and not your shell's variables. Options go at the end of ExecStart.
[Unit]
Description=Relay of aiotbrdma, which gives this host its address and keeps its streams
StartLimitIntervalSec=0

[Service]
User={user}
AmbientCapabilities=CAP_NET_ADMIN
# By env, since SELinux lets systemd start nothing in a home.
ExecStart=/usr/bin/env "{python}" -P -m aiotbrdma relay{options}
Restart=always
RestartSec=1
# The streams' keepers outlive the relay.
KillMode=process

[Install]
WantedBy=multi-user.target
"""
# Left alone, NetworkManager would ask for DHCP on a cable, and drop its addresses when that fails.
# A profile of the user's has a higher priority.
PROFILE = f"""\
# {MARK}
[connection]
id=aiotbrdma
type=ethernet
multi-connect=3
autoconnect-priority=-100
autoconnect-retries=0

[match]
interface-name=thunderbolt*

[ethernet]
mtu={MTU}

[ipv4]
method=disabled

[ipv6]
method=link-local
"""
# It comes after the user's files, and before those that ask for DHCP on any Ethernet.
NETWORK = f"""\
# {MARK}
[Match]
Name=thunderbolt*

[Link]
RequiredForOnline=no

[Network]
LinkLocalAddressing=ipv6
IPv6AcceptRA=no
KeepConfiguration=yes
ConfigureWithoutCarrier=yes
"""


def text_of(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def rule(group: grp.struct_group) -> str:
    """Since version 258, udev may drop a whole line whose GROUP is not a system group."""
    access = f'MODE="0660", GROUP="{group.gr_name}"'
    if group.gr_gid > _LAST_SYSTEM_GID:
        access = f'ACTION!="remove", MODE="0660", RUN+="/bin/chgrp {group.gr_gid} $devnode"'
    plug = f'TAG+="systemd", ENV{{SYSTEMD_WANTS}}+="{PLUG_UNIT_FILE}"'
    return _RULE.format(mark=MARK, access=access, plug=plug)


def unit(choices: cables.Choices) -> str:
    script = " \\\n".join(f"  {line}" for line in cables.script(choices))
    options = "" if choices.streams is None else f" --streams {choices.streams}"
    if choices.busy_poll:
        options += " --busy-poll"
    return _UNIT.format(
        mark=MARK, options=options, script=script.replace("%", "%%").replace("$", "$$")
    )


def choices_of(unit: str) -> cables.Choices:
    streams, network = re.search(r" --streams (\d)\b", unit), re.search(r'NETWORK="(.+?)"', unit)
    return cables.Choices(
        int(streams[1]) if streams else None,
        " --busy-poll" in unit,
        IPv4Network(network[1]) if network else None,
    )


# ---- The relay's unit ----


def relay_unit(earlier: str = "") -> str:
    """It keeps the options that the user has added to the earlier one."""
    if re.search(r"[\"'\\\n$=]", sys.executable):
        raise ValueError(f"a unit cannot run {sys.executable!r}; use a path of plain letters")
    python, options = sys.executable.replace("%", "%%"), _relay_options(earlier)
    return _RELAY_UNIT.format(mark=MARK, user=relay_user(), python=python, options=options)


def relay_command() -> str:
    """What its unit does, for a shell."""
    user = pwd.getpwnam(relay_user())
    words = ["sudo", "setpriv", f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--init-groups"]
    words += ["--reset-env", "--inh-caps=+net_admin", "--ambient-caps=+net_admin"]
    return shlex.join([*words, sys.executable, "-P", "-m", "aiotbrdma", "relay"])


def _relay_options(unit: str) -> str:
    found = re.search(r"^ExecStart=.* -m aiotbrdma relay(.*)", unit, re.MULTILINE)
    return found[1].rstrip() if found else ""


def network_of(relay_unit: str) -> IPv4Network:
    given = re.findall(r"--network[ =]+[\"']?([0-9./]+)", _relay_options(relay_unit))
    return IPv4Network(given[-1]) if given else DEFAULT_NETWORK


def user_of(relay_unit: str) -> str | None:
    found = re.search(r"^User=(\S+)", relay_unit, re.MULTILINE)
    return found[1] if found else None


def relay_user() -> str:
    """Whoever ran sudo. It is root only if nobody else can change the code that the relay runs."""
    if uid := int(os.environ.get("SUDO_UID") or os.getuid()):
        return pwd.getpwuid(uid).pw_name
    places = [Path(sys.executable), Path(sys.executable).resolve(), Path(__file__).resolve()]
    places += [Path(entry) for entry in sys.path[1:] if os.path.exists(entry)]
    for path in [*places, *(parent for place in places for parent in place.parents)]:
        status = path.stat()
        is_open = status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and status.st_gid)
        if status.st_uid or (is_open and not status.st_mode & stat.S_ISVTX):
            raise PermissionError(
                f"the relay would run as root, though another user can change {path}; "
                "run setup with sudo, as the user who installed aiotbrdma"
            )
    return "root"
