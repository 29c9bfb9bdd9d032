"""What the connections of one HTTP port share."""

from dataclasses import dataclass

from opweave_server.api.service import Service
from opweave_server.protocol.errors import RequestError
from opweave_server.transport.access import Access
from opweave_server.transport.http.router import Router


@dataclass
class Site:
    service: Service
    router: Router
    access: Access
    limit: int
    """The most bytes of one body. It is 0 on a port that takes no inference."""

    def count(self, error: RequestError, name: str = "") -> RequestError:
        """Count a request that reaches no model in the metrics, if this port takes inference."""
        return self.service.count(error, name) if self.limit else error
