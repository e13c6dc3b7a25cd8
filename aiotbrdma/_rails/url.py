"""Rail URLs."""

import contextlib
import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, cast
from urllib.parse import parse_qsl, quote

# The kinds of rail. mypy refuses a comparison with any other text.
Scheme: TypeAlias = Literal["shm", "tcp", "tb", "verbs"]

DEFAULT_PORT = 7471
# All that a firewall must let through: these in TCP, and the default port in UDP.
PORTS = range(7470, 7600)
# Nothing listens on the first, so the kernel answers there. The library picks from the others.
PROBE_PORT, *FREE_PORTS = range(7520, PORTS.stop)

_FORMS = {
    "shm": "shm://NAME",
    "tcp": "tcp://HOST:PORT",
    "tb": "tb://STREAM or tb:///dev/tbstream0",
    "verbs": "verbs://HOST:PORT?device=NAME or verbs://?device=NAME",
}
_OPTIONS = {
    "shm": (),
    "tcp": ("source", "interface", "checksum", "reserve"),
    "tb": ("peer_open",),
    "verbs": ("device", "port", "gid", "peer_device", "source", "interface", "checksum", "reserve"),
}
_SWITCHES = {"on": True, "1": True, "true": True, "off": False, "0": False, "false": False}
_SWITCH_OPTIONS = ("checksum", "peer_open", "reserve")
_STREAM = re.compile(r"/[^\0]+|([0-9a-f.-]+/)?[\w.-]{1,8}")
_MAX_SHM_NAME_BYTES = 80
_HOST_AND_PORT = re.compile(
    r"(?:\[(?P<v6>[^\]\s]+)\]|(?P<host>[\w.\-]+))(?::(?P<port>[0-9]{1,5}))?"
)


@dataclass(frozen=True)
class RailUrl:
    kind: Scheme
    # A host, or the name of a shared-memory rail or a stream.
    place: str
    port: int | None = None
    options: tuple[tuple[str, str], ...] = ()

    def option(self, name: str) -> str | None:
        return dict(self.options).get(name)

    def switch(self, name: str, default: bool) -> bool:
        value = self.option(name)
        return default if value is None else _SWITCHES[value]

    def at(self, host: str, port: int) -> "RailUrl":
        return replace(self, place=host, port=port)

    def given(self, **options: str) -> "RailUrl":
        return replace(self, options=tuple(sorted((dict(self.options) | options).items())))

    def without(self, *names: str) -> "RailUrl":
        return replace(self, options=tuple(pair for pair in self.options if pair[0] not in names))

    @property
    def is_wildcard(self) -> bool:
        return self.port is not None and self.place in ("0.0.0.0", "::")

    @property
    def address(self) -> str:
        if self.port is None:
            return self.place
        return f"[{self.place}]:{self.port}" if ":" in self.place else f"{self.place}:{self.port}"

    def __str__(self) -> str:
        query = "&".join(f"{name}={quote(value, safe=':,')}" for name, value in self.options)
        return f"{self.kind}://{self.address}{'?' if query else ''}{query}"


def parse_all(urls: Iterable[str]) -> list[RailUrl]:
    return [parse(url) for url in urls]


def is_address(text: object) -> bool:
    """Whether it is meant as HOST or HOST:PORT, and not as a URL, however mistyped."""
    return (
        isinstance(text, str)
        and "/" not in text.strip().rstrip("/")
        and (text.strip().partition(":")[0].lower() not in _FORMS or ":" not in text)
    )


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def parse_either(text: str) -> RailUrl:
    """Parses a URL, or an address as a tcp:// URL."""
    if not is_address(text):
        return parse(text)
    place = text.strip().rstrip("/")
    with contextlib.suppress(ValueError):
        place = f"[{ipaddress.IPv6Address(place)}]"
    try:
        url = RailUrl("tcp", *_parse_place("tcp", place))
    except ValueError as error:
        raise ValueError(
            f"{text!r}: {error}; write HOST, HOST:PORT, or a URL such as tcp://HOST:PORT"
        ) from None
    return _with_its_link(url)


def _with_its_link(url: RailUrl) -> RailUrl:
    is_link_local = url.port is not None and url.place.startswith("fe80:")
    if is_link_local and "%" not in url.place and not url.option("interface"):
        raise ValueError(
            f"any link may have {url.place}; add this host's interface that leads there, "
            f"as in [{url.place}%thunderbolt0]"
        )
    return url


def parse(url: str) -> RailUrl:
    if not isinstance(url, str):
        is_port = isinstance(url, int)
        advice = (
            'use connect("HOST:PORT") or listen(port=N)' if is_port else "pass several as *urls"
        )
        raise TypeError(f"a rail's URL is a str, not {type(url).__name__}; {advice}")
    kind, separator, rest = url.strip().partition("://")
    kind = kind.lower()
    if not separator or kind not in _OPTIONS:
        raise ValueError(f"{url!r} is not a rail's URL; write {', '.join(_FORMS.values())}")
    place, _, query = rest.partition("?")
    try:
        options = _parse_options(kind, query.rstrip("/"))
        parsed = RailUrl(cast(Scheme, kind), *_parse_place(kind, place.rstrip("/")), options)
    except ValueError as error:
        raise ValueError(f"{url!r}: {error}; the form is {_FORMS[kind]}") from None
    return _with_its_link(parsed)


def _parse_place(kind: str, place: str) -> tuple[str, int | None]:
    if kind == "shm":
        if not place or not place.isprintable() or len(place.encode()) > _MAX_SHM_NAME_BYTES:
            raise ValueError(f"the name must have 1 to {_MAX_SHM_NAME_BYTES} printable bytes")
        return place, None
    if kind == "tb":
        if not _STREAM.fullmatch(place):
            raise ValueError("expected a stream's name, of at most 8 letters, or a device's path")
        return place, None
    if kind == "verbs" and not place:
        return place, None
    match = _HOST_AND_PORT.fullmatch(place)
    if not match:
        raise ValueError("expected a host and a port, with an IPv6 address in [brackets]")
    port = int(match["port"] or DEFAULT_PORT)
    if port > 65535:
        raise ValueError("the port must be at most 65535")
    if match["v6"]:
        # RFC 6874 writes a zone's percent sign as %25.
        return str(ipaddress.IPv6Address(re.sub(r"%25(?=.)", "%", match["v6"]))), port
    match["host"].encode("idna")
    return match["host"].lower(), port


def _parse_options(kind: str, query: str) -> tuple[tuple[str, str], ...]:
    options = {}
    for name, value in parse_qsl(query, keep_blank_values=True):
        name = name.strip().lower()
        if name not in _OPTIONS[kind]:
            raise ValueError(
                f"no option {name!r} (there is: {', '.join(_OPTIONS[kind]) or 'none'})"
            )
        if name in _SWITCH_OPTIONS:
            value = value.lower()
            if value not in _SWITCHES:
                raise ValueError(f"{name} is on or off, not {value!r}")
        if name in ("port", "gid"):
            if not re.fullmatch("[0-9]{1,3}", value) or int(value) > 255:
                raise ValueError(f"{name} is a number up to 255, not {value!r}")
            value = str(int(value))
        if name == "source":
            value = str(ipaddress.ip_address(value.strip("[]")))
        if not value or not value.isprintable():
            raise ValueError(f"{name} needs a value")
        options[name] = value
    return tuple(sorted(options.items()))
