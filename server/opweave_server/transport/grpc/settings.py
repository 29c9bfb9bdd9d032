"""The settings of the gRPC port, which mean the same on both transports."""

from dataclasses import dataclass

from opweave_server.transport.access import Tls

TRANSPORTS = ("native", "grpcio")
MOST_OPEN_CALLS = 4096
"""On one connection. HTTP/2 tells clients the limit, and they keep further calls waiting."""


@dataclass(frozen=True)
class GrpcSettings:
    """Times are in seconds, and the defaults are gRPC's own. Its guide to keepalive describes the pings."""

    transport: str = "native"
    tls: Tls | None = None
    """For this port alone."""
    keepalive_time: float | None = None
    """How long a client may be silent before it is pinged. None is --idle-seconds."""
    keepalive_timeout: float = 20
    permit_without_calls: bool = False
    """Whether either side may ping a connection that has no open call."""
    max_pings_without_data: int = 0
    """How many pings we send in a row with no reply between them. 0 is no limit."""
    min_ping_interval: float = 300
    """A client's ping is a strike if it follows the last one sooner than this, with no reply between them."""
    max_ping_strikes: int = 2
    """More strikes than this close the connection. 0 is no limit."""
    max_age: float | None = None
    """None is --max-connection-age."""
    max_age_grace: float | None = None
    """How long the open calls of a connection may go on once it is too old. None or 0 is no limit."""
