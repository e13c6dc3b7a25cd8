"""Programs catch torch's kinds of error, or ours. So each of the backend's errors is both."""

import builtins
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch.distributed as dist

import aiotbrdma as rdma
from aiotbrdma import _settings
from aiotbrdma._errors import release_frames

_Function = TypeVar("_Function", bound=Callable[..., Any])


class TimeoutError(builtins.TimeoutError, dist.DistBackendError):
    pass


class MismatchError(rdma.MismatchError, dist.DistBackendError):
    pass


class AuthenticationError(rdma.AuthenticationError, dist.DistBackendError):
    pass


class ConnectError(rdma.ConnectError, dist.DistBackendError, dist.DistNetworkError):
    pass


class ConnectionClosedError(
    rdma.ConnectionClosedError, dist.DistBackendError, dist.DistNetworkError
):
    pass


class PeerLostError(rdma.PeerLostError, dist.DistBackendError, dist.DistNetworkError):
    pass


class ArgumentError(ValueError, RuntimeError):
    """gloo raises now one and now the other."""


class ArgumentTypeError(TypeError, ArgumentError):
    pass


_KINDS: dict[type[Exception], type[Exception]] = {
    kind.__bases__[0]: kind
    for kind in (
        *(TimeoutError, MismatchError, AuthenticationError),
        *(ConnectError, ConnectionClosedError, PeerLostError),
        *(ArgumentError, ArgumentTypeError),
    )
}


def translated(error: Exception) -> Exception:
    """The result holds no tensor's memory."""
    release_frames(error)
    if not (kind := _KINDS.get(type(error))):
        return error
    text = str(error).replace("peer_timeout", f"the peer timeout ({_settings.PEER_TIMEOUT})")
    text = "\n".join([text, *getattr(error, "__notes__", [])])
    return kind(text).with_traceback(error.__traceback__)


def translating(function: _Function) -> _Function:
    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options)
        except Exception as error:
            raise translated(error) from None

    return cast(_Function, call)
