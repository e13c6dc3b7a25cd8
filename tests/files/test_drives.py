"""Drives that are small or odd, and copies that are resumed on them."""

import asyncio
import os
import shutil

import pytest
from files.trees import contents, put

from aiotbrdma import files

from support import MIB, pattern

pytestmark = pytest.mark.one_loop


async def test_names_that_exfat_confuses_or_lacks_cost_only_their_own_files(connect, served, exfat):
    names = "A/x", "Model.bin", "a/X", "a/y", "model.bin", "what?", "\u00c9", "\u00e9"
    for seed, name in enumerate(names):
        put(served / "run" / name, pattern(3 * MIB + seed, seed))
    for source, sent in (("run", 4), ("run/.", 0)):
        with pytest.raises(OSError, match="the rest has arrived"):
            await files.pull(
                await connect(), source, exfat / "run", progress=(seen := files.Progress())
            )
        assert (len(seen.problems), seen.files) == (4, 4), seen.problems
        assert seen.sent_bytes // (3 * MIB) in (sent, sent + 1)
        arrived = contents(exfat)
        assert sorted(arrived) == ["run/A/x", "run/A/y", "run/Model.bin", "run/\u00c9"]
        for name in ("A/x", "Model.bin", "\u00c9"):
            assert arrived[f"run/{name}"] == (served / "run" / name).read_bytes()


async def test_an_unchanged_file_is_known_by_a_time_that_exfat_has_rounded(
    connect, served, exfat, monkeypatch
):
    os.utime(put(served / "run" / "x"), ns=(10**18 + 987_654_321,) * 2)
    await files.pull(await connect(), "run", exfat)
    monkeypatch.setattr("aiotbrdma.files._source.Source.read", None)
    assert (await files.pull(await connect(), "run", exfat)).files == 1
    assert os.listdir(exfat) == ["run"]


async def test_a_change_within_the_same_second_is_seen_where_times_are_fine(
    connect, served, tmp_path
):
    os.utime(put(tmp_path / "copy", b"old"), ns=(10**18,) * 2)
    os.utime(put(served / "x", b"new"), ns=(10**18 + 1000,) * 2)
    await files.pull(await connect(), "x", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == b"new"


async def test_a_time_beyond_the_year_2262_stops_no_copy(connect, served, tmp_path, small_disk):
    os.utime(put(small_disk(served / "disk", 1) / "x"), (10**10, 10**10))
    await files.pull(await connect(), "disk", tmp_path / "copy")
    assert contents(tmp_path / "copy") == {"x": b"x"}


async def test_two_names_that_exfat_confuses_do_not_both_count_as_unchanged(connect, served, exfat):
    for name in ("X", "x"):
        os.utime(put(served / "run" / name, name.encode()), (1e9, 1e9))
    for _ in range(2):
        with pytest.raises(FileExistsError, match="takes it for 'X'"):
            await files.pull(await connect(), "run", exfat)


@pytest.mark.parametrize("is_alike", [True, False])
async def test_an_update_needs_room_for_one_file(connect, served, tmp_path, small_disk, is_alike):
    disk = small_disk(tmp_path / "disk", 4 * 9 + 10)
    for shard in range(4):
        os.utime(put(disk / "model" / str(shard), old := pattern(9 * MIB, shard).tobytes()), (1, 1))
        put(served / "model" / str(shard), b"new" + (old[3:] if is_alike else old[:-3]))
    progress = await files.pull(await connect(), "model", disk)
    assert contents(disk) == contents(served)
    assert progress.sent_bytes == 4 * MIB * (1 if is_alike else 9)


async def interrupt(connect, source, destination):
    progress = files.Progress()
    pulling = asyncio.create_task(
        files.pull(await connect(), source, destination, progress=progress)
    )
    while progress.done_bytes < 16 * MIB:
        await asyncio.sleep(0)
    pulling.cancel()
    await asyncio.wait([pulling])


async def test_a_pattern_resumes_though_its_matches_have_changed(connect, served, tmp_path):
    (out := tmp_path / "out").mkdir()
    for step in range(4):
        put(served / f"step{step}.pt", pattern((2 if not step else 24) * MIB, step))
    await interrupt(connect, "*.pt", out)
    (served / "step0.pt").rename(served / "step4.pt")
    progress = await files.pull(await connect(), "*.pt", out)
    assert progress.done_bytes - progress.sent_bytes >= 12 * MIB
    assert contents(out) == contents(served)


async def test_no_half_done_copy_stays_hidden(connect, served, tmp_path):
    (out := tmp_path / "out").mkdir()
    put(served / "model" / "x", pattern(64 * MIB))
    put(served / "other")
    await interrupt(connect, "model", out)
    (hidden,) = out.iterdir()
    assert (await files.pull(await connect(), "other", out)).abandoned == [str(hidden)]
    (out / "model").mkdir()  # after which a new copy grows elsewhere
    assert (await files.pull(await connect(), "model", out)).sent_bytes <= 48 * MIB
    assert contents(out) == contents(served)


async def test_a_disk_that_fills_up_meanwhile_keeps_what_has_come(
    connect, served, tmp_path, small_disk
):
    disk, progress = small_disk(tmp_path / "disk", 80), files.Progress()
    put(served / "x", pattern(72 * MIB))
    pulling = asyncio.create_task(files.pull(await connect(), "x", disk, progress=progress))
    while not progress.done_bytes:
        await asyncio.sleep(0)
    with open(disk / "filler", "wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, 16 * MIB)
    with pytest.raises(OSError, match="the disk is full"):
        await pulling
    (disk / "filler").unlink()
    assert shutil.disk_usage(disk).used > 40 * MIB
    assert (await files.pull(await connect(), "x", disk)).sent_bytes < 32 * MIB
    assert contents(disk) == contents(served)
