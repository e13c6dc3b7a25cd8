"""Letting an operation go only as far as its bytes are ready."""

from aiotbrdma._engine.native import Handle, ffi, lib


class Pace:
    """Pass `native` as the request's `pace`. Any one thread may then use the rest.

    Attributes:
        moved: the engine is done with so many of the first bytes.
    """

    connection: Handle = None
    moved, is_over = 0, False

    def __init__(self, nbytes: int) -> None:
        self.native, self._nbytes, self._allowed = ffi.new("struct tbr_pace *"), nbytes, 0

    def allow(self, nbytes: int, *, may_end: bool) -> None:
        self._allowed = self._nbytes + 1 if may_end else min(nbytes, self._nbytes)
        self.look()

    def look(self) -> bool:
        """Updates `moved`, and returns whether the operation still runs."""
        moved = lib.tbr_pace(self.connection, self.native, self._allowed) if self.connection else -1
        self.moved = max(self.moved, moved)
        if moved < 0:
            self.connection, self.is_over = None, True
        return not self.is_over

    def fail(self) -> None:
        if self.connection:
            lib.tbr_pace_fail(self.connection, self.native)
        self.connection, self.is_over = None, True
