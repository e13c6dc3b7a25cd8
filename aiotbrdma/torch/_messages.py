"""Send and receive by tag, on the caller's thread."""

import functools
import itertools
import math
import threading
import time
import zlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from aiotbrdma import ConnectionClosedError, MismatchError
from aiotbrdma._api.buffers import check_writable, elements_of, stage_for
from aiotbrdma._api.devices import Copier, Upload, host_tensor
from aiotbrdma._api.tensors import address_of, resizable_afterwards
from aiotbrdma._control.channels import Service
from aiotbrdma._engine import tags
from aiotbrdma._engine.native import NULL, Handle, Status
from aiotbrdma._errors import printable
from aiotbrdma._group.team import Team, timed_out
from aiotbrdma.torch import _checks
from aiotbrdma.torch._call import dtype_of, plain, seconds_of, store
from aiotbrdma.torch._errors import translated
from aiotbrdma.torch._work import future_for

_PENDING, _EAGER_BYTES = tags.PENDING, tags.EAGER_BYTES


@functools.lru_cache(1024)
def _form_of(dtype: torch.dtype, shape: torch.Size) -> Handle:
    return tags.form_of(str(dtype).removeprefix("torch."), shape, dtype.itemsize)


class Messages:
    """Those of one process group. A group that has none costs the engine nothing."""

    def __init__(self, team: Team) -> None:
        self.team, self.ranks = team, list(team.neighbours)
        self.numbers = itertools.count(1)
        # Each keeps its tensor's memory, until it has been seen to end.
        self.unfinished: dict[int, Transfer] = {}
        # The positions of the ranks whose loss the program has heard of.
        self.blamed: set[int] = set()
        self._native: Handle = None
        self._is_closed, self._sweep_at, self._lock = False, 0, threading.Lock()

    def native(self) -> Handle:
        if (native := self._native) and not self.team.engine.forked:
            return native
        self.team.engine.check_fork()
        with self._lock:
            if self._is_closed or not self.team.engine.native:
                raise ConnectionClosedError("the group has been destroyed")
            self._native = native = self._native or self._open()
        return native

    def _open(self) -> Handle:
        # The connections are the backend's own, so their users' channels are free.
        partners = [
            (
                channel.session.native or NULL,
                2 * (channel.number - Service.GROUPS.value.start),
                channel.session.status or Status.CLOSED,
            )
            for channel, *_ in self.team.neighbours.values()
        ]
        # In case two ranks have made their groups in different orders.
        members = zlib.crc32(repr(self.team.members).encode())
        return tags.open_tags(self.team.engine, members, partners)

    def failure(self, position: int, status: int) -> Exception:
        if status == Status.NO_REGION:
            other = self.team.name(self.ranks[position])
            return ConnectionClosedError(f"{other} gave this message up, as at a timeout")
        self.blamed.add(position)
        return self.team.blame(position, status)

    def _position_of(self, rank: int) -> int:
        if rank not in self.team.positions:
            raise ValueError(f"rank {self.team.rank} has only the peers {self.ranks}, not {rank}")
        return self.team.positions[rank]

    def send(self, tensor: torch.Tensor, rank: int, tag: int, timeout: float) -> "Transfer | None":
        """None if a copy has left."""
        native, position, array = self.native(), self._position_of(rank), None
        if not (address := address_of(tensor, torch)):
            array = _array_of(_contiguous(tensor) if tensor.is_cpu else _downloaded(tensor))
            address = array.ctypes.data
        form = _form_of(tensor.dtype, tensor.shape)
        if not (status := tags.send_copy(native, position, tag, form, address)):
            return None
        if status != _PENDING:
            raise self.failure(position, status)
        array = _array_of(tensor) if array is None else array
        send = Transfer(self, native, tensor, form, position, timeout, array, is_receive=False)
        return self._post(send, tags.send, tag, address)

    def receive(
        self, tensor: torch.Tensor, rank: int | None, tag: int, timeout: float
    ) -> "Transfer":
        """A small message stays in the engine until the receive is looked at. Copying it then costs
        less than keeping the tensor's memory meanwhile."""
        native, position = self.native(), tags.ANY if rank is None else self._position_of(rank)
        array, staged, address, upload = None, tensor, 0, None
        if not tensor.is_cpu:
            _checks.common_dtype([tensor])
            array = (upload := Upload(tensor)).array
            address = array.ctypes.data
        elif not address_of(tensor, torch) or tensor.nbytes > _EAGER_BYTES:
            check_writable(array := _array_of(staged := _contiguous(tensor)))
            if staged is not tensor:
                stage_for(_array_of(plain(tensor)))  # refuses one whose elements share memory
            address = array.ctypes.data
        form = _form_of(tensor.dtype, tensor.shape)
        receive = Transfer(self, native, tensor, form, position, timeout, array, is_receive=True)
        receive.staged, receive.upload = staged, upload
        return self._post(receive, tags.receive, tag, address)

    def _post(self, transfer: "Transfer", post: Any, tag: int, address: int) -> "Transfer":
        if len(self.unfinished) > self._sweep_at:  # a program need not wait for its sends
            for earlier in list(self.unfinished.values()):
                if earlier.is_posted:
                    earlier.settle()
            self._sweep_at = 2 * len(self.unfinished)
        self._sweep_at = min(self._sweep_at, 2 * len(self.unfinished))
        self.unfinished[number := transfer.number] = transfer
        if not post(transfer.native, number, transfer.position, tag, transfer.form, address):
            del self.unfinished[number]
            raise MemoryError("out of memory for one more message")
        transfer.is_posted = True
        return transfer

    def start_clocks(self) -> None:
        for transfer in list(self.unfinished.values()):
            transfer.start_clock()

    def finish(self, deadline: float, seconds: float) -> None:
        """Waits for the sends, and gives up the receives for which nothing has come by then.
        Failures go to the ledger."""
        if not (native := self._native):
            return
        for transfer in sorted(self.unfinished.values(), key=lambda each: each.is_receive):
            if transfer.is_receive:
                tags.cancel(native, transfer.number, True)
            transfer.settle(sleeps=True)
        while tags.wait(native, tags.ALL_THAT_HAVE_LEFT, True) and time.monotonic() < deadline:
            pass
        losses = {at: tags.loss(native, at) for at in set(range(len(self.ranks))) - self.blamed}
        errors = [self.failure(position, status) for position, status in losses.items() if status]
        if tags.wait(native, tags.ALL_THAT_HAVE_LEFT, False):
            errors.append(TimeoutError(timed_out(seconds, "the other ranks to take what was sent")))
        for error in errors:
            self.team.ledger.enter(error)
            self.team.ledger.note_failure(error, error)

    def close(self) -> None:
        """Afterwards no tensor is touched."""
        self._is_closed, native, self._native = True, self._native, None
        for transfer in list(self.unfinished.values()):
            tags.cancel(native, transfer.number, False)
            transfer.settle(is_seen=True)


def _contiguous(tensor: torch.Tensor) -> torch.Tensor:
    _checks.common_dtype([tensor])
    staged = plain(tensor)
    return staged if staged.is_contiguous() else staged.detach().contiguous()


def _downloaded(tensor: torch.Tensor) -> Any:
    _checks.common_dtype([tensor])
    staged, source = host_tensor(tensor.shape, tensor.dtype), plain(tensor).detach()
    Copier([source]).run([(staged, source)])
    return staged


def _array_of(tensor: torch.Tensor) -> Any:
    """It keeps the memory in its place."""
    return elements_of(resizable_afterwards(tensor, torch)).array


class Transfer(dist.Work):
    """A send or a receive. As on gloo, its time runs only once somebody looks at it, and a `wait`
    that times out gives it up."""

    # What a receive stores into.
    staged: torch.Tensor | None = None
    upload: Upload | None = None
    is_posted = False
    _deadline, _error = math.inf, None

    def __init__(
        self,
        messages: Messages,
        native: Handle,
        tensor: torch.Tensor,
        form: Handle,
        position: int,
        seconds: float,
        array: Any,
        *,
        is_receive: bool,
    ) -> None:
        super().__init__()
        self.native, self.form, self.position, self.is_receive = native, form, position, is_receive
        self._messages, self._tensor, self._seconds, self._array = messages, tensor, seconds, array
        self.number, self._lock = next(messages.numbers), threading.RLock()

    def start_clock(self, seconds: float | None = None) -> None:
        """`seconds` take the place of the group's."""
        if seconds or self._deadline == math.inf:
            self._seconds = seconds or self._seconds
            self._deadline = time.monotonic() + self._seconds

    def settle(self, *, sleeps: bool = False, is_seen: bool = False) -> bool:
        """Returns whether it has ended."""
        while native := self.native:
            if (status := tags.wait(native, self.number, sleeps)) != _PENDING:
                with self._lock:
                    if self.native:
                        self._end(status)
            elif time.monotonic() > self._deadline:
                tags.cancel(native, self.number, False)
            elif not sleeps:
                return False
        if is_seen and self._error:
            self._messages.team.note_seen(self)
        return True

    def _end(self, status: int) -> None:
        address, error = 0, None
        if status or self.position < 0:
            self.position = tags.report(self.native, self.number, NULL)
        if status:
            error = self._explain(status)
        elif self.upload:
            tags.report(self.native, self.number, sent := tags.form_of())
            self.upload.copier.run(self.upload.pairs(sent.nbytes))
        elif self._array is None:
            has_its_size = self._tensor.nbytes == self.form.nbytes
            address = address_of(self._tensor, torch) if has_its_size else 0
            if not address:
                error = RuntimeError("the tensor was changed while a receive used it")
        if not tags.end(self.native, self.number, address):
            error = self._messages.team.blame(self.position, Status.FAULT)
        if error:
            self._error = translated(error)
            # A receive that got nothing has lost nothing, or else its sender knows.
            if not self.is_receive or status == tags.DOES_NOT_FIT:
                self._messages.team.ledger.enter(self)
                self._messages.team.ledger.note_failure(self, error)
        elif self.staged is not None and self.staged is not self._tensor:
            store(self._tensor, self.staged)
        self.native = self._array = self.staged = self.upload = None
        self._messages.unfinished.pop(self.number, None)

    def _explain(self, status: int) -> Exception:
        messages = self._messages
        other = "a rank"
        if self.position >= 0:
            other = f"rank {messages.team.members[messages.ranks[self.position]]}"
        if status == tags.DOES_NOT_FIT:
            tags.report(self.native, self.number, sent := tags.form_of())
            return MismatchError(
                f"{other} sent {sent.nbytes} bytes, and the tensor here has {self.form.nbytes}; "
                f"they are {printable(tags.describe(sent))} and {list(self._tensor.shape)} x "
                f"{dtype_of(self._tensor)}, so give both the same dtype and shape"
            )
        if status != Status.CANCELLED:
            return messages.failure(self.position, status)
        if time.monotonic() > self._deadline:
            awaited = f"{other} to {'send' if self.is_receive else 'receive'}"
            return TimeoutError(timed_out(self._seconds, awaited))
        return ConnectionClosedError("this was given up, by Ctrl-C or the end of its group")

    # ---- What torch asks ----

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.start_clock(seconds_of(timeout) if timeout else None)
        try:
            self.settle(sleeps=True, is_seen=True)
        except BaseException:  # after Ctrl-C, the next receive is to get the message
            if self.is_receive and (native := self.native):
                tags.cancel(native, self.number, True)
                self.settle()
            raise
        if self._error:
            raise self._error.with_traceback(None)
        return True

    def is_completed(self) -> bool:
        self.start_clock()
        return self.settle()

    def exception(self) -> BaseException | None:
        return self._error if self.is_completed() and self.settle(is_seen=True) else None

    def is_success(self) -> bool:
        return self.is_completed() and not self.exception()

    def result(self) -> Sequence[torch.Tensor]:
        if self.settle():
            self.wait()
        return [self._tensor]

    def _source_rank(self) -> int:
        self.wait()
        return self._messages.ranks[self.position]

    source_rank = _source_rank

    def get_future(self) -> torch.futures.Future[Sequence[torch.Tensor]]:
        self.start_clock()
        ended = future_for([self._tensor])

        def watch() -> None:
            self.settle(sleeps=True, is_seen=True)
            ended.set_result(None)

        def outcome(_: object) -> Sequence[torch.Tensor]:
            if self._error:
                raise self._error
            return [self._tensor]

        future = ended.then(outcome)
        threading.Thread(target=watch, name="aiotbrdma message", daemon=True).start()
        return future
