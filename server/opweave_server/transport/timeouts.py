"""How long a connection may stay, on either transport."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Lifetimes:
    idle: float
    """Seconds without a byte either way, while we owe the client nothing."""
    age: float | None

    @property
    def greeting(self) -> float:
        """Seconds for a handshake, or for the headers of a request."""
        return self.idle / 4
