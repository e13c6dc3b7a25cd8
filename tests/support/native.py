"""Building the C programs under tests/native."""

import fcntl
import re
import shutil
import subprocess

import pytest

from aiotbrdma.verbs import direct

from support.processes import ROOT, TESTS

OUT = ROOT / "build" / "native"


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")


def make(target, *settings):
    need("make", "cc")
    subprocess.run(
        ["make", "-s", "-C", TESTS / "native", target, f"OUT={OUT}", *settings], check=True
    )
    return target


def build(name):
    """Tests run side by side. Programs that share objects are built one at a time."""
    shared = re.search("^simulator$|^fuzz-(?!device)|asan$|tsan$", name)
    OUT.mkdir(parents=True, exist_ok=True)
    with (OUT / f"{shared[0] if shared else name}.lock").open("w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        return make(OUT / name)


def build_mailbox_player(directory):
    """Against the header as it is installed."""
    need("cc")
    player, source = f"{directory}/player", ROOT / "examples" / "mailbox_ping_pong.c"
    flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-I", direct.get_include()]
    subprocess.run(["cc", *flags, "-o", player, source], check=True)
    return player
