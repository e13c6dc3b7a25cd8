"""`aiotbrdma status`."""

import json
import signal

import pytest

from support import MIB
from support.relays import ask, client, hosts_in_line, server
from support.verbs_programs import library, under_run  # noqa: F401

pytestmark = pytest.mark.one_loop


def endpoints(hosts):
    report = json.loads(hosts.command(0, "status", "--json").stdout.read())
    return {endpoint["pid"]: endpoint for endpoint in report["endpoints"]}


@pytest.mark.slow
async def test_it_shows_each_process_with_its_peers_and_rails():
    with hosts_in_line(1) as hosts:
        assert "none of your processes" in hosts.command(0, "status").stdout.read()
        listener = hosts.spawn(0, server)
        assert await listener.hear() == "listening"
        dialler = hosts.spawn(0, client, "tcp://127.0.0.1:7471", 60)
        assert await dialler.hear() == "connected"
        await ask(dialler, "write")
        ((rail,),) = (peer["rails"] for peer in endpoints(hosts)[dialler.pid]["peers"])
        assert (rail["url"], rail["state"]) == ("tcp://127.0.0.1:7471", "up")
        assert rail["bytes_sent"] >= 8 * MIB

        listener.send_signal(signal.SIGSTOP)
        shown = hosts.command(0, "status").stdout.read()
        assert all(words in shown for words in ("does not answer", "tcp://127.0.0.1:7471", "8 MiB"))
        listener.kill()
        watching = hosts.command(0, "status", "--watch", "--json")
        assert [len(json.loads(watching.stdout.readline())["endpoints"]) for _ in range(2)] == [
            1,
            1,
        ]
        watching.send_signal(signal.SIGINT)
        assert await watching.exit_status() == 0


def test_it_shows_a_program_under_run():
    with hosts_in_line(1) as hosts:
        program = hosts.start(0, *under_run("rping", "-s"))
        for _ in range(30):
            if found := endpoints(hosts):
                break
        assert found[program.pid]["command"] == "rping -s"
