"""The steps that set a host up, and those that take them back. Each looks at the host only once
those before it have been taken."""

import asyncio
import contextlib
import functools
import grp
import os
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from aiotbrdma import _settings, thunderbolt
from aiotbrdma._control.discovery.cluster import read_report, relay_pid
from aiotbrdma._errors import RdmaError, explain
from aiotbrdma._rails.paths import host_address
from aiotbrdma._setup import cables, firewalls
from aiotbrdma._setup import system_files as files
from aiotbrdma._setup.rings import OUR_NAMES
from aiotbrdma._setup.steps import Step, call, calling, keeping, output_of

_RELAY = files.RELAY_UNIT_FILE
_RELAY_SECONDS = 60
# A unit that has stopped has one for as long as its processes live.
_SHOW_CGROUP = "systemctl", "show", "--value", "--property=ControlGroup"


class Host:
    def __init__(self, rules_directory: Path, units_directory: Path) -> None:
        self._rule, self._units = rules_directory / files.RULE_FILE, units_directory
        # With its units elsewhere, someone else decides what runs on this host.
        self.is_ours = units_directory.resolve() == Path("/etc/systemd/system")
        self._has_systemd = self.is_ours and Path("/run/systemd/system").is_dir()

    def choices(self, streams: int | None, busy_poll: bool | None) -> cables.Choices:
        """What is not given stays as it is."""
        saved = files.choices_of(files.text_of(self._units / files.UNIT_FILE))
        if busy_poll is None:
            ours = [s for s in thunderbolt.read_topology().streams if s.name in OUR_NAMES]
            busy_poll = saved.busy_poll or any(stream.busy_poll for stream in ours)
        network = files.network_of(files.text_of(self._units / _RELAY)) if self.is_ours else None
        return cables.Choices(saved.streams if streams is None else streams, busy_poll, network)

    def set_up(self, choices: cables.Choices, group: grp.struct_group) -> Iterator[Step]:
        relay_unit = self._relay_unit()  # first, since it may refuse
        if self.is_ours:
            yield from _network_managers(undo=False)
            yield from _modules()
            saved = files.choices_of(files.text_of(self._units / files.UNIT_FILE))
            if saved.network not in (None, choices.network):
                yield from _cables(saved, undo=True)
            yield from firewalls.steps(choices.network)
        yield from _cables(choices, undo=False)
        yield from _remarks()
        yield from self._unit(files.UNIT_FILE, files.unit(choices), is_enabled=True)
        yield from self._unit(files.PLUG_UNIT_FILE, files.PLUG_UNIT)
        yield from keeping(self._rule, files.rule(group), *self._telling_udev())
        is_changed = files.text_of(self._units / _RELAY) != relay_unit
        yield from self._unit(_RELAY, relay_unit, is_enabled=True)
        if self._has_systemd:
            yield from _starting_relay(is_changed)
        elif self.is_ours:
            yield Step(
                "systemd does not run here, so repeat this after each boot and plug, and keep the "
                f"relay running yourself: {files.relay_command()}"
            )

    def undo(self, choices: cables.Choices) -> Iterator[Step]:
        yield from keeping(self._rule, None, *self._telling_udev())
        if self._has_systemd and output_of("systemctl", "is-active", _RELAY) is not None:
            yield calling("stop the relay", "systemctl", "stop", _RELAY)
        if self.is_ours and host_address():
            yield Step("remove the relay's address and routes", _remove_routes)
        if self.is_ours:
            yield from _network_managers(undo=True)
            yield from firewalls.steps(None)
        yield from _cables(choices, undo=True)
        if self._has_systemd and (output_of(*_SHOW_CGROUP, _RELAY) or "").strip():
            yield calling("end the streams' keepers", "systemctl", "kill", _RELAY)
        for name in (_RELAY, files.PLUG_UNIT_FILE, files.UNIT_FILE):
            for link in self._units.glob(f"*.wants/{name}"):
                yield from keeping(link, None)
            yield from self._unit(name, None)

    def _relay_unit(self) -> str:
        """Another user's stays, since the secret is that user's."""
        earlier = files.text_of(self._units / _RELAY)
        if files.user_of(earlier) not in (None, "root", files.relay_user()):
            return earlier
        return files.relay_unit(earlier)

    def _unit(self, name: str, text: str | None, *, is_enabled: bool = False) -> Iterator[Step]:
        for step in keeping(self._units / name, text):
            yield step._replace(action=functools.partial(self._reload_after, step))
        if is_enabled and not os.path.lexists(
            link := self._units / "multi-user.target.wants" / name
        ):
            yield Step(f"enable {name}", functools.partial(_link, link, self._units / name))

    def _reload_after(self, step: Step) -> None:
        assert step.action
        step.action()
        if self._has_systemd:
            call("systemctl", "daemon-reload")

    def _telling_udev(self) -> list[Step]:
        if self._rule.parent != Path("/etc/udev/rules.d") or not Path("/run/udev/control").exists():
            return []
        devices = "--sysname-match=tbstream*", "--sysname-match=cpu_dma_latency"
        return [
            calling("reload udev's rules", "udevadm", "control", "--reload"),
            calling("apply them to the devices", "udevadm", "trigger", "--settle", *devices),
        ]


def _link(link: Path, unit: Path) -> None:
    link.parent.mkdir(exist_ok=True)
    link.symlink_to(unit.absolute())


def _network_managers(*, undo: bool) -> Iterator[Step]:
    """They learn of the cables before those appear."""
    managers = [
        ("NetworkManager", files.PROFILE_FILE, files.PROFILE, 0o600, "nmcli connection reload"),
        ("systemd-networkd", files.NETWORK_FILE, files.NETWORK, 0o644, "networkctl reload"),
    ]
    for name, path, text, mode, reload in managers:
        is_running = output_of("systemctl", "is-active", name) is not None
        after = (
            [calling(f"have {name} read its files again", *reload.split())] if is_running else []
        )
        if undo or is_running or output_of("systemctl", "is-enabled", name) is not None:
            yield from keeping(path, None if undo else text, *after, mode=mode)


def _modules() -> Iterator[Step]:
    for module in ("thunderbolt_net", "thunderbolt_stream"):
        is_built = output_of("modprobe", "--dry-run", module) is not None
        if is_built and not (_settings.directory("SYSFS") / "module" / module).exists():
            yield calling(f"load {module}", "modprobe", module)


def _cables(choices: cables.Choices, *, undo: bool) -> Iterator[Step]:
    """The script's changes are one step, with a line for each."""
    said, _ = cables.run(choices, undo=undo, dry_run=True)

    def change() -> None:
        refusals = dict(cables.close_streams(said))
        if failure := cables.run(choices, undo=undo, dry_run=False, in_use=refusals)[1]:
            raise OSError("; ".join(map(explain, refusals.values())) or failure)

    if planned := [line.removeprefix("would ") for line in said if line.startswith("would ")]:
        yield Step("\n".join(planned), change)
    yield from (Step(line) for line in said if not line.startswith("would "))


def _remarks() -> Iterator[Step]:
    topology = thunderbolt.read_topology()
    if not topology.controllers:
        yield Step("this host has no Thunderbolt or USB4 controller, so it uses its other links")
    elif not topology.has_stream_driver:
        yield Step(
            "streams need Linux 7.2 or newer with CONFIG_USB4_STREAM; until then the cables "
            "carry TCP"
        )
    elif not topology.cables:
        yield Step("no cable leads to another host yet; each is set up when it is plugged in")
    for cable in topology.cables if topology.has_stream_driver else ():
        if not cable.stream_service:
            peer = cable.peer_name or "the peer"
            yield Step(f"cable {cable.name} gets its streams after `aiotbrdma setup` on {peer}")


def _starting_relay(has_new_unit: bool) -> Iterator[Step]:
    if output_of("systemctl", "is-active", _RELAY) is None:
        if pid := relay_pid():
            yield Step(f"a relay already runs, as process {pid}; end it, and run this again")
        else:
            yield Step("start the relay", _restart_relay)
    elif has_new_unit or _is_older_than_the_package(relay_pid()):
        yield Step("restart the relay", _restart_relay)


def _is_older_than_the_package(pid: int | None) -> bool:
    with contextlib.suppress(psutil.Error):
        return not pid or psutil.Process(pid).create_time() < os.stat(__file__).st_ctime
    return True


def _restart_relay() -> None:
    call("systemctl", "restart", _RELAY)
    end = time.monotonic() + _RELAY_SECONDS
    while time.monotonic() < end and output_of("systemctl", "is-active", _RELAY) is not None:
        with contextlib.suppress(OSError):
            if trouble := asyncio.run(read_report()).get("trouble"):
                raise RdmaError(trouble)
            return
        time.sleep(0.2)
    raise OSError(f"the relay has not come up; `journalctl -u {_RELAY}` tells why")


def _remove_routes() -> None:
    from aiotbrdma._relay import relay  # its netlink library is slow to load

    asyncio.run(relay.undo())
