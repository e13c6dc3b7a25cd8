"""What `import torch` loads of ours. It is also installed as the module `_aiotbrdma_torch`, since
importing anything of the package would load the engine. So it imports that only when it is needed.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

NAME = "aiotbrdma"
REPLACE_GLOO = "AIOTBRDMA_REPLACE_GLOO"


def autoload() -> None:
    """Whatever this raised would break `import torch`."""
    with contextlib.suppress(Exception):
        import torch.distributed as dist

        if NAME not in dist.Backend.backend_list:
            register()
            # With any plugin in that table, torch sets up "cpu:gloo" differently.
            del dist.Backend._plugins[NAME.upper()]


def register() -> None:
    import torch.distributed as dist

    if NAME.upper() not in dist.Backend._plugins:
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    _wrap("_new_process_group_helper", _make_group)
    # torch keeps these for its own backends.
    _wrap("split_group", _split_group)
    _wrap("batch_isend_irecv", _batch)
    _wrap("monitored_barrier", _monitored_barrier)
    _wrap("_set_pg_timeout", _set_timeout)


def _wrap(name: str, wrapper: Callable[..., Any]) -> None:
    import torch.distributed as dist

    original = getattr(dist.distributed_c10d, name, None)
    if not original or hasattr(original, NAME):
        return

    @functools.wraps(original)
    def call(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    setattr(call, NAME, True)
    for module in (dist, dist.distributed_c10d):
        if getattr(module, name, None) is original:
            setattr(module, name, call)


def _create(options: Any, backend_options: object) -> Any:
    from aiotbrdma.torch._creation import create

    return create(options, backend_options)


def _make_group(original: Any, *arguments: Any, **options: Any) -> Any:
    backend = arguments[3] if len(arguments) > 3 else options.get("backend")
    if NAME not in str(backend).lower() and not os.environ.get(REPLACE_GLOO):
        return original(*arguments, **options)
    from aiotbrdma.torch._creation import make_group

    return make_group(original, arguments, options)


def _ours(group: Any) -> Any:
    import torch.distributed as dist

    group = dist.group.WORLD if group is None else group
    return group if hasattr(group, NAME) else None


def _split_group(original: Any, parent_pg: Any = None, *arguments: Any, **options: Any) -> Any:
    if not (ours := _ours(parent_pg)):
        return original(parent_pg, *arguments, **options)
    from aiotbrdma.torch._creation import split

    return split(ours, *arguments, **options)


def _batch(original: Any, p2p_op_list: Any) -> Any:
    """NCCL needs the calls together, also where it is part of a mixed group."""
    first = p2p_op_list[0] if isinstance(p2p_op_list, list) and p2p_op_list else None
    group: Any = getattr(first, "group", None)
    if first and hasattr(group, "passes_on"):
        device = first.tensor.device
        if group.passes_on(device) and group._get_backend(device).supports_coalescing:
            group._start_coalescing(device)
            original(p2p_op_list)
            return [group._end_coalescing(device)]
    return original(p2p_op_list)


def _monitored_barrier(
    original: Any, group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
) -> Any:
    if ours := _ours(group):
        return ours.monitored_barrier(timeout, wait_all_ranks)
    return original(group, timeout, wait_all_ranks)


def _set_timeout(original: Any, timeout: Any, group: Any = None) -> Any:
    return ours.set_timeout(timeout) if (ours := _ours(group)) else original(timeout, group)
