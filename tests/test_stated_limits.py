"""docs/reference/limits.md against the constants that the code enforces."""

import re

from opweave.families.arithmetic import MOST_WINDOW_CELLS
from opweave.families.flow import MOST_ITEMS
from opweave.formats import flatbuffer
from opweave.formats.acuity.expressions import MOST_UNSET_ENTRIES
from opweave.formats.acuity.tokens import MOST_EXPANDED_TOKENS
from opweave.formats.tflite.bundle import MOST_GROWTH
from opweave.formats.tflite.metadata import MOST_LABEL_BYTES
from opweave.formats.trees.assembly import MOST_OUTPUTS
from opweave.graph import limits
from opweave.graph.limits import MOST_ELEMENTS
from opweave.kernels.detection import regions, single_shot
from opweave.kernels.images import frames
from opweave.kernels.strings import elements
from opweave_server.api.tasks import tei
from opweave_server.backends.samples import MOST_SAMPLE_BYTES
from opweave_server.cli.launch import DEFAULT_MAX_REQUEST_BYTES
from opweave_server.protocol import json_text, signature
from opweave_server.protocol.request import MOST_HEADER_BYTES
from opweave_server.protocol.tf_serving import examples, tensors
from opweave_server.tasks.pictures import decoding, inputs
from opweave_server.tasks.pictures.task import MOST_PICTURES
from opweave_server.tasks.text import answers, offsets, texts
from opweave_server.transport.grpc.native import floods
from opweave_server.transport.grpc.settings import MOST_OPEN_CALLS
from tests.support.server import ROOT


def number(written):
    base, power, unit = re.fullmatch(r"([\d,]+)(?:\^(\d+))? ?(?:([KMG])iB)?", written).groups()
    return int(base.replace(",", "")) ** int(power or 1) << 10 * " KMG".index(unit or " ")


# By how each row starts.
ENFORCED = {
    "Bytes in a body": number(DEFAULT_MAX_REQUEST_BYTES),
    "Bytes of HTTP headers": MOST_HEADER_BYTES,
    "Bytes that TensorProtos": tensors.MOST_REPEATED_BYTES,
    "Bytes of a context": examples.MOST_CONTEXT_BYTES,
    "Bytes of text that one": elements.MOST_BYTES,
    "Values in a JSON body": json_text.MOST_VALUES,
    "Nesting of a JSON body": json_text.MOST_DEPTH,
    "Axes of a tensor": signature.MOST_AXES,
    "Product of a shape's sizes": signature._MOST_ELEMENTS,
    "Texts, pairs": texts.MOST_TEXTS,
    "Bytes of text in a request": texts.MOST_TEXT_BYTES,
    "Bytes of text whose": offsets.MOST_ALIGNED_BYTES,
    "Tokens of a request": tei.MOST_LISTED_TOKENS,
    "Answers to": answers.MOST_ANSWERS,
    "Pictures in a request": MOST_PICTURES,
    "Pixels of a picture": decoding.MOST_PICTURE_PIXELS,
    "Bytes of a request's images": inputs.MOST_RESULT_BYTES,
    "Elements of a fill": MOST_ELEMENTS,
    "Times its own size": MOST_GROWTH,
    "Classes or targets": MOST_OUTPUTS,
    "Items in a tensor list": MOST_ITEMS,
    "Detections": single_shot.MOST_DETECTIONS,
    "Samples of an ROI align": regions.MOST_SAMPLES,
    "Pixels of a resized frame": frames.MOST_OUTPUT_PIXELS,
    "Sum of the sizes": MOST_WINDOW_CELLS,
    "Elements of sparse": limits.MOST_UNSTORED_ELEMENTS,
    "Nesting of loops, branches": limits.MOST_NESTING,
    "Nesting of loops that": limits.MOST_RESHAPING_LOOPS,
    "Ops that bodies": limits.MOST_REPEATED_OPS,
    "Times that a FlatBuffers": flatbuffer.MOST_READS,
    "Bytes of a label file": MOST_LABEL_BYTES,
    "Tokens that": MOST_EXPANDED_TOKENS,
    "Entries that": MOST_UNSET_ENTRIES,
    "Elements of one warm-up": limits.MOST_UNSTORED_ELEMENTS,
    "Bytes of an `io.npz`": MOST_SAMPLE_BYTES,
}


def test_each_stated_limit_is_the_enforced_one():
    rows = re.findall(r"^\| (.*) \| (\d.*) \|$", (ROOT / "docs/reference/limits.md").read_text(), re.MULTILINE)
    stated = {next((start for start in ENFORCED if what.startswith(start)), what): number(n) for what, n in rows}
    assert stated == ENFORCED


def test_the_limits_of_a_grpc_connection():
    page = (ROOT / "docs/reference/grpc.md").read_text()
    assert f"| {MOST_OPEN_CALLS:,} |" in page
    assert f"| {floods.MOST_IDLE_FRAMES:,} at once, then {floods.IDLE_FRAMES_A_SECOND:,} a second |" in page
