"""What the connections of one HTTP port share."""

from dataclasses import dataclass

from opweave_server.api.service import Service
from opweave_server.protocol.errors import RequestError
from opweave_server.transport.access import Access
from opweave_server.transport.http.router import Router

MOST_BYTES_ARRIVING = 1 << 30


@dataclass
class Site:
    service: Service
    router: Router
    access: Access
    limit: int
    """The most bytes of one body. It is 0 on a port that takes no inference."""
    arriving: int = 0
    """The bytes so far of the large bodies that are still being received."""

    @property
    def is_full(self) -> bool:
        return self.arriving > max(MOST_BYTES_ARRIVING, 2 * self.limit)

    def count(self, error: RequestError) -> RequestError:
        """Count a request that reaches no model in the metrics, if this port takes inference."""
        return self.service.count(error) if self.limit else error
