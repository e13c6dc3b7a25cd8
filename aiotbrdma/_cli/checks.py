"""What `aiotbrdma doctor` looks at on this host. It opens no stream, since that can do harm."""

import itertools
import os
import resource
from collections.abc import Iterator
from pathlib import Path

from aiotbrdma import _settings, thunderbolt
from aiotbrdma._cli import system_files
from aiotbrdma._cli.finding import Finding
from aiotbrdma._cli.relay_checks import check_relay
from aiotbrdma._cli.rings import OUR_NAMES, RING_FRAMES, rings_of, usual_streams
from aiotbrdma._cli.secret import fingerprint
from aiotbrdma._control import secret as secret_file
from aiotbrdma._control.discovery.interfaces import Interface, InterfaceFilter, read_interfaces
from aiotbrdma._engine import rails
from aiotbrdma._engine.native import VERBS_POOL_BYTES
from aiotbrdma._errors import AuthenticationError
from aiotbrdma._rails import verbs, verbs_ports

_SETUP = "sudo aiotbrdma setup"
_THUNDERBOLT_MTU = 65520
_AMPLE_MEMLOCK = 256 << 20


def check_host() -> Iterator[Finding]:
    topology = thunderbolt.read_topology()
    yield from _thunderbolt(topology)
    yield from _system_files()
    yield from _interfaces({name for cable in topology.cables for name in cable.interfaces})
    yield from check_relay(topology)
    yield from _verbs()
    yield _memlock()
    yield _shm()
    yield _encryption()
    yield _secret_file()


def _thunderbolt(topology: thunderbolt.Topology) -> Iterator[Finding]:
    if not topology.controllers:
        yield Finding(
            "thunderbolt",
            "note",
            "no Thunderbolt or USB4 controller; tcp, shm and verbs rails work without",
        )
        return
    if not topology.has_stream_driver:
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
        fix = "use a USB4 cable in USB4 ports, and run `sudo modprobe thunderbolt` on the peer"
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
            fix = "sudo modprobe thunderbolt-net, on both hosts"
            yield Finding("network", "problem" if rings.free > 0 else "note", text, fix)
        if has_driver:
            yield from _streams(cable, usual_streams(controller, len(controller.cables)) > 0)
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
        yield Finding("stream", "problem", text, f"{_SETUP}, there and then here")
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
        elif stream.device.exists() and not os.access(stream.device, os.R_OK | os.W_OK):
            yield Finding("stream", "problem", f"{text}, which you may not open", _SETUP)
        elif stream.name in OUR_NAMES and stream.ring_size < RING_FRAMES:
            text = f"{text}, with rings of only {stream.ring_size} frames"
            yield Finding("stream", "problem", text, _SETUP)
        else:
            yield Finding("stream", "ok", text + ", busy_poll" * stream.busy_poll)


def _system_files() -> Iterator[Finding]:
    rule = system_files.RULES_DIRECTORY / system_files.RULE_FILE
    if system_files.names_a_users_group(system_files.text_of(rule)):
        text = f"{rule} names a group that is not a system group, so systemd 258 ignores it"
        yield Finding("setup", "problem", text, _SETUP)
    unit = system_files.UNITS_DIRECTORY / system_files.UNIT_FILE
    if system_files.runs_python(system_files.text_of(unit)):
        text = f"{unit} runs a Python as root that its user may be able to change"
        yield Finding("setup", "problem", text, _SETUP)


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
    text = f"{name} has {' '.join(map(str, addresses)) or 'no address'} and MTU {mtu}"
    if why_not:
        return Finding("interface", "note", f"{text}; rails avoid it ({why_not})")
    if not is_up or not addresses:
        fix = f"sudo ip link set {name} up mtu {_THUNDERBOLT_MTU}"
        return Finding(
            "interface", "note", f"{name} is down or has no address, so it carries no tcp rail", fix
        )
    if is_cable and mtu < _THUNDERBOLT_MTU:
        return Finding(
            "interface",
            "problem",
            f"{text}, which wastes CPU",
            f"sudo ip link set {name} mtu {_THUNDERBOLT_MTU}",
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


def _encryption() -> Finding:
    try:
        is_required = _settings.encrypt()
    except ValueError as error:
        return Finding("encryption", "problem", str(error))
    if rails.can_encrypt():
        return Finding("encryption", "ok", "required" if is_required else "available")
    return Finding("encryption", "problem" if is_required else "note", rails.NO_OPENSSL)


def _secret_file() -> Finding:
    path, is_overridden = secret_file.secret_path(), bool(_settings.secret())
    if not is_overridden and not os.path.exists(path):
        return Finding(
            "secret", "note", f"there is no {path} yet; two hosts need the same", "aiotbrdma secret"
        )
    try:
        mark = fingerprint(secret_file.Secret(None).value())
    except AuthenticationError as error:
        return Finding("secret", "problem", str(error), "aiotbrdma secret --replace")
    text = f"{_settings.SECRET if is_overridden else path} has the fingerprint {mark}"
    if not is_overridden and path.stat().st_mode & 0o077:
        return Finding("secret", "problem", f"{text}, and others may read it", f"chmod 600 {path}")
    return Finding("secret", "ok", text)
