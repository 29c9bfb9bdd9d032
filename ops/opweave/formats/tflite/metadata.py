"""Class names. The model's metadata says which file belongs to which output, and a zip after the model holds it."""

import io
import re
import zipfile
import zlib

from opweave.errors import ModelError, one_line
from opweave.formats.flatbuffer import DamageError, Table
from opweave.graph.types import Array

MOST_LABEL_BYTES = 16 << 20
_TENSOR_AXIS_LABELS = 2


def output_labels(file: bytes, metadata: Array, subgraph: int) -> dict[int, tuple[str, ...]]:
    """The labels along the last axis, by the position of the output. Of several languages, the first is taken."""
    labels = {}
    for described in Table(metadata.data).tables(3)[subgraph : subgraph + 1]:
        for position, output in enumerate(described.tables(3)):
            names = [entry.text(0) for entry in output.tables(6) if entry.number(2, "b") == _TENSOR_AXIS_LABELS]
            if names and (content := _packed(file, names[0])):
                lines = content.decode("utf-8-sig", errors="replace").rstrip("\r\n").split("\n")
                labels[position] = tuple(line.strip() for line in lines)
    return labels


def _packed(file: bytes, name: str) -> bytes | None:
    """A file from the zip, or None if the model was saved without it."""
    try:
        with zipfile.ZipFile(io.BytesIO(file)) as archive, archive.open(name) as member:
            content = member.read(MOST_LABEL_BYTES + 1)
    except KeyError:
        return None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
        # A zip that is cut short has lost its index, and still has the header of the entry.
        if not re.search(b"PK\x03\x04.{26}" + re.escape(name.encode()), file, re.DOTALL):
            return None
        raise DamageError(f"the zip that holds '{name}' cannot be read: {one_line(error)}") from error
    if len(content) > MOST_LABEL_BYTES:
        raise ModelError(f"the label file '{name}' is larger than {MOST_LABEL_BYTES} bytes")
    return content
