"""Starting a module of aiotbrdma on another host, through ssh or its like.

The remote command is the one word `sh`, which no login shell can misread. All else goes through its
input, so that nothing shows on a command line.
"""

import asyncio
import contextlib
import json
import os
import shlex
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Mapping, Sequence
from pathlib import Path

from aiotbrdma import __version__
from aiotbrdma._errors import ConnectError, explain, printable

MAX_LINE_BYTES = 1 << 20
_GREETING = "aiotbrdma is version"
_MOST_NOISE_LINES = 1000
_SSH_TIMEOUTS = "-oServerAliveInterval=10", "-oServerAliveCountMax=6", "-oConnectTimeout=10"
# A remote login has no virtual environment, so these Pythons are tried: the one in our own place,
# the one of the command on the PATH, that of the relay's unit, and the system's.
_SCRIPT = r"""
unit=/etc/systemd/system/aiotbrdma-relay.service
relays=$(sed -n 's/^ExecStart=[^"]*"\([^"]*\)".*/\1/p' $unit 2>/dev/null)
found=$(command -v aiotbrdma) && found=$(dirname "$(readlink -f "$found")")/python3
question='import aiotbrdma; print(getattr(aiotbrdma, "__version__", "0.2 or older"))'
version=none
for python in {ours} "$found" "$relays" python3; do
    other=$("$python" -P -c "$question" 2>/dev/null </dev/null) || continue
    version=$other
    [ "$version" = {version} ] && echo "{greeting} $version" && exec "$python" -P -m {module}
done; echo "{greeting} $version"; exit
"""


class LoginError(ConnectError):
    """The remote shell has not got to the host."""


def _path_there(path: Path) -> str:
    """For sh. What lies in our home is sought in the home there."""
    if path.is_relative_to(Path.home()):
        return f'"$HOME"/{shlex.quote(str(path.relative_to(Path.home())))}'
    return shlex.quote(str(path))


def _words(rsh: str, host: str, address: str) -> list[str]:
    """ssh goes by the name for its settings and keys, and by the cluster's address for the way."""
    if not (words := shlex.split(rsh)):
        raise ValueError("--rsh needs a command, such as ssh")
    if Path(words[0]).name == "ssh":
        words += _SSH_TIMEOUTS
        if address:
            words += ["-o", f"HostName={address}", "-o", f"HostKeyAlias={host.rpartition('@')[2]}"]
    return [*words, host, "sh"]


def _login_failure(host: str, words: list[str]) -> LoginError:
    login = shlex.join(word for word in words[:-1] if word not in _SSH_TIMEOUTS)
    advice = f"make `{login}` work"
    if Path(words[0]).name == "ssh" and not _has_terminal():
        advice = (
            "with no terminal it cannot ask about a new host key or for a password, "
            f"so run `{login}` once on a terminal, and make it work without a question"
        )
    return LoginError(f"{host}: {words[0]} has failed; {advice}")


def _has_terminal() -> bool:
    """Whether ssh can ask its questions, which it does not do by its input."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


async def _spawn(words: Sequence[str]) -> Process:
    """It stays on our terminal, to ask for a password, but Ctrl-C is ours to pass on."""
    return await asyncio.create_subprocess_exec(
        *words,
        stdin=PIPE,
        stdout=PIPE,
        limit=MAX_LINE_BYTES,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN),
    )


async def start_here(module: str) -> Process:
    return await _spawn([sys.executable, "-P", "-m", module])


async def start(module: str, rsh: str, host: str, address: str) -> Process:
    """Raises ConnectError, which names the host. `address` may be empty."""
    words, python = _words(rsh, host, address), Path(sys.executable)
    try:
        process = await _spawn(words)
    except OSError as error:
        raise LoginError(f"cannot run {words[0]}: {explain(error)}; see --rsh") from None
    ours = " ".join(dict.fromkeys([shlex.quote(str(python)), _path_there(python)]))
    script = _SCRIPT.format(ours=ours, version=__version__, greeting=_GREETING, module=module)
    _write(process, os.fsencode(script))
    try:
        version = await _read_version(process)
        if version == __version__:
            return process
        if version is None:
            raise _login_failure(host, words)
        has = "is not installed" if version == "none" else f"has the version {printable(version)}"
        raise ConnectError(f"{host}: aiotbrdma {has} there; install {__version__}, as here")
    except BaseException:
        await end(process, 1)
        raise


def send(process: Process, fields: Mapping[str, object]) -> None:
    """Writes a line of JSON to its input. If it has ended, its output tells so."""
    _write(process, json.dumps(fields).encode() + b"\n")


def _write(process: Process, data: bytes) -> None:
    assert process.stdin
    if not process.stdin.is_closing():
        process.stdin.write(data)


async def _read_version(process: Process) -> str | None:
    """A login may print anything first."""
    assert process.stdout
    for _ in range(_MOST_NOISE_LINES):
        if not (line := await process.stdout.readline()):
            break
        _, is_found, version = line.decode(errors="replace").partition(_GREETING)
        if is_found:
            return version.strip()
    return None


async def end(process: Process, seconds: float) -> None:
    """The far end ends when its input does. The remote shell gets so long to follow."""
    assert process.stdin
    process.stdin.close()
    try:
        async with asyncio.timeout(seconds):
            await process.wait()
    except TimeoutError:
        with contextlib.suppress(ProcessLookupError):  # it has ended just now
            process.kill()
