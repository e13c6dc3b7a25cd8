"""Seeded random programs run on gloo and on our backend, and must end alike."""

import contextlib
import itertools
import math
import os
import random
import re
import warnings
from datetime import timedelta

import pytest

from support.torch_ranks import needs_torch, on_ranks

pytestmark = needs_torch

SIZE = 3
MEMBERS = [[0, 1, 2], [0, 2], [1, 2], [1]]
DTYPES = "float32 float64 float16 bfloat16 int8 uint8 int32 int64 bool complex64".split()  # noqa: SIM905
OPS = ["SUM", "SUM", "AVG", "MIN", "MAX", "PRODUCT", "BAND", "BOR", "BXOR"]
SHAPES = [(), (0,), (1,), (5,), (3, 4), (2, 3, 2), (70, 300)]
EXACT = {"rtol": 0, "atol": 0}
MISTAKES = [None] * 12 + ["dtype", "count", "size", "root"]


def gloo_aborts(torch):
    """At a wrong reduce_scatter, the oldest gloo ends the process where later ones raise."""
    return torch.__version__.startswith("2.9.")


class Step:
    """One call. Its choices are the same at every rank, and its data differ."""

    def __init__(self, torch, dist, seed, groups, is_gloo):
        self.torch, self.dist, self.is_gloo = torch, dist, is_gloo
        self.choices = pick = random.Random(seed)
        self.call = pick.choice(CALLS)
        at = pick.choice([0, 0, 0, 1, 2, 3])
        # gloo's barrier may repeat another call's error at some ranks, so it has groups to itself.
        self.group = groups[at + len(MEMBERS) * (is_gloo and self.call is barrier)]
        self.members = MEMBERS[at]
        self.size, self.root = len(self.members), pick.choice(self.members)
        self.dtype, self.shape = getattr(torch, pick.choice(DTYPES)), pick.choice(SHAPES)
        self.op, self.mistake = pick.choice(OPS), pick.choice(MISTAKES)
        # gloo refuses these at some ranks only, and the others hang.
        if self.shape == (0,):
            self.op, self.mistake = "SUM", None
        elif self.op[0] == "B" and self.dtype.is_floating_point:
            self.op = "MAX"
        self.is_async, self.layout = pick.random() < 0.5, pick.choice("ccts")
        self.mode = pick.choice([torch.enable_grad, torch.no_grad, torch.inference_mode])
        self.wants_grad = pick.random() < 0.3
        self.data = torch.Generator().manual_seed(pick.getrandbits(32) + dist.get_rank())
        self.options = {"group": self.group, "async_op": self.is_async}
        self.reduction = self.options | {"op": getattr(dist.ReduceOp, self.op)}
        self.root += 7 * (self.mistake == "root")

    def __repr__(self):
        names = "members dtype shape op mistake is_async layout mode wants_grad"
        return f"{self.call.__name__} {[getattr(self, name) for name in names.split()]}"

    def tensor(self, shape=None, *, is_output=False):
        shape, dtype = self.shape if shape is None else shape, self.dtype
        if is_output and self.mistake == "dtype":
            dtype = self.torch.int32 if dtype.itemsize != 4 else self.torch.int8
        if is_output and self.mistake == "size":
            shape = (7, *shape)
        values = self.torch.randint(0, 4, shape, generator=self.data).to(dtype)
        # gloo reads many strided tensors as if they were not, so it gets their values.
        if shape and not self.is_gloo and self.layout == "t":
            values = values.transpose(0, -1).contiguous().transpose(0, -1)
        elif shape and not self.is_gloo and self.layout == "s" and not dtype.is_complex:
            values = values.repeat_interleave(2, -1)[..., ::2]
        may_want = dtype.is_floating_point and not is_output
        return values.requires_grad_(self.wants_grad and may_want)

    def tensors(self, **kind):
        return [self.tensor(**kind) for _ in range(self.size + (self.mistake == "count"))]

    @property
    def is_root(self):
        return self.dist.get_rank() == self.root

    @property
    def whole(self):
        return (self.size * self.shape[0], *self.shape[1:]) if self.shape else (self.size,)


# ---- Each makes one call, and returns its work and the tensors that it stores into ----


def all_reduce(s):
    return s.dist.all_reduce(tensor := s.tensor(), **s.reduction), [tensor]


def all_reduce_coalesced(s):
    tensors = [s.tensor(), s.tensor((4,))]
    return s.dist.all_reduce_coalesced(tensors, **s.reduction), tensors


def all_reduce_sparse(s):
    tensor = s.tensor(s.shape or (2,)).detach().to_sparse(1)
    return s.dist.all_reduce(tensor, **s.reduction), [tensor]


def reduce(s):
    return s.dist.reduce(tensor := s.tensor(), s.root, **s.reduction), [tensor] * s.is_root


def broadcast(s):
    return s.dist.broadcast(tensor := s.tensor(), s.root, **s.options), [tensor]


def barrier(s):
    return s.dist.barrier(**s.options), []


def monitored_barrier(s):
    return s.dist.monitored_barrier(s.group), []


def all_gather(s):
    return s.dist.all_gather(out := s.tensors(is_output=True), s.tensor(), **s.options), out


def all_gather_coalesced(s):
    out = [[tensor] for tensor in s.tensors(is_output=True)]
    return s.dist.all_gather_coalesced(out, [s.tensor()], **s.options), [t for (t,) in out]


def all_gather_into_tensor(s):
    out = s.tensor(s.whole, is_output=True)
    return s.dist.all_gather_into_tensor(out, s.tensor(s.shape or (1,)), **s.options), [out]


def reduce_scatter(s):
    s.mistake = None if gloo_aborts(s.torch) else s.mistake
    return s.dist.reduce_scatter(out := s.tensor(is_output=True), s.tensors(), **s.reduction), [out]


def reduce_scatter_tensor(s):
    s.mistake = None if gloo_aborts(s.torch) else s.mistake
    out = s.tensor(s.shape or (1,), is_output=True)
    return s.dist.reduce_scatter_tensor(out, s.tensor(s.whole), **s.reduction), [out]


def gather(s):
    s.mistake = (
        s.mistake if s.size == 1 or s.mistake == "root" else None
    )  # only the root would know
    out = s.tensors(is_output=True) if s.is_root else None
    return s.dist.gather(s.tensor(), out, s.root, **s.options), out or []


def scatter(s):
    s.mistake = s.mistake if s.size == 1 or s.mistake == "root" else None
    out, parts = s.tensor(is_output=True), s.tensors() if s.is_root else None
    return s.dist.scatter(out, parts, s.root, **s.options), [out]


def all_to_all(s):
    return s.dist.all_to_all(out := s.tensors(is_output=True), s.tensors(), **s.options), out


def all_to_all_single(s):
    """Rank 0's parts are even in half of the cases, and it then leaves them out or not."""
    s.mistake = None if s.mistake == "size" else s.mistake  # gloo aborts
    ranks, own = range(s.size), s.dist.get_rank(s.group)
    low, high = s.choices.choice([(2, 2), (0, 3)])
    is_plain, leaves_out = s.choices.random() < 0.5, s.choices.random() < 0.5
    rows = [[s.choices.randint(low, high) for _ in ranks] for _ in ranks]
    for other in ranks if is_plain else ():
        rows[0][other] = rows[other][0] = 2
    splits = [[row[own] for row in rows], rows[own]]
    out, source = (
        s.tensor((sum(split), *s.shape[1:]), is_output=split is splits[0]) for split in splits
    )
    if s.mistake == "count":
        splits[0] = [*splits[0], 0]
    elif is_plain and leaves_out and own == 0:
        splits = [None, None]
    return s.dist.all_to_all_single(out, source, *splits, **s.options), [out]


def send_and_receive(s):
    """Round a ring, into a tensor that may be larger."""
    own, tag = s.members.index(s.dist.get_rank()), s.choices.randrange(3)
    if s.size == 1:
        return None, []
    s.mistake = None if s.mistake == "dtype" else s.mistake  # gloo aborts
    out = s.tensor(is_output=True)
    sent = s.dist.isend(s.tensor().detach(), s.members[(own + 1) % s.size], s.group, tag)
    s.dist.recv(out, s.members[own - 1], s.group, tag)
    sent.wait()
    return None, [out]


def objects(s):
    s.dist.all_gather_object(out := [None] * s.size, s.tensor().tolist(), s.group)
    s.dist.broadcast_object_list(one := [s.dist.get_rank()], s.members[-1], s.group)
    return None, [repr(out + one)]


def differentiable(s):
    from torch.distributed.nn import functional

    with s.torch.inference_mode(False):
        s.dtype, s.layout, s.wants_grad = s.torch.float32, "c", True
        source = s.tensor()
        total = functional.all_reduce(source * 2, group=s.group)
        total.square().sum().backward()
    return None, [total, source.grad]


CALLS = [
    *(all_reduce, all_reduce, all_reduce_coalesced, all_reduce_sparse, reduce, broadcast, barrier),
    *(monitored_barrier, all_gather, all_gather_coalesced, all_gather_into_tensor, reduce_scatter),
    *(reduce_scatter_tensor, gather, scatter, all_to_all, all_to_all_single, all_to_all_single),
    *(send_and_receive, objects, differentiable),
]


def outcomes_of(steps):
    """All asynchronous calls of a program are under way together."""
    outcomes, works = [], []
    for step in steps:
        try:
            with step.mode():
                work, outputs = step.call(step)
        except Exception as error:
            work, outputs = None, error
        outcomes.append(outputs)
        works.append(work)
    for at, work in reversed(list(enumerate(works))):
        try:
            work is None or work.wait()
        except Exception as error:
            outcomes[at] = error
    return outcomes


def is_gloos_own(step, error):
    """It stores some results by autograd's operators, which refuse what we can do."""
    if step.call in (gather, scatter) and step.dtype.is_complex:  # which it lacks there
        return True
    # That of torch 2.9 also lacks all_to_all.
    return bool(re.search("in-?place|not support alltoall", str(error), re.IGNORECASE))


def difference(torch, step, theirs, ours):
    if isinstance(theirs, Exception):
        kinds = [k for k in (RuntimeError, ValueError, TypeError) if isinstance(theirs, k)]
        if all(isinstance(ours, kind) for kind in kinds) and isinstance(ours, Exception):
            return None
        is_more = not isinstance(ours, Exception) and is_gloos_own(step, theirs)
        return None if is_more else f"gloo: {theirs!r}; ours: {ours!r}"[:300]
    if isinstance(ours, Exception):
        return f"only ours: {ours!r}"[:300]
    with contextlib.suppress(AssertionError):
        for one, other in zip(theirs, ours, strict=True):
            if isinstance(one, str):
                assert one == other
            else:
                torch.testing.assert_close(other, one, **{} if step.op == "AVG" else EXACT)
        return None
    return f"gloo: {theirs}; ours: {ours}"[:300]


def compare_programs(torch, dist, rank, first, count):
    warnings.simplefilter("ignore")
    groups = {
        backend: [
            dist.new_group(members, timedelta(seconds=30), backend) for members in MEMBERS * 2
        ]
        for backend in ("gloo", "aiotbrdma")
    }
    differences, succeeded = [], set()
    for program in range(first, first + count):
        outcomes = []
        for backend, its_groups in groups.items():
            seeds = (f"{program} {at}" for at in range(8))
            steps = [Step(torch, dist, seed, its_groups, backend == "gloo") for seed in seeds]
            outcomes.append(outcomes_of(steps := [s for s in steps if rank in s.members]))
        for step, theirs, ours in zip(steps, *outcomes, strict=True):
            if found := difference(torch, step, theirs, ours):
                differences.append(f"program {program}: {step}: {found}")
            elif not isinstance(theirs, Exception):
                succeeded.add(step.call)
    assert set(CALLS) - succeeded == ({all_to_all} if gloo_aborts(torch) else set())
    return differences


@pytest.mark.slow
def test_random_programs_end_as_on_gloo():
    count = int(os.environ.get("AIOTBRDMA_TEST_PROGRAMS", 300))
    assert on_ranks(compare_programs, SIZE, 0, count) == [[]] * SIZE


# ---- Calls that are odd or wrong, and that every rank makes alike ----


def odd_calls(torch, dist, group):
    """Each is a method of the group, and its arguments."""
    rank, values = group.rank(), iter(range(1000))

    def t(*shape, dtype=torch.float32):
        numbers = torch.arange(math.prod(shape)) + next(values) + 3 * rank
        return (numbers % 7).reshape(shape).to(dtype)

    def options(kind, **fields):
        made = getattr(dist, f"{kind}Options")()
        for name, value in fields.items():
            setattr(made, name, value)
        return made

    def each(*shape, count=2):
        return [t(*shape) for _ in range(count)]

    for op, dtype in itertools.product(OPS[1:2] + OPS[3:], (torch.int32, torch.bool)):
        reducing = options("Allreduce", reduceOp=getattr(dist.ReduceOp, op))
        yield "allreduce", [t(5, dtype=dtype) for _ in range(3)], reducing
    for tensors in [
        list,
        lambda: [t(2, 3), t(2, 3)],
        lambda: [t(2, 3)] * 2,
        lambda: [t(2, 3), t(3, 2)],
        lambda: [t(2, 3), t(6)],
        lambda: [t(2), t(2, dtype=torch.int32)],
        lambda: [t(2), t(2).to_sparse()],
    ]:
        yield "allreduce", tensors()
        yield "allreduce_coalesced", tensors(), options("AllreduceCoalesced")
        yield "reduce", tensors(), options("Reduce")
        for index in (-1, 0, 1, 2):
            yield "broadcast", tensors(), options("Broadcast", rootRank=1, rootTensor=index)
        yield "allgather", [each(2, 3, count=4) for _ in range(2)], tensors()
        yield "allgather_coalesced", [tensors(), tensors()[::-1]], tensors()
        yield "gather", [], tensors(), options("Gather", rootRank=1 - rank)
        yield "scatter", tensors(), [], options("Scatter", rootRank=1 - rank)
        yield "send", tensors(), 1 - rank, 0
        yield "recv", tensors(), 1 - rank, 0
    yield "allreduce", [t(3).to_sparse(), t(3).to_sparse()]
    yield "allreduce", [t(3).to_sparse(), t(4).to_sparse()]
    yield "reduce", [t(2)], options("Reduce", rootTensor=1)
    yield "send", [t(2)], 1 - rank, -1
    yield "recv", [t(2)], 1 - rank, -1
    yield "recv_anysource", [t(2)], -1
    for root in (-1, 2):
        yield "broadcast", [t(2)], options("Broadcast", rootRank=root)
        yield "reduce", [t(2)], options("Reduce", rootRank=root)
        yield "gather", [], [t(2)], options("Gather", rootRank=root)
        yield "scatter", [t(2)], [], options("Scatter", rootRank=root)
    for lists in [[], [each(2, 3, count=3)], [each(2, 3)] * 2, [each(3, 2)], [each(6)]]:
        yield "allgather", lists, [t(2, 3)]
        yield "gather", lists, [t(2, 3)], options("Gather", rootRank=rank)
        yield "scatter", [t(2, 3)], lists, options("Scatter", rootRank=rank)
        if lists:  # or else gloo crashes
            if lists[0][0].shape == (2, 3) or not gloo_aborts(torch):
                yield "reduce_scatter", [t(2, 3)], lists, options("ReduceScatter")
            yield "alltoall", lists[0][:3], each(3, 1, 2), options("AllToAll")
    yield "allgather", [[t(2), t(3)]], [t(2)]
    yield "alltoall", [t(2), t(3)], each(2), options("AllToAll")
    yield "gather", [each(2)], [t(2)], options("Gather", rootRank=1 - rank)
    yield "scatter", [t(2)], [each(2)], options("Scatter", rootRank=1 - rank)
    for whole in [(4, 3), (2, 6), (3, 4), (6, 2), (4, 4)]:
        yield "_allgather_base", t(*whole), t(2, 3), dist.distributed_c10d.AllgatherOptions()
        yield "allgather_into_tensor_coalesced", [t(2), t(*whole)], [t(1), t(2, 3)]
        if whole == (4, 3) or not gloo_aborts(torch):
            yield "_reduce_scatter_base", t(2, 3), t(*whole), options("ReduceScatter")
            yield "reduce_scatter_tensor_coalesced", [t(1), t(2, 3)], [t(2), t(*whole)]
        yield "alltoall_base", t(4, 3), t(*whole), [], [], options("AllToAll")
    if not gloo_aborts(torch):
        yield "allgather_into_tensor_coalesced", [t(4)], each(2)
    for rows in [[1, 1], [4], [2, 2, 0], [2, 2], [1 + 2 * rank, 3 - 2 * rank]]:
        yield "alltoall_base", t(4, 3), t(4, 3), rows, rows, options("AllToAll")


def make_odd_calls(torch, dist, rank):
    found = []
    for backend in ("gloo", "aiotbrdma"):
        group, outcomes = dist.new_group(timeout=timedelta(seconds=30), backend=backend), []
        for name, *arguments in odd_calls(torch, dist, group):
            described = f"{name}{described_by(torch, arguments, lambda t: (*t.shape, t.dtype))}"
            try:
                getattr(group, name)(*arguments).wait()
                outcome = repr(described_by(torch, arguments, lambda t: t.to_dense().tolist()))
            except RuntimeError:
                outcome = "refused"
            outcomes.append(f"{described}: {outcome}")
        found.append(outcomes)
    return found


def described_by(torch, arguments, describe):
    if isinstance(arguments, list):
        return [described_by(torch, argument, describe) for argument in arguments]
    if isinstance(arguments, torch.Tensor):
        return describe(arguments)
    return arguments if isinstance(arguments, int) else "options"


def test_odd_calls_are_refused_or_end_as_on_gloo():
    for gloo, ours in on_ranks(make_odd_calls, 2):
        assert ours == gloo
        assert 30 < sum(outcome.endswith("refused") for outcome in gloo) < len(gloo) - 30
