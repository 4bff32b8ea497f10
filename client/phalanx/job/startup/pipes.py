"""Tells the supervisor something, and never waits for it."""

import os


def send(fifo: str, line: bytes) -> bool:
    try:
        descriptor = os.open(os.fsencode(fifo), os.O_RDWR | os.O_NONBLOCK)
        try:
            return bool(os.write(descriptor, line))
        finally:
            os.close(descriptor)
    except OSError:
        return False
