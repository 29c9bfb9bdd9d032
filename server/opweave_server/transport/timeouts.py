"""How long a connection may stay, on either transport."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Timeouts:
    """The values of --idle-seconds and --max-connection-age."""

    idle: float
    """Seconds without a byte either way, while we owe the client nothing."""
    age: float | None

    @property
    def handshake(self) -> float:
        """Seconds for a handshake, or for the headers of a request."""
        return self.idle / 4
