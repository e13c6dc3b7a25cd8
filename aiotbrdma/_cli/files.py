"""`aiotbrdma serve` and `aiotbrdma cp`."""

import re
import time
from collections.abc import Sequence
from pathlib import Path

import click
from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar

import aiotbrdma as rdma
from aiotbrdma import _settings, files
from aiotbrdma._api.endpoint import parts_of
from aiotbrdma._cli import display
from aiotbrdma._cli.options import encrypt_option
from aiotbrdma._cli.signals import run_until_stopped

# As for scp, a colon before any slash names a host.
_REMOTE = re.compile(r"(?P<host>\[[^\]/]+\]|[^/:]+):(?P<path>.*)", re.DOTALL)
_PORT = click.IntRange(0, 65535)


@click.command()
@click.argument(
    "directory", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option(
    "--listen", "urls", metavar="URL", multiple=True, help="A rail. Without any, all are offered."
)
@click.option("--port", type=_PORT, help="Offer all rails at this port, not at 7471.")
@click.option("--writable", is_flag=True, help="Let peers copy into DIR, and replace its files.")
@encrypt_option
def serve(
    directory: Path, urls: tuple[str, ...], port: int | None, writable: bool, encrypt: bool
) -> None:
    """Let `aiotbrdma cp` reach the files in DIR, on every host that has the secret."""

    async def run() -> None:
        async with rdma.Endpoint(encrypt=encrypt) as endpoint:
            listener = await endpoint.listen(*urls, port=port)
            if _settings.secret() and not all(url.startswith("shm:") for url in listener.urls):
                # Or else a bad one would show only when a client comes.
                parts_of(endpoint)[0].identity.secret.value()
            how = "writable" if writable else "read-only"
            click.echo(
                f"serving {click.format_filename(directory)}, {how}, on {' '.join(listener.urls)}"
            )
            await files.serve(listener, directory, writable=writable)

    run_until_stopped(run())


@click.command()
@click.argument("source")
@click.argument("destination", metavar="DEST")
@click.option(
    "--rail",
    "urls",
    metavar="URL",
    multiple=True,
    help="A rail to the host. Without any, all are found.",
)
@click.option("--port", type=_PORT, help="Where the host serves, if not at 7471.")
@encrypt_option
def cp(
    source: str, destination: str, urls: tuple[str, ...], port: int | None, encrypt: bool
) -> None:
    """Copy a file or a tree from or to a host that runs `aiotbrdma serve DIR`.

    One of SOURCE and DEST is HOST:PATH, with PATH relative to DIR. The copy goes into DEST if that
    is a directory, and else becomes DEST. If it is interrupted, the same command resumes it.

    \b
    aiotbrdma cp box2:models/gpt2 .
    aiotbrdma cp checkpoint.pt box2:
    """
    ends = [_REMOTE.fullmatch(end) for end in (source, destination)]
    remote = ends[0] or ends[1]
    if not remote or all(ends) or remote["path"].startswith("//"):
        raise click.UsageError(
            "exactly one of SOURCE and DEST is HOST:PATH, such as box2:models/gpt2. "
            "Write ./ before a local name that has a colon, and give URLs with --rail."
        )
    if not ends[0]:
        Path(source).stat()  # fails now, and not after the wait for the host
    rails = urls or [remote["host"] + (f":{port}" if port else "")]
    paths = (remote["path"], destination) if ends[0] else (source, remote["path"])
    run_until_stopped(_copy(rails, paths, pulls=bool(ends[0]), encrypt=encrypt))


async def _copy(
    rails: Sequence[str], paths: tuple[str, str], *, pulls: bool, encrypt: bool
) -> None:
    async with rdma.Endpoint(encrypt=encrypt) as endpoint:
        connection, progress = await endpoint.connect(*rails), files.Progress()
        began = time.perf_counter()

        def doing() -> str:
            return " of ".join(map(display.size_text, (progress.done_bytes, progress.total_bytes)))

        def bar() -> RenderableType:
            return Group(
                ProgressBar(progress.total_bytes or None, progress.done_bytes, width=60), ""
            )

        async with display.watching_rails(connection, doing, bar):
            await (files.pull if pulls else files.push)(connection, *paths, progress=progress)
        seconds = time.perf_counter() - began
    kept = progress.done_bytes - progress.sent_bytes
    click.echo(
        f"copied and verified {progress.files:,} file{'s' * (progress.files != 1)}, "
        f"{display.size_text(progress.done_bytes)}, in {seconds:.2f} s: "
        f"{display.rate_text(progress.sent_bytes / seconds)}"
        + f"; {display.size_text(kept)} had arrived before"
        * bool(kept)
    )
