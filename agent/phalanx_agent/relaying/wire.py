"""A connection between a node and its relay, which carries parcels with their lengths before them."""

import asyncio
from typing import Protocol

from google.protobuf.message import DecodeError

from phalanx_proto.v1 import agents_pb2 as pb

SILENT_PINGS = 3
PING = pb.Parcel()


class Sender(Protocol):
    def send(self, parcel: pb.Parcel) -> None: ...

    def close(self) -> None: ...


class Wire:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    def send(self, parcel: pb.Parcel) -> None:
        if not self._writer.is_closing():
            data = parcel.SerializeToString()
            self._writer.write(len(data).to_bytes(4) + data)

    async def receive(self, bytes_max: int) -> pb.Parcel | None:
        """Returns None once the connection is over, or has brought anything but a parcel within the limit."""
        try:
            size = int.from_bytes(await self._reader.readexactly(4))
            return pb.Parcel.FromString(await self._reader.readexactly(size)) if size <= bytes_max else None
        except (OSError, EOFError, DecodeError):
            return None

    def close(self) -> None:
        self._writer.transport.abort()  # A close would wait for a dead peer to take what is unsent.
