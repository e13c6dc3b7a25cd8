"""Who uses which channels of a connection. Both ends must agree, so a range never moves."""

import enum

from aiotbrdma._engine import device
from aiotbrdma._engine.native import CHANNELS


class Service(enum.Enum):
    USER = range(32768)
    JOINING = range(32768, 32769)
    GROUPS = range(32769, 49152)
    DEVICE = range(device.FIRST_CHANNEL, device.FIRST_CHANNEL + 2 * (device.MAX_QP + 1))
    QUESTIONS = range(65534, 65535)
    LOOKUPS = range(65535, 65536)
    GROUP_NOTICE = range(65536, 81920)
    GROUP_PIECES = range(81920, 98304)
    CALLS = range(98304, 98305)
    NEW_SOCKETS = range(98305, 98306)
    SOCKETS = range(98306, 106498)
    # A new service takes its range from the start of this one.
    UNASSIGNED = range(106498, CHANNELS)
