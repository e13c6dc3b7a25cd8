"""Importing this registers the `torch.distributed` backend "aiotbrdma"."""

import torch.distributed as dist

from aiotbrdma.torch._process_group import NAME, create

__all__ = ["register"]


def register() -> None:
    """For torch's entry point. Importing this module has done it already."""
    if NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu", "cuda"])


register()
