"""The gRPC options that the two ends of a connection must agree on."""

MESSAGE_BYTES_MAX = 512 << 20  # Orders for a node full of jobs, each as large as a job may be.
REQUEST_BYTES_MAX = 4 << 20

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
    # A whole fleet reconnects at once after a restart.
    ("grpc.server.max_pending_requests", 50_000),
    ("grpc.server.max_pending_requests_hard_limit", 50_000),
    ("grpc.max_receive_message_length", REQUEST_BYTES_MAX),
]


def authorization(token: str) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {token}"),)
