import asyncio

import pytest

import aiotbrdma as rdma
from aiotbrdma import files

from support import shm_url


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
