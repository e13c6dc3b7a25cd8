"""`aiotbrdma pair`, between hosts that have nothing but link-local addresses."""

import asyncio
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from aiotbrdma._pairing import exchange
from aiotbrdma._rails import sockets

from support.processes import run_command
from support.relays import hosts_in_line, without_secrets

pytestmark = pytest.mark.one_loop


def secret_of(hosts, at):
    return Path(hosts.environments[at]["XDG_CONFIG_HOME"], "aiotbrdma", "secret")


async def offer(hosts, at):
    process = hosts.command(at, "pair", stderr=subprocess.STDOUT)
    return process, (await asyncio.to_thread(process.stdout.readline)).split()[-1]


def join(hosts, at, *words):
    result = run_command("pair", *words, stdin=subprocess.DEVNULL, **hosts.where(at))
    return result.returncode, result.stdout + result.stderr


def pairing_processes(code):
    return [p for p in psutil.process_iter(["cmdline"]) if code in (p.info["cmdline"] or ())]


@pytest.mark.slow
async def test_the_secret_goes_along_a_line_and_running_relays_take_it_up():
    with hosts_in_line(4, bare=True) as hosts:
        without_secrets(hosts)
        await hosts.start_relays()
        own = secret_of(hosts, 1).read_bytes()
        first, code = await offer(hosts, 0)
        for at, typed in ((1, [code]), (2, [code]), (3, code.split("-"))):
            assert join(hosts, at, *typed)[0] == 0
            assert "now has the secret" in await asyncio.to_thread(first.stdout.readline)
        assert len({secret_of(hosts, at).read_bytes() for at in range(4)}) == 1
        assert secret_of(hosts, 3).stat().st_mode & 0o777 == 0o600
        assert [kept.read_bytes() for kept in secret_of(hosts, 1).parent.glob("secret-*")] == [own]
        await hosts.until_routed()

        assert len(pairing_processes(code)) == 2
        first.send_signal(2)
        assert await first.exit_status() == 0
        async with asyncio.timeout(10):
            while pairing_processes(code):
                await asyncio.sleep(0.05)


@pytest.mark.slow
async def test_three_wrong_codes_end_it():
    with hosts_in_line(2, bare=True) as hosts:
        without_secrets(hosts)
        first, code = await offer(hosts, 0)
        for step in (1, 2, 3):
            status, said = join(hosts, 1, code[:-1] + str((int(code[-1]) + step) % 10))
            assert (status, "the code is wrong" in said) == (1, True), said
        assert await first.exit_status() == 1
        assert "3 wrong codes" in first.stdout.read()
        assert not secret_of(hosts, 1).exists()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["copied", "offered", "used by relays"])
async def test_a_secret_that_others_may_share_is_kept_until_the_user_gives_it_up(how):
    with hosts_in_line(3, bare=True) as hosts:
        without_secrets(hosts)
        maker, taker = (2, 1) if how == "copied" else (1, 2)
        if how == "offered":
            earlier, code = await offer(hosts, 1)
            assert join(hosts, 2, code)[0] == 0
            earlier.kill()
        else:
            run_command("secret", **hosts.where(maker))
            folders = secret_of(hosts, maker).parent, secret_of(hosts, taker).parent
            subprocess.run(["cp", "-a", *folders], check=True)
        if how == "used by relays":
            await hosts.start_relays(1, 2)
            await hosts.until_routed()
        shared, (first, code) = secret_of(hosts, 1).read_bytes(), await offer(hosts, 0)
        status, said = join(hosts, 1, code)
        assert (status, "--replace" in said, secret_of(hosts, 1).read_bytes()) == (1, True, shared)
        assert "has kept its own" in await asyncio.to_thread(first.stdout.readline)
        for words in ([code, "--replace"], [code]):
            assert join(hosts, 1, *words)[0] == 0
            assert secret_of(hosts, 1).read_bytes() == secret_of(hosts, 0).read_bytes()


@pytest.mark.parametrize("typed", ["1234-5678", "12345678", " 1234 5678\n", "1234\u20135678."])
def test_a_code_is_read_as_people_type_it(typed):
    assert exchange.read_code(typed) == "1234-5678"


@pytest.mark.parametrize("typed", ["", "1234", "1234-56789", "l234-5678", "CODE", "\u0661" * 8])
def test_anything_else_is_refused(typed):
    with pytest.raises(ValueError, match="8 digits"):
        exchange.read_code(typed)


class Tapped(sockets.SocketWire):
    def __init__(self, sock, recording):
        super().__init__(sockets.adopt(sock), None)
        self.recording = recording

    def send(self, data):
        self.recording.append(data)
        super().send(data)

    def make_rail(self, maker):
        raise AssertionError


CODE, SECRET = "4821-0937", b"aiotbrdma-secret-1-" + bytes(range(48, 112))


async def recorded(joiner, guesses=None):
    """Returns the messages, and how the offer has ended."""
    recording, (one, other) = [], socket.socketpair()
    with one, other:
        offering = exchange.offer(Tapped(one, recording), CODE, "a", SECRET, lambda: guesses != 0)
        task = asyncio.create_task(offering)
        task.add_done_callback(lambda _: one.shutdown(socket.SHUT_WR))
        outcomes = await asyncio.gather(
            task, joiner(Tapped(other, recording)), return_exceptions=True
        )
    return recording, outcomes[0]


async def rightly(wire):
    name, secret, confirm = await exchange.join(wire, CODE, "b\x1b[2J", lambda: None)
    confirm((name, secret) == ("a", SECRET))


async def test_a_recording_has_neither_the_code_nor_the_secret_and_cannot_be_played_again():
    (first, outcome), (second, _) = await recorded(rightly), await recorded(rightly)
    assert (len(first), outcome) == (exchange.MESSAGES, ("b?[2J", True))
    # Whatever depended on the code or the secret alone would be in both.
    bodies = [b"|".join(message[10:] for message in each) for each in (first, second)]
    for known in (bodies[1], SECRET, CODE.encode(), CODE.replace("-", "").encode()):
        assert not any(known[at : at + 7] in bodies[0] for at in range(len(known) - 6))

    async def replay(wire):
        wire.send(first[0] + first[2])

    messages, outcome = await recorded(replay)
    assert isinstance(outcome, exchange.WrongCodeError)
    assert len(messages[-1]) == 10


async def test_after_the_last_guess_even_the_right_code_gets_nothing():
    messages, outcome = await recorded(rightly, guesses=0)
    assert (len(messages), str(outcome)) == (3, "the pairing is over")
