"""The engine's half of messages that are matched by tag. _native/include/aiotbrdma_tags.h describes
the calls."""

import math
from collections.abc import Sequence

from aiotbrdma._engine.engine import Engine
from aiotbrdma._engine.native import Handle, ffi, lib, owned

EAGER_BYTES = lib.TBR_EAGER_BYTES
PENDING, DOES_NOT_FIT = lib.TBR_PENDING, lib.TBR_DOES_NOT_FIT
ANY = -1
# In the place of a transfer's number.
ALL_THAT_HAVE_LEFT = 0

send_copy, send, receive = lib.tbr_tags_send_copy, lib.tbr_tags_send, lib.tbr_tags_receive
wait, cancel, end = lib.tbr_tags_wait, lib.tbr_tags_cancel, lib.tbr_tags_end
report, loss = lib.tbr_tags_report, lib.tbr_tags_loss


def open_tags(engine: Engine, group: int, partners: Sequence[tuple[Handle, int, int]]) -> Handle:
    """Starts matching by tag with these partners, each of which is as a struct tbr_partner."""
    made = lib.tbr_tags_new(parent := engine.native, group, partners, len(partners))
    return owned(made, lib.tbr_tags_free, parent, *(connection for connection, *_ in partners))


def form_of(dtype: str = "", shape: Sequence[int] = (), itemsize: int = 1) -> Handle:
    count, lengths = math.prod(shape), [length for length in shape if length != 1]
    if (surplus := len(lengths) - lib.TBR_FORM_AXES) > 0:
        lengths[1 : surplus + 2] = [hash(tuple(lengths[1 : surplus + 2])) % 2**64]
    fields = {"nbytes": count * itemsize, "count": count, "lengths": lengths, "axes": len(lengths)}
    return ffi.new(
        "struct tbr_form *", fields | {"is_flat": len(shape) < 2, "dtype": dtype.encode()}
    )


def describe(form: Handle) -> str:
    return (
        f"{list(form.lengths[0 : form.axes])} x {ffi.string(form.dtype).decode(errors='replace')}"
    )
