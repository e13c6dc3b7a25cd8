"""The verbs model, with the names of pyverbs: one device, whose queue pairs use every rail."""

from aiotbrdma._engine.device import VerbsError
from aiotbrdma.verbs import enums
from aiotbrdma.verbs._ah import AH
from aiotbrdma.verbs._attributes import (
    GID,
    AHAttr,
    DeviceAttr,
    GlobalRoute,
    PortAttr,
    QPAttr,
    QPCap,
    SrqAttr,
    SrqInitAttr,
)
from aiotbrdma.verbs._context import AsyncEvent, Context
from aiotbrdma.verbs._cq import CQ, WC, CompChannel, wc_status_to_str
from aiotbrdma.verbs._memory import MR, PD
from aiotbrdma.verbs._qp import QP, QPInitAttr
from aiotbrdma.verbs._requests import SGE, RecvWR, SendWR
from aiotbrdma.verbs._srq import SRQ

__all__ = [
    "AH",
    "CQ",
    "GID",
    "MR",
    "PD",
    "QP",
    "SGE",
    "SRQ",
    "WC",
    "AHAttr",
    "AsyncEvent",
    "CompChannel",
    "Context",
    "DeviceAttr",
    "GlobalRoute",
    "PortAttr",
    "QPAttr",
    "QPCap",
    "QPInitAttr",
    "RecvWR",
    "SendWR",
    "SrqAttr",
    "SrqInitAttr",
    "VerbsError",
    "enums",
    "wc_status_to_str",
]
