"""One loaded version of a model."""

from dataclasses import dataclass, field
from typing import Any

from opweave_server.protocol.messages import Message
from opweave_server.scheduling.pipeline import Pipeline


@dataclass
class Version:
    pipeline: Pipeline
    config: Message
    """As published: the user's, completed."""
    batches: bool
    why: str
    """Why it batches, or why not."""
    warnings: list[str] = field(default_factory=list)

    def metadata(self, versions: list[str]) -> dict[str, Any]:
        signature = self.pipeline.signature
        return {
            "name": signature.name,
            "versions": versions,
            "platform": self.config.platform or self.config.backend,
            "inputs": [port.metadata() for port in signature.inputs],
            "outputs": [port.metadata() for port in signature.outputs],
        }
