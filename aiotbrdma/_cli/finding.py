"""One line of `aiotbrdma doctor`."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from rich.text import Text

Status: TypeAlias = Literal["ok", "note", "problem"]
_STYLES = {"ok": "green", "note": "yellow", "problem": "bold red"}


@dataclass(frozen=True)
class Finding:
    topic: str
    status: Status
    text: str
    fix: str = ""

    def __rich__(self) -> Text:
        text = Text.assemble(
            (f"{self.status:8}", _STYLES[self.status]), f"{self.topic:12}", self.text
        )
        return text.append(f"\n{'':15}fix: {self.fix}", "bold") if self.fix else text
