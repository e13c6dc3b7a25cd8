"""torch's calls, as collectives of a blocking group or as messages between pairs of ranks."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, ClassVar, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist
from torch.autograd import profiler

import aiotbrdma as rdma
from aiotbrdma import sync
from aiotbrdma._api.buffers import Elements
from aiotbrdma._api.tensors import copy_back, copy_of_small
from aiotbrdma._group.collectives import NOTHING, Collective, checked_root
from aiotbrdma._group.schedules import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    BARRIER,
    BROADCAST,
    REDUCE_SCATTER,
    Kind,
)
from aiotbrdma.sync._group import run_collective
from aiotbrdma.torch._call import Call, Tensors, common_dtype, flattened, listed, readable
from aiotbrdma.torch._errors import translated, translating
from aiotbrdma.torch._messages import Messages
from aiotbrdma.torch._monitored_barrier import MonitoredBarrier
from aiotbrdma.torch._pairwise import ByRank, Pairwise, are_all_to_alls
from aiotbrdma.torch._plugin import NAME
from aiotbrdma.torch._send_receive import Limit, SendReceive
from aiotbrdma.torch._work import EndedWork, Work, seconds_of
from aiotbrdma.torch._world import World

_Method = TypeVar("_Method", bound=Callable[..., Work])

_OPS = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.AVG: "avg",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.MAX: "max",
    dist.ReduceOp.PRODUCT: "prod",
    dist.ReduceOp.BAND: "band",
    dist.ReduceOp.BOR: "bor",
    dist.ReduceOp.BXOR: "bxor",
}


def _op_of(options: Any) -> str:
    """A group's own methods also take an operator in the place of options."""
    op = dist.ReduceOp.SUM if options is None else getattr(options, "reduceOp", options)
    if not (name := _OPS.get(op := getattr(op, "op", op))):
        raise ValueError(f"{NAME} has SUM, AVG, MIN, MAX, PRODUCT, BAND, BOR and BXOR; not {op}")
    return name


def _is_even(tensors: Tensors) -> bool:
    return len({tensor.numel() for tensor in tensors}) == 1


def _operation(name: str) -> Callable[[_Method], _Method]:
    """Gives a method torch's kinds of error, and an entry in its profiler."""
    entry = f"{NAME}:{name}"

    def decorate(method: _Method) -> _Method:
        @functools.wraps(method)
        def call(*arguments: Any, **options: Any) -> Work:
            arguments[0].operations += 1
            try:
                if not profiler._is_profiler_enabled:
                    return method(*arguments, **options)
                with profiler.record_function(entry) as record:
                    if not (work := method(*arguments, **options)).is_completed():
                        record._call_end_callbacks_on_future(work.get_future())
                return work
            except Exception as error:
                raise translated(error) from None

        return cast(_Method, call)

    return decorate


class ProcessGroup(dist.ProcessGroup):
    # By this the plugin knows it, with no import.
    aiotbrdma = True
    # It is also its own backend, for each device.
    _device_types: ClassVar = [torch.device("cpu"), torch.device("cuda")]
    supports_splitting = supports_coalescing = supports_shrinking = False

    def __init__(
        self, world: World, group: sync.Group, ranks: list[int], store: Any, id: str, timeout: float
    ) -> None:
        super().__init__(group.rank, group.size)  # type: ignore[call-arg]
        self.world, self.backend_name, self.operations = world, NAME, 0
        self._group, self._store, self._timeout = group, store, timeout
        number = int.from_bytes(hashlib.sha256(f"{id} {ranks}".encode()).digest()[:8], "little")
        messages = Messages(group, world.point_to_point, ranks, number)
        self._team, self._pairwise = messages.team, Pairwise(messages)
        self._send_receive, self._monitored = SendReceive(messages), MonitoredBarrier(messages)
        self._name = self._description = ""
        self._ended = EndedWork()

    def _run(self, call: Call, kind: Kind, out: Any, source: Any, detail: Any = None) -> None:
        collective = Collective(self._team, kind, out, source, detail)
        if step := run_collective(self._group, collective, call.waits, call.timeout):
            call.steps.append(step)

    def _root_of(self, options: Any) -> int:
        return checked_root(self._team, getattr(options, "rootRank", options or 0))

    def _for_each_rank(self, tensors: Sequence[torch.Tensor]) -> Tensors:
        if len(tensors) != self._group.size:
            raise ValueError(
                f"the list has {len(tensors)} tensors, and needs one for each of "
                f"{self._group.size} ranks"
            )
        return list(tensors)

    # ---- Collectives ----

    @_operation("all_reduce")
    def allreduce(self, tensors: Tensors, opts: Any = None, *, op: Any = None) -> Work:
        tensors, name = listed(tensors), _op_of(op if opts is None else opts)
        waits = not getattr(opts, "asyncOp", True)
        if waits and len(tensors) == 1 and (copy := copy_of_small(tensors[0], torch)):
            elements = Elements(*copy)
            collective = Collective(self._team, ALL_REDUCE, elements, elements, name)
            timeout = seconds_of(getattr(opts, "timeout", None)) or self._timeout
            run_collective(self._group, collective, True, timeout)
            copy_back(tensors[0], copy[0])
            return self._ended
        call = Call(opts, self._timeout)
        for tensor in tensors:
            if not tensor.is_sparse:
                self._run(call, ALL_REDUCE, staged := call.writable(tensor), staged, name)
            elif name == "sum":
                call.steps.append(self._pairwise.sum_sparse(tensor, call.timeout))
            else:
                raise ValueError("sparse tensors can only be reduced by SUM")
        return call.work(tensors)

    @_operation("reduce")
    def reduce(self, tensors: Tensors, opts: Any, op: Any = None) -> Work:
        call, is_root = Call(opts, self._timeout), self._group.rank == self._root_of(opts)
        for tensor in (tensors := listed(tensors)):
            staged = call.writable(tensor) if is_root else readable(tensor).detach().clone()
            self._run(
                call, ALL_REDUCE, staged, staged, _op_of(op if isinstance(opts, int) else opts)
            )
        return call.work(tensors)

    @_operation("broadcast")
    def broadcast(self, tensors: Tensors, opts: Any = None, *, root: int = 0) -> Work:
        call, root = Call(opts, self._timeout), self._root_of(root if opts is None else opts)
        for tensor in (tensors := listed(tensors)):
            self._run(call, BROADCAST, staged := call.writable(tensor), staged, root)
        return call.work(tensors)

    @_operation("barrier")
    def barrier(self, opts: Any = None) -> Work:
        call = Call(opts, self._timeout)
        call.steps += self._pairwise.unfinished()
        self._run(call, BARRIER, NOTHING, NOTHING)
        return call.work([])

    @_operation("all_gather")
    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        call = Call(opts, self._timeout)
        for output, input in zip(outputs, inputs, strict=True):
            self._run(call, ALL_GATHER, call.writable(output), readable(input))
        return call.work(outputs)

    def all_gather_single(
        self, output: torch.Tensor, input: torch.Tensor, opts: Any = None
    ) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    @_operation("all_gather")
    def allgather(self, lists: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        if isinstance(inputs, torch.Tensor):
            lists, inputs = [lists], [inputs]
        call = Call(opts, self._timeout)
        for outputs, input in zip(map(self._for_each_rank, lists), inputs, strict=True):
            dtype = common_dtype([input, *outputs])
            if _is_even(outputs):
                self._run(call, ALL_GATHER, call.joined(outputs), readable(input))
            else:
                label = self._pairwise.label(f"all_gather(parts x {dtype})")
                to_all = dict.fromkeys(range(self._group.size), input)
                self._exchange(call, label, dict(enumerate(outputs)), to_all)
        return call.work([output for outputs in lists for output in outputs])

    def allgather_coalesced(self, lists: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        return self.allgather([list(outputs) for outputs in zip(*lists, strict=True)], inputs, opts)

    @_operation("reduce_scatter")
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        call = Call(opts, self._timeout)
        for output, input in zip(outputs, inputs, strict=True):
            self._run(call, REDUCE_SCATTER, call.writable(output), readable(input), _op_of(opts))
        return call.work(outputs)

    def reduce_scatter_single(
        self, output: torch.Tensor, input: torch.Tensor, opts: Any = None
    ) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    @_operation("reduce_scatter")
    def reduce_scatter(self, outputs: Tensors, lists: list[Tensors], opts: Any = None) -> Work:
        if isinstance(outputs, torch.Tensor):
            outputs, lists = [outputs], [lists]
        call, rank = Call(opts, self._timeout), self._group.rank
        for output, inputs in zip(outputs, map(self._for_each_rank, lists), strict=True):
            common_dtype([output, *inputs])
            flat, sizes = flattened(inputs), [input.numel() for input in inputs]
            if _is_even(inputs):
                self._run(call, REDUCE_SCATTER, call.writable(output), flat, _op_of(opts))
            elif output.numel() != sizes[rank]:
                raise ValueError(f"the output needs {sizes[rank]} elements, not {output.numel()}")
            else:
                self._run(call, ALL_REDUCE, flat, flat, _op_of(opts))
                call.copies.append((output, flat.split(sizes)[rank]))
        return call.work(outputs)

    # ---- Collectives in which each pair of ranks has a size of its own ----

    def _exchange(self, call: Call, label: Collective, outputs: ByRank, inputs: ByRank) -> None:
        parts = (
            {rank: call.writable(output) for rank, output in outputs.items()},
            {rank: readable(input) for rank, input in inputs.items()},
        )
        call.steps.append(self._pairwise.exchange(label, lambda: parts, call.timeout))

    def _split(self, tensor: torch.Tensor, rows: Sequence[int] | None) -> ByRank:
        size = self._group.size
        if not rows and (not tensor.dim() or len(tensor) % size):
            raise ValueError(f"the shape {list(tensor.shape)} does not divide among {size} ranks")
        with torch.inference_mode(tensor.is_inference()):
            parts = tensor.detach().split(list(rows or [len(tensor) // size] * size))
        return dict(enumerate(self._for_each_rank(parts)))

    @_operation("all_to_all")
    def all_to_all_single(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = None,
    ) -> Work:
        """Ranks whose own parts are even cannot know that all are, so they try, and see."""
        call = Call(opts, self._timeout)
        out, source = call.writable(output), readable(input)

        def parts() -> tuple[ByRank, ByRank]:
            return self._split(out, output_rows), self._split(source, input_rows)

        first: Collective | None
        if (output_rows or input_rows) and not _is_even([t for p in parts() for t in p.values()]):
            first = self._pairwise.uneven_all_to_all(common_dtype([output, input]))
        else:
            first = Collective(self._team, ALL_TO_ALL, out, source, None)
            try:
                if call.waits:
                    run_collective(self._group, first, True, call.timeout)
                    return call.work([output])
            except rdma.MismatchError as mismatch:
                if not are_all_to_alls(mismatch):
                    raise
                first = None
        call.steps.append(self._pairwise.exchange(first, parts, call.timeout))
        return call.work([output])

    @_operation("all_to_all")
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        parts = [dict(enumerate(self._for_each_rank(tensors))) for tensors in (outputs, inputs)]
        label = self._pairwise.uneven_all_to_all(common_dtype([*outputs, *inputs]))
        self._exchange(call := Call(opts, self._timeout), label, *parts)
        return call.work(outputs)

    def _at_root(
        self, name: str, lists: list[Tensors], own: Tensors, opts: Any
    ) -> tuple[Collective, ByRank, ByRank]:
        """The label, the root's tensors if we are the root, and this rank's one tensor."""
        root, many = self._root_of(opts), []
        if root == self._group.rank:
            many = self._for_each_rank(lists if isinstance(own, torch.Tensor) else lists[0])
        (tensor,) = listed(own)
        label = self._pairwise.label(f"{name}({common_dtype([tensor, *many])}, root={root})")
        return label, dict(enumerate(many)), {root: tensor}

    @_operation("gather")
    def gather(self, lists: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        label, outputs, own = self._at_root("gather", lists, inputs, opts)
        self._exchange(call := Call(opts, self._timeout), label, outputs, own)
        return call.work(list(outputs.values()))

    @_operation("scatter")
    def scatter(self, outputs: Tensors, lists: list[Tensors], opts: Any = None) -> Work:
        label, inputs, own = self._at_root("scatter", lists, outputs, opts)
        self._exchange(call := Call(opts, self._timeout), label, own, inputs)
        return call.work(listed(outputs))

    # ---- Send and receive ----

    def _message(self, tensors: Tensors, start: Callable[[Call, torch.Tensor, Limit], Any]) -> Work:
        call, limits = Call(None, self._timeout), [Limit(self._timeout) for _ in tensors]
        call.steps += map(functools.partial(start, call), tensors, limits)
        return call.work(tensors, functools.partial(self._send_receive.start_clocks, limits))

    @_operation("send")
    def send(self, tensors: Tensors, rank: int, tag: int) -> Work:
        self._group.connection(rank)  # refuses our own rank
        return self._message(
            tensors, lambda _, t, limit: self._send_receive.send(readable(t), rank, tag, limit)
        )

    def _receive(self, tensors: Tensors, ranks: Sequence[int], tag: int) -> Work:
        return self._message(
            tensors,
            lambda call, t, limit: self._send_receive.receive(call.writable(t), ranks, tag, limit),
        )

    @_operation("recv")
    def recv(self, tensors: Tensors, rank: int, tag: int) -> Work:
        self._group.connection(rank)
        return self._receive(tensors, [rank], tag)

    @_operation("recv_any_source")
    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._receive(tensors, range(self._group.size), tag)

    # ---- The rest of what torch asks of a group ----

    allreduce_coalesced = allreduce
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    @translating
    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        seconds = seconds_of(timeout) or self._timeout
        self._monitored.start(seconds, self._timeout, wait_all_ranks).result()

    def split_group(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError(f'the backend "{NAME}" does not have split_group; use new_group')

    splitGroup = split_group

    @translating
    def set_timeout(self, timeout: timedelta) -> None:
        """For the operations that start from now on."""
        if not (seconds := seconds_of(timeout)):
            raise ValueError(f"a timeout must be positive, not {timeout}")
        self._timeout = seconds

    _set_default_timeout = set_timeout

    @property
    def options(self) -> Any:
        return SimpleNamespace(backend=self.backend_name, _timeout=timedelta(seconds=self._timeout))

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def _get_sequence_number_for_group(self) -> int:
        return self.operations

    def get_group_store(self) -> Any:
        return self._store

    def shutdown(self) -> None:
        """Like gloo, it finishes the collectives that were started."""
        self._send_receive.start_clocks(None)
        for step in self._pairwise.unfinished():
            step.result()
        self._group.close()
        if self._group is self.world.group:
            self.world.endpoint.close()

    def abort(self) -> None:
        self._group.__exit__(ConnectionAbortedError)
        if self._group is self.world.group:
            self.world.endpoint.close()

    def name(self) -> str:
        return self.backend_name

    _get_backend_name = name

    def getBackendName(self) -> str:
        """For C++, which would take a group named gloo for an object of gloo's class."""
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
