"""Random trees, and random spellings of source and destination. GNU cp is the judge."""

import contextlib
import os
import random
import shutil
import subprocess

import pytest

from aiotbrdma import files

pytestmark = pytest.mark.one_loop

NAMES = ["a", "b", "c.pt", "d.pt", ".e", "f g"]


def plant(chance, directory, depth=2, *, links=False):
    directory.mkdir()
    for name in chance.sample(NAMES, chance.randint(depth, 4)):
        if depth and "." not in name[1:] and chance.random() < 0.7:
            plant(chance, directory / name, depth - 1, links=links)
        elif links and depth < 2 and chance.random() < 0.3:
            (directory / name).symlink_to(chance.choice(["c.pt", "d.pt", "gone"]))
        else:
            (directory / name).write_bytes(chance.randbytes(chance.choice([0, 5, 5000])))


def snapshot(root):
    def content(path):
        return os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()

    return {str(path.relative_to(root)): content(path) for path in root.rglob("*")}


def spell(chance, root, *, missing):
    """A path within the root, as someone might type it."""
    path = chance.choice([".", *snapshot(root), *os.listdir(root)])
    if chance.random() < missing:
        path = chance.choice(["new", "new", "new/deeper", f"{path}/new"])
    detours = [f"{name}/../" for name in NAMES if (root / name).is_dir() or chance.random() < 0.1]
    start = chance.choice(["", "", "./", *detours[:1]])
    is_odd = (root / path).is_dir() or chance.random() < 0.25
    end = chance.choice(["", "/", "/."]) if is_odd else ""
    return start + path.replace("/", chance.choice(["/", "//"])) + end


def gnu_cp(source_root, sources, destination, *, links):
    """The shell expands the patterns. Sources themselves are followed in either case."""
    words = " ".join(text if "*" in text else f"'{text}'" for text in sources)
    command = f"cp -R{'H' if links else 'L'} -- {words} '{destination}'"
    return not subprocess.run(
        ["sh", "-c", command], cwd=source_root, capture_output=True
    ).returncode


@pytest.mark.parametrize("pulls", [True, False])
@pytest.mark.parametrize("rounds", [100, pytest.param(400, marks=pytest.mark.slow)])
async def test_the_outcome_is_that_of_gnu_cp_or_else_nothing_changes(
    connect, served, tmp_path, pulls, rounds
):
    source, ours = (served, tmp_path / "here")[:: 1 if pulls else -1]
    await compare(connect, source, ours, tmp_path / "theirs", rounds, pulls=pulls)


@pytest.mark.slow
async def test_so_it_is_on_exfat(connect, served, exfat):
    await compare(
        connect, served, exfat / "here", exfat / "theirs", 150, pulls=True, has_links=False
    )


async def compare(connect, source, ours, theirs, rounds, *, pulls, has_links=True):
    outcomes = []
    for seed in range(rounds):
        chance = random.Random(seed)
        for directory in (source, ours, theirs):
            shutil.rmtree(directory, ignore_errors=True)
        plant(chance, source, links=True)
        plant(chance, ours, chance.randint(0, 2))
        subprocess.run(["cp", "-r", ours, theirs], check=True)
        before = snapshot(theirs)
        for path in ours.rglob("*"):  # or else a file of the same size might count as unchanged
            os.utime(path, (1e9, 1e9))
        sources = [spell(chance, source, missing=0.05) for _ in range(chance.choice([1, 1, 1, 2]))]
        if pulls and chance.random() < 0.15:
            sources = [chance.choice(["*", "*.pt", "a/*", "*/c.*", "*/"])]
        destination, links = spell(chance, ours, missing=0.4), has_links and chance.random() < 0.3
        succeeds = gnu_cp(source, sources, f"{theirs}/{destination}", links=links)

        error = None
        async with await connect() as connection:
            try:
                if pulls:
                    await files.pull(connection, sources, f"{ours}/{destination}", links=links)
                else:
                    with contextlib.chdir(source):
                        await files.push(
                            connection, sources, destination, links=links, follow_links=True
                        )
            except OSError as raised:
                error = raised
        case = f"seed {seed}: {sources} to {destination!r}, {links=}: {error}"
        is_same = snapshot(ours) == snapshot(theirs) and succeeds == (not error)
        # Where cp fails halfway, or merges two sources of one name, we change nothing.
        may_refuse = not succeeds or "two sources are named" in str(error)
        assert is_same or (error and may_refuse and snapshot(ours) == before), case
        outcomes.append((is_same, succeeds))
    assert outcomes.count((True, True)) > rounds / 4
    assert outcomes.count((True, False)) > rounds / 8
