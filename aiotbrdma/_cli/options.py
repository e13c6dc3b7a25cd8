"""Options that several commands take."""

import os
from collections.abc import Callable

import click

from aiotbrdma import _settings


def set_variable(name: str) -> Callable[[click.Context, click.Parameter, object], None]:
    """By its variable, an option reaches every endpoint of the command and of what that starts."""

    def store(_context: click.Context, _option: click.Parameter, value: object) -> None:
        if value is not None:
            os.environ[name] = str(value)

    return store


encrypt_option = click.option(
    "--encrypt/--no-encrypt",
    default=None,
    expose_value=False,
    callback=set_variable(_settings.ENCRYPT),
    help="Encrypt every rail but shm, or only those that the peer wants encrypted. "
    "The default is all but shm, loopback and Thunderbolt cables.",
)
