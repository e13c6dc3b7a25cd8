"""The plain records that describe devices, ports and queue pairs."""

from __future__ import annotations

import ipaddress
from dataclasses import dataclass, field

from aiotbrdma._engine import device
from aiotbrdma._engine.native import GIDS
from aiotbrdma.verbs import enums
from aiotbrdma.verbs._setup import gids


class GID:
    """Names a device. It is made from its text or its 16 bytes, and travels as either."""

    def __init__(self, val: GID | str | bytes | None = None) -> None:
        given = bytes(val) if isinstance(val, GID | bytearray | memoryview) else val
        try:
            self._raw = ipaddress.IPv6Address(
                given.strip() if isinstance(given, str) else given or 0
            ).packed
        except ValueError:
            raise ValueError(
                f"{val!r} is not a GID; pass `context.query_gid(1, 0)`, its str or its bytes"
            ) from None

    @property
    def gid(self) -> str:
        return gids.text(self._raw)

    def __bytes__(self) -> bytes:
        return self._raw

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GID) and self._raw == other._raw

    def __hash__(self) -> int:
        return hash(self._raw)

    def __str__(self) -> str:
        return self.gid

    def __repr__(self) -> str:
        return f"GID({self.gid!r})"


@dataclass(frozen=True)
class DeviceAttr:
    phys_port_cnt: int = device.PORTS
    max_qp: int = device.MAX_QP
    max_qp_wr: int = device.MAX_WR
    max_sge: int = device.MAX_SGE
    max_cqe: int = device.MAX_CQE
    max_qp_rd_atom: int = device.MAX_RD_ATOMIC
    max_qp_init_rd_atom: int = device.MAX_RD_ATOMIC
    max_srq_wr: int = device.MAX_WR
    max_srq_sge: int = device.MAX_SGE


@dataclass(frozen=True)
class PortAttr:
    state: int = enums.IBV_PORT_ACTIVE
    link_layer: int = enums.IBV_LINK_LAYER_ETHERNET
    max_mtu: int = enums.IBV_MTU_4096
    active_mtu: int = enums.IBV_MTU_4096
    gid_tbl_len: int = GIDS
    max_msg_sz: int = device.MAX_MESSAGE
    lid: int = 0


@dataclass(slots=True)
class GlobalRoute:
    dgid: GID = field(default_factory=GID)
    flow_label: int = 0
    sgid_index: int = 0
    hop_limit: int = 1
    traffic_class: int = 0


@dataclass(slots=True)
class AHAttr:
    dlid: int = 0
    sl: int = 0
    src_path_bits: int = 0
    static_rate: int = 0
    is_global: int = 0
    port_num: int = 1
    gr: GlobalRoute = field(default_factory=GlobalRoute)


@dataclass(slots=True)
class QPCap:
    max_send_wr: int = 1
    max_recv_wr: int = 10
    max_send_sge: int = 1
    max_recv_sge: int = 1
    max_inline_data: int = 0


@dataclass(slots=True)
class QPAttr:
    qp_state: int = enums.IBV_QPS_INIT
    cur_qp_state: int = enums.IBV_QPS_RESET
    port_num: int = 1
    path_mtu: int = enums.IBV_MTU_1024
    ah_attr: AHAttr = field(default_factory=AHAttr)
    dest_qp_num: int = 0
    qp_access_flags: int = 0
    pkey_index: int = 0
    timeout: int = 0
    retry_cnt: int = 0
    rnr_retry: int = 0
    min_rnr_timer: int = 0
    rq_psn: int = 0
    sq_psn: int = 0
    max_rd_atomic: int = 0
    max_dest_rd_atomic: int = 0
    qkey: int = 0


@dataclass(slots=True)
class SrqAttr:
    max_wr: int = 100
    max_sge: int = 1
    srq_limit: int = 0


@dataclass(slots=True)
class SrqInitAttr:
    attr: SrqAttr = field(default_factory=SrqAttr)
