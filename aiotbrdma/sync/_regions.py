"""Blocking regions, local and remote. Their async namesakes describe each call."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar, cast, overload

import numpy as np
import numpy.typing as npt

import aiotbrdma as rdma
from aiotbrdma._api.buffers import Array, Buffer
from aiotbrdma._api.indexing import Index, Rows
from aiotbrdma._api.remote import Operator
from aiotbrdma._engine.channel import EngineChannel
from aiotbrdma._engine.operation import Operation
from aiotbrdma.sync._thread import LoopThread

_Result = TypeVar("_Result")
_Out = TypeVar("_Out", bound=Buffer)
_Outs = TypeVar("_Outs", bound=Mapping[str, Buffer])


class Waiter:
    """Waits for operations of one channel, and keeps its endpoint open."""

    __slots__ = ("_channel", "_thread")

    def __init__(self, channel: EngineChannel, thread: LoopThread) -> None:
        self._channel, self._thread = channel, thread

    def wait_for(
        self, post: Callable[[], asyncio.Future[_Result]], timeout: float | None = None
    ) -> _Result:
        queue = self._channel.for_blocking()
        return cast(_Result, queue.call(lambda: cast(Operation, post()).wait(), timeout))


class Region:
    def __init__(self, inner: rdma.Region, thread: LoopThread) -> None:
        self._inner, self._thread = inner, thread
        self.token, self.name, self.nbytes = inner.token, inner.name, inner.nbytes

    @property
    def array(self) -> Array:
        return self._inner.array

    def close(self) -> None:
        self._thread.finish(self._inner.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Region) and other._inner is self._inner

    def __hash__(self) -> int:
        return hash(self._inner)

    def __repr__(self) -> str:
        return repr(self._inner)


class RemoteRegion:
    __slots__ = ("_inner", "_waiter")

    def __init__(self, inner: rdma.RemoteRegion, waiter: Waiter) -> None:
        self._inner, self._waiter = inner, waiter

    @property
    def shape(self) -> tuple[int, ...]:
        return self._inner.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._inner.dtype

    @property
    def dtype_name(self) -> str:
        return self._inner.dtype_name

    @property
    def nbytes(self) -> int:
        return self._inner.nbytes

    def __len__(self) -> int:
        return len(self._inner)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return repr(self._inner)

    def __getitem__(self, index: Index) -> "RemoteRegion":
        return RemoteRegion(self._inner[index], self._waiter)

    def reshape(self, *shape: int | Sequence[int]) -> "RemoteRegion":
        return RemoteRegion(self._inner.reshape(*shape), self._waiter)

    def view(self, dtype: npt.DTypeLike) -> "RemoteRegion":
        return RemoteRegion(self._inner.view(dtype), self._waiter)

    def write(
        self,
        source: Buffer,
        *,
        rows: Rows | None = None,
        imm: int | None = None,
        fence: bool = False,
    ) -> None:
        self._waiter.wait_for(lambda: self._inner.write(source, rows=rows, imm=imm, fence=fence))

    @overload
    def read(self, out: None = None) -> Array: ...
    @overload
    def read(self, out: _Out, *, rows: Rows | None = None) -> _Out: ...
    def read(self, out: Any = None, *, rows: Rows | None = None) -> Any:
        return self._waiter.wait_for(lambda: self._inner.read(out, rows=rows))

    def accumulate(
        self,
        source: Buffer,
        *,
        rows: Rows | None = None,
        op: Operator = "sum",
        imm: int | None = None,
    ) -> None:
        self._waiter.wait_for(lambda: self._inner.accumulate(source, rows=rows, op=op, imm=imm))

    def fetch_add(self, n: int) -> int:
        return self._waiter.wait_for(lambda: self._inner.fetch_add(n))

    def compare_swap(self, expected: int, new: int) -> int:
        return self._waiter.wait_for(lambda: self._inner.compare_swap(expected, new))


class RemoteDict(Mapping[str, RemoteRegion]):
    def __init__(self, inner: rdma.RemoteDict, waiter: Waiter) -> None:
        self._inner, self._waiter = inner, waiter

    def __getitem__(self, name: str) -> RemoteRegion:
        return RemoteRegion(self._inner[name], self._waiter)

    def __iter__(self) -> Iterator[str]:
        return iter(self._inner)

    def __len__(self) -> int:
        return len(self._inner)

    def __repr__(self) -> str:
        return repr(self._inner)

    @overload
    def read(self, out: None = None) -> dict[str, Array]: ...
    @overload
    def read(self, out: _Outs) -> _Outs: ...
    def read(self, out: Any = None) -> Any:
        return self._waiter.wait_for(lambda: self._inner.read(out))

    def write(self, tensors: Mapping[str, Buffer], *, imm: int | None = None) -> None:
        self._waiter.wait_for(lambda: self._inner.write(tensors, imm=imm))
