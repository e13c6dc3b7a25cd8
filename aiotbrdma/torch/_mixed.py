"""A group such as "cpu:aiotbrdma,cuda:nccl". torch cannot put a backend that is written in Python
beside others, so ours is the group, and passes the other devices' calls on to one of torch's."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from aiotbrdma.torch._process_group import ProcessGroup

_WITH_TENSORS = """
allreduce allreduce_coalesced reduce broadcast gather scatter send recv recv_anysource
allgather allgather_coalesced _allgather_base allgather_into_tensor_coalesced
all_gather_single all_gather_single_coalesced
reduce_scatter _reduce_scatter_base reduce_scatter_tensor_coalesced
reduce_scatter_single reduce_scatter_single_coalesced
alltoall alltoall_base all_to_all_single
"""


def _device_of(argument: object) -> torch.device | None:
    if isinstance(argument, list | tuple):
        return next(filter(None, map(_device_of, argument)), None)
    return argument.device if isinstance(argument, torch.Tensor) else None


class MixedGroup(ProcessGroup):
    def pass_on(self, others: dist.ProcessGroup, own_types: list[str]) -> None:
        self._others = others
        self._other_types = {device.type for device in others._device_types} - set(own_types)
        self._device_types = list(map(torch.device, [*own_types, *sorted(self._other_types)]))

    def passes_on(self, device: torch.device | None) -> bool:
        return device is not None and device.type in self._other_types

    def _get_backend(self, device: torch.device) -> Any:
        return self._others._get_backend(device) if self.passes_on(device) else self

    def barrier(self, opts: Any = None) -> Any:
        is_theirs = self.passes_on(getattr(opts, "device", None))
        return self._others.barrier(opts) if is_theirs else super().barrier(opts)

    def _start_coalescing(self, device: torch.device) -> None:
        self._others._start_coalescing(device)

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        return self._others._end_coalescing(device)

    def shutdown(self) -> None:
        try:
            super().shutdown()
        finally:
            self._others.shutdown()

    def abort(self) -> None:
        super().abort()
        self._others.abort()


def _routed(name: str) -> Callable[..., Any]:
    own = getattr(ProcessGroup, name)

    def call(self: MixedGroup, *arguments: Any, **options: Any) -> Any:
        if self.passes_on(_device_of((*arguments, *options.values()))):
            return getattr(self._others, name)(*arguments, **options)
        return own(self, *arguments, **options)

    return call


for _name in _WITH_TENSORS.split():
    setattr(MixedGroup, _name, _routed(_name))
