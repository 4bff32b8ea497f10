"""The descriptors that a supervisor waits on, each with what to do when it can be read."""

import os
import selectors
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

READ_BYTES = 1 << 16


class Poller:
    def __init__(self) -> None:
        self._selector = selectors.PollSelector()

    def watch(self, descriptor: int, handler: Callable[[], object]) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, handler)

    def drop(self, descriptor: int) -> Callable[[], object]:
        """Returns its handler. It stays open, so that its number is never reused while something names it."""
        handler: Callable[[], object] = self._selector.unregister(descriptor).data
        return handler

    @contextmanager
    def woken_by(self, number: int) -> Iterator[None]:
        """Have a signal end any wait."""
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(number, lambda *_: None)
        self.watch(woken, partial(os.read, woken, READ_BYTES))
        yield
        signal.set_wakeup_fd(-1)
        self.drop(woken)
        os.close(woken)
        os.close(wake)

    def __contains__(self, descriptor: int) -> bool:
        return descriptor in self._selector.get_map()

    def handle_ready(self, wait_s: float) -> None:
        for key, _ in self._selector.select(wait_s):
            if self._selector.get_map().get(key.fd) is key:  # An earlier handler may have dropped it.
                key.data()
