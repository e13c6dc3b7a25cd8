"""What a remote shell starts for one copy. It serves its user's files, under a secret that comes by
its input, and ends when that input does."""

import asyncio
import contextlib
import json
import logging
import os
import sys

import aiotbrdma as rdma
from aiotbrdma._errors import explain
from aiotbrdma._rails.url import is_loopback
from aiotbrdma._tasks import in_daemon_thread
from aiotbrdma.files import _hub
from aiotbrdma.files._paths import Scope
from aiotbrdma.files._server import Server
from aiotbrdma.files._sharing import addresses_of


async def _serve(job: dict[str, object]) -> None:
    if job["needs_cache"]:
        _hub.cache().mkdir(parents=True, exist_ok=True)
    server = Server(Scope(None, bool(job["follows_links"]), is_remote=True), writable=True)
    async with rdma.Endpoint(name=str(job["name"]), secret=str(job["secret"])) as endpoint:
        listener = await endpoint.listen(port=0)
        serving = asyncio.create_task(listener.serve(server.attend))
        addresses = addresses_of(listener)
        # The address that ssh has come to is known to lead here.
        by_ssh = "".join(os.environ.get("SSH_CONNECTION", "").split()[2:3])
        if "." in by_ssh and not is_loopback(by_ssh):
            addresses = [f"{by_ssh}:{addresses[0].rpartition(':')[2]}"]
        print(json.dumps({"addresses": addresses, "cache": str(_hub.cache())}), flush=True)
        await in_daemon_thread(lambda: os.read(0, 1))
        serving.cancel()
        await asyncio.wait([serving])
        for connection in endpoint.connections:
            connection.abort()


def main() -> None:
    logging.basicConfig(level=logging.ERROR)  # the other end tells of rails and failures
    with contextlib.suppress(KeyboardInterrupt):
        if job := json.loads(sys.stdin.readline() or "{}"):
            os.environ |= job["variables"]
            try:
                rdma.run(_serve(job))
            except (OSError, ValueError) as error:
                print(json.dumps({"error": explain(error)}), flush=True)


if __name__ == "__main__":
    main()
