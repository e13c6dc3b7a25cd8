"""`aiotbrdma serve`."""

from pathlib import Path

import click

import aiotbrdma as rdma
from aiotbrdma import files
from aiotbrdma._cli.options import encrypt_option
from aiotbrdma._cli.signals import run_until_stopped


@click.command()
@click.argument(
    "directory", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option(
    "--listen", "urls", metavar="URL", multiple=True, help="A rail. Without any, all are offered."
)
@click.option(
    "--port", type=click.IntRange(0, 65535), help="Offer all rails at this port, not at 7471."
)
@click.option("--writable", is_flag=True, help="Let peers copy into DIR, and replace its files.")
@click.option(
    "--follow-links",
    is_flag=True,
    help="Let peers read what links in DIR lead to, even outside it.",
)
@encrypt_option
def serve(
    directory: Path,
    urls: tuple[str, ...],
    port: int | None,
    writable: bool,
    follow_links: bool,
) -> None:
    """Let `aiotbrdma cp` reach the files in DIR, on every host that has the secret."""

    async def run() -> None:
        async with rdma.Endpoint() as endpoint:
            listener = await endpoint.listen(*urls, port=port)
            how = "writable" if writable else "read-only"
            click.echo(
                f"serving {click.format_filename(directory)}, {how}, on {' '.join(listener.urls)}"
            )
            await files.serve(listener, directory, writable=writable, follow_links=follow_links)

    run_until_stopped(run())
