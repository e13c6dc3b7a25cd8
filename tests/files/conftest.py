import asyncio
import contextlib
import os
import subprocess

import pytest

import aiotbrdma as rdma
from aiotbrdma import files

from support import shm_url
from support.native import need


@pytest.fixture
def served(tmp_path):
    (tmp_path / "served").mkdir()
    (tmp_path / "private").write_text("private")
    return tmp_path / "served"


@pytest.fixture
async def connect(served):
    async with rdma.Endpoint(name="server") as server, rdma.Endpoint() as client:
        tasks, urls = [], {}

        async def connect(writable=True, follow_links=False):
            if (writable, follow_links) not in urls:
                listener = await server.listen(shm_url())
                serving = files.serve(
                    listener, served, writable=writable, follow_links=follow_links
                )
                tasks.append(asyncio.create_task(serving))
                urls[writable, follow_links] = listener.urls
            return await client.connect(*urls[writable, follow_links])

        yield connect
    await asyncio.gather(*tasks)


@pytest.fixture
def mount():
    if os.geteuid():
        pytest.skip("mounting needs root")
    with contextlib.ExitStack() as stack:

        def mount(place, *command):
            place.mkdir(exist_ok=True)
            subprocess.run([*command, place], check=True, capture_output=True)
            stack.callback(subprocess.run, ["umount", "--lazy", place], check=True)
            return place

        mount.stack = stack
        yield mount


@pytest.fixture
def small_disk(mount):
    return lambda place, megabytes: mount(
        place, "mount", "-t", "tmpfs", f"-osize={megabytes}m", "none"
    )


@pytest.fixture
def exfat(mount, tmp_path):
    """A real one. It ignores case, has no modes or links, and hides open files when deleted."""
    need("mkfs.exfat")
    need("mount.exfat-fuse")
    with open(image := tmp_path / "image", "wb") as file:
        file.truncate(128 << 20)
    subprocess.run(["mkfs.exfat", image], check=True, capture_output=True)
    loop = subprocess.check_output(["losetup", "--find", "--show", image], text=True).strip()
    mount.stack.callback(subprocess.run, ["losetup", "--detach", loop], check=True)
    return mount(tmp_path / "usb", "mount.exfat-fuse", loop)
