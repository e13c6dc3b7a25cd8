"""Making process groups: those that ask for us, and with `--replace-gloo` those of gloo."""

import contextlib
import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from aiotbrdma import _settings
from aiotbrdma.torch._base_group import NAME
from aiotbrdma.torch._errors import translating
from aiotbrdma.torch._mixed import MixedGroup
from aiotbrdma.torch._process_group import ProcessGroup
from aiotbrdma.torch._world import World


@translating
def create(options: Any, backend_options: object) -> ProcessGroup:
    """A subgroup shares the default group's connections, if that is ours."""
    _settings.check_names()
    ranks, timeout = list(options.global_ranks_in_group), options.timeout.total_seconds()
    if ranks and isinstance(default := dist.group.WORLD, ProcessGroup):
        world, group = default.world, default.world.group.subgroup(ranks)
        assert group
    else:
        world = World(options.store, options.group_rank, options.group_size, timeout)
        group = world.group
    kind = MixedGroup if backend_options is MixedGroup else ProcessGroup
    return kind(world, group, options.store, timeout)


def make_group(original: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """In the place of torch's `_new_process_group_helper`, which is `original`."""
    given = inspect.signature(original).bind(*arguments, **options).arguments
    config = c10d.BackendConfig(given["backend"])
    backends = config.get_device_backend_map()
    names = {NAME, "gloo"} if _settings.replaces_gloo() else {NAME}
    if not (own_types := [kind for kind, name in backends.items() if name in names]):
        return original(*arguments, **options)
    ours = given | {"backend": dist.Backend(NAME), "backend_options": None, "device_id": None}
    others = {kind: name for kind, name in backends.items() if name not in names}
    if others:
        theirs = _make_hidden_group(original, given, others)
        if not isinstance(theirs, dist.ProcessGroup):  # this rank is no member
            return theirs, None
        ours["backend_options"] = MixedGroup
    group, store = original(**ours)
    if isinstance(group, ProcessGroup):
        if others and isinstance(group, MixedGroup):
            group.pass_on(theirs, own_types)
        if given.get("device_id"):
            group.bound_device_id = given["device_id"]
        # Programs check the name that they asked for.
        group.backend_name = backends[own_types[0]]
        c10d._world.pg_map[group] = (given["backend"], store)
        c10d._world.pg_backend_config[group] = str(config)
        if mark := _settings.replacement_mark():
            with contextlib.suppress(OSError):  # it may be another user's
                mark.touch()
    return group, store


def _make_hidden_group(original: Any, given: dict[str, Any], backends: dict[str, Any]) -> Any:
    """One that is in none of torch's tables, since the program must find only the mixed group."""
    name, device = f"{given['group_name']}-others", given.get("device_id")
    changes = {
        "backend": dist.Backend(",".join(map(":".join, backends.items()))),
        "group_name": name,
        "pg_tag": name,
        "device_id": device if device and device.type in backends else None,
    }
    group, _ = original(**given | changes)
    if isinstance(group, dist.ProcessGroup):
        world = c10d._world
        del world.pg_map[group], world.pg_names[group], world.pg_backend_config[group]
        del world.tags_to_pg[world.pg_to_tag.pop(group)]
        torch._C._distributed_c10d._unregister_process_group(group.group_name)
    return group


def split(
    parent: ProcessGroup,
    split_ranks: list[list[int]] | None = None,
    timeout: Any = None,
    pg_options: Any = None,
    group_desc: str | None = None,
    backend: str | None = None,
) -> dist.ProcessGroup | None:
    """As `torch.distributed.split_group`, which takes only its own backends."""
    listed = [rank for ranks in split_ranks or () for rank in ranks]
    distinct = set(listed) & set(range(parent.size()))
    if not (split_ranks and all(split_ranks)) or len(distinct) != len(listed):
        raise ValueError(
            f"split_ranks needs lists of distinct ranks below {parent.size()}, none empty; "
            f"not {split_ranks}"
        )
    # Where all ranks call, each makes every group, as NCCL needs for a split of its own.
    is_local, own = parent is not dist.group.WORLD, None
    for ranks in split_ranks:
        if parent.rank() in ranks or not is_local:
            group = dist.new_group(
                [dist.get_global_rank(parent, rank) for rank in ranks],
                timeout,
                backend or dist.get_backend(parent),
                pg_options,
                use_local_synchronization=is_local,
                group_desc=group_desc,
            )
            own = group if parent.rank() in ranks else own
    return own
