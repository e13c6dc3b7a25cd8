"""torch's calls, as collectives of a blocking group or as tagged messages."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.autograd import profiler

from aiotbrdma._api.tensors import address_of
from aiotbrdma._engine.native import pointer_to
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
from aiotbrdma.torch import _checks, _uneven
from aiotbrdma.torch._base_group import NAME, BaseGroup
from aiotbrdma.torch._call import Call, Tensors, dtype_of, flattened, listed, plain
from aiotbrdma.torch._errors import translated
from aiotbrdma.torch._work import Work

_Method = TypeVar("_Method", bound=Callable[..., dist.Work])

# Up to this size, copying a tensor costs less than keeping its memory in place.
_LARGEST_COPIED = 64 << 10

# By number, since torch's own hashing takes a microsecond.
_OPS = {
    int(getattr(dist.ReduceOp, name)): "prod" if name == "PRODUCT" else name.lower()
    for name in ("SUM", "AVG", "MIN", "MAX", "PRODUCT", "BAND", "BOR", "BXOR")
}
# Before, gloo took any shape whose size divides among the ranks.
_CHECKS_EVEN_SPLITS = torch.__version__ >= "2.14"
# For the tensors of one rank.
_LOCAL_OPS: dict[str, Callable[..., torch.Tensor]] = {"sum": torch.add, "prod": torch.mul}
_LOCAL_OPS |= {"min": torch.minimum, "max": torch.maximum}
_LOCAL_OPS |= {"band": torch.bitwise_and, "bor": torch.bitwise_or, "bxor": torch.bitwise_xor}


def _op_of(options: Any) -> str:
    """A group's own methods also take an operator in the place of options."""
    op = dist.ReduceOp.SUM if options is None else getattr(options, "reduceOp", options)
    if not (name := _OPS.get(getattr(op := getattr(op, "op", op), "value", -1))):
        raise ValueError(f"{NAME} has SUM, AVG, MIN, MAX, PRODUCT, BAND, BOR and BXOR; not {op}")
    return name


def _operation(name: str) -> Callable[[_Method], _Method]:
    """Gives a method torch's kinds of error, and an entry in its profiler."""
    entry = f"{NAME}:{name}"

    def decorate(method: _Method) -> _Method:
        @functools.wraps(method)
        def call(*arguments: Any, **options: Any) -> dist.Work:
            arguments[0].operations += 1
            try:
                if not profiler._is_profiler_enabled:
                    return method(*arguments, **options)
                # The entry ends here. Another thread could end it after the profiler has gone.
                with profiler.record_function(entry):
                    return method(*arguments, **options)
            except Exception as error:
                raise translated(error) from None

        return cast(_Method, call)

    return decorate


class ProcessGroup(BaseGroup):
    def _root_of(self, options: Any) -> int:
        return checked_root(self._team, getattr(options, "rootRank", options or 0))

    def _for_each_rank(self, tensors: Sequence[torch.Tensor]) -> Tensors:
        return _checks.counted(tensors, self._group.size, "tensors")

    # ---- Collectives ----

    @_operation("all_reduce")
    def allreduce(self, tensors: Tensors, opts: Any = None, *, op: Any = None) -> dist.Work:
        """Each tensor of a list counts as a rank's would, and each gets the result."""
        tensors, name = listed(tensors), _op_of(op if opts is None else opts)
        call, key = Call(opts, self._timeout), None
        if len(tensors) == 1 and (address := address_of(tensor := tensors[0], torch)):
            key = tensor.dtype, tensor.shape, name
            if (schedule := self._team.schedules.get(key)) and call.waits:
                collective = Collective.again(self._team, ALL_REDUCE, schedule, pointer_to(address))
                run_collective(self._group, collective, True, call.timeout)
                return self._ended
            if schedule and tensor.nbytes <= _LARGEST_COPIED and self._team.line.is_empty():
                return self._begin_eagerly(tensor, address, schedule, call.timeout)
        is_sparse = tensors and tensors[0].is_sparse
        if len(tensors) != 1:
            _checks.check_alike(tensors, torch.sparse_coo if is_sparse else torch.strided)
        if is_sparse and name != "sum":
            raise ValueError("unsupported reduction operation: sparse tensors have only SUM")
        if is_sparse and tensors[0].numel() and self._group.size * len(tensors) > 1:
            _checks.check_sparse_sum(tensors[0].dtype)
        if is_sparse:
            on_host = [t if t.is_cpu else t.detach().cpu() for t in tensors]
            call.copies += [
                pair for pair in zip(tensors, on_host, strict=True) if not pair[0].is_cpu
            ]
            return self._run_parts(
                call, "all_reduce", _uneven.sum_sparse(self._team, on_host), tensors
            )
        if len(tensors) == 1:
            staged = call.output(tensors[0], is_input_too=True)
        elif name == "avg":  # gloo divides only the first, and only by the number of ranks
            raise ValueError("AVG takes one tensor from each rank; use SUM, or allreduce_coalesced")
        else:
            staged = call.input(
                functools.reduce(_LOCAL_OPS[name], (plain(t).detach() for t in tensors))
            )
            call.copies += [(tensor, staged) for tensor in tensors]
        collective = Collective(self._team, ALL_REDUCE, staged, staged, name)
        if key:
            self._team.remember(key, collective.schedule)
        self._start(call, collective)
        return self._work(call, tensors)

    @_operation("all_reduce")
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        _checks.common_dtype(tensors)
        call = Call(opts, self._timeout)
        if len(tensors) == 1:
            staged, why = call.output(tensors[0], is_input_too=True), ""
        else:  # a copy, as on gloo, since a tensor may be listed twice
            staged, why = call.input(flattened(tensors)), _checks.shapes_of(tensors)
            call.copies += zip(tensors, staged.split([t.numel() for t in tensors]), strict=True)
        self._run(call, ALL_REDUCE, [(staged, staged)], _op_of(opts), why)
        return self._work(call, tensors)

    @_operation("reduce")
    def reduce(self, tensors: Tensors, opts: Any, op: Any = None) -> Work:
        call, root = Call(opts, self._timeout), self._root_of(opts)
        _checks.root_tensor(listed(tensors), opts)
        tensor, name = _checks.single(tensors), _op_of(op if isinstance(opts, int) else opts)
        if self._group.rank == root:
            staged = call.output(tensor, is_input_too=True)
        else:
            staged = plain(tensor).detach().clone() if tensor.is_cpu else call.input(tensor)
        self._run(call, ALL_REDUCE, [(staged, staged)], name, f"reduce(root={root})")
        return self._work(call, [tensor])

    @_operation("broadcast")
    def broadcast(self, tensors: Tensors, opts: Any = None, *, root: int = 0) -> Work:
        call, root = Call(opts, self._timeout), self._root_of(root if opts is None else opts)
        chosen = _checks.root_tensor(tensors := listed(tensors), opts)
        staged = call.input(chosen) if self._group.rank == root else call.output(chosen)
        if len(tensors) > 1:
            _checks.check_alike(tensors)
            call.copies += [(tensor, staged) for tensor in tensors if tensor is not chosen]
        self._run(call, BROADCAST, [(staged, staged)], root)
        return self._work(call, tensors)

    @_operation("barrier")
    def barrier(self, opts: Any = None) -> Work:
        call = Call(opts, self._timeout)
        self._run(call, BARRIER, [(NOTHING, NOTHING)], None)
        return self._work(call, [])

    def _in_parts(self, kind: Kind, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        call, pairs = Call(opts, self._timeout), []
        _checks.counted(outputs, max(len(inputs), 1), "outputs")
        for output, input in zip(outputs, inputs, strict=True):
            whole, part = (output, input) if kind.gathers else (input, output)
            _checks.check_whole(whole, part, self._group.size)
            pairs.append((call.output(output), call.input(input)))
        self._run(call, kind, pairs, _op_of(opts) if kind.reduces else None)
        return self._work(call, outputs)

    @_operation("all_gather")
    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._in_parts(ALL_GATHER, outputs, inputs, opts)

    def all_gather_single(
        self, output: torch.Tensor, input: torch.Tensor, opts: Any = None
    ) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    @_operation("all_gather")
    def allgather(self, lists: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        """Each list gets every input of every rank."""
        if isinstance(inputs, torch.Tensor):
            lists, inputs = [lists], [inputs]
        call, size = Call(opts, self._timeout), self._group.size
        lists = _checks.counted(lists, len(inputs), "lists of outputs")
        outputs = [
            t for each in lists for t in _checks.counted(each, size * len(inputs), "outputs")
        ]
        dtype = _checks.common_dtype([*inputs, *outputs])
        if len(inputs) == 1 and not _checks.have_one_shape(outputs):
            shapes, own = _checks.shapes_of(outputs), inputs[0]
            if own.shape != outputs[self._group.rank].shape:  # so that all ranks see a mismatch
                shapes = f"{list(own.shape)} at rank {self._group.rank} into {shapes}"
            label = f"all_gather({shapes} x {dtype})"
            parts = _uneven.exchange(
                self._team, label, dict(enumerate(map(call.output, outputs))), call.input(own)
            )
            return self._run_parts(call, "all_gather", parts, outputs)
        _checks.check_alike([*inputs, *outputs])
        sources = [plain(input).detach() for input in inputs]
        source = call.input(sources[0] if len(inputs) == 1 else torch.stack(sources))
        self._run(call, ALL_GATHER, [(call.joined(*lists), source)], None)
        return self._work(call, outputs)

    @_operation("all_gather")
    def allgather_coalesced(self, lists: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        """List n gets the inputs of rank n."""
        call, pairs = Call(opts, self._timeout), []
        for outputs in _checks.counted(lists, self._group.size, "lists of outputs"):
            _checks.counted(outputs, max(len(inputs), 1), "outputs")
        for input, *outputs in zip(inputs, *lists, strict=True):
            _checks.check_alike([input, *outputs])
            pairs.append((call.joined(outputs), call.input(input)))
        self._run(call, ALL_GATHER, pairs, None)
        return self._work(call, [output for outputs in lists for output in outputs])

    @_operation("reduce_scatter")
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._in_parts(REDUCE_SCATTER, outputs, inputs, opts)

    def reduce_scatter_single(
        self, output: torch.Tensor, input: torch.Tensor, opts: Any = None
    ) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    @_operation("reduce_scatter")
    def reduce_scatter(self, outputs: Tensors, lists: list[Tensors], opts: Any = None) -> Work:
        if isinstance(outputs, torch.Tensor):
            outputs, lists = [outputs], [lists]
        call, rank, output = Call(opts, self._timeout), self._group.rank, _checks.single(outputs)
        inputs = self._for_each_rank(*_checks.counted(lists, 1, "lists of inputs"))
        _checks.common_dtype(inputs)
        _checks.check_alike([output, inputs[rank]])
        flat = call.input(flattened(inputs))
        if _checks.have_one_shape(inputs):
            self._run(call, REDUCE_SCATTER, [(call.output(output), flat)], _op_of(opts))
        else:
            why = f"reduce_scatter({_checks.shapes_of(inputs)})"
            call.copies.append((output, flat.split([input.numel() for input in inputs])[rank]))
            self._run(call, ALL_REDUCE, [(flat, flat)], _op_of(opts), why)
        return self._work(call, outputs)

    # ---- Collectives in which each pair of ranks has a size of its own ----

    def _split(self, tensor: torch.Tensor, rows: Sequence[int] | None) -> Tensors:
        size = self._group.size
        if not rows and (not tensor.dim() or len(tensor) % size):
            raise ValueError(f"the shape {list(tensor.shape)} does not divide among {size} ranks")
        with torch.inference_mode(tensor.is_inference()):
            parts = tensor.detach().split(list(rows or [len(tensor) // size] * size))
        return self._for_each_rank(parts)

    @_operation("all_to_all")
    def all_to_all_single(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = None,
    ) -> Work:
        """As on gloo, the input counts as flat once it is split."""
        _checks.common_dtype([output, input])
        call = Call(opts, self._timeout)
        out, source = call.output(output), call.input(input)

        def split() -> tuple[Tensors, Tensors]:
            return self._split(out, output_rows), self._split(source, input_rows)

        if _CHECKS_EVEN_SPLITS:
            split()
        even = None
        if not (output_rows or input_rows) or len({t.numel() for p in split() for t in p}) == 1:
            even = Collective(self._team, ALL_TO_ALL, out, source.detach().reshape(-1), None)
        parts = _uneven.all_to_all_single(self._team, even, out, source, split)
        return self._run_parts(call, "all_to_all", parts, [output])

    @_operation("all_to_all")
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        outputs, inputs = self._for_each_rank(outputs), self._for_each_rank(inputs)
        _checks.common_dtype([*outputs, *inputs])
        call = Call(opts, self._timeout)
        parts = _uneven.all_to_all(
            self._team, [*map(call.output, outputs)], [*map(call.input, inputs)]
        )
        return self._run_parts(call, "all_to_all", parts, outputs)

    def _rooted(self, name: str, lists: list[Tensors], own: Tensors, opts: Any) -> Work:
        """`lists` has the root's tensors, if we are the root."""
        root, tensor = self._root_of(opts), _checks.single(own)
        is_root = root == self._group.rank
        if isinstance(own, torch.Tensor):
            lists = [lists] if is_root else []
        _checks.counted(lists, int(is_root), f"lists of tensors at rank {self._group.rank}")
        many = dict(enumerate(self._for_each_rank(lists[0]) if is_root else []))
        _checks.check_alike([tensor, *many.values()])
        label = f"{name}({tensor.numel()} x {dtype_of(tensor)}, root={root})"
        outputs, inputs = (many, {root: tensor}) if name == "gather" else ({root: tensor}, many)
        call = Call(opts, self._timeout)
        targets = {rank: call.output(output) for rank, output in outputs.items()}
        sources = {rank: call.input(input) for rank, input in inputs.items()}
        parts = _uneven.exchange(self._team, label, targets, sources, tensor.shape)
        return self._run_parts(call, name, parts, list(outputs.values()))

    @_operation("gather")
    def gather(self, lists: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        return self._rooted("gather", lists, inputs, opts)

    @_operation("scatter")
    def scatter(self, outputs: Tensors, lists: list[Tensors], opts: Any = None) -> Work:
        return self._rooted("scatter", lists, outputs, opts)

    # ---- Send and receive ----

    @_operation("send")
    def send(self, tensors: Tensors, rank: int, tag: int) -> dist.Work:
        tensor = _checks.single(tensors)
        return self._messages.send(tensor, rank, _checks.tag(tag), self._timeout) or self._ended

    @_operation("recv")
    def recv(self, tensors: Tensors, rank: int, tag: int) -> dist.Work:
        return self._messages.receive(
            _checks.single(tensors), rank, _checks.tag(tag), self._timeout
        )

    @_operation("recv_any_source")
    def recv_anysource(self, tensors: Tensors, tag: int) -> dist.Work:
        return self._messages.receive(
            _checks.single(tensors), None, _checks.tag(tag), self._timeout
        )

    # ---- Other names by which torch calls these ----

    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
