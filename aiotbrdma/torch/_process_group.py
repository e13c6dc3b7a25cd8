"""torch's calls, as collectives of a blocking group or as sends and receives."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import torch
import torch.distributed as dist

from aiotbrdma import sync
from aiotbrdma._api.buffers import Elements
from aiotbrdma._api.tensors import copy_back, copy_of_small
from aiotbrdma.torch._point_to_point import Topic
from aiotbrdma.torch._work import EndedWork, Step, Work
from aiotbrdma.torch._world import World

NAME = "aiotbrdma"

Tensors: TypeAlias = list[torch.Tensor]

_OPS = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.AVG: "avg",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.MAX: "max",
    dist.ReduceOp.PRODUCT: "prod",
}
_OPS_OF_TRUTH = {dist.ReduceOp.BAND: "min", dist.ReduceOp.BOR: "max"}
# For collectives that are made of sends. A user's tags fit into 32 bits.
_COLLECTIVE_TAG = -(2**63)

_world: World | None = None


def create(options: Any, _: object) -> "ProcessGroup":
    global _world
    ranks, timeout = list(options.global_ranks_in_group), options.timeout.total_seconds()
    if not ranks:
        _world = World(options.store, options.group_rank, options.group_size, timeout)
    if _world is None:
        raise RuntimeError(f'a subgroup of "{NAME}" needs init_process_group("{NAME}") first')
    group = _world.group.subgroup(ranks) if ranks else _world.group
    assert group
    group.timeout = timeout
    return ProcessGroup(_world, group, ranks or range(group.size), options.group_id)


def _op_of(options: Any, tensor: torch.Tensor) -> str:
    op = options.reduceOp.op if options else dist.ReduceOp.SUM
    name = _OPS.get(op) or (tensor.dtype == torch.bool and _OPS_OF_TRUTH.get(op))
    if not name:
        raise ValueError(
            f"{NAME} has SUM, AVG, MIN, MAX and PRODUCT, and for bool BAND and BOR; not {op}"
        )
    return name


class _Steps:
    """One call of torch's: its steps, and the copies to make when they have ended."""

    def __init__(self, options: Any) -> None:
        self.waits = not getattr(options, "asyncOp", True)
        self.steps: list[Step | None] = []
        self.copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def staged(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor in host memory, for a step that stores into it."""
        if not tensor.is_cpu:
            self.copies.append((tensor, tensor.cpu()))
        return tensor if tensor.is_cpu else self.copies[-1][1]

    def joined(self, tensors: Tensors) -> torch.Tensor:
        """One flat tensor in their place, for a step that stores into it."""
        flat = torch.empty(
            sum(tensor.numel() for tensor in tensors), dtype=tensors[0].dtype, device="cpu"
        )
        self.copies += zip(tensors, flat.split([t.numel() for t in tensors]), strict=True)
        return flat

    def finish(self) -> None:
        for target, source in self.copies:
            target.copy_(source.reshape(target.shape))


def _flat(tensors: Tensors) -> torch.Tensor:
    return torch.cat([tensor.detach().cpu().reshape(-1) for tensor in tensors])


def _is_even(tensors: Tensors) -> bool:
    return len({tensor.numel() for tensor in tensors}) == 1


def _unsupported(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(f'the backend "{NAME}" does not have {name}')

    return refuse


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, world: World, group: sync.Group, ranks: Sequence[int], id: str) -> None:
        super().__init__(group.rank, group.size)  # type: ignore[call-arg]
        self._world, self._group, self._ranks = world, group, ranks
        digest = hashlib.sha256(f"{id} {list(ranks)}".encode()).digest()
        self._number = int.from_bytes(digest[:8], "little")
        self._name = self._description = ""
        self._ended = EndedWork()

    def _work(self, call: _Steps, outputs: Tensors) -> Work:
        return Work(call.steps, outputs, call.finish, self._group.timeout)

    # ---- Collectives ----

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        if opts and not opts.asyncOp and len(tensors) == 1 and (tensor := tensors[0]).is_cpu:
            if copy := copy_of_small(tensor, torch):
                self._group.all_reduce(Elements(*copy), _op_of(opts, tensor))
                copy_back(tensor, copy[0])
            else:
                self._group.all_reduce(tensor, _op_of(opts, tensor))
            return self._ended
        call = _Steps(opts)
        for tensor in tensors:
            call.steps.append(
                self._group.all_reduce(call.staged(tensor), _op_of(opts, tensor), wait=call.waits)
            )
        return self._work(call, tensors)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        is_root = self._group.rank == opts.rootRank
        return self.allreduce(tensors if is_root else [t.detach().clone() for t in tensors], opts)

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        call = _Steps(opts)
        for tensor in tensors:
            call.steps.append(
                self._group.broadcast(call.staged(tensor), opts.rootRank, wait=call.waits)
            )
        return self._work(call, tensors)

    def barrier(self, opts: Any = None) -> Work:
        call = _Steps(opts)
        call.steps.append(self._group.barrier(wait=call.waits))
        return self._work(call, [])

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        call = _Steps(opts)
        for output, input in zip(outputs, inputs, strict=True):
            call.steps.append(
                self._group.all_gather(call.staged(output), input.cpu(), wait=call.waits)
            )
        return self._work(call, outputs)

    def all_gather_single(
        self, output: torch.Tensor, input: torch.Tensor, opts: Any = None
    ) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def allgather(self, lists: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        call = _Steps(opts)
        for outputs, input in zip(lists, inputs, strict=True):
            if _is_even(outputs):
                call.steps.append(
                    self._group.all_gather(call.joined(outputs), input.cpu(), wait=call.waits)
                )
            else:
                self._swap(
                    call, dict(enumerate(outputs)), dict.fromkeys(range(len(outputs)), input)
                )
        return self._work(call, [output for outputs in lists for output in outputs])

    def allgather_coalesced(self, lists: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        return self.allgather([list(outputs) for outputs in zip(*lists, strict=True)], inputs, opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        call = _Steps(opts)
        for output, input in zip(outputs, inputs, strict=True):
            op = _op_of(opts, input)
            call.steps.append(
                self._group.reduce_scatter(call.staged(output), input.cpu(), op, wait=call.waits)
            )
        return self._work(call, outputs)

    def reduce_scatter_single(
        self, output: torch.Tensor, input: torch.Tensor, opts: Any = None
    ) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter(self, outputs: Tensors, lists: list[Tensors], opts: Any = None) -> Work:
        if all(map(_is_even, lists)):
            return self.reduce_scatter_single_coalesced(
                outputs, [_flat(inputs) for inputs in lists], opts
            )
        call = _Steps(opts)
        for output, inputs in zip(outputs, lists, strict=True):
            flat = _flat(inputs)
            call.steps.append(self._group.all_reduce(flat, _op_of(opts, flat), wait=call.waits))
            call.copies.append((output, flat.split([t.numel() for t in inputs])[self._group.rank]))
        return self._work(call, outputs)

    def all_to_all_single(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = None,
    ) -> Work:
        if output_rows or input_rows:
            outputs, inputs = (
                list(
                    tensor.detach().split(
                        rows or [len(tensor) // self._group.size] * self._group.size
                    )
                )
                for tensor, rows in ((output, output_rows), (input, input_rows))
            )
            return self.alltoall(outputs, inputs, opts)
        call = _Steps(opts)
        call.steps.append(self._group.all_to_all(call.staged(output), input.cpu(), wait=call.waits))
        return self._work(call, [output])

    # ---- Collectives in which each pair of ranks has a size of its own ----

    def _swap(
        self, call: _Steps, outputs: dict[int, torch.Tensor], inputs: dict[int, torch.Tensor]
    ) -> None:
        p2p, topic, own = (
            self._world.point_to_point,
            Topic(self._number, _COLLECTIVE_TAG),
            self._group.rank,
        )
        call.steps.append(self._group.barrier(wait=call.waits))  # shows a rank that called another
        for rank, output in outputs.items():
            if rank == own:
                call.copies.append((output, inputs[own]))
            else:
                call.steps.append(p2p.receive(call.staged(output), [self._ranks[rank]], topic))
        call.steps += [
            p2p.send(t.cpu(), self._ranks[r], topic) for r, t in inputs.items() if r != own
        ]

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        self._swap(call := _Steps(opts), dict(enumerate(outputs)), dict(enumerate(inputs)))
        return self._work(call, outputs)

    def gather(self, lists: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        outputs = lists[0] if lists else []
        self._swap(call := _Steps(opts), dict(enumerate(outputs)), {opts.rootRank: inputs[0]})
        return self._work(call, outputs)

    def scatter(self, outputs: Tensors, lists: list[Tensors], opts: Any) -> Work:
        inputs = lists[0] if lists else []
        self._swap(call := _Steps(opts), {opts.rootRank: outputs[0]}, dict(enumerate(inputs)))
        return self._work(call, outputs)

    # ---- Send and receive ----

    def send(self, tensors: Tensors, rank: int, tag: int) -> Work:
        call, topic = _Steps(None), Topic(self._number, tag)
        call.steps += [
            self._world.point_to_point.send(t.cpu(), self._ranks[rank], topic) for t in tensors
        ]
        return self._work(call, tensors)

    def _receive(self, tensors: Tensors, sources: Sequence[int], tag: int) -> Work:
        call, topic = _Steps(None), Topic(self._number, tag)
        call.steps += [
            self._world.point_to_point.receive(call.staged(t), sources, topic) for t in tensors
        ]
        return self._work(call, tensors)

    def recv(self, tensors: Tensors, rank: int, tag: int) -> Work:
        self._group.connection(rank)  # refuses our own rank
        return self._receive(tensors, [self._ranks[rank]], tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._receive(tensors, self._ranks, tag)

    # ---- The rest of what torch asks of a group ----

    allreduce_coalesced = allreduce
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    monitored_barrier = _unsupported("monitored_barrier")
    split_group = splitGroup = _unsupported("split_group; use new_group")

    def shutdown(self) -> None:
        self._group.close()
        if self._group is self._world.group:
            self._world.endpoint.close()

    def abort(self) -> None:
        self._group.__exit__(ConnectionAbortedError)
        self.shutdown()

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
