"""Ctrl-C and SIGTERM: held back while training, and delivered once the checkpoint is saved.

A second Ctrl-C does not wait.
"""

import functools
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NoReturn

_STOPS = (signal.SIGINT, signal.SIGTERM)
SAME_KEYPRESS_SECONDS = 1.0  # launchers pass a signal on, so one keypress may arrive twice


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number
        self.exit_status = 128 + number


def raise_on_signals() -> None:
    """Make both signals raise `Interrupted`, for the life of a command-line process."""

    def handler(number: int, frame: FrameType | None) -> NoReturn:
        raise Interrupted(number)

    for number in _STOPS:
        signal.signal(number, handler)
    _watch_for_a_second_ctrl_c()


@functools.cache
def _watch_for_a_second_ctrl_c() -> socket.socket:
    """A handler runs only once a native call has returned. A thread can hear the signal before."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    threading.Thread(target=_watch, args=(reader,), daemon=True).start()
    return writer  # the cache keeps it open


def _watch(reader: socket.socket) -> None:
    presses = _Presses()
    while numbers := reader.recv(1):
        if numbers[0] == signal.SIGINT and presses.is_second():
            _end_at_once()


def _end_at_once() -> NoReturn:
    try:
        import psutil

        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
        os.write(2, b"\nStopped at once. `cnn-lab resume` goes on from the last checkpoint.\n")
    finally:
        os._exit(128 + signal.SIGINT)


class _Presses:
    def __init__(self) -> None:
        self._first: float | None = None

    def is_second(self) -> bool:
        """Count a SIGINT, and say whether it comes from a later keypress than the first."""
        self._first = self._first or time.monotonic()
        return time.monotonic() - self._first > SAME_KEYPRESS_SECONDS


class HeldSignals:
    def __init__(self, notify: Callable[[int], None] | None = None) -> None:
        self.received = 0
        self._notify = notify
        self._presses = _Presses()
        self._numbers = (
            list(_STOPS) if threading.current_thread() is threading.main_thread() else []
        )
        # submitit requeues a job from its SIGUSR2 handler; save before it does.
        requeue = getattr(signal, "SIGUSR2", None)
        if self._numbers and requeue and callable(signal.getsignal(requeue)):
            self._numbers.append(requeue)

    def install(self) -> None:
        for number in self._numbers:
            signal.signal(number, self._record)

    def note(self, number: int) -> None:
        """Hold a signal that another process received, unless one is held already."""
        self.received = self.received or number

    def _record(self, number: int, frame: FrameType | None) -> None:
        # Under the Python API nothing watches, because the process is not ours to end.
        watched = _watch_for_a_second_ctrl_c.cache_info().currsize
        if number == signal.SIGINT and not watched and self._presses.is_second():
            raise Interrupted(number)
        if not self.received or number not in _STOPS:  # pre-emption sends SIGTERM, then SIGUSR2
            self.received = number
        if self._notify:
            self._notify(number)

    @contextmanager
    def holding(self) -> Iterator[None]:
        previous = {number: signal.getsignal(number) for number in self._numbers}
        self.install()
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def deliver(self) -> None:
        """Hand a held signal to whoever was listening before, and stop even if they do not."""
        if self.received:
            signal.raise_signal(self.received)
            raise Interrupted(self.received)
