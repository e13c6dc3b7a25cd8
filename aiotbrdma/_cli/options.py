"""Options that several commands take."""

import click

encrypt_option = click.option(
    "--encrypt", is_flag=True, help="Encrypt the rails that leave the host."
)
