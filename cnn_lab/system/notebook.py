"""A progress bar for Jupyter, whose output is no terminal."""

import html
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

SECONDS_BETWEEN_UPDATES = 0.5


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


@contextmanager
def notebook_bar(label: str, expected: int | None, done: int) -> Iterator[Callable[..., None]]:
    """One output that is updated in place, and emptied at the end."""
    handle = sys.modules["IPython"].display.display({}, raw=True, display_id=True)
    shown_at = 0.0

    def advance(amount: int, total: int | None = None) -> None:
        nonlocal done, expected, shown_at
        done, expected = done + amount, total or expected
        if time.monotonic() - shown_at > SECONDS_BETWEEN_UPDATES:
            shown_at, share = time.monotonic(), done / expected if expected else 0
            bar = f'{html.escape(label)} <progress value="{share:.3f}"></progress> {share:.0%}'
            handle.update({"text/html": bar, "text/plain": f"{label} {share:.0%}"}, raw=True)

    try:
        yield advance
    finally:
        handle.update({"text/plain": ""}, raw=True)
