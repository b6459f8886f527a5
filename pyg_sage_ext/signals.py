"""SIGTERM as an exception, so that a terminated process cleans up as it does for Ctrl-C."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

SIGTERM_EXIT_CODE = 128 + signal.SIGTERM


class SigtermInterrupt(KeyboardInterrupt):
    """The process received SIGTERM."""


def is_main_thread() -> bool:
    """Whether the calling thread may set signal handlers."""
    return threading.current_thread() is threading.main_thread()


def raise_sigterm_interrupt(*_: Any) -> None:
    raise SigtermInterrupt


@contextmanager
def handle_sigterm() -> Iterator[None]:
    """Raise `SigtermInterrupt` on SIGTERM, unless the program has a handler of its own."""
    if not is_main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, raise_sigterm_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
