"""Ending a command that has no end of its own."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import Event


@contextmanager
def until_interrupted() -> Iterator[Event]:
    """Ctrl-C and a service manager's stop set the event, so that what is being written is kept."""
    stop = Event()
    with ExitStack() as undo:
        for kind in (signal.SIGINT, signal.SIGTERM):
            undo.callback(signal.signal, kind, signal.signal(kind, lambda *_: stop.set()))
        yield stop
