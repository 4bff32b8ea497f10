"""What the two ends of a connection must agree on: gRPC's options, encryption and tokens."""

import hashlib
import os
from dataclasses import dataclass
from typing import Any

MESSAGE_BYTES_MAX = 512 << 20  # Orders for a node full of jobs, each as large as a job may be.
REQUEST_BYTES_MAX = 4 << 20
BATCH_JOBS_MAX = 500
BATCH_BYTES_MAX = 32 << 20  # Of its jobs as they are stored, each with the environment that they share.
EXCHANGE_REQUESTS_MAX = 64  # One message of the `Exchange` stream may carry this many.
LANES_MAX = 256  # A relay carries the streams of at most this many nodes.
NONCE_BYTES = 16
TOKEN_PREFIX = "phx_"  # So that one can be recognised, and kept out of a job's environment.
TICKET_PREFIX = "phxt_"
# This comes with an UNAVAILABLE that is about a node, and not about the scheduler.
NODE_IS_AWAY = "phalanx-node-is-away"
TASK_METADATA = "phalanx-task"
SECRET_VARIABLES = ("PHALANX_TOKEN", "PHALANX_JOIN", "PHALANX_STORE")

CHANNEL_OPTIONS: list[tuple[str, int]] = [
    # gRPC's own back-off grows to two minutes, long after a scheduler has come back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Despite its name, this is how long one attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", 4000),
    # A host that loses power closes no connection; only a ping finds that out.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
    # Without this, two channels to one address share a connection, and logs could delay beats.
    ("grpc.use_local_subchannel_pool", 1),
    # A shell's http_proxy is meant for downloads, not for the cluster next door.
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", MESSAGE_BYTES_MAX),
]

SERVER_OPTIONS: list[tuple[str, int]] = [
    # Otherwise a second scheduler would quietly share the port.
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    # gRPC would ping after each beat to size its window, for an eighth of the scheduler's CPU time. A fixed
    # window still carries logs at 13 MB/s over a round trip of 50 ms.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1 << 20),
    # A whole fleet reconnects at once after a restart. gRPC would cancel those that have waited for 30 s,
    # and they would go to the back of the line.
    ("grpc.server_max_unrequested_time_in_server", 600),
    ("grpc.server.max_pending_requests", 50_000),
    ("grpc.server.max_pending_requests_hard_limit", 50_000),
    ("grpc.max_receive_message_length", REQUEST_BYTES_MAX),
]


def authorization(token: str) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {token}"),)


def new_token() -> str:
    return f"{TOKEN_PREFIX}{os.urandom(24).hex()}"


def digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()  # Tokens are random, so there is nothing to stretch.


@dataclass(frozen=True, slots=True)
class Route:
    """How to reach the scheduler. Of several addresses, only the leader's answers."""

    addresses: tuple[str, ...]
    authority: str = ""  # The certificate to trust, in PEM. With none, nothing is encrypted.

    def __str__(self) -> str:
        return ",".join(self.addresses)

    def channel(self, address: str, api: Any) -> Any:
        """`api` is `grpc` or `grpc.aio`."""
        if not self.authority:
            return api.insecure_channel(address, CHANNEL_OPTIONS)
        import grpc  # Reading a client's files must not pay for it.

        return api.secure_channel(
            address, grpc.ssl_channel_credentials(self.authority.encode()), CHANNEL_OPTIONS
        )


def mistrust(details: str) -> str | None:
    """Say why the scheduler's certificate was not accepted, from gRPC's words for a failure to connect."""
    said = details.lower()
    if "certificate has expired" in said:
        return "its certificate has expired; its administrator must run `phalanx renew`"
    if "is not in peer certificate" in said or "hostname verification" in said:
        return "its certificate is not for that name; use its usual address, or see `phalanx renew --help`"
    if "certificate_verify_failed" in said:
        return "its certificate is not from this cluster's authority; get the client file or invitation anew"
    return None
