"""How many streams a controller's DMA rings allow. The kernel does not say; the vendor tells."""

from typing import NamedTuple

from aiotbrdma import thunderbolt
from aiotbrdma._control.discovery.interfaces import sysfs_text

# 8 is thunderbolt-net's, and every controller allows up to 15.
HOPIDS = range(9, 16)
OUR_NAMES = {f"rdma{hopid}" for hopid in HOPIDS}
# What is in flight must fit the ring. This is 8 MiB, and the driver's own choice is 1.
RING_FRAMES = 2048
# Of thunderbolt-net.
MTU = 65520
# Intel's have 16 interrupt vectors: two for each ring, and two for control. AMD's have 3 rings.
INTEL_RINGS, OTHER_RINGS = 7, 2
# A dock or hub on the way has credits for about so many.
DOCK_RINGS = 2
# Four rings fill a cable.
MOST_STREAMS = 4


class Rings(NamedTuple):
    # Without the one that the kernel keeps for control.
    total: int
    # Each interface of thunderbolt-net that is up holds one.
    networks: list[str]
    streams: int

    @property
    def free(self) -> int:
        return self.total - len(self.networks) - self.streams


def _total(controller: thunderbolt.Controller, cables: int) -> int:
    if controller.firmware_managed:
        return cables  # it allows one tunnel a cable
    return INTEL_RINGS if controller.pci_id.startswith("8086:") else OTHER_RINGS


def rings_of(controller: thunderbolt.Controller) -> Rings:
    cables = controller.cables
    names = [name for cable in cables for name in cable.interfaces]
    up = [name for name in names if int(sysfs_text(name, "flags") or "1", 16) & 1]
    streams = sum(len(cable.streams) for cable in cables)
    return Rings(_total(controller, max(len(cables), 1)), up, streams)


def has_room_for_stream(controller: thunderbolt.Controller) -> bool:
    """On each of its cables, beside thunderbolt-net."""
    return _total(controller, len(controller.cables)) >= 2 * len(controller.cables)
