"""Ctrl-C and SIGTERM: held back while training, and delivered once the checkpoint is saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

_STOPS = (signal.SIGINT, signal.SIGTERM)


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


class HeldSignals:
    def __init__(self, notify: Callable[[int], None] | None = None) -> None:
        self.received = 0
        self._notify = notify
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
