"""One call of torch's: its step, and what stands in for tensors that the engine cannot use."""

import concurrent.futures
import contextlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, TypeAlias, cast

import torch

from aiotbrdma._api.devices import Copier, Pairs, host_tensor
from aiotbrdma._api.tensors import resizable_afterwards

Tensors: TypeAlias = list[torch.Tensor]
Step = concurrent.futures.Future[Any]


def seconds_of(timeout: timedelta | float | None) -> float | None:
    """torch says 0 or -1 for none."""
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    return seconds if seconds and seconds > 0 else None


def listed(tensors: Tensors | torch.Tensor) -> Tensors:
    return [tensors] if isinstance(tensors, torch.Tensor) else tensors


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself, unless it is a lazy view."""
    tensor = _inner(tensor)
    return tensor if _is_plain(tensor) else tensor.detach().resolve_conj().resolve_neg()


def _is_plain(tensor: torch.Tensor) -> bool:
    return not (tensor.is_conj() or tensor.is_neg() or hasattr(tensor, "trigger_wait"))


def flattened(tensors: Tensors) -> torch.Tensor:
    return torch.cat([plain(tensor).detach().reshape(-1) for tensor in tensors])


def dtype_of(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


@contextlib.contextmanager
def storing_into(tensor: torch.Tensor) -> Iterator[None]:
    """On any thread, whatever mode the tensor was made in."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        yield


def store(target: torch.Tensor, source: torch.Tensor) -> None:
    with storing_into(target):
        target.data.copy_(source.detach().reshape(target.shape))


class Call:
    """Its step works on host memory. `begin` fills what stands in for inputs, and `finish` makes
    the `copies`, each a target and its source."""

    step: Step | None = None
    _copier: Copier | None = None

    def __init__(self, options: Any, timeout: float) -> None:
        self.waits = not getattr(options, "asyncOp", True)
        self.timeout = seconds_of(getattr(options, "timeout", None)) or timeout
        self.copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._downloads: list[tuple[torch.Tensor, torch.Tensor]] = []

    def input(self, tensor: torch.Tensor) -> torch.Tensor:
        if (tensor := plain(tensor)).is_cpu:
            return cast(torch.Tensor, resizable_afterwards(tensor, torch))
        self._downloads.append((staged := _stand_in_for(tensor), tensor.detach()))
        return staged

    def output(self, tensor: torch.Tensor, *, is_input_too: bool = False) -> torch.Tensor:
        is_read = is_input_too or tensor.is_cpu
        staged = self.input(tensor) if is_read else _stand_in_for(tensor)
        if not tensor.is_cpu or not _is_plain(tensor):
            self.copies.append((tensor, staged))
        return staged

    def joined(self, *lists: Tensors) -> torch.Tensor:
        """One flat output in the place of each list."""
        sizes, first = [tensor.numel() for tensor in lists[0]], lists[0][0]
        if first.is_cpu:
            flat = torch.empty(sum(sizes), dtype=first.dtype, device="cpu")
        else:
            flat = host_tensor([sum(sizes)], first.dtype)
        for tensors in lists:
            self.copies += zip(tensors, flat.split(sizes), strict=True)
        return flat

    def begin(self) -> Step | None:
        """Returns what the step must wait for."""
        on_devices = [tensor for _, tensor in self._downloads]
        on_devices += [tensor for tensor, _ in self.copies if not tensor.is_cpu]
        if on_devices:
            self._copier = Copier(on_devices)
        downloads, self._downloads = self._downloads, []
        return self._copy(downloads)

    def finish(self) -> Step | None:
        """Returns what the caller must still wait for."""
        uploads = []
        for target, source in self.copies:
            if target.is_cpu:
                store(target, source)
            elif target.is_sparse:
                uploads.append((target, source))
            else:
                uploads.append((_inner(target).data, source.detach().reshape(target.shape)))
        return self._copy(uploads)

    def stop(self) -> None:
        if self._copier:
            self._copier.stop()

    def _copy(self, pairs: Pairs) -> Step | None:
        if self._copier and pairs:
            if not self.waits:
                return self._copier.start(pairs)
            self._copier.run(pairs)
        return None


def _inner(tensor: torch.Tensor) -> torch.Tensor:
    """Of the result of a functional collective."""
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor


def _stand_in_for(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta:
        raise TypeError("a meta tensor has no data; give it memory with to_empty()")
    return cast(torch.Tensor, host_tensor(tensor.shape, tensor.dtype))
