"""TFLite's metadata: a flatbuffer that describes each input and output, and a zip of files after the model.

The numbers of fields and of enum values are those of tflite-support's `metadata_schema.fbs`.
"""

import io
import re
import zipfile
import zlib

from opweave.errors import ModelError, one_line
from opweave.formats.flatbuffer import DamageError, Table
from opweave.formats.metadata import BoxLayout, Metadata, ScoreCalibration, TensorMetadata
from opweave.formats.tflite.subgraphs import item
from opweave.formats.tflite.tensors import buffer_content

MOST_LABEL_BYTES = 16 << 20
_AXIS_LABELS, _VALUE_LABELS, _CALIBRATION_FILE = 2, 3, 4
_IMAGE, _BOXES = 2, 3
_NORMALIZATION, _CALIBRATION, _THRESHOLD = 1, 2, 3
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError)


class ModelMetadata(Metadata):
    """The metadata of one model file. For a file that has none, every list is empty."""

    def __init__(self, content: bytes, subgraph: int = 0) -> None:
        super().__init__()
        self._content, self._index, self._model = content, subgraph, Table(memoryview(content))
        self._described: Table | None = None
        for entry in self._model.tables(6):
            if entry.text(0) == "TFLITE_METADATA":
                data = buffer_content(item(self._model.tables(4), entry.number(1, "I"), "buffer"), memoryview(content))
                self._described = next(iter(Table(data.data).tables(3)[subgraph:]), None)

    def inputs(self) -> list[TensorMetadata]:
        return self._tensors(2, 1)

    def outputs(self) -> list[TensorMetadata]:
        return self._tensors(3, 2)

    def axis_labels(self) -> list[tuple[str, ...]]:
        """For each output in order, the labels along its last axis."""
        return [self._lines(output, _AXIS_LABELS) for output in self._described.tables(3)] if self._described else []

    def attachment(self, name: str) -> bytes | None:
        names = self._file_names()
        return self.file(name if name in names else names[0]) if names else None

    def _file_names(self) -> list[str]:
        try:
            with zipfile.ZipFile(io.BytesIO(self._content)) as archive:
                return archive.namelist()
        except _ZIP_ERRORS:
            return []

    def file(self, name: str) -> bytes | None:
        """A file from the zip, or None if the model was saved without it."""
        try:
            with zipfile.ZipFile(io.BytesIO(self._content)) as archive, archive.open(name) as member:
                content = member.read(MOST_LABEL_BYTES + 1)
        except KeyError:
            return None
        except _ZIP_ERRORS as error:
            # A zip that is cut short has lost its index, and still has the header of the entry.
            if not re.search(b"PK\x03\x04.{26}" + re.escape(name.encode()), self._content, re.DOTALL):
                return None
            raise DamageError(f"the zip that holds '{name}' cannot be read: {one_line(error)}") from error
        if len(content) > MOST_LABEL_BYTES:
            raise ModelError(f"the label file '{name}' is larger than {MOST_LABEL_BYTES} bytes")
        return content

    def _tensors(self, field: int, subgraph_field: int) -> list[TensorMetadata]:
        """The entries are matched to the subgraph's tensors by position."""
        if self._described is None:
            return []
        subgraph = item(self._model.tables(2), self._index, "subgraph")
        tensors = subgraph.tables(0)
        pairs = zip(subgraph.integers(subgraph_field), self._described.tables(field), strict=False)
        return [self._tensor(item(tensors, index, "tensor").text(3), entry) for index, entry in pairs]

    def _tensor(self, tensor: str, entry: Table) -> TensorMetadata:
        content, units = _by_kind([entry.table(3)]), _by_kind([*entry.tables(4)])
        size = content[_IMAGE].table(1) if _IMAGE in content else None
        boxes, normalization = content.get(_BOXES), units.get(_NORMALIZATION)
        mean, deviation = (tuple(normalization.array(at, "f").tolist()) if normalization else () for at in (0, 1))
        calibration = None
        if curves := units.get(_CALIBRATION):
            lines = self._lines(entry, _CALIBRATION_FILE)
            calibration = ScoreCalibration(curves.number(0, "b"), curves.number(1, "f"), lines)
        return TensorMetadata(
            tensor,
            entry.text(0),
            _IMAGE in content,
            (size.number(0, "I"), size.number(1, "I")) if size else None,
            BoxLayout(tuple(boxes.integers(0)), boxes.number(1, "b"), boxes.number(2, "b") == 1) if boxes else None,
            mean,
            deviation,
            units[_THRESHOLD].number(0, "f") if _THRESHOLD in units else None,
            calibration,
            self._lines(entry, _AXIS_LABELS) or self._lines(entry, _VALUE_LABELS),
        )

    def _lines(self, entry: Table, kind: int) -> tuple[str, ...]:
        """Of a tensor's first file of this kind. Further ones hold the same labels in other languages."""
        names = [file.text(0) for file in entry.tables(6) if file.number(2, "b") == kind]
        if not (names and (content := self.file(names[0]))):
            return ()
        return tuple(line.strip() for line in content.decode("utf-8-sig", errors="replace").rstrip("\r\n").split("\n"))


def _by_kind(holders: list[Table | None]) -> dict[int, Table]:
    """The members of unions, from tables that each start with one."""
    return {holder.number(0, "B"): member for holder in holders if holder and (member := holder.table(1))}
