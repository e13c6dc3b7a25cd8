"""The README and docs/: every Python block is a program that runs, and every link leads on."""

import re
import textwrap
from urllib.parse import unquote, urlsplit

import pytest

from support.processes import ROOT, python, run_python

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
    text = (ROOT / "docs" / "tutorial.md").read_text().replace("10.0.0.1", "10.77.0.1")
    on_a, on_b = re.findall(r"```text\n(import numpy.*?)```", text, re.DOTALL)
    hosts.join(0, 0)
    with python("-c", on_a, namespace=hosts.hosts[0]) as a:
        assert run_python("-c", on_b, namespace=hosts.hosts[1]).stdout.count("tcp://") >= 1
        assert a.stdout.read().startswith("the first row is now [1. 1.")
