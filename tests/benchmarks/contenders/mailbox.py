"""The example's two C players, which check each ball."""

import contextlib
import subprocess
import tempfile
import time

import numpy as np

from aiotbrdma import sync, verbs
from aiotbrdma.verbs import direct
from benchmarks.contenders import Stopwatch, wait_for_the_end

from support.native import build_mailbox_player
from support.processes import start, tell

NEEDS_PROGRAM = "cc"


@contextlib.contextmanager
def playing(mailbox, side):
    with tempfile.TemporaryDirectory() as scratch:
        player = build_mailbox_player(scratch)
        with start(player, mailbox.path, side, 2**40, stderr=subprocess.DEVNULL) as process:
            yield process


def serve(job):
    with sync.Endpoint() as endpoint:
        listener, mailbox = endpoint.listen(*job["listen"]), direct.Mailbox(verbs.Context(endpoint))
        tell([listener.urls, mailbox.address.hex()])
        mailbox.connect(listener.accept().recv())
        with playing(mailbox, "pong"):
            wait_for_the_end()


def run(job, server):
    with sync.Endpoint() as endpoint:
        mailbox = direct.Mailbox(verbs.Context(endpoint))
        endpoint.connect(*server[0]).send(mailbox.address)
        mailbox.connect(bytes.fromhex(server[1]))
        with playing(mailbox, "ping") as player:
            while mailbox.sent < 10:
                time.sleep(0.01)
            counts = []
            for _ in (watch := Stopwatch(job)):
                before = mailbox.sent
                time.sleep(0.2)
                counts.append(mailbox.sent - before)
            assert player.poll() is None
            watch.report(seconds=0.2 / np.median(counts))
