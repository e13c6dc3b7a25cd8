"""One line of `aiotbrdma doctor`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    topic: str
    status: Literal["ok", "note", "problem"]
    text: str
    fix: str = ""
