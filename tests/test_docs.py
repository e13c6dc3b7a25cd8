"""The README and docs/: every Python block is a program that runs, and every link leads on."""

import asyncio
import re
import textwrap
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest

import aiotbrdma as rdma

from support import eventually, expose, shm_url
from support.processes import ROOT, python, run_python, spawn

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^ *```(?P<language>\w*).*\n(?P<code>(?:.*\n)*?) *```$", re.MULTILINE)
LINK = re.compile(r"\]\(([^)\s]+)")
HEADING = re.compile(r"^#+ +(.+)", re.MULTILINE)


def name_of(page):
    return str(page.relative_to(ROOT))


def programs():
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for block in FENCED.finditer(text):
            if block["language"] == "python":
                line = text.count("\n", 0, block.start()) + 1
                # Padded, so that a traceback gives the page's line numbers.
                source = "\n" * line + textwrap.dedent(block["code"])
                yield pytest.param(source, id=f"{name_of(page)}:{line}")


def prose_of(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page):
    headings = HEADING.findall(prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_broken(link, page):
    url = urlsplit(link)
    if url.scheme or url.netloc:
        return False
    target = page.parent / unquote(url.path) if url.path else page
    if not target.exists():
        return True
    return bool(url.fragment) and target.suffix == ".md" and url.fragment not in anchors_of(target)


@pytest.mark.parametrize("source", list(programs()))
def test_a_python_block_runs(source, tmp_path):
    program = tmp_path / "example.py"
    program.write_text(source, encoding="utf-8")
    result = run_python(program, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_lead_to_files_and_headings(page):
    assert [link for link in LINK.findall(prose_of(page)) if is_broken(link, page)] == []


def test_the_tutorials_two_programs_run_on_two_hosts(hosts):
    text = (
        (ROOT / "docs" / "tutorial.md").read_text().replace('connect("a")', 'connect("10.77.0.1")')
    )
    on_a, on_b = re.findall(r"```text\n(import numpy.*?)```", text, re.DOTALL)
    hosts.join(0, 0)
    with python("-c", on_a, namespace=hosts.hosts[0]) as a:
        assert run_python("-c", on_b, namespace=hosts.hosts[1]).stdout.count("tcp://") >= 1
        assert a.stdout.read().startswith("the first row is now [1. 1.")


# ---- The recipes that are only functions ----


def recipe(page, name):
    """The globals of the block that defines this function."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    [code] = [block["code"] for block in FENCED.finditer(text) if f"def {name}(" in block["code"]]
    exec(code, names := {})
    return SimpleNamespace(**names)


async def read_during_lifespan():
    async with recipe("servers.md", "lifespan").lifespan(None), rdma.Endpoint() as client:
        connection = await client.connect("127.0.0.1")
        return (await (await connection.region("numbers")).read()).tolist()


@pytest.mark.one_loop
async def test_the_lifespan_serves_its_region(hosts):
    with spawn(read_during_lifespan, namespace=hosts.hosts[0]) as program:
        assert await program.hear() == [0, 1, 2, 3]


@pytest.mark.one_loop
async def test_nothing_lands_in_the_pages_of_a_fetch_that_timed_out(cabled):
    fetch, free = recipe("servers.md", "fetch").fetch, []
    remote = expose(cabled, np.ones((2, 1000), np.uint8))
    assert await fetch(remote, [bytearray(1000), bytearray(1000)], []) == b"\1" * 2000
    for cable in cabled.cables:
        cable.silence()
    with pytest.raises(TimeoutError):
        await fetch(remote, [bytearray(1000), bytearray(1000)], free)
    for cable in cabled.cables:
        cable.mend()
    await remote.read()
    assert free == [bytes(1000)] * 2


@pytest.mark.one_loop
async def test_the_watcher_outlives_its_server(capsys):
    url = shm_url()
    async with rdma.Endpoint() as client, asyncio.TaskGroup() as tasks:
        watching = tasks.create_task(recipe("servers.md", "watch").watch(client, url))
        for number in (1, 2):
            async with rdma.Endpoint() as server:
                server.register(np.array([number]), "numbers")
                await server.listen(url)
                await eventually(lambda seen=f"[{number}]": seen in capsys.readouterr().out)
        watching.cancel()


@pytest.mark.one_loop
async def test_an_update_lands_in_the_spare_copy_alone(pair):
    model = recipe("models.md", "take_update")
    model.offer_updates(pair.server, {"layer": np.ones(9)})
    old, new = {"layer": np.zeros(9)}, {"layer": np.zeros(9)}
    live, spare = await model.take_update(pair.client, pair.to_server, old, new)
    assert (live["layer"].tolist(), spare["layer"].tolist()) == ([1] * 9, [0] * 9)
