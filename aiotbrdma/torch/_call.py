"""One call of torch's: its steps, and what stands in for tensors that the engine cannot use."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import torch

from aiotbrdma.torch._work import StartClock, Step, Work, seconds_of

Tensors: TypeAlias = list[torch.Tensor]


def listed(tensors: Tensors | torch.Tensor) -> Tensors:
    return [tensors] if isinstance(tensors, torch.Tensor) else tensors


def readable(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself, if it is plain host memory."""
    if hasattr(tensor, "trigger_wait"):  # the result of a functional collective
        tensor = tensor.trigger_wait()
    is_plain = tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg()
    return tensor if is_plain else tensor.detach().cpu().resolve_conj().resolve_neg()


def flattened(tensors: Tensors) -> torch.Tensor:
    return torch.cat([readable(tensor).detach().reshape(-1) for tensor in tensors])


def common_dtype(tensors: Iterable[torch.Tensor]) -> str:
    names = sorted({str(tensor.dtype).removeprefix("torch.") for tensor in tensors})
    if len(names) != 1:
        raise TypeError(f"the tensors hold {' and '.join(names)}; convert them to one dtype")
    return names[0]


@contextlib.contextmanager
def storing_into(tensor: torch.Tensor) -> Iterator[None]:
    """On any thread, whatever mode the tensor was made in."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        yield


def store(target: torch.Tensor, source: torch.Tensor) -> None:
    with storing_into(target):
        target.data.copy_(source.detach().reshape(target.shape))


class Call:
    def __init__(self, options: Any, timeout: float) -> None:
        self.waits = not getattr(options, "asyncOp", True)
        self.timeout = seconds_of(getattr(options, "timeout", None)) or timeout
        self.steps: list[Step] = []
        self.copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def writable(self, tensor: torch.Tensor) -> torch.Tensor:
        """As `readable`, for a step that stores into it."""
        if (staged := readable(tensor)) is not tensor:
            self.copies.append((tensor, staged))
        return staged

    def joined(self, tensors: Tensors) -> torch.Tensor:
        """One flat tensor in their place, for a step that stores into it."""
        sizes = [tensor.numel() for tensor in tensors]
        flat = torch.empty(sum(sizes), dtype=tensors[0].dtype, device="cpu")
        self.copies += zip(tensors, flat.split(sizes), strict=True)
        return flat

    def work(self, outputs: Tensors, start_clock: StartClock | None = None) -> Work:
        return Work(self.steps, outputs, self._copy, start_clock)

    def _copy(self) -> None:
        for target, source in self.copies:
            store(target, source)
