"""`aiotbrdma doctor`."""

import asyncio
import json
import logging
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

_STYLES = {"ok": "green", "note": "yellow", "problem": "bold red"}
_TEST_BYTES, _TEST_SECONDS = 1 << 20, 0.4
_GREETING_SECONDS = 3.0


@click.command()
@click.argument("peer", metavar="[HOST | URL...]", nargs=-1)
@click.option("--listen", is_flag=True, help="Be the peer that another host's doctor tests.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, for scripts.")
def doctor(peer: tuple[str, ...], listen: bool, as_json: bool) -> None:
    """Show what this host has for rails, what is wrong, and the command that mends it.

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
        _print(findings)
    if listen:
        run_until_stopped(answer_peers(peer, encrypt=False, once=False))
    sys.exit(any(finding.status == "problem" for finding in findings))


def _print(findings: Sequence[Finding]) -> None:
    console = display.make_console()
    for finding in findings:
        console.print(f"{finding.status:8}", style=_STYLES[finding.status], end="")
        console.print(f"{finding.topic:12}{finding.text}")
        if finding.fix:
            console.print(f"{'':15}fix: {finding.fix}", style="bold")


class _OneRail(rdma.DefaultPolicy):
    def __init__(self) -> None:
        self.position: int | None = None
        self.planned = asyncio.Event()

    def plan(self, rails: Sequence[rdma.RailStats]) -> Sequence[rdma.RailPlan]:
        self.planned.set()
        return [
            plan if self.position in (None, at) else rdma.RailPlan(plan.stripe_bytes, 0)
            for at, plan in enumerate(super().plan(rails))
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
            for policy.position in range(len(connection.rails)):
                if policy.position < len(connection.rails):  # the search may have dropped one
                    findings.append(await _check_rail(connection, policy, work))
        except rdma.RdmaError as error:
            fix = "aiotbrdma doctor --listen, there; and let TCP port 7471 through its firewall"
            findings.append(
                Finding("peer", "problem", str(error), fix * isinstance(error, rdma.ConnectError))
            )
    return findings + warnings.findings


async def _check_rail(
    connection: rdma.Connection, policy: _OneRail, work: Workload | None
) -> Finding:
    rail, speed = connection.rails[policy.position or 0], ""
    if rail.state != "up":
        return Finding(
            "rail",
            "problem",
            f"{rail.url} is down: {rail.detail}",
            "aiotbrdma doctor, on both hosts",
        )
    if work and "in reserve" not in rail.detail:
        policy.planned.clear()
        while not policy.planned.is_set():  # traffic makes the scheduler plan anew
            await work.rate_of_writes(_TEST_BYTES, 0)
        before = rail.retransmits
        rate = await work.rate_of_writes(_TEST_BYTES, _TEST_SECONDS)
        speed = f", {display.rate_text(rate)}, data verified"
        if resent := connection.rails[policy.position or 0].retransmits - before:
            speed += f", {resent} stripes resent"
    detail = f" ({rail.detail})" * bool(rail.detail)
    return Finding("rail", "ok", f"{rail.url}{detail}: round trip {rail.rtt * 1e6:.0f} us{speed}")
