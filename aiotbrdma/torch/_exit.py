"""Destroying the process groups that a program leaves behind. A failure makes it exit with 1."""

import atexit
import multiprocessing.util
import os

import torch.distributed as dist

from aiotbrdma._engine import unseen

_groups: dict[dist.ProcessGroup, None] = {}

os.register_at_fork(after_in_child=_groups.clear)


def remember(group: dist.ProcessGroup) -> None:
    if not _groups and multiprocessing.parent_process():
        # One that was forked runs no atexit handlers.
        multiprocessing.util.Finalize(None, _destroy_groups, exitpriority=-100)
    _groups[group] = None


def forget(group: dist.ProcessGroup) -> None:
    _groups.pop(group, None)


@atexit.register
def _destroy_groups() -> None:
    """Subgroups first."""
    is_failing = unseen.ends_by_exception()
    for group in reversed(list(_groups)):
        try:
            group.abort() if is_failing else group.shutdown()
        except Exception as error:
            unseen.fail_at_exit(error)
