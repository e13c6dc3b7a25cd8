"""Two C programs play ping-pong through mailboxes, while Python is blocked and a rail is cut.

    python examples/mailbox_ping_pong.py [ROUNDS]

It needs a C compiler. Both players and both engines poll, so it wants four cores.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiotbrdma as rdma
from aiotbrdma import verbs
from aiotbrdma.testing import connected_pair
from aiotbrdma.verbs import direct


def build(directory: str) -> Path:
    player, source = Path(directory, "player"), Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-O2", "-I", direct.get_include(), "-o", player, source], check=True)
    return player


async def main(player: Path, rounds: int) -> None:
    async with connected_pair(rails=2) as pair:
        ping, pong = (direct.Mailbox(verbs.Context(end)) for end in (pair.client, pair.server))
        ping.connect(pong.address)
        pong.connect(ping.address)
        await ping.wait_open()
        await pong.wait_open()

        # Nothing below awaits, so the event loop stands still.
        began = time.perf_counter()
        players = [
            subprocess.Popen([player, mailbox.path, side, str(rounds)])
            for mailbox, side in ((ping, "ping"), (pong, "pong"))
        ]
        try:
            while ping.sent < rounds // 2 and players[0].poll() is None:
                time.sleep(0.002)
            loads = [rail.bytes_sent for rail in pair.to_server.rails]
            pair.cables[loads.index(max(loads))].cut()
            print(f"cut the busier rail after {ping.sent} rounds")
            if any(process.wait() for process in players):
                raise SystemExit("a player has failed")
        finally:
            for process in players:
                process.kill()
        each = (time.perf_counter() - began) / rounds
        print(f"{ping.sent} rounds, every ball verified: {each * 1e6:.0f} µs each, through relays")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rdma.run(main(build(scratch), int(sys.argv[1]) if sys.argv[1:] else 500))
