"""Putting what is whole onto the disk, and then into its place. It blocks."""

import contextlib
import ctypes
import errno
import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from aiotbrdma.files import _attributes
from aiotbrdma.files._plan import File, Plan
from aiotbrdma.files._staging import blamed, is_real_directory

# A file system commits the syncs that wait together. Beyond so many, one for all of it is cheaper.
_SYNCS_AT_ONCE, _MOST_SYNCS = 16, 256


def publish(plan: Plan, files: Sequence[File]) -> int:
    """A new directory goes whole, by one rename. Returns how many files have failed."""
    folders = [folder for folder in plan.folders.values() if not folder.exists]
    homes = {staging.home for staging in plan.stagings}
    paths = [file.staged for file in files if not file.entry.link] + [f.staged for f in folders]
    _sync_all(paths, homes, plan.target)
    moved, failures = set[str](), 0
    for folder in folders:
        if not folder.parent or folder.parent.exists:
            try:
                _merge(folder.staged, folder.target)
            except OSError as error:
                raise blamed(error, folder.target) from None
            moved.add(os.path.dirname(folder.target))
    for file in files:
        if not file.folder or file.folder.exists:
            try:
                _replace(file)
                moved.add(os.path.dirname(file.target))
            except OSError as error:
                plan.note(error, file.target)
                failures += 1
    _sync_all(list(moved), homes, plan.target)
    return failures


def publish_one(file: File) -> None:
    _sync_path(file.staged)
    _replace(file)
    _sync_path(os.path.dirname(file.target))


def _merge(staged: str, target: str) -> None:
    """The directory may have come meanwhile, by another copy or under another spelling."""
    if is_real_directory(staged) and is_real_directory(target):
        for name in os.listdir(staged):
            _merge(f"{staged}/{name}", f"{target}/{name}")
    elif os.path.lexists(staged):
        os.replace(staged, target)


def _replace(file: File) -> None:
    try:
        if not file.is_written_in_place:
            return os.replace(file.staged, file.target)
    except OSError as error:
        # A file that is mounted there, as in a container, can only be written to.
        if error.errno != errno.EBUSY or file.entry.link:
            raise
    shutil.copyfile(file.staged, file.target)
    _attributes.set_time(file.target, file.entry.mtime_ns)
    _sync_path(file.target)
    return os.unlink(file.staged)


def _sync_all(paths: Sequence[str], homes: set[str], shown: str) -> None:
    try:
        if len(paths) > _MOST_SYNCS:
            for home in homes:
                _sync_file_system(home)
        elif paths:
            with ThreadPoolExecutor(_SYNCS_AT_ONCE) as threads:
                list(threads.map(_sync_path, paths))
    except OSError as error:
        raise blamed(error, shown) from None


def _sync_path(path: str) -> None:
    try:
        fd = os.open(path, os.O_RDONLY)
    except PermissionError:
        return _sync_file_system(os.path.dirname(path))
    try:
        return sync(fd)
    finally:
        os.close(fd)


def _sync_file_system(directory: str) -> None:
    with contextlib.suppress(PermissionError):  # one that can be written and not read
        fd = os.open(directory, os.O_RDONLY)
        try:
            if ctypes.CDLL(None, use_errno=True).syncfs(fd):
                raise OSError(number := ctypes.get_errno(), os.strerror(number))
        finally:
            os.close(fd)


def sync(fd: int) -> None:
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS):  # it has nothing that could be synced
            raise
