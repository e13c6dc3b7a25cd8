"""What `aiotbrdma doctor` looks at on this host. It opens no stream, since that can do harm."""

import contextlib
import itertools
import os
import resource
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from aiotbrdma import _settings, thunderbolt
from aiotbrdma._cli.finding import Finding
from aiotbrdma._cli.relay_checks import check_relay
from aiotbrdma._control import secret as secret_file
from aiotbrdma._control.discovery.interfaces import Interface, InterfaceFilter, read_interfaces
from aiotbrdma._control.secret import fingerprint
from aiotbrdma._engine import rails
from aiotbrdma._engine.native import VERBS_POOL_BYTES
from aiotbrdma._errors import AuthenticationError, explain, printable
from aiotbrdma._rails import verbs, verbs_ports
from aiotbrdma._rails.paths import INTERFACE
from aiotbrdma._run import launcher
from aiotbrdma._setup.rings import MTU, OUR_NAMES, RING_FRAMES, has_room_for_stream, rings_of

_SETUP = "sudo aiotbrdma setup"
_AMPLE_MEMLOCK = 256 << 20


def check_host() -> Iterator[Finding]:
    """A host is often in flux while it is looked at, and one check's failure spares the others."""
    topology = thunderbolt.read_topology()
    on_cables = {name for cable in topology.cables for name in cable.interfaces}
    checks: dict[str, Callable[[], Iterable[Finding]]] = {
        "thunderbolt": lambda: _thunderbolt(topology),
        "interface": lambda: _interfaces(on_cables),
        "relay": lambda: check_relay(topology),
        "verbs": _verbs,
        "run": lambda: [_drop_in_libraries()],
        "cpu": _cpu_sleep,
        "memlock": lambda: [_memlock()],
        "shm": lambda: [_shm()],
        "environment": _variables,
        "encryption": _encryption,
        "secret": lambda: [_secret_file()],
    }
    for topic, check in checks.items():
        try:
            yield from check()
        except Exception as error:
            text = f"this could not be checked: {printable(explain(error))}"
            yield Finding(topic, "problem", text, "aiotbrdma doctor, once more")


def _thunderbolt(topology: thunderbolt.Topology) -> Iterator[Finding]:
    if not topology.controllers:
        yield Finding(
            "thunderbolt",
            "note",
            "no Thunderbolt or USB4 controller; tcp, shm and verbs rails work without",
        )
        return
    if topology.hides_streams:
        configfs = _settings.directory("CONFIGFS")
        text = f"thunderbolt_stream is loaded, but its streams are not to be seen in {configfs}"
        fix = (
            f"sudo mount -t configfs none {configfs}; for a container, -v {configfs}:{configfs}:ro"
        )
        yield Finding("thunderbolt", "problem", text, fix)
    elif not topology.has_stream_driver:
        text = (
            "thunderbolt_stream is not loaded. It needs Linux 7.2 or newer with CONFIG_USB4_STREAM"
        )
        yield Finding(
            "thunderbolt",
            "problem",
            f"{text}; this is {os.uname().release}",
            "sudo modprobe thunderbolt_stream",
        )
    for controller in topology.controllers:
        yield from _controller(controller, topology.has_stream_driver)
    if not topology.cables:
        fix = "use a USB4 cable in USB4 ports, and run `sudo aiotbrdma setup` on the peer"
        yield Finding("cable", "problem", "no cable leads to another host that answers", fix)


def _controller(controller: thunderbolt.Controller, has_driver: bool) -> Iterator[Finding]:
    name, rings = controller.name, rings_of(controller)
    yield Finding(
        "controller",
        "ok",
        f"{name} ({controller.pci_id}) is managed by firmware, which allows one DMA ring a cable"
        if controller.firmware_managed
        else f"{name} ({controller.pci_id}) has about {rings.total} DMA rings for rails",
    )
    if controller.iommu_protection:
        yield Finding("iommu", "ok", f"{name} is protected by the IOMMU")
    else:
        text = f"{name} has no IOMMU protection, so a PCIe device on its ports could read memory"
        yield Finding(
            "iommu", "note", text, "turn the IOMMU on in the firmware and the kernel's command line"
        )
    for cable in controller.cables:
        yield _cable(cable)
        if not cable.interfaces:
            text = f"cable {cable.name} has no thunderbolt-net, which nothing loads by itself"
            fix = f"{_SETUP}, on both hosts"
            yield Finding("network", "problem" if rings.free > 0 else "note", text, fix)
        if has_driver:
            yield from _streams(cable, has_room_for_stream(controller))
    if has_driver and rings.free < 0:
        users = f"{rings.streams} streams and {len(rings.networks)} interfaces"
        text = f"{name} has no DMA ring left: {users} want its {rings.total}"
        # thunderbolt-net may be the only way to meet the peer, so it is the streams that give way.
        has_ours = any(s.name in OUR_NAMES for c in controller.cables for s in c.streams)
        fix = f"{_SETUP}, on both hosts" if has_ours else "remove a stream, on both hosts"
        yield Finding("rings", "problem", text, fix)


def _cable(cable: thunderbolt.Cable) -> Finding:
    speed = min(cable.rx_gbps, cable.tx_gbps)
    text = f"{cable.name} leads to {cable.peer_name or 'a host'}, at {speed:g} Gb/s"
    if speed >= 40:
        return Finding("cable", "ok", text)
    fix = "replug it, or try a shorter one that is rated for 40 Gb/s"
    return Finding("cable", "problem", f"{text}, not the 40 that USB4 can do", fix)


def _streams(cable: thunderbolt.Cable, has_ring: bool) -> Iterator[Finding]:
    if not cable.stream_service:
        text = f"the host on cable {cable.name} has not loaded thunderbolt_stream"
        yield Finding("stream", "problem", text, f"{_SETUP}, there")
    elif not cable.streams and has_ring:
        yield Finding("stream", "problem", f"cable {cable.name} has no stream", _SETUP)
    elif not cable.streams:
        text = f"cable {cable.name} has one DMA ring, which is kept for thunderbolt-net"
        yield Finding("stream", "note", text)
    for stream in cable.streams:
        hopids = f"HopIDs {stream.in_hopid} and {stream.out_hopid}"
        text = f"tb://{stream.service}/{stream.name} is {stream.device}, {hopids}"
        if min(stream.in_hopid, stream.out_hopid) < 8:
            yield Finding("stream", "problem", f"{text}, which are not set", _SETUP)
        elif 8 in (stream.in_hopid, stream.out_hopid) and cable.interfaces:
            yield Finding(
                "stream",
                "problem",
                f"{text}, but thunderbolt-net needs 8",
                f"remove it, then {_SETUP}",
            )
        elif not stream.device.exists():
            fix = f"start the container with --device {stream.device}"
            yield Finding("stream", "problem", f"{text}, but that file is missing", fix)
        elif not os.access(stream.device, os.R_OK | os.W_OK):
            fix = f"{_SETUP}; for rootless podman, --group-add keep-groups"
            yield Finding("stream", "problem", f"{text}, which you may not open", fix)
        elif stream.name in OUR_NAMES and stream.ring_size < RING_FRAMES:
            text = f"{text}, with rings of only {stream.ring_size} frames"
            yield Finding("stream", "problem", text, _SETUP)
        else:
            yield Finding("stream", "ok", f"{text}, busy_poll" if stream.busy_poll else text)


def _interfaces(on_cables: set[str]) -> Iterator[Finding]:
    interfaces = [i for i in read_interfaces(InterfaceFilter(None)) if i.name != "lo"]
    for interface in interfaces:
        if interface.name in on_cables or (interface.is_up and interface.addresses):
            yield _interface(interface, interface.name in on_cables)
    for pair in itertools.combinations([i for i in interfaces if i.is_usable], 2):
        subnets = [{a.network for a in i.addresses if a.version == 4} for i in pair]
        filters = [
            _number(f"/proc/sys/net/ipv4/conf/{name}/rp_filter")
            for name in ("all", pair[0].name, pair[1].name)
        ]
        if subnets[0] & subnets[1] and 1 in (max(filters[:2]), max(filters[::2])):
            text = f"{pair[0].name} and {pair[1].name} share a subnet, and rp_filter is strict"
            yield Finding("interface", "problem", text, "sudo sysctl net.ipv4.conf.all.rp_filter=2")


def _interface(interface: Interface, is_cable: bool) -> Finding:
    name, addresses, is_up, mtu, why_not = interface
    if name == INTERFACE:
        return Finding("interface", "ok", f"{name} has this host's address in the cluster")
    text = f"{name} has {' '.join(map(str, addresses)) or 'no address'} and MTU {mtu}"
    if why_not:
        return Finding("interface", "note", f"{text}; rails avoid it ({why_not})")
    if not is_up or not addresses:
        fix = _SETUP
        return Finding(
            "interface", "note", f"{name} is down or has no address, so it carries no tcp rail", fix
        )
    if is_cable and mtu < MTU:
        return Finding(
            "interface",
            "problem",
            f"{text}, which wastes CPU",
            f"sudo ip link set {name} mtu {MTU}",
        )
    return Finding("interface", "ok", text)


def _number(path: str) -> int:
    try:
        return int(Path(path).read_text())
    except (OSError, ValueError):
        return 0


def _verbs() -> Iterator[Finding]:
    if not (devices := verbs_ports.device_names()):
        yield Finding("verbs", "note", "no verbs device")
    elif error := rails.verbs_support():
        yield Finding(
            "verbs", "problem", f"{', '.join(devices)} cannot be used", verbs.MISSING[error]
        )
    else:
        for device in devices:
            if ports := verbs_ports.active_ports(device):
                yield Finding("verbs", "ok", f"{device} is up on port {ports[0]}")
            else:
                yield Finding(
                    "verbs", "note", f"{device} has no port that is up", "check its link: rdma link"
                )


def _drop_in_libraries() -> Finding:
    if launcher.LIBRARY.exists() and launcher.MANAGER_LIBRARY.exists():
        return Finding("run", "ok", "libibverbs and librdmacm are built, for verbs programs")
    lacking = "rdma_cm" if launcher.LIBRARY.exists() else "libibverbs or rdma_cm"
    text = f"programs that use {lacking} find no device, since this aiotbrdma lacks the library"
    return Finding("run", "note", text, launcher.HOW_TO_BUILD)


def _cpu_sleep() -> Iterator[Finding]:
    device = _settings.directory("DEV") / "cpu_dma_latency"
    if os.access(device, os.W_OK):
        yield Finding("cpu", "ok", "the CPUs stay out of deep sleep while small operations flow")
    elif device.exists():
        text = f"{device} is not yours to write, so sleeping CPUs may slow small operations"
        yield Finding("cpu", "note", text, "sudo aiotbrdma setup")


def _memlock() -> Finding:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY or not os.geteuid():
        return Finding("memlock", "ok", "locked memory is not limited")
    text = f"locked memory is limited to {limit >> 10} KiB"
    if limit >= _AMPLE_MEMLOCK or not verbs_ports.device_names():
        return Finding("memlock", "ok", f"{text}, which only verbs rails need")
    effect = "cannot open" if limit < 2 * VERBS_POOL_BYTES else "copy what they cannot lock"
    fix = (
        "echo '* - memlock unlimited' | sudo tee /etc/security/limits.d/rdma.conf, and log in again"
    )
    return Finding("memlock", "problem", f"{text}, so verbs rails {effect}", fix)


def _shm() -> Finding:
    is_restricted = _number("/proc/sys/kernel/yama/ptrace_scope") > (0 if os.geteuid() else 2)
    if rails.RailMaker().can_pull_from(os.getpid()) and not is_restricted:
        return Finding("shm", "ok", "one copy (process_vm_readv)")
    fix = (
        "sudo sysctl kernel.yama.ptrace_scope=0"
        if is_restricted
        else "docker run --cap-add SYS_PTRACE"
    )
    return Finding(
        "shm",
        "note",
        "two copies, except from `ep.empty`: the kernel refuses process_vm_readv",
        fix,
    )


def _variables() -> Iterator[Finding]:
    for check in (_settings.check_names, _settings.encrypt, _settings.peer_timeout):
        try:
            check()
        except ValueError as error:
            yield Finding("environment", "problem", str(error))


def _encryption() -> Iterator[Finding]:
    with contextlib.suppress(ValueError):  # `_variables` has told of it
        choice = _settings.encrypt()
        if not rails.can_encrypt():
            yield Finding("encryption", "note" if choice is False else "problem", rails.NO_OPENSSL)
        elif choice is None:
            yield Finding("encryption", "ok", "on all but shm, loopback and Thunderbolt cables")
        else:
            where = "on all but shm" if choice else "only where the peer wants it"
            yield Finding("encryption", "ok" if choice else "note", where)


def _secret_file() -> Finding:
    path, is_overridden = secret_file.secret_path(), bool(_settings.secret())
    if not is_overridden and not os.path.exists(path):
        text = f"there is no {path} yet; two hosts need the same"
        return Finding("secret", "note", text, "aiotbrdma pair; a container needs its host's")
    try:
        mark = fingerprint(secret_file.Secret(None).value())
    except AuthenticationError as error:
        return Finding(
            "secret", "problem", str(error), "" if is_overridden else "aiotbrdma secret --replace"
        )
    text = f"{_settings.SECRET if is_overridden else path} has the fingerprint {mark}"
    return Finding("secret", "ok", text)
