"""How many streams a controller's DMA rings allow. The kernel does not say; the vendor tells."""

from typing import NamedTuple

from aiotbrdma import thunderbolt
from aiotbrdma._control.discovery.interfaces import sysfs_text

_INTEL = "8086:"
# Four rings fill a cable.
_MOST_PER_CABLE = 4


class Rings(NamedTuple):
    # Without the one that the kernel keeps for control.
    total: int
    # Each interface of thunderbolt-net that is up holds one.
    networks: list[str]
    streams: int

    @property
    def free(self) -> int:
        return self.total - len(self.networks) - self.streams


def rings_of(controller: thunderbolt.Controller) -> Rings:
    cables = controller.cables
    if controller.pci_id.startswith(_INTEL) and controller.generation < 4:
        total = max(len(cables), 1)  # its firmware allows one tunnel a cable
    else:
        total = 11 if controller.pci_id.startswith(_INTEL) else 2  # as AMD's have
    names = [name for cable in cables for name in cable.interfaces]
    up = [name for name in names if int(sysfs_text(name, "flags") or "1", 16) & 1]
    return Rings(total, up, sum(len(cable.streams) for cable in cables))


def streams_for_each_cable(controller: thunderbolt.Controller) -> int:
    rings, cables = rings_of(controller), sum(bool(c.stream_service) for c in controller.cables)
    return min(max(rings.total - len(rings.networks), 0) // max(cables, 1), _MOST_PER_CABLE)
