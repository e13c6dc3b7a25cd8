"""`aiotbrdma pair`."""

import asyncio
import contextlib
import os
import socket
import sys

import click

from aiotbrdma import _settings
from aiotbrdma._cli.signals import run_until_stopped
from aiotbrdma._control import secret as secret_file
from aiotbrdma._control.discovery.cluster import read_report
from aiotbrdma._control.secret import fingerprint
from aiotbrdma._pairing import exchange, joining, meeting, offering


@click.command()
@click.argument("words", metavar="[CODE]", nargs=-1)
@click.option("--replace", is_flag=True, help="Give up a secret that other hosts may share.")
def pair(words: tuple[str, ...], replace: bool) -> None:
    """Give this host's secret to the others, by a short code.

    \b
    a$ aiotbrdma pair               prints the code, and waits
    b$ aiotbrdma pair 1234-5678     on each other host, the nearest first
    """
    if not os.geteuid() and os.environ.get("SUDO_UID", "0") != "0":
        raise click.UsageError("with sudo this would pair root's secret; run it without")
    if not words:
        if replace:
            raise click.UsageError("--replace needs a code; `secret --replace` makes a new secret")
        _check_relay()
        with contextlib.suppress(KeyboardInterrupt):
            run_until_stopped(offering.offer(_show, click.echo), on_uvloop=False)
        return
    try:
        code = exchange.read_code("".join(words))
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="CODE") from None
    joined, is_stored = asyncio.run(joining.join(code)), False
    try:
        _store(secret_file.checked(joined.secret, f"the secret of {joined.host}"), joined, replace)
        is_stored = True
    finally:
        joined.confirm(is_stored)
    _check_relay()
    if len(meeting.links()) > 1:
        _pass_on_in_background(joined)


def _show(code: str) -> None:
    until = f"Until Ctrl-C, or for {offering.SECONDS // 60} minutes"
    click.echo(f"{until}, each other host can run: aiotbrdma pair {code}")


def _store(secret: bytes, joined: joining.Joined, replace: bool) -> None:
    path = secret_file.secret_path()
    own = secret_file.read_or_create(path) if path.exists() else None
    if own is not None and own != secret:
        if not replace and secret_file.may_be_shared(path):
            question = f"other hosts may share this host's secret, {fingerprint(own)}"
            if not sys.stdin.isatty() or not click.confirm(f"{question}. Give it up?"):
                raise click.ClickException(
                    f"{question}, so it is kept; to give it up, add --replace, or let the other "
                    "hosts join this one instead"
                )
        kept = path.with_name(f"secret-{fingerprint(own)}")
        secret_file.write(kept, own, replace=True)
        click.echo(f"This host's earlier secret is now in {kept}")
    if own != secret:
        secret_file.write(path, secret, replace=True)
    secret_file.note_as_shared()
    click.echo(f"This host has the secret of {joined.host}. Fingerprint: {fingerprint(secret)}")
    if _settings.secret() and secret_file.Secret(None).value() != secret:
        click.echo(f"{_settings.SECRET} is set, and is used in its place; unset it", err=True)


def _check_relay() -> None:
    with contextlib.suppress(OSError):
        source = asyncio.run(read_report()).get("secret")
        if source not in (None, secret_file.default_source()):
            text = f"this host's relay takes its secret from {source}, and will not get this one"
            click.echo(f"{text}; end it, and run `sudo aiotbrdma setup`", err=True)


def _pass_on_in_background(joined: joining.Joined) -> None:
    """A host on the far side of a ring has no link to the first."""
    sys.stdout.flush()
    fd = os.dup(joined.wire.socket.fileno())  # a fork closes the library's own sockets
    if not os.fork():
        try:
            joined.wire.socket = socket.socket(fileno=fd)
            joined.wire.socket.setblocking(False)
            os.setsid()
            for standard in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), standard)
            asyncio.run(joining.pass_on(joined))
        finally:
            os._exit(0)
