"""A peer's dict of tensors. Any number of them move by one operation."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, overload

import numpy as np

from aiotbrdma._api.buffers import BYTE, Array, Buffer, elements_of, true_dtype
from aiotbrdma._api.devices import DeviceBytes, elements_like, is_on_device
from aiotbrdma._api.indexing import Strided, uncovered
from aiotbrdma._api.remote import Pending, RemoteRegion, checked_word, is_raw, matching
from aiotbrdma._api.staging import Listed, Local, Span, Staging, needs_staging, spans_of
from aiotbrdma._api.tensors import keep_memory_of
from aiotbrdma._api.tokens import Descriptor, Entry
from aiotbrdma._engine.channel import EngineChannel
from aiotbrdma._engine.native import NOTIFY, NULL, OPCODE, READ, WRITE, Handle, pin
from aiotbrdma._engine.operation import Operation
from aiotbrdma._engine.queue import other_fields
from aiotbrdma._engine.runs import Runs, addresses_of, pin_all, runs_at
from aiotbrdma._errors import printable, releasing_frames

_Out = TypeVar("_Out", bound=Mapping[str, Buffer])
_dtype_of, _shape_of, _base_of = map(operator.attrgetter, ("dtype", "shape", "base"))
# New arrays below this size share one allocation, since fresh small pages cost more than the copy.
_OWN_ALLOCATION = 1 << 20
_ALIGNMENT = 64
_BEYOND_MEMORY = 1 << 62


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
    def read(self, out: None = None) -> Pending[dict[str, Array]]: ...
    @overload
    def read(self, out: _Out) -> Pending[_Out]: ...
    def read(self, out: Mapping[str, Buffer] | None = None) -> Pending[Any]:
        """Fetches the tensors of `out` into it, or all into a new dict, and resolves to that.

        Where tensors of `out` share memory, the later name's data stays there.
        """
        if out is None:
            choice = self._choice_of(self._entries)
            out = dict(zip(choice.names, _new_arrays(choice), strict=True))
        return self._move(READ, out, 0)  # type: ignore[return-value]

    def write(self, tensors: Mapping[str, Buffer], *, imm: int | None = None) -> Pending[None]:
        """Stores each of `tensors` in the peer's of that name. Done when all are in its memory.

        With `imm`, the peer gets one notification, once all have landed. Where the peer's tensors
        share memory, the later name's data stays there.
        """
        command, operand = (
            (WRITE, 0) if imm is None else (WRITE | NOTIFY, checked_word(imm, 0, "imm"))
        )
        return self._move(command, tensors, operand)  # type: ignore[return-value]

    def _choose(self, names: list[str]) -> _Choice:
        try:
            entries = [self._entries[name] for name in names]
        except KeyError as error:
            some = ", ".join(printable(repr(name), 80) for name in list(self._entries)[:3])
            raise KeyError(f"{self!r} has no tensor {error}; its first are {some}") from None
        sizes = [math.prod(entry.shape) * entry.dtype.itemsize for entry in entries]
        return _Choice(
            names,
            [true_dtype(entry.dtype, entry.foreign) for entry in entries],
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

    def _checked(self, name: str, buffer: Buffer, to_store: bool) -> Local:
        remote, is_staged = self[name], is_on_device(buffer)
        try:
            array, foreign = elements = elements_like(buffer) if is_staged else elements_of(buffer)
            matching(remote, elements, as_target=to_store and not is_staged)
            # As in `load_state_dict`, a flat tensor does not fit just any shape.
            if array.shape != remote.shape and not (
                is_raw(remote.dtype, remote.shape)
                or is_raw(true_dtype(array.dtype, foreign), array.shape)
            ):
                raise ValueError(f"it has shape {array.shape} here, and {remote.shape} there")
            if is_staged:
                return DeviceBytes.of(buffer, to_store=to_store)
            return array if array.flags.c_contiguous else Strided.of(array, to_store=to_store)
        except (TypeError, ValueError) as error:
            raise type(error)(f"tensor {name!r}: {error}") from None

    @releasing_frames
    def _move(self, command: int, tensors: Mapping[str, Buffer], operand: int) -> Operation:
        choice, to_store = self._choice_of(tensors), command & OPCODE == READ
        outcome, offsets, sizes = tensors if to_store else None, choice.offsets, choice.sizes
        owners: object = _pin_if_plain(list(tensors.values()), choice, to_store)
        if isinstance(owners, list):
            addresses = addresses_of(owners)
        else:
            parts = [self._checked(name, buffer, to_store) for name, buffer in tensors.items()]
            if needs_staging(parts):
                return self._move_staged(command, choice, parts, operand, outcome)
            addresses, sizes, counts, owners = Listed.of(parts)
            offsets = np.repeat(offsets - _starts(choice.sizes), counts) + _starts(sizes)
        # Rails deliver in any order, so bytes that a later name overwrites must not move at all.
        if visible := uncovered(addresses if to_store else offsets, sizes):
            numbers, skipped, sizes = visible
            addresses, offsets = addresses[numbers] + skipped, offsets[numbers] + skipped
        runs = runs_at(addresses, sizes, owners)
        return self._post(command, runs, offsets[sizes > 0], operand, outcome)

    def _move_staged(
        self, command: int, choice: _Choice, parts: list[Local], operand: int, outcome: object
    ) -> Operation:
        to_store, offsets = command & OPCODE == READ, choice.offsets
        spans = spans_of(parts := _in_storing_order(parts) if to_store else parts)
        if visible := uncovered(_places_of(parts, choice) if to_store else offsets, choice.sizes):
            offsets = offsets[visible[0]] + visible[1]
            listed = zip(*(column.tolist() for column in visible), strict=True)
            spans = [Span(parts[number], start, size) for number, start, size in listed]
        staging = Staging(spans, to_store=to_store)
        numbers, skipped = staging.origins.T
        offsets = offsets[numbers] + skipped.astype(np.uint64)
        return staging.post(
            self._channel,
            lambda: self._post(command, staging.runs, offsets, operand, outcome, staging),
        )

    def _post(
        self,
        command: int,
        runs: Runs,
        offsets: Array,
        operand: int,
        outcome: object,
        staging: Staging | None = None,
    ) -> Operation:
        # The engine takes a row for each run, and needs to be given one even for no runs.
        rows = pin("uint64_t[]", np.append(offsets, np.uint64(0)))
        pace = staging.pace.native if staging else NULL
        more = other_fields((runs, staging), runs=runs.table, rows=rows, pace=pace)
        channel, place = self._channel, (runs.nbytes, self._key, 0)
        return channel.queues.current.post(
            channel, command, NULL, *place, operand, self._name, outcome, None, more
        )


def _pin_if_plain(arrays: list[Any], choice: _Choice, to_store: bool) -> list[Handle] | None:
    """Pins contiguous numpy arrays that fit exactly, with no Python for each."""
    is_plain = (
        set(map(type, arrays)) == {np.ndarray}
        and list(map(_dtype_of, arrays)) == choice.dtypes
        and list(map(_shape_of, arrays)) == choice.shapes
    )
    if is_plain:
        for array in _distinct_owners(arrays):
            keep_memory_of(array)
        with contextlib.suppress(ValueError):
            return pin_all(arrays, to_store=to_store)
    return None


def _distinct_owners(arrays: list[Array]) -> list[Array]:
    """One array for each thing that they are views of."""
    return list(dict(zip(map(id, map(_base_of, arrays)), arrays, strict=True)).values())


def _starts(sizes: Array) -> Array:
    """Where each begins, if they lie end to end."""
    return np.asarray(np.cumsum(sizes) - sizes, np.uint64)


def _in_storing_order(targets: list[Local]) -> list[Local]:
    """Has the worker store all arrays, in order, if the engine might store where it does."""
    strided = [target.owner for target in targets if isinstance(target, Strided)]
    direct = [target for target in targets if isinstance(target, np.ndarray)]
    if not any(itertools.starmap(np.may_share_memory, itertools.product(strided, direct))):
        return targets
    return [
        Strided.of(target, to_store=True) if isinstance(target, np.ndarray) else target
        for target in targets
    ]


def _places_of(targets: list[Local], choice: _Choice) -> Array:
    """Their addresses. Strided ones are stored in order, and get places that overlap no other."""
    places = _starts(choice.sizes) + np.uint64(_BEYOND_MEMORY)
    for at, target in enumerate(targets):
        if isinstance(target, DeviceBytes):
            places[at] = target.flat.data_ptr()
        elif isinstance(target, np.ndarray):
            places[at] = target.ctypes.data
    return places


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
