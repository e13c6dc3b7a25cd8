"""RDMA for asyncio over Thunderbolt and USB4 cables."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.3.0.dev0"

if TYPE_CHECKING:
    from aiotbrdma._public import *  # noqa: F403
else:
    # numpy and asyncio load only when they are needed, so that commands start quickly.
    def __getattr__(name: str) -> object:
        if name in ("__all__", "batch", "run") or name[0].isupper():
            public = importlib.import_module("aiotbrdma._public")
            globals().update({each: getattr(public, each) for each in ("__all__", *public.__all__)})
        if name not in globals():
            raise AttributeError(f"module 'aiotbrdma' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
