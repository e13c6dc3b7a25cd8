"""RDMA for asyncio over Thunderbolt and USB4 cables."""

from aiotbrdma._api.channel import Channel, Notification
from aiotbrdma._api.connection import Connection
from aiotbrdma._api.endpoint import Endpoint, run
from aiotbrdma._api.listener import Listener
from aiotbrdma._api.region import Region
from aiotbrdma._api.remote import RemoteRegion
from aiotbrdma._api.remote_dict import RemoteDict
from aiotbrdma._control.policy import DefaultPolicy, Policy
from aiotbrdma._errors import (
    AccessError,
    AuthenticationError,
    ConnectError,
    ConnectionClosedError,
    MismatchError,
    PeerLostError,
    RdmaError,
    TokenError,
)
from aiotbrdma._group.group import Group
from aiotbrdma._rails.rail import RailPlan, RailStats

__all__ = [
    "AccessError",
    "AuthenticationError",
    "Channel",
    "ConnectError",
    "Connection",
    "ConnectionClosedError",
    "DefaultPolicy",
    "Endpoint",
    "Group",
    "Listener",
    "MismatchError",
    "Notification",
    "PeerLostError",
    "Policy",
    "RailPlan",
    "RailStats",
    "RdmaError",
    "Region",
    "RemoteDict",
    "RemoteRegion",
    "TokenError",
    "run",
]
