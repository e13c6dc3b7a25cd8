"""Modes, owners and times of what arrives, as GNU cp leaves them. Times are kept as by rsync.

Many drives and shares refuse all of these, and a copy to them is whole all the same.
"""

import contextlib
import os
import re
import stat
from pathlib import Path

_ACCESS_LIST, _DEFAULT_LIST = "system.posix_acl_access", "system.posix_acl_default"


def umask() -> int:
    """`os.umask` would change it for a moment, for all threads."""
    return int(re.findall(r"^Umask:\s*(\d+)", Path("/proc/self/status").read_text(), re.M)[0], 8)


def set_time(file: int | str, mtime_ns: int) -> None:
    with contextlib.suppress(OSError):
        os.utime(file, ns=(mtime_ns, mtime_ns))


def set_mode(file: int | str, mode: int) -> None:
    with contextlib.suppress(OSError):
        os.chmod(file, mode & 0o777)


def inheritance_of(directory: str) -> tuple[object, ...]:
    """What new files get from it. A rename from a directory with the same keeps them right."""
    status, default_list = os.stat(directory), b""
    with contextlib.suppress(OSError):
        default_list = os.getxattr(directory, _DEFAULT_LIST)
    return status.st_dev, status.st_mode & stat.S_ISGID and status.st_gid + 1, default_list


def take_place_of(fd: int, old: str, status: os.stat_result) -> bool:
    """Gives the file the old one's owner, mode and access list. False if it may not have them."""
    try:
        if ((new := os.fstat(fd)).st_uid, new.st_gid) != (status.st_uid, status.st_gid):
            os.fchown(fd, status.st_uid, status.st_gid)
    except OSError:
        return False
    with contextlib.suppress(OSError):
        os.removexattr(fd, _ACCESS_LIST)
    names = []
    with contextlib.suppress(OSError):
        names = os.listxattr(old)
    for name in names:
        try:
            if name != "security.capability":  # which writing drops too
                os.setxattr(fd, name, os.getxattr(old, name))
        except OSError:
            if name == _ACCESS_LIST:
                return False
    set_mode(fd, status.st_mode)
    return True
