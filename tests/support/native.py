"""Building the C programs under tests/native."""

import fcntl
import shutil
import subprocess

import pytest

from aiotbrdma.verbs import direct

from support.processes import ROOT, TESTS


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")


def make(target, *settings):
    need("make", "cc")
    with (TESTS / "native" / "Makefile").open() as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)  # tests run side by side
        subprocess.run(["make", "-s", "-C", TESTS / "native", target, *settings], check=True)
    return target


def build(name):
    out = ROOT / "build" / "native"
    return make(out / name, f"OUT={out}")


def build_mailbox_player(directory):
    """Against the header as it is installed."""
    need("cc")
    player, source = f"{directory}/player", ROOT / "examples" / "mailbox_ping_pong.c"
    flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-I", direct.get_include()]
    subprocess.run(["cc", *flags, "-o", player, source], check=True)
    return player
