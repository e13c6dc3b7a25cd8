"""The `torch.distributed` backend "aiotbrdma". `import torch` makes the name known by itself."""

from aiotbrdma.torch import _plugin

__all__ = ["register"]


def register() -> None:
    """For torch's entry point. Importing this module has done it already."""
    _plugin.register()


register()
