"""A peer's dict of tensors. Any number of them move by one operation."""

from __future__ import annotations

import asyncio
import contextlib
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, overload

import numpy as np

from aiotbrdma._api.buffers import BYTE, Array, Buffer, in_c_order, maps_a_file
from aiotbrdma._api.indexing import last_positions
from aiotbrdma._api.remote import RemoteRegion, checked_word, matching
from aiotbrdma._api.tokens import Descriptor, Entry
from aiotbrdma._engine.channel import EngineChannel
from aiotbrdma._engine.native import INTO_A_FILE, NOTIFY, NULL, OPCODE, READ, WRITE, Handle, pin
from aiotbrdma._engine.operation import Operation
from aiotbrdma._engine.queue import other_fields
from aiotbrdma._engine.runs import addresses_of, pin_all, runs_at
from aiotbrdma._errors import printable, releasing_frames

_Out = TypeVar("_Out", bound=Mapping[str, Buffer])
_dtype_of, _shape_of, _base_of = map(operator.attrgetter, ("dtype", "shape", "base"))
# New arrays below this size share one allocation, since fresh small pages cost more than the copy.
_OWN_ALLOCATION = 1 << 20
_ALIGNMENT = 64


class _Choice(NamedTuple):
    """Some of the tensors, in the caller's order."""

    names: list[str]
    dtypes: list[np.dtype[Any]]
    shapes: list[tuple[int, ...]]
    offsets: Array
    sizes: Array


class RemoteDict(Mapping[str, RemoteRegion]):
    """The tensors that the peer has exposed with `register_dict`, in its order.

    Its operations behave as those of a RemoteRegion do, also when they are cancelled.
    """

    def __init__(self, channel: EngineChannel, whole: Descriptor, entries: Sequence[Entry]) -> None:
        self._channel, self._key, self._name = channel, whole.key, whole.name
        self._entries = {entry.name: entry for entry in entries}
        # Programs tend to move the same tensors again and again.
        self._last_choice = self._choose(list(self._entries))

    def __getitem__(self, name: str) -> RemoteRegion:
        _, offset, shape, dtype, foreign = self._entries[name]
        descriptor = Descriptor(self._key, self._name, shape, dtype, foreign)
        return RemoteRegion(self._channel, descriptor, offset)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        peer = self._channel.session.peer
        return f"<RemoteDict {self._name!r} of {peer!r}, with {len(self)} tensors>"

    @overload
    def read(self, out: None = None) -> asyncio.Future[dict[str, Array]]: ...
    @overload
    def read(self, out: _Out) -> asyncio.Future[_Out]: ...
    def read(self, out: Mapping[str, Buffer] | None = None) -> asyncio.Future[Any]:
        """Fetches the tensors of `out` into it, or all into a new dict, and resolves to that."""
        if out is None:
            choice = self._choice_of(self._entries)
            arrays = _new_arrays(choice)
            fresh = dict(zip(choice.names, arrays, strict=True))
            return self._post(READ, choice, pin_all(arrays), 0, fresh)
        choice, arrays, pinned = self._pin(out, to_store=True)
        command = READ | INTO_A_FILE * any(map(maps_a_file, _distinct_owners(arrays)))
        if pinned is not None:
            return self._post(command, choice, pinned, 0, out)
        staged = [a if a.flags.c_contiguous else np.empty(a.shape, a.dtype) for a in arrays]

        def scatter(_: int) -> object:
            for array, source in zip(arrays, staged, strict=True):
                if array is not source:
                    array[...] = source
            return out

        return self._post(command, choice, pin_all(staged), 0, None, scatter)

    def write(
        self, tensors: Mapping[str, Buffer], *, imm: int | None = None
    ) -> asyncio.Future[None]:
        """Stores each of `tensors` in the peer's of that name. Done when all are in its memory.

        With `imm`, the peer gets one notification, once all have landed.
        """
        command, operand = (
            (WRITE, 0) if imm is None else (WRITE | NOTIFY, checked_word(imm, 0, "imm"))
        )
        choice, arrays, pinned = self._pin(tensors, to_store=False)
        if pinned is None:
            pinned = pin_all([in_c_order(array) for array in arrays])
        return self._post(command, choice, pinned, operand)

    def _choose(self, names: list[str]) -> _Choice:
        try:
            entries = [self._entries[name] for name in names]
        except KeyError as error:
            some = ", ".join(printable(repr(name), 80) for name in list(self._entries)[:3])
            raise KeyError(f"{self!r} has no tensor {error}; its first are {some}") from None
        sizes = [math.prod(entry.shape) * entry.dtype.itemsize for entry in entries]
        return _Choice(
            names,
            [entry.dtype for entry in entries],
            [entry.shape for entry in entries],
            np.array([entry.offset for entry in entries], np.uint64),
            np.array(sizes, np.int64),
        )

    def _choice_of(self, tensors: Mapping[str, object]) -> _Choice:
        if not isinstance(tensors, Mapping):
            raise TypeError(f"expected a dict of tensors by name, not {type(tensors).__name__}")
        if (names := list(tensors)) != (choice := self._last_choice).names:
            choice = self._last_choice = self._choose(names)
        return choice

    @releasing_frames
    def _checked(self, name: str, buffer: Buffer, to_store: bool) -> Array:
        remote = self[name]
        try:
            array = matching(remote, buffer, as_target=to_store)
            if array.shape != remote.shape and BYTE not in (array.dtype, remote.dtype):
                raise ValueError(f"it has shape {array.shape} here, and {remote.shape} there")
        except (TypeError, ValueError) as error:
            raise type(error)(f"tensor {name!r}: {error}") from None
        return array

    def _pin(
        self, tensors: Mapping[str, Buffer], *, to_store: bool
    ) -> tuple[_Choice, list[Array], list[Handle] | None]:
        """The last is None if an array is not contiguous."""
        choice, arrays = self._choice_of(tensors), list(tensors.values())
        is_plain = (
            set(map(type, arrays)) == {np.ndarray}
            and list(map(_dtype_of, arrays)) == choice.dtypes
            and list(map(_shape_of, arrays)) == choice.shapes
        )
        if is_plain:
            with contextlib.suppress(ValueError):
                return choice, arrays, pin_all(arrays, to_store=to_store)
        arrays = [self._checked(name, buffer, to_store) for name, buffer in tensors.items()]
        is_contiguous = all(array.flags.c_contiguous for array in arrays)
        return choice, arrays, pin_all(arrays) if is_contiguous else None

    def _post(
        self,
        command: int,
        choice: _Choice,
        pinned: list[Handle],
        operand: int,
        outcome: object = None,
        finish: Callable[[int], object] | None = None,
    ) -> Operation:
        sizes = choice.sizes if command & OPCODE == READ else _without_repeats(choice)
        runs = runs_at(addresses_of(pinned), sizes, pinned)
        # The engine takes a row for each run, and needs to be given one even for no runs.
        offsets = pin("uint64_t[]", np.append(choice.offsets[sizes > 0], np.uint64(0)))
        channel, more = self._channel, other_fields(runs, runs=runs.table, rows=offsets)
        place = runs.nbytes, self._key, 0
        return channel.queues.current.post(
            channel, command, NULL, *place, operand, self._name, outcome, finish, more
        )


def _distinct_owners(arrays: list[Array]) -> list[Array]:
    """One array for each thing that they are views of."""
    return list(dict(zip(map(id, map(_base_of, arrays)), arrays, strict=True)).values())


def _without_repeats(choice: _Choice) -> Array:
    """The sizes, with 0 for a tied tensor that a later name overwrites."""
    (places,) = np.nonzero(choice.sizes)
    sizes, kept = np.zeros_like(choice.sizes), places[last_positions(choice.offsets[places])]
    sizes[kept] = choice.sizes[kept]
    return sizes


def _new_arrays(choice: _Choice) -> list[Array]:
    is_small = choice.sizes < _OWN_ALLOCATION
    room = -(-choice.sizes // _ALIGNMENT) * _ALIGNMENT * is_small
    block, starts = np.empty(int(room.sum()), BYTE), (np.cumsum(room) - room).tolist()
    return [
        np.ndarray(shape, dtype, block, start) if small else np.empty(shape, dtype)
        for shape, dtype, start, small in zip(
            choice.shapes, choice.dtypes, starts, is_small.tolist(), strict=True
        )
    ]
