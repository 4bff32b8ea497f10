"""What may be sent to every viewer, and how it is packed."""

import gzip

import msgspec

from phalanx_proto.protocol import Cause

# What is said of such an end may quote the job's command or its directories.
PRIVATE_CAUSES = frozenset({Cause.LAUNCH_FAILED, Cause.LAUNCH_REFUSED, Cause.FENCED})


def pack(value: object) -> bytes:
    return gzip.compress(msgspec.json.encode(value), compresslevel=4)
