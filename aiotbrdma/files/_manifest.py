"""The list of what a copy has, and how its bytes are cut into pieces and blocks.

A piece is the unit that has a digest. A block is the pieces that are asked for together. All hosts
of a copy cut alike, so that each can pass a block on.
"""

import base64
import bisect
import errno
import os
import stat
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from xxhash import xxh3_128_hexdigest

from aiotbrdma._errors import printable

PIECE_BYTES = 1 << 20
BLOCK_BYTES = 4 << 20
# The last piece of a block may reach beyond it.
BUFFER_BYTES = BLOCK_BYTES + PIECE_BYTES
BLOCK_PIECES = 256
PAGE_ENTRIES = 1024
MAX_ENTRIES, MAX_PATH_LENGTH, MAX_MANIFEST_LENGTH = 20_000_000, 4096, 4 << 30
MAX_PROBLEMS = 1000
# FAT keeps times in steps of two seconds.
COARSEST_TIME_NS = 2 * 10**9
STAGING_PREFIX = ".aiotbrdma-partial-"
# In the place of a digest.
HOLE = ""
MALFORMED = "the peer's list of files is malformed"

_FORBIDDEN_NAMES = frozenset(["", ".", ".."])


class Entry(NamedTuple):
    """A directory, a link or a file."""

    # Within the tree. Empty for the tree, or the lone file, itself.
    path: str
    # With its type, as in st_mode.
    mode: int
    mtime_ns: int
    size: int
    # Less than the size if the file has holes.
    room: int
    link: str


class Group(NamedTuple):
    """Files of one directory, or else one directory or link. Its entries are kept as columns, so
    that a file which has not changed costs no object of its own."""

    directory: str
    names: list[str]
    modes: Sequence[int]
    mtimes_ns: Sequence[int] = (0,)
    sizes: Sequence[int] = (0,)
    rooms: Sequence[int] = (0,)
    link: str = ""

    def path(self, at: int) -> str:
        return f"{self.directory}/{self.names[at]}" if self.directory else self.names[at]

    def entry(self, at: int) -> Entry:
        size = self.sizes[at]
        room = min(self.rooms[at], size)
        return Entry(self.path(at), self.modes[at], self.mtimes_ns[at], size, room, self.link)

    def fields(self) -> list[str]:
        """Returns it as a message carries it."""
        numbers = array("q")
        for column in (self.modes, self.mtimes_ns, self.sizes, self.rooms):
            numbers.extend(column)
        return [self.directory, "/".join(self.names), base64.b64encode(numbers).decode(), self.link]


class Manifest:
    """Numbers the entries of a copy. Each comes after its directory."""

    def __init__(self) -> None:
        self.groups: list[Group] = []
        # The number of each group's first entry.
        self.starts: list[int] = []
        self.sizes = array("q")
        # Links count too.
        self.files = 0

    def add(self, group: Group) -> None:
        self.groups.append(group)
        self.starts.append(len(self))
        self.sizes.extend(group.sizes)
        if not stat.S_ISDIR(group.modes[0]):
            self.files += len(group.names)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> Entry:
        at = bisect.bisect(self.starts, index) - 1
        return self.groups[at].entry(index - self.starts[at])

    def __iter__(self) -> Iterator[Entry]:
        return (group.entry(at) for group in self.groups for at in range(len(group.names)))


# The entry's number, an offset and a length.
Piece: TypeAlias = tuple[int, int, int]
# Of a piece: its digest, if its bytes follow; HOLE; True if the asker's digest is right; and False
# if the file cannot be read after all.
Verdict: TypeAlias = str | bool


class Block(NamedTuple):
    number: int
    pieces: list[Piece]
    # The number of the one before it that is wanted too, or -1.
    previous: int


def blocks_of(sizes: Sequence[int], wanted: Iterable[int], nbytes: int) -> Iterator[Block]:
    """`wanted` are the numbers of files, in order. What is not wanted changes no block's number."""
    least, position, counted = nbytes // BLOCK_PIECES, 0, 0
    block = Block(-1, [], -1)
    for index in wanted:
        while counted < index:
            position += max(sizes[counted], least)
            counted += 1
        size = sizes[index]
        for offset in range(0, size or 1, PIECE_BYTES):
            if (number := (position + offset) // nbytes) != block.number:
                if block.pieces:
                    yield block
                block = Block(number, [], block.number)
            block.pieces.append((index, offset, min(size - offset, PIECE_BYTES)))
    if block.pieces:
        yield block


def read_piece(fd: int, offset: int, place: memoryview, *, may_be_hole: bool) -> str | None:
    """Returns its digest, or None if the file is too short."""
    if may_be_hole and place:
        try:
            if os.lseek(fd, offset, os.SEEK_DATA) >= offset + len(place):
                return HOLE
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            return HOLE if os.fstat(fd).st_size >= offset + len(place) else None
    return xxh3_128_hexdigest(place) if os.preadv(fd, [place], offset) == len(place) else None


def pack(
    pieces: Sequence[Piece],
    known: Sequence[str | None],
    buffer: memoryview,
    read: Callable[[Piece, str | None, memoryview], Verdict],
) -> tuple[list[Verdict], int]:
    """Lays the pieces that the asker lacks end to end. Returns all verdicts, and that length.

    `read` gets a piece, the asker's digest and a place to fill. It returns the digest, or False.
    """
    verdicts: list[Verdict] = []
    end = 0
    for piece, theirs in zip(pieces, known, strict=True):
        digest = read(piece, theirs, buffer[end : end + piece[2]])
        verdicts.append(True if digest == theirs else digest)
        if digest not in (theirs, HOLE, False):
            end += piece[2]
    return verdicts, end


def statuses_in(directory: str, names: Sequence[str]) -> list[os.stat_result | None]:
    """Returns the status of each name, following no link. It is None where that fails."""
    statuses: list[os.stat_result | None] = []
    try:
        fd = os.open(directory, os.O_PATH | os.O_DIRECTORY)
    except OSError:
        return [None] * len(names)
    try:
        for name in names:
            try:
                statuses.append(os.lstat(name, dir_fd=fd))
            except OSError:
                statuses.append(None)
    finally:
        os.close(fd)
    return statuses


def stays_inside(link: str, depth: int) -> bool:
    """Whether a link so many directories deep leads into the tree, whatever other links do."""
    parts = [part for part in link.split("/") if part not in ("", ".")]
    ups = parts.count("..")
    is_plain = link and not link.startswith("/") and "\0" not in link
    return bool(is_plain) and ups <= depth and parts[:ups] == [".."] * ups


class Problems:
    """What one end has had to leave out."""

    def __init__(self) -> None:
        self.count, self._lock = 0, threading.Lock()
        # Each is an errno and a text.
        self.listed: list[tuple[int, str]] = []

    def note(self, number: int | None, text: str) -> None:
        with self._lock:
            self.count += 1
            if len(self.listed) < MAX_PROBLEMS:
                self.listed.append((number or errno.EIO, text))

    def fields(self) -> dict[str, Any]:
        return {"problems": self.listed, "count": self.count}


# ---- What a peer has sent ----


def _forbidden(what: str, text: str) -> ValueError:
    return ValueError(f"the peer sent the forbidden {what} {printable(repr(text))}")


def check_names(names: Sequence[str]) -> None:
    """Raises unless each names something within a directory."""
    text = "/" + "/".join(names)
    if text.count("/") != len(names) or "\0" in text or not _FORBIDDEN_NAMES.isdisjoint(names):
        wrong = (name for name in names if name in _FORBIDDEN_NAMES or {"/", "\0"} & set(name))
        raise _forbidden("name", next(wrong))
    if f"/{STAGING_PREFIX}" in text:
        raise ValueError(f"names that begin with {STAGING_PREFIX} are kept for half-done copies")


def _read_group(fields: object) -> Group:
    match fields:
        case [str(directory), str(text), str(encoded), str(link)]:
            count = len(names := text.split("/"))
        case _:
            raise ValueError(MALFORMED)
    try:
        numbers = array("q", base64.b64decode(encoded))
    except ValueError:
        raise ValueError(MALFORMED) from None
    if len(numbers) != 4 * count:
        raise ValueError(MALFORMED)
    modes, mtimes_ns, sizes, rooms = (numbers[at * count : (at + 1) * count] for at in range(4))
    kinds = {mode & ~0o777 for mode in set(modes)}
    if kinds == {stat.S_IFREG}:
        is_sound = min(sizes) >= 0 and min(rooms) >= 0
    else:
        is_sound = kinds <= {stat.S_IFDIR, stat.S_IFLNK} and count == 1 and not sizes[0]
    if not is_sound or (link and kinds != {stat.S_IFLNK}):
        raise ValueError(MALFORMED)
    return Group(directory, names, modes, mtimes_ns, sizes, rooms, link)


class ManifestReader:
    """Builds a peer's manifest, of which nothing can lead outside the tree."""

    def __init__(self) -> None:
        self.manifest, self._length = Manifest(), 0
        # The names in each directory.
        self._directories: dict[str, set[str]] = {}

    def extend(self, page: object) -> None:
        if not isinstance(page, list):
            raise ValueError(MALFORMED)
        for group in map(_read_group, page):
            self._check_place(group)
            if stat.S_ISDIR(group.modes[0]):
                self._directories[group.path(0)] = set()
            elif stat.S_ISLNK(group.modes[0]):
                path = group.path(0)
                if not path or not stays_inside(group.link, path.count("/")):
                    raise _forbidden("link", group.link)
            self.manifest.add(group)
        if len(self.manifest) > MAX_ENTRIES or self._length > MAX_MANIFEST_LENGTH:
            raise ValueError(f"a copy has at most {MAX_ENTRIES:,} files; copy it in parts")

    def _check_place(self, group: Group) -> None:
        directory, names = group.directory, group.names
        if not self.manifest and (directory, names) == ("", [""]):
            return  # the tree itself
        check_names(names)
        longest = len(directory) + max(map(len, names))
        if (siblings := self._directories.get(directory)) is None or longest > MAX_PATH_LENGTH:
            raise _forbidden("name", group.path(0))
        expected = len(siblings) + len(names)
        siblings.update(names)
        if len(siblings) != expected:
            raise ValueError(MALFORMED)
        self._length += len(directory) * len(names) + sum(map(len, names)) + len(group.link)


def read_request(request: Any, entries: Manifest) -> tuple[list[Piece], list[str | None]]:
    """The pieces, and the digests of what the asker has in their places."""
    try:
        pieces = [(index, offset, length) for index, offset, length in request["pieces"]]
        known = request["known"] or [None] * len(pieces)
        if not all(digest is None or type(digest) is str for digest in known):
            raise TypeError
        is_sound = len(pieces) == len(known) <= BLOCK_PIECES + 1 and all(
            (index | offset | length) >= 0
            and offset + length <= entries.sizes[index]
            and stat.S_ISREG(entries[index].mode)
            for index, offset, length in pieces
        )
    except (TypeError, ValueError, LookupError):
        is_sound = False
    if not is_sound or sum(length for *_, length in pieces) > BUFFER_BYTES:
        raise ValueError("the peer's request for files is malformed")
    return pieces, list(known)
