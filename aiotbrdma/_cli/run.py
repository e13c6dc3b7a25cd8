"""`aiotbrdma run`."""

import logging
import os
import sys

import click

from aiotbrdma import _settings
from aiotbrdma._cli.options import encrypt_option, set_variable
from aiotbrdma._control.discovery.interfaces import InterfaceFilter, read_interfaces
from aiotbrdma._control.secret import Secret
from aiotbrdma._engine.rails import NO_OPENSSL, can_encrypt
from aiotbrdma._errors import explain, printable
from aiotbrdma._rails import url as rail_url
from aiotbrdma._run import launcher

# As shells report them.
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--hosts", metavar="A,B,C", multiple=True, help="Run it on these hosts, or on `all`, as ranks."
)
@click.option(
    "--rsh", metavar="COMMAND", help="The remote shell that --hosts uses. The default is ssh."
)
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
    expose_value=False,
    callback=set_variable(_settings.PEER_TIMEOUT),
    metavar="SECONDS",
    help="How long a peer may be unreachable. The default is 10, and for torch its own timeout.",
)
@click.option("--as-rank", is_flag=True, hidden=True)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    hosts: tuple[str, ...],
    rsh: str | None,
    urls: tuple[str, ...],
    replace_gloo: bool,
    as_rank: bool,
    command: tuple[str, ...],
) -> None:
    """Run a libibverbs, rdma_cm or torch program, unchanged, on every rail.

    \b
    a$ aiotbrdma run -- ib_write_bw
    b$ aiotbrdma run -- ib_write_bw a

    \b
    a$ aiotbrdma run --hosts all --replace-gloo -- python train.py
    """
    try:
        kinds = [rail_url.parse_either(url).kind for url in urls]
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--rail") from None
    if hosts:
        options = ["--verbose"] if logging.getLogger().isEnabledFor(logging.INFO) else []
        options += ["run", "--as-rank", *(f"--rail={url}" for url in urls)]
        options += ["--replace-gloo"] if replace_gloo else []
        return _run_on_hosts(",".join(hosts), "ssh" if rsh is None else rsh, options, command)
    if rsh is not None:
        raise click.UsageError("--rsh needs --hosts")
    if replace_gloo:
        _replace_gloo()
    elif not launcher.LIBRARY.exists() and as_rank:  # most jobs need no verbs
        click.echo(f"verbs programs will find no device: {launcher.NOT_BUILT}", err=True)
    elif not launcher.LIBRARY.exists():
        raise RuntimeError(launcher.NOT_BUILT)
    if "verbs" in kinds:
        raise ValueError("a verbs:// rail needs the system's libibverbs, which ours replaces")
    for url in filter(rail_url.is_address, urls):
        _check_is_another_host(url)
    if urls:
        os.environ[_settings.RAILS] = ",".join(urls)
    _check_settings()
    for handler in logging.getLogger().handlers:
        handler.setFormatter(logging.Formatter("aiotbrdma: %(message)s"))
    if not launcher.MANAGER_LIBRARY.exists():
        logging.getLogger("aiotbrdma").info(launcher.NO_MANAGER)
    try:
        launcher.launch(command, urls)
    except OSError as error:
        click.echo(f"Error: cannot run {printable(command[0])}: {explain(error)}", err=True)
        sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE)


def _run_on_hosts(hosts: str, rsh: str, options: list[str], command: tuple[str, ...]) -> None:
    # They are slow to load, and a plain `run` starts each of a job's processes.
    import asyncio

    from aiotbrdma._run import host_list, job

    try:
        asyncio.run(job.Job(asyncio.run(host_list.resolve(hosts)), rsh).run(options, command))
    except job.RankError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(error.status)


def _check_settings() -> None:
    """The helper would meet them only after the command has started."""
    _settings.peer_timeout()
    if _settings.encrypt() and not can_encrypt():
        raise RuntimeError(f"cannot encrypt: {NO_OPENSSL}")
    Secret(None).value()


def _check_is_another_host(text: str) -> None:
    """Whoever names an end of one link means that link alone, and would get all."""
    interfaces = [i for i in read_interfaces(InterfaceFilter(())) if i.name != "lo"]
    own = {i.name for i in interfaces} | {str(a.ip) for i in interfaces for a in i.addresses}
    if text.strip().strip("[]") in own:
        raise ValueError(
            f"--rail {text} would name a host to dial, and leave all links in use; for one link "
            f"write tcp://ADDRESS:PORT, or name interfaces in {_settings.INTERFACES}"
        )


def _replace_gloo() -> None:
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        raise ValueError(
            "--replace-gloo needs torch to load it; unset TORCH_DEVICE_BACKEND_AUTOLOAD"
        )
    os.environ[_settings.REPLACE_GLOO] = "1"
