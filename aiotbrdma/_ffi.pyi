"""Types of the compiled module. A test keeps the names in step with it."""

from typing import Any

class _Library:
    TBR_ABORTED: int
    TBR_ACCESS_LOCAL_WRITE: int
    TBR_ACCESS_REMOTE_ATOMIC: int
    TBR_ACCESS_REMOTE_READ: int
    TBR_ACCESS_REMOTE_WRITE: int
    TBR_ACCUMULATE: int
    TBR_BEHIND_GATES: int
    TBR_BFLOAT16: int
    TBR_CANCELLED: int
    TBR_CHANNELS: int
    TBR_CLOSED: int
    TBR_COMPARE_SWAP: int
    TBR_DETACHED: int
    TBR_EVENT_COMPLETION: int
    TBR_EVENT_CQ_ERR: int
    TBR_EVENT_QP_ACCESS_ERR: int
    TBR_EVENT_QP_FATAL: int
    TBR_EVENT_QP_REQ_ERR: int
    TBR_FAULT: int
    TBR_FENCE: int
    TBR_FETCH_ADD: int
    TBR_FIRST_DEVICE_CHANNEL: int
    TBR_FLOAT16: int
    TBR_FLOAT32: int
    TBR_FLOAT64: int
    TBR_GIDS: int
    TBR_GID_BYTES: int
    TBR_INT16: int
    TBR_INT32: int
    TBR_INT64: int
    TBR_INT8: int
    TBR_INTO_A_FILE: int
    TBR_INVALID: int
    TBR_IN_PARTS: int
    TBR_MAPS_A_FILE: int
    TBR_MAXIMUM: int
    TBR_MAX_CQE: int
    TBR_MAX_INLINE: int
    TBR_MAX_MESSAGE: int
    TBR_MAX_QP: int
    TBR_MAX_RAILS: int
    TBR_MAX_RD_ATOMIC: int
    TBR_MAX_SGE: int
    TBR_MAX_STRIPE: int
    TBR_MAX_WR: int
    TBR_MAY_MODIFY: int
    TBR_MAY_READ: int
    TBR_MAY_WRITE: int
    TBR_MINIMUM: int
    TBR_MIN_STRIPE: int
    TBR_MISALIGNED: int
    TBR_NEWS: int
    TBR_NOTIFY: int
    TBR_NO_MEMORY: int
    TBR_NO_REGION: int
    TBR_NO_RIGHT: int
    TBR_OK: int
    TBR_ORDERED_BYTES: int
    TBR_OUT_OF_RANGE: int
    TBR_PATIENT: int
    TBR_PEER_ABORTED: int
    TBR_PEER_FAULTY: int
    TBR_PEER_LOST: int
    TBR_POLL_AGAIN: int
    TBR_POLL_LAST: int
    TBR_POLL_SLEEP: int
    TBR_POLL_WOKEN: int
    TBR_PORTS: int
    TBR_PRODUCT: int
    TBR_PROMPT: int
    TBR_PROTOCOL_VERSION: int
    TBR_QPS_ERR: int
    TBR_QPS_INIT: int
    TBR_QPS_RESET: int
    TBR_QPS_RTR: int
    TBR_QPS_RTS: int
    TBR_QPS_SQD: int
    TBR_QP_ACCESS_FLAGS: int
    TBR_QP_AV: int
    TBR_QP_CUR_STATE: int
    TBR_QP_DEST_QPN: int
    TBR_QP_MAX_DEST_RD_ATOMIC: int
    TBR_QP_MAX_QP_RD_ATOMIC: int
    TBR_QP_MIN_RNR_TIMER: int
    TBR_QP_PATH_MTU: int
    TBR_QP_PKEY_INDEX: int
    TBR_QP_PORT: int
    TBR_QP_RETRY_CNT: int
    TBR_QP_RNR_RETRY: int
    TBR_QP_RQ_PSN: int
    TBR_QP_SQ_PSN: int
    TBR_QP_STATE: int
    TBR_QP_TIMEOUT: int
    TBR_RAIL_BROKEN: int
    TBR_RAIL_REMOVED: int
    TBR_RAIL_SILENT: int
    TBR_RAIL_UP: int
    TBR_READ: int
    TBR_RECEIVE: int
    TBR_RECEIVE_NOTIFICATION: int
    TBR_RING_ENTRIES: int
    TBR_SEND: int
    TBR_SEND_FENCE: int
    TBR_SEND_INLINE: int
    TBR_SEND_SIGNALED: int
    TBR_SEND_SOLICITED: int
    TBR_SHM_BYTES: int
    TBR_SUM: int
    TBR_TOO_BIG: int
    TBR_UINT16: int
    TBR_UINT32: int
    TBR_UINT64: int
    TBR_UINT8: int
    TBR_UNSUPPORTED: int
    TBR_VERBS_POOL_BYTES: int
    TBR_WC_COMP_SWAP: int
    TBR_WC_FETCH_ADD: int
    TBR_WC_GENERAL_ERR: int
    TBR_WC_LOC_LEN_ERR: int
    TBR_WC_LOC_PROT_ERR: int
    TBR_WC_RDMA_READ: int
    TBR_WC_RDMA_WRITE: int
    TBR_WC_RECV: int
    TBR_WC_RECV_RDMA_WITH_IMM: int
    TBR_WC_REM_ACCESS_ERR: int
    TBR_WC_REM_INV_REQ_ERR: int
    TBR_WC_REM_OP_ERR: int
    TBR_WC_RETRY_EXC_ERR: int
    TBR_WC_RNR_RETRY_EXC_ERR: int
    TBR_WC_SEND: int
    TBR_WC_SUCCESS: int
    TBR_WC_WITH_IMM: int
    TBR_WC_WR_FLUSH_ERR: int
    TBR_WRITE: int
    TBR_WRITE_PACKED: int
    TBR_WR_ATOMIC_CMP_AND_SWP: int
    TBR_WR_ATOMIC_FETCH_AND_ADD: int
    TBR_WR_RDMA_READ: int
    TBR_WR_RDMA_WRITE: int
    TBR_WR_RDMA_WRITE_WITH_IMM: int
    TBR_WR_SEND: int
    TBR_WR_SEND_WITH_IMM: int
    def tbr_engine_new(self, max_threads: int, /) -> Any: ...
    def tbr_engine_free(self, engine: Any, /) -> None: ...
    def tbr_queue_new(self, engine: Any, /) -> Any: ...
    def tbr_queue_free(self, queue: Any, /) -> None: ...
    def tbr_queue_fd(self, queue: Any, /) -> int: ...
    def tbr_memory_new(self, nbytes: int, /) -> Any: ...
    def tbr_memory_free(self, memory: Any, /) -> None: ...
    def tbr_register(
        self,
        engine: Any,
        key: int,
        memory: Any,
        nbytes: int,
        origin: int,
        rights: int,
        only: Any,
        /,
    ) -> int: ...
    def tbr_unregister(self, engine: Any, key: int, /) -> None: ...
    def tbr_map(self, engine: Any, key: int, offset: int, nbytes: int, memory: Any, /) -> int: ...
    def tbr_gate_open(self, connection: Any, gate: int, domain: int, rights: int, /) -> int: ...
    def tbr_gate_is_open(self, connection: Any, gate: int, /) -> bool: ...
    def tbr_gate_remove(self, connection: Any, gate: int, /) -> None: ...
    def tbr_store_for_peer(
        self, connection: Any, key: int, offset: int, bytes: Any, nbytes: int, /
    ) -> int: ...
    def tbr_connection_new(self, queue: Any, tag: int, timeout_ns: int, /) -> Any: ...
    def tbr_connection_close(self, connection: Any, /) -> None: ...
    def tbr_connection_abort(self, connection: Any, status: int, /) -> None: ...
    def tbr_connection_state(self, connection: Any, state: Any, /) -> None: ...
    def tbr_connection_free(self, connection: Any, /) -> None: ...
    def tbr_tcp_rail(self, socket_fd: int, /) -> Any: ...
    def tbr_shm_rail(
        self, socket_fd: int, memory_fd: int, dialler: bool, peer_pid: int, /
    ) -> Any: ...
    def tbr_shm_can_pull(self, peer_pid: int, /) -> bool: ...
    def tbr_stream_rail(self, device_fd: int, report_fd: int, /) -> Any: ...
    def tbr_verbs_support(self) -> int: ...
    def tbr_verbs_rail(self, device: Any, port: int, gid_index: int, local: Any, /) -> Any: ...
    def tbr_verbs_connect(self, rail: Any, remote: Any, peer_is_ready: bool, /) -> int: ...
    def tbr_rail_close(self, rail: Any, /) -> None: ...
    def tbr_sealed_rail(self, inner: Any, key_out: Any, key_in: Any, /) -> Any: ...
    def tbr_can_encrypt(self) -> bool: ...
    def tbr_rail_attach(self, connection: Any, rail: Any, options: Any, /) -> int: ...
    def tbr_rail_plan(
        self, connection: Any, slot: int, stripe_bytes: int, window_bytes: int, /
    ) -> None: ...
    def tbr_rail_stats(self, connection: Any, slot: int, stats: Any, /) -> None: ...
    def tbr_rail_detach(self, connection: Any, slot: int, farewell: bool, /) -> None: ...
    def tbr_reduce(self, reduction: int, target: Any, source: Any, nbytes: int, /) -> None: ...
    def tbr_next_request(self, queue: Any, /) -> Any: ...
    def tbr_submit(self, queue: Any, /) -> int: ...
    def tbr_post(
        self,
        queue: Any,
        connection: Any,
        command: int,
        local: Any,
        nbytes: int,
        key: int,
        offset: int,
        operand: int,
        user_data: int,
        /,
    ) -> int: ...
    def tbr_post_more(self, more: Any, /, *as_for_tbr_post: Any) -> int: ...
    def tbr_last_posted(self, queue: Any, user_data: int, /) -> int: ...
    def tbr_completions(self, queue: Any, /) -> Any: ...
    def tbr_poll(self, queue: Any, head: int, drive: Any, flags: int, /) -> int: ...
    def tbr_cancel(self, operation: int, /) -> int: ...
    def tbr_cancel_group(self, connection: Any, group: int, /) -> None: ...
    def tbr_why(self) -> Any: ...
    def tbr_device_new(self, engine: Any, /) -> Any: ...
    def tbr_device_farewell(self, device: Any, /) -> None: ...
    def tbr_device_close(self, device: Any, /) -> None: ...
    def tbr_device_free(self, device: Any, /) -> None: ...
    def tbr_device_attach(self, device: Any, gid: Any, outgoing: Any, incoming: Any, /) -> int: ...
    def tbr_device_detach(self, device: Any, gid: Any, /) -> None: ...
    def tbr_events_new(self, device: Any, /) -> Any: ...
    def tbr_events_free(self, events: Any, /) -> int: ...
    def tbr_events_shut(self, events: Any, /) -> None: ...
    def tbr_events_fd(self, events: Any, /) -> int: ...
    def tbr_events_take(self, events: Any, event: Any, /) -> int: ...
    def tbr_memory_is_usable(self, memory: Any, nbytes: int, for_writing: bool, /) -> bool: ...
    def tbr_pd_new(self, device: Any, /) -> Any: ...
    def tbr_pd_free(self, pd: Any, /) -> int: ...
    def tbr_mr_new(
        self, pd: Any, memory: Any, nbytes: int, iova: int, access: int, in_parts: bool, key: Any, /
    ) -> int: ...
    def tbr_mr_map(self, pd: Any, key: int, offset: int, nbytes: int, memory: Any, /) -> int: ...
    def tbr_mr_free(self, pd: Any, key: int, /) -> None: ...
    def tbr_wc_meaning(self, status: int, /) -> Any: ...
    def tbr_cq_new(self, device: Any, entries: int, alarms: Any, tag: int, /) -> Any: ...
    def tbr_cq_set_channel(self, cq: Any, channel: Any, taken: Any, /) -> None: ...
    def tbr_cq_resize(self, cq: Any, entries: int, /) -> int: ...
    def tbr_cq_free(self, cq: Any, /) -> int: ...
    def tbr_cq_poll(self, cq: Any, count: int, completions: Any, /) -> int: ...
    def tbr_cq_arm(self, cq: Any, solicited_only: bool, /) -> None: ...
    def tbr_qp_new(
        self,
        pd: Any,
        send_cq: Any,
        recv_cq: Any,
        cap: Any,
        signals_all: bool,
        alarms: Any,
        tag: int,
        /,
    ) -> Any: ...
    def tbr_qp_free(self, qp: Any, /) -> None: ...
    def tbr_qp_number(self, qp: Any, /) -> int: ...
    def tbr_qp_modify(self, qp: Any, attr: Any, fields: int, /) -> int: ...
    def tbr_qp_query(self, qp: Any, attr: Any, /) -> None: ...
    def tbr_qp_post_send(self, qp: Any, requests: Any, count: int, posted: Any, /) -> int: ...
    def tbr_qp_post_recv(self, qp: Any, requests: Any, count: int, posted: Any, /) -> int: ...
    def tbr_rings_ring(self, rings: Any, /) -> int: ...
    def tbr_mailbox_size(self, slots: int, slot_bytes: int, /) -> int: ...
    def tbr_mailbox_new(
        self, qp: Any, memory: Any, slots: int, slot_bytes: int, key: Any, /
    ) -> Any: ...
    def tbr_mailbox_start(self, mailbox: Any, peers_key: int, /) -> None: ...
    def tbr_mailbox_free(self, mailbox: Any, /) -> None: ...

ffi: Any
lib: _Library
