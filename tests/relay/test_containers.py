"""Programs in what a rootless container is made of, on their host's network."""

import asyncio
import json
import subprocess
import sys

import pytest

from support.native import need
from support.relays import hosts_in_line

pytestmark = [pytest.mark.slow, pytest.mark.one_loop]

TOOL = sys.executable, "-P", "-m", "aiotbrdma"
CONTAINED = "unshare", "--map-user=1000", "--map-group=1000", "--ipc", "--uts", "--pid", "--fork"
CONTAINED += "--kill-child", "--mount-proc"
# A user whom the container does not know. The second right lets it read this checkout.
_RIGHTS = "+net_admin,+dac_override"
AS_ANOTHER = "setpriv", "--reuid=1234", f"--inh-caps={_RIGHTS}", f"--ambient-caps={_RIGHTS}"
IMPOSTOR = """
import socket, sys
(sock := socket.socket(socket.AF_UNIX)).bind("\\0aiotbrdma-relay"), sock.listen()
print(flush=True), sys.stdin.read()
"""


async def test_a_container_trusts_its_hosts_relay_and_nobody_in_its_place():
    need("unshare", "setpriv", "ibv_rc_pingpong")
    with hosts_in_line(2) as line:
        relay = line.start(0, *AS_ANOTHER, *TOOL, "relay", "--name", "box0")
        assert "is ready" in await asyncio.to_thread(relay.stdout.readline)
        line.relays[0] = relay
        await line.start_relays(1)
        await line.until_routed()
        known = json.loads(await line.output(0, *CONTAINED, *TOOL, "hosts", "--json"))
        assert sorted(host["name"] for host in known) == ["box0", "box1"]

        ping = *CONTAINED, *TOOL, "run", "--", "ibv_rc_pingpong", "-g", "2", "-c", "-n", "100"
        server = line.start(1, *ping)
        async with asyncio.timeout(60):
            while "Couldn't connect" in (said := await line.output(0, *ping, line.addresses[1])):
                pass
        assert "100 iters in" in said
        assert await server.exit_status() == 0

        relay.kill()
        await relay.exit_status()
        as_a_third = "setpriv", "--reuid=1235", *AS_ANOTHER[2:], sys.executable
        impostor = line.start(0, *as_a_third, "-c", IMPOSTOR, stdin=subprocess.PIPE)
        await asyncio.to_thread(impostor.stdout.readline)
        assert "the relay is that of user" in await line.output(0, *CONTAINED, *TOOL, "hosts")
