"""`aiotbrdma doctor`."""

import asyncio
import json
import logging
import shutil
import sys
from collections.abc import Sequence
from dataclasses import asdict

import click

import aiotbrdma as rdma
from aiotbrdma._cli import display
from aiotbrdma._cli.bench import answer_peers
from aiotbrdma._cli.checks import check_host
from aiotbrdma._cli.finding import Finding
from aiotbrdma._cli.signals import run_until_stopped
from aiotbrdma._cli.workload import Workload
from aiotbrdma._rails.url import DEFAULT_PORT
from aiotbrdma._setup.cables import SYSTEM_PATH

_TEST_BYTES, _TEST_SECONDS = 1 << 20, 0.4
_GREETING_SECONDS = 3.0


@click.command()
@click.argument("peer", metavar="[HOST | URL...]", nargs=-1)
@click.option("--listen", is_flag=True, help="Be the peer that another host's doctor tests.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, for scripts.")
def doctor(peer: tuple[str, ...], listen: bool, as_json: bool) -> None:
    """Show what this host and the cluster have, what is wrong, and the command that mends it.

    Given a peer, it also tests each rail to it. It exits with 1 if it finds a problem.

    \b
    host A:  aiotbrdma doctor --listen
    host B:  aiotbrdma doctor A
    """
    findings = list(check_host())
    if peer and not listen:
        findings += run_until_stopped(_check_peer(peer))
    if as_json:
        click.echo(json.dumps({"version": 1, "findings": [asdict(f) for f in findings]}, indent=2))
    else:
        display.make_console().print(*findings, sep="\n")
        is_found = shutil.which("aiotbrdma", path=SYSTEM_PATH)
        if not is_found and any("sudo aiotbrdma" in finding.fix for finding in findings):
            click.echo('sudo does not search your environment, so write: sudo "$(which aiotbrdma)"')
    if listen:
        run_until_stopped(answer_peers(peer, once=False))
    sys.exit(any(finding.status == "problem" for finding in findings))


class _OneRail(rdma.DefaultPolicy):
    """By its URL, since the search for rails adds and retires some meanwhile."""

    def __init__(self) -> None:
        self.url: str | None = None
        self.planned = asyncio.Event()

    def plan(self, rails: Sequence[rdma.RailStats]) -> Sequence[rdma.RailPlan]:
        self.planned.set()
        plans = super().plan(rails)
        if all(rail.url != self.url or rail.state != "up" for rail in rails):
            return plans
        return [
            plan if rail.url == self.url else rdma.RailPlan(plan.stripe_bytes, 0)
            for rail, plan in zip(rails, plans, strict=True)
        ]


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.findings: list[Finding] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.findings.append(Finding("rail", "problem", record.getMessage()))


async def _check_peer(urls: Sequence[str]) -> list[Finding]:
    logger, warnings, policy = logging.getLogger("aiotbrdma"), _Warnings(), _OneRail()
    logger.addHandler(warnings)
    logger.propagate = False
    findings = []
    async with rdma.Endpoint(scheduler=policy) as endpoint:
        try:
            connection = await endpoint.connect(*urls, timeout=5)
            findings.append(Finding("peer", "ok", f"{connection.peer} has the same secret"))
            try:
                async with asyncio.timeout(_GREETING_SECONDS):
                    work = await Workload.start(endpoint, connection)
            except (TimeoutError, rdma.RdmaError):
                work = None
                findings.append(
                    Finding(
                        "peer",
                        "note",
                        "it cannot take test data",
                        "aiotbrdma doctor --listen, there",
                    )
                )
            tested = set[str]()
            while untested := [rail for rail in connection.rails if rail.url not in tested]:
                tested.add(untested[0].url)
                if finding := await _check_rail(connection, untested[0], policy, work):
                    findings.append(finding)
        except (rdma.RdmaError, OSError, RuntimeError) as error:
            fix = f"aiotbrdma doctor --listen, there; and let TCP port {DEFAULT_PORT} through"
            findings.append(
                Finding(
                    "peer",
                    "problem",
                    str(error),
                    fix if isinstance(error, rdma.ConnectError) else "",
                )
            )
    return findings + warnings.findings


async def _check_rail(
    connection: rdma.Connection, rail: rdma.RailStats, policy: _OneRail, work: Workload | None
) -> Finding | None:
    """None if the rail is retired meanwhile."""
    if rail.detail.startswith("lent to "):
        return Finding("rail", "note", f"{rail.url} is {rail.detail}, which has more to move")
    if rail.state != "up":
        return Finding(
            "rail",
            "problem",
            f"{rail.url} is down: {rail.detail}",
            "aiotbrdma doctor, on both hosts",
        )
    speed = ""
    if work and "in reserve" not in rail.detail:
        policy.url = rail.url
        policy.planned.clear()
        while not policy.planned.is_set():  # traffic makes the scheduler plan anew
            await work.rate_of_writes(_TEST_BYTES, 0)
        rate = await work.rate_of_writes(_TEST_BYTES, _TEST_SECONDS)
        if not (after := next((now for now in connection.rails if now.url == rail.url), None)):
            return None
        if after.state != "up":
            return await _check_rail(connection, after, policy, work)
        speed = f", {display.rate_text(rate)}, data verified"
        if resent := after.retransmits - rail.retransmits:
            speed += f", {resent} stripes resent"
    detail = f" ({rail.detail})" if rail.detail else ""
    return Finding("rail", "ok", f"{rail.url}{detail}: round trip {rail.rtt * 1e6:.0f} us{speed}")
