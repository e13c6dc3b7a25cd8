"""Making process groups: those that ask for us, and with `--replace-gloo` those of gloo."""

import contextlib
import inspect
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from aiotbrdma import _settings
from aiotbrdma.torch._errors import translating
from aiotbrdma.torch._plugin import NAME
from aiotbrdma.torch._process_group import ProcessGroup
from aiotbrdma.torch._world import World


@translating
def create(options: Any) -> ProcessGroup:
    """A subgroup shares the default group's connections, if that is ours."""
    ranks, timeout = list(options.global_ranks_in_group), options.timeout.total_seconds()
    if ranks and isinstance(default := dist.group.WORLD, ProcessGroup):
        world, group = default.world, default.world.group.subgroup(ranks)
        assert group
    else:
        world = World(options.store, options.group_rank, options.group_size, timeout)
        group, ranks = world.group, list(range(options.group_size))
    return ProcessGroup(world, group, ranks, options.store, options.group_id, timeout)


def make_group(original: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """In the place of torch's `_new_process_group_helper`, which is `original`."""
    call = inspect.signature(original).bind(*arguments, **options)
    asked = call.arguments["backend"]
    config = c10d.BackendConfig(asked)
    names = set(config.get_device_backend_map().values())
    ours = {NAME, "gloo"} if _settings.replaces_gloo() else {NAME}
    if not names & ours:
        return original(*arguments, **options)
    if others := sorted(names - ours):
        who = NAME if NAME in names else f"{NAME}, which replaces gloo,"
        raise ValueError(
            f'{who} cannot share the group "{asked}" with {" and ".join(others)}; '
            "name one backend here, and make a group for the other with new_group(backend=...)"
        )
    call.arguments["backend"] = dist.Backend(NAME)
    group, store = original(*call.args, **call.kwargs)
    if isinstance(group, ProcessGroup):
        # Programs check the name that they asked for.
        group.backend_name = NAME if NAME in names else "gloo"
        c10d._world.pg_map[group] = (asked, store)
        c10d._world.pg_backend_config[group] = str(config)
        if mark := _settings.replacement_mark():
            with contextlib.suppress(OSError):  # it may be another user's
                mark.touch()
    return group, store
