"""The process that stays beside a command, with a thread for each process that opens the device."""

import contextlib
import importlib
import logging
import os
import resource
import select
import socket
import threading
from collections.abc import Sequence
from pathlib import Path

from aiotbrdma import _settings
from aiotbrdma._engine.native import process_fd
from aiotbrdma._run import descendants

logger = logging.getLogger("aiotbrdma")

_LOOK_SECONDS = 0.02
_CONTROL_PLANE = "aiotbrdma.verbs._setup.requests"


class Helper:
    def __init__(
        self, server: socket.socket, name: str, rails: Sequence[str], scratch: Path
    ) -> None:
        self._server, self._name, self._rails, self._scratch = server, name, rails, scratch
        self._threads: list[threading.Thread] = []
        self._was_opened = self._had_peer = False

    def serve(self, command_fd: int) -> None:
        """Until the command has ended, and with it every process that it has started."""
        # Each process of the command, and each of its ports, costs descriptors here.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        # It loads while the command starts, and nobody waits for it if that ends first.
        threading.Thread(target=importlib.import_module, args=[_CONTROL_PLANE], daemon=True).start()
        self._serve_until_end(command_fd)
        while (pids := descendants.find(self._name, self._scratch)) or self._is_busy():
            self._let_go_of_errors(pids)
            with contextlib.suppress(ProcessLookupError):
                self._serve_until_end(process_fd(pids[0]) if pids else None)

    def tell_of_disuse(self) -> None:
        if _settings.replaces_gloo():
            if not (self._scratch / _settings.REPLACEMENT_MARK).exists():
                logger.warning(
                    "no process group ran on aiotbrdma in this command; if one should have, "
                    "install aiotbrdma for the command's Python"
                )
        elif not self._was_opened:
            logger.info("the command ended, and had never opened the device")
        elif not self._had_peer:
            logger.info("the command opened the device, but never connected through it")

    def _is_busy(self) -> bool:
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        return bool(self._threads)

    def _let_go_of_errors(self, pids: list[int]) -> None:
        """Whoever reads the command's errors must not wait for a daemon that has closed its own."""
        if pids and not any(map(descendants.shares_our_errors, pids)):
            with open(os.devnull, "wb") as nothing:
                os.dup2(nothing.fileno(), 2)

    def _serve_until_end(self, process_fd: int | None) -> None:
        """With no process, for a moment."""
        watch = select.poll()
        watch.register(self._server, select.POLLIN)
        if process_fd is not None:
            watch.register(process_fd, select.POLLIN)
        patience = 1000 * _LOOK_SECONDS if process_fd is None else None
        while self._server.fileno() in dict(watch.poll(patience)):
            self._is_busy()
            self._threads.append(
                threading.Thread(target=self._attend, args=(self._server.accept()[0],))
            )
            self._threads[-1].start()
        if process_fd is not None:
            os.close(process_fd)

    def _attend(self, program: socket.socket) -> None:
        self._was_opened = True
        if importlib.import_module(_CONTROL_PLANE).serve_program(program, self._rails):
            self._had_peer = True
