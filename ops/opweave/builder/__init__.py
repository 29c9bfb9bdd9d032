"""What an op's author uses: the builder, `op`, the registry and quantisation.

The names below are what the server may use. The engine itself imports the modules.
"""

from opweave.builder.registry import all_ops

__all__ = ["all_ops"]
