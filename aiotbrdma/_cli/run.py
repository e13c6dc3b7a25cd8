"""`aiotbrdma run`."""

import logging
import os
import sys

import click

from aiotbrdma import _settings
from aiotbrdma._cli.options import encrypt_option
from aiotbrdma._control.discovery.interfaces import InterfaceFilter, read_interfaces
from aiotbrdma._control.secret import Secret
from aiotbrdma._control.table import ConnectionTable
from aiotbrdma._errors import AuthenticationError, explain, printable
from aiotbrdma._rails import url as rail_url
from aiotbrdma.verbs._setup import launcher

# As shells report them.
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--rail",
    "urls",
    metavar="URL",
    multiple=True,
    help="Listened on if it is this host's, and else dialled. Without any, all are found.",
)
@click.option(
    "--replace-gloo",
    is_flag=True,
    help="torch's process groups that ask for gloo, or get it by default, run on aiotbrdma.",
)
@encrypt_option
@click.option(
    "--peer-timeout",
    type=click.FloatRange(0, min_open=True),
    default=10.0,
    show_default=True,
    metavar="SECONDS",
    help="How long a peer may be unreachable.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    urls: tuple[str, ...],
    replace_gloo: bool,
    encrypt: bool,
    peer_timeout: float,
    command: tuple[str, ...],
) -> None:
    """Run a libibverbs, rdma_cm or torch program, unchanged, on every rail.

    \b
    a$ aiotbrdma run -- ib_write_bw
    b$ aiotbrdma run -- ib_write_bw a
    """
    if replace_gloo:
        _set_up_torch(urls, encrypt, peer_timeout)
    elif not launcher.LIBRARY.exists():
        raise RuntimeError(launcher.NOT_BUILT)
    if any(rail_url.parse_either(url).kind == "verbs" for url in urls):
        raise ValueError("a verbs:// rail needs the system's libibverbs, which ours replaces")
    for url in filter(rail_url.is_address, urls):
        _check_is_another_host(url)
    if not replace_gloo and (not urls or any(rail_url.parse_either(u).kind != "shm" for u in urls)):
        try:
            Secret(None).value()
        except AuthenticationError as error:
            click.echo(f"aiotbrdma: only this host can be reached: {error}", err=True)
    ConnectionTable(encrypt=encrypt, peer_timeout=peer_timeout).engine.close()  # checks them
    for handler in logging.getLogger().handlers:
        handler.setFormatter(logging.Formatter("aiotbrdma: %(message)s"))
    if not launcher.MANAGER_LIBRARY.exists():
        logging.getLogger("aiotbrdma").info(launcher.NO_MANAGER)
    try:
        launcher.launch(command, urls, encrypt=encrypt, peer_timeout=peer_timeout)
    except OSError as error:
        click.echo(f"Error: cannot run {printable(command[0])}: {explain(error)}", err=True)
        sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE)


def _check_is_another_host(text: str) -> None:
    """Whoever names an end of one link means that link alone, and would get all."""
    interfaces = [i for i in read_interfaces(InterfaceFilter(())) if i.name != "lo"]
    own = {i.name for i in interfaces} | {str(a.ip) for i in interfaces for a in i.addresses}
    if text.strip().strip("[]") in own:
        raise ValueError(
            f"--rail {text} would name a host to dial, and leave all links in use; for one link "
            f"write tcp://ADDRESS:PORT, or name interfaces in {_settings.INTERFACES}"
        )


def _set_up_torch(urls: tuple[str, ...], encrypt: bool, peer_timeout: float) -> None:
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        raise ValueError(
            "--replace-gloo needs torch to load it; unset TORCH_DEVICE_BACKEND_AUTOLOAD"
        )
    os.environ[_settings.REPLACE_GLOO] = "1"
    if urls:
        os.environ[_settings.RAILS] = ",".join(urls)
    if encrypt:
        os.environ[_settings.ENCRYPT] = "1"
    source = click.get_current_context().get_parameter_source("peer_timeout")
    if source is not click.core.ParameterSource.DEFAULT:
        os.environ[_settings.PEER_TIMEOUT] = str(peer_timeout)
