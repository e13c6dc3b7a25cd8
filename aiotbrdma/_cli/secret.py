"""`aiotbrdma secret`."""

import click

from aiotbrdma import _settings
from aiotbrdma._control import secret as secret_file
from aiotbrdma._control.secret import fingerprint


@click.command()
@click.option("--replace", is_flag=True, help="Make a new secret. Peers then need the new file.")
@click.option("--path", "only_path", is_flag=True, help="Print the file's path and nothing else.")
def secret(replace: bool, only_path: bool) -> None:
    """Show where the secret is kept, or replace it.

    The secret itself is never printed. Hosts that show the same fingerprint have the same secret.
    """
    path = secret_file.secret_path()
    if replace:
        secret_file.write_new(path, replace=True)
    value = secret_file.read_or_create(path)
    if only_path:
        click.echo(path)
        return
    click.echo(f"{'A new secret is' if replace else 'The secret is'} in {path}")
    click.echo(f"Fingerprint: {fingerprint(value)}")
    click.echo("`aiotbrdma pair` gives it to other hosts, and so does a copy of the file.")
    if _settings.secret():
        overriding = fingerprint(secret_file.Secret(None).value())
        click.echo(f"{_settings.SECRET} is set, and is used in its place: {overriding}")
