"""The short way to decode a request that differs from an earlier one only in its id and its tensors' data.

C cuts those parts out of a request, which leaves its outline. The first request with an outline is decoded and checked
in full, and what that showed is kept as its layout. Later ones only have their data read and checked. Without the C
kernels, every request is decoded in full.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from opweave.kernels import HAS_C
from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import Incoming, RequestedOutput, Signature

Cut: TypeAlias = tuple[bytes, str | None, list[bytes]]
"""A request's outline, its id and its tensors' data. A large part is a view of the request rather than a copy."""
Cutter: TypeAlias = Callable[[bytes | memoryview], Cut | None]
"""It gives None for a request that is unusual."""
_MOST_LAYOUTS = 512

cut_message: Cutter
cut_json: Cutter
if HAS_C:
    from opweave.kernels import _native

    cut_message, cut_json = _native.cut_infer_message, _native.cut_infer_json
else:
    cut_message = cut_json = lambda _: None


@dataclass(frozen=True, slots=True)
class Layout:
    """All that follows from a valid outline."""

    inputs: Sequence[Incoming]
    wanted: Sequence[RequestedOutput]
    parameters: Mapping[str, Any]
    sizes: Sequence[int] = ()
    """The bytes of each input, if they follow the JSON of an HTTP body."""


def remember(
    signature: Signature, key: Hashable, request: Request, inputs: Sequence[Incoming], sizes: Sequence[int] = ()
) -> None:
    """Keep the layout of a request that has been decoded in full, and none of whose inputs is in shared memory."""
    # A region may be unregistered at any time, and an input that needs quantising has a further step.
    if any(wanted.span for wanted in request.wanted) or any(each.datatype != each.tensor.datatype for each in inputs):
        return
    if len(signature.layouts) >= _MOST_LAYOUTS:
        signature.layouts.clear()
    signature.layouts[key] = Layout(inputs, request.wanted, request.parameters, sizes)
