"""Types of the compiled module. A test keeps the names in step with it."""

from typing import Any

class _Library:
    TBR_ABORTED: int
    TBR_ACCUMULATE: int
    TBR_BFLOAT16: int
    TBR_CANCELLED: int
    TBR_CLOSED: int
    TBR_COMPARE_SWAP: int
    TBR_FENCE: int
    TBR_FETCH_ADD: int
    TBR_FLOAT16: int
    TBR_FLOAT32: int
    TBR_FLOAT64: int
    TBR_INT16: int
    TBR_INT32: int
    TBR_INT64: int
    TBR_INT8: int
    TBR_INVALID: int
    TBR_MAXIMUM: int
    TBR_MAX_RAILS: int
    TBR_MAX_STRIPE: int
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
    TBR_OUT_OF_RANGE: int
    TBR_PATIENT: int
    TBR_PEER_ABORTED: int
    TBR_PEER_FAULTY: int
    TBR_PEER_LOST: int
    TBR_POLL_LAST: int
    TBR_POLL_SLEEP: int
    TBR_POLL_WOKEN: int
    TBR_PRODUCT: int
    TBR_PROMPT: int
    TBR_PROTOCOL_VERSION: int
    TBR_RAIL_BROKEN: int
    TBR_RAIL_REMOVED: int
    TBR_RAIL_SILENT: int
    TBR_RAIL_UP: int
    TBR_READ: int
    TBR_RECEIVE: int
    TBR_RECEIVE_NOTIFICATION: int
    TBR_RING_ENTRIES: int
    TBR_SEND: int
    TBR_SHM_BYTES: int
    TBR_SUM: int
    TBR_TOO_BIG: int
    TBR_UINT16: int
    TBR_UINT32: int
    TBR_UINT64: int
    TBR_UINT8: int
    TBR_UNSUPPORTED: int
    TBR_VERBS_POOL_BYTES: int
    TBR_WRITE: int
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
    def tbr_completions(self, queue: Any, /) -> Any: ...
    def tbr_poll(self, queue: Any, head: int, drive: Any, flags: int, /) -> int: ...
    def tbr_cancel(self, operation: int, /) -> int: ...

ffi: Any
lib: _Library
