"""The end of a copy that has the files, and whoever directs a copy for it."""

import itertools

import aiotbrdma as rdma
from aiotbrdma.files import _blocks
from aiotbrdma.files._manifest import Manifest, Piece, Verdict
from aiotbrdma.files._paths import Scope, Selection
from aiotbrdma.files._protocol import Message, Progress, note_totals, on_thread, receive_json
from aiotbrdma.files._source import Source

# So that a cancellation ends the walk soon.
_STEPS_AT_ONCE = 64


class Sender:
    def __init__(self, selection: Selection, scope: Scope, *, keeps_links: bool) -> None:
        self._source, self._disk = Source(selection, scope, keeps_links=keeps_links), _blocks.Disk()
        self.header, self.entries = self._source.header, self._source.entries

    async def walk(self) -> "Sender":
        steps = self._source.walk()
        while await on_thread(list)(itertools.islice(steps, _STEPS_AT_ONCE)):
            pass
        return self

    async def serve_blocks(self, connection: rdma.Connection) -> None:
        await _blocks.serve(connection, self.entries, self._supply)

    async def _supply(
        self, pieces: list[Piece], known: list[str | None], buffer: memoryview
    ) -> tuple[list[Verdict], int]:
        return await self._disk.work(len(pieces), self._source.read, pieces, known, buffer)

    def outcome(self) -> Message:
        return self._source.problems.fields()


async def follow(connection: rdma.Connection, entries: Manifest, progress: Progress) -> Message:
    """Keeps `progress` up to date from the receiver's reports, and returns its outcome."""
    note_totals(entries, progress)
    while True:
        match report := await receive_json(connection):
            case {"done": int(done), "sent": int(sent)} if (
                0 <= sent <= done <= progress.total_bytes
            ):
                progress.done_bytes, progress.sent_bytes = done, sent
        if "files" in report:
            return report
