"""Address handles."""

from aiotbrdma._engine import device
from aiotbrdma.verbs._attributes import GID, AHAttr, GlobalRoute
from aiotbrdma.verbs._memory import PD
from aiotbrdma.verbs._resource import Resource


class AH(Resource):
    """Names the device that a datagram goes to: by an `AHAttr`, or simply by its GID."""

    def __init__(self, pd: PD, attr: AHAttr | GID | str | bytes) -> None:
        if not attr:
            raise ValueError(f"an address handle needs the peer's GID, not {attr!r}")
        if not isinstance(attr, AHAttr):
            attr = AHAttr(is_global=1, gr=GlobalRoute(GID(attr)))
        route = attr.gr
        fields = {
            "dgid": list(bytes(GID(route.dgid))),
            "is_global": attr.is_global,
            "port_num": attr.port_num,
            "sgid_index": route.sgid_index,
            "flow_label": route.flow_label,
            "hop_limit": route.hop_limit,
            "traffic_class": route.traffic_class,
        }
        super().__init__(device.new_ah(pd._native, fields), pd)
        self.pd = pd
