"""What this host has of Thunderbolt and USB4, from sysfs and configfs; and making streams.

The roots default to $AIOTBRDMA_SYSFS, $AIOTBRDMA_CONFIGFS and $AIOTBRDMA_DEV, and else to the
usual mount points. The kernel's numbers change with every plug, so read them anew each time.
"""

import contextlib
import errno
import os
import re
from dataclasses import dataclass
from pathlib import Path

from aiotbrdma import _devices, _settings

__all__ = [
    "Cable",
    "Controller",
    "Stream",
    "Topology",
    "create_stream",
    "read_topology",
    "remove_stream",
]

_Root = str | os.PathLike[str] | None
_SERVICE = re.compile(r"\d+-[0-9a-f]+\.\d+", re.ASCII)
_STREAM_NAME = re.compile(r"[\w-][\w.-]{0,7}", re.ASCII)
_LOWEST_HOPID = 8
_WRITE_FAILURES = {
    errno.EBUSY: "the stream is open, or the HopID is taken",
    errno.ENOSPC: "no HopID is left",
    errno.EINVAL: "the value is out of range",
    errno.EACCES: "this needs root",
}


@dataclass(frozen=True)
class Stream:
    """A USB4STREAM stream: one DMA ring each way."""

    name: str
    service: str
    """Such as "0-2.1". It names the cable, until that is next plugged."""
    device: Path
    in_hopid: int
    out_hopid: int
    ring_size: int
    busy_poll: bool


@dataclass(frozen=True)
class Cable:
    """A link to another host."""

    name: str
    """Such as "0-2"."""
    local_id: str
    peer_id: str
    """The UUIDs of the controllers at this end and at the other."""
    peer_name: str
    rx_lanes: int
    tx_lanes: int
    rx_gbps: float
    tx_gbps: float
    """Of all lanes together."""
    max_hopid: int
    stream_service: str | None
    """None until the peer has loaded thunderbolt_stream."""
    streams: tuple[Stream, ...]
    interfaces: tuple[str, ...]
    """Of thunderbolt-net."""


@dataclass(frozen=True)
class Controller:
    name: str
    """Such as "domain0"."""
    id: str
    generation: int
    security: str
    iommu_protection: bool
    pci_id: str
    """Vendor and device, such as "1022:158d"."""
    cables: tuple[Cable, ...]
    firmware_managed: bool = False
    """Then a cable carries one stream or thunderbolt-net, and not both."""


@dataclass(frozen=True)
class Topology:
    controllers: tuple[Controller, ...]
    streams: tuple[Stream, ...]
    """All that are configured, those whose cable is unplugged included."""
    has_stream_driver: bool
    hides_streams: bool = False
    """The driver is loaded, but its configfs is not mounted, as in a container."""

    @property
    def cables(self) -> tuple[Cable, ...]:
        return tuple(cable for controller in self.controllers for cable in controller.cables)


def _root(given: _Root, name: str) -> Path:
    return Path(given or _settings.directory(name))


def _streams_directory(configfs: _Root) -> Path:
    return _root(configfs, "CONFIGFS") / "thunderbolt" / "stream"


def _text(path: Path) -> str:
    """Empty if the file is missing: a cable can be pulled at any moment. Peers choose some text."""
    try:
        text = path.read_text(errors="replace").strip()
    except OSError:
        return ""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _number(path: Path) -> float:
    match = re.match(r"-?\d+(\.\d+)?", _text(path), re.ASCII)
    return float(match[0]) if match else 0


def _children(directory: Path) -> list[Path]:
    try:
        return sorted(child for child in directory.iterdir() if child.is_dir())
    except OSError:
        return []


def read_topology(*, sysfs: _Root = None, configfs: _Root = None, dev: _Root = None) -> Topology:
    directory = _streams_directory(configfs)
    # Newer kernels keep other folders there too.
    services = [child for child in _children(directory) if _SERVICE.fullmatch(child.name)]
    streams = tuple(_read_stream(entry, dev) for s in services for entry in _children(s))
    devices = _children(_root(sysfs, "SYSFS") / "bus" / "thunderbolt" / "devices")
    controllers = tuple(
        _read_controller(domain, devices, streams) for domain in _of_type(devices, "domain")
    )
    is_loaded = (_root(sysfs, "SYSFS") / "module" / "thunderbolt_stream").is_dir()
    return Topology(controllers, streams, directory.is_dir(), is_loaded and not directory.is_dir())


def _of_type(devices: list[Path], kind: str, prefix: str = "") -> list[Path]:
    """Docks are named like hosts, so only the type tells them apart."""
    return [
        device
        for device in devices
        if device.name.startswith(prefix)
        and f"DEVTYPE=thunderbolt_{kind}" in _text(device / "uevent").split()
    ]


def _read_controller(domain: Path, devices: list[Path], streams: tuple[Stream, ...]) -> Controller:
    number = domain.name.removeprefix("domain")
    router, pci = domain.parent / f"{number}-0", domain.resolve().parent
    id, generation = _text(router / "unique_id"), int(_number(router / "generation"))
    pci_id = ":".join(_text(pci / part).removeprefix("0x") for part in ("vendor", "device"))
    # The kernel lists a router's USB4 ports only if it manages the connections itself.
    has_usb4_ports = generation >= 4 and any(router.glob("usb4_port*"))
    return Controller(
        name=domain.name,
        id=id,
        generation=generation,
        security=_text(domain / "security"),
        iommu_protection=_text(domain / "iommu_dma_protection") == "1",
        pci_id=pci_id,
        firmware_managed=pci_id.startswith("8086:") and not has_usb4_ports,
        cables=tuple(
            _read_cable(host, id, devices, streams)
            for host in _of_type(devices, "xdomain", f"{number}-")
        ),
    )


def _read_cable(
    host: Path, local_id: str, devices: list[Path], streams: tuple[Stream, ...]
) -> Cable:
    services = _of_type(devices, "service", f"{host.name}.")
    stream_service = next((s.name for s in services if _text(s / "key") == "stream"), None)
    rx_lanes, tx_lanes = int(_number(host / "rx_lanes")), int(_number(host / "tx_lanes"))
    return Cable(
        name=host.name,
        local_id=local_id,
        peer_id=_text(host / "unique_id"),
        peer_name=_text(host / "device_name"),
        rx_lanes=rx_lanes,
        tx_lanes=tx_lanes,
        rx_gbps=rx_lanes * _number(host / "rx_speed"),
        tx_gbps=tx_lanes * _number(host / "tx_speed"),
        max_hopid=int(_number(host / "maxhopid")) or 15,
        stream_service=stream_service,
        streams=tuple(stream for stream in streams if stream.service == stream_service),
        interfaces=tuple(net.name for service in services for net in _children(service / "net")),
    )


def _read_stream(entry: Path, dev: _Root) -> Stream:
    return Stream(
        name=entry.name,
        service=entry.parent.name,
        device=_root(dev, "DEV") / f"tbstream{_text(entry / 'index')}",
        in_hopid=int(_number(entry / "in_hopid")),
        out_hopid=int(_number(entry / "out_hopid")),
        ring_size=int(_number(entry / "ring_size")),
        busy_poll=_text(entry / "busy_poll") == "1",
    )


def _entry(service: str, name: str, configfs: _Root) -> Path:
    if not _SERVICE.fullmatch(service):
        raise ValueError(f"{service!r} is not a service such as '0-2.1'; see Cable.stream_service")
    if not _STREAM_NAME.fullmatch(name):
        raise ValueError(f"a stream's name has 1 to 8 letters, digits, '-' or '_'; not {name!r}")
    directory = _streams_directory(configfs)
    if not directory.is_dir():
        raise FileNotFoundError(
            errno.ENOENT,
            f"{directory} is missing; run `modprobe thunderbolt_stream` (Linux 7.2 and newer)",
        )
    return directory / service / name


def create_stream(
    service: str,
    name: str,
    *,
    hopid: int,
    ring_size: int | None = None,
    busy_poll: bool | None = None,
    configfs: _Root = None,
    dev: _Root = None,
) -> Stream:
    """Makes the stream, or changes it to match. It needs root. The peer must use the same `hopid`.

    Take one from 9 up: thunderbolt-net needs 8.
    """
    if hopid < _LOWEST_HOPID:
        raise ValueError(f"a HopID is at least {_LOWEST_HOPID}, not {hopid}")
    entry = _entry(service, name, configfs)
    is_new = not entry.exists()
    wanted = {"in_hopid": hopid, "out_hopid": hopid, "ring_size": ring_size, "busy_poll": busy_poll}
    entry.mkdir(parents=True, exist_ok=True)
    try:
        for attribute, value in wanted.items():
            # Writing the HopID that a stream already holds would fail.
            if value is not None and _number(entry / attribute) != value:
                if not is_new:
                    _devices.close_stream(_read_stream(entry, dev).device)
                _write(entry / attribute, int(value))
    except OSError:
        if is_new:
            with contextlib.suppress(OSError):
                remove_stream(service, name, configfs=configfs)
        raise
    return _read_stream(entry, dev)


def _write(path: Path, value: int) -> None:
    try:
        path.write_text(f"{value}\n")
    except OSError as error:
        cause = (
            _WRITE_FAILURES.get(error.errno or 0, error.strerror)
            if path.exists()
            else "this kernel lacks it"
        )
        raise OSError(error.errno, f"cannot set {path} to {value}: {cause}") from None


def remove_stream(service: str, name: str, *, configfs: _Root = None) -> None:
    """Does nothing if there is no such stream. Raises OSError if a program is using it."""
    entry = _entry(service, name, configfs)
    if configfs is None:
        _devices.close_stream(_read_stream(entry, None).device)
    with contextlib.suppress(FileNotFoundError):
        if not os.path.ismount(entry.parents[3]):  # a copy of the tree, whose files must go first
            for attribute in entry.iterdir():
                attribute.unlink()
        entry.rmdir()
    if entry.parent.is_dir() and not _children(entry.parent):
        entry.parent.rmdir()
