"""Protobuf messages from the descriptor sets that `make proto` compiles."""

import pkgutil

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool


def private_pool(package: str, resource: str) -> DescriptorPool:
    """A pool of its own: in the default one, our `inference` package would clash with tritonclient's."""
    pool = DescriptorPool()
    for file in FileDescriptorSet.FromString(pkgutil.get_data(package, resource) or b"").file:
        pool.Add(file)
    return pool
