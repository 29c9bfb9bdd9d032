"""The task of a model that takes pictures: files in, and labels, vectors, boxes or masks out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from opweave import Array, TensorSpec
from opweave_server.protocol.errors import BadRequest, RequestError, shown
from opweave_server.protocol.memory import MemoryAccount
from opweave_server.protocol.outputs import dequantized
from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import TensorInfo
from opweave_server.scheduling.middleware.jobs import Job, MakeJob
from opweave_server.scheduling.pipeline import Answers
from opweave_server.tasks.options import choice, count, share
from opweave_server.tasks.pictures.geometry import Placement, format_size
from opweave_server.tasks.pictures.heads import Classifier, Head, Options
from opweave_server.tasks.pictures.inputs import MOST_RESULT_BYTES, ImageInput, prepare_images
from opweave_server.tasks.scores import ACTIVATIONS
from opweave_server.tasks.task import Task

PICTURE = TensorInfo("picture", "BYTES", None)
"""The unlisted input by which v1 and v2 send files to a model that also takes its tensors."""
MOST_PICTURES = 64
_PICTURES_IN_A_ROUND = 8


@dataclass(eq=False)
class PictureTask(Task):
    """The steps around a picture model. Those before it also serve v1 and v2, so there may be none after it."""

    images: Sequence[ImageInput]
    companions: Sequence[TensorSpec]
    """Further inputs that are made from the picture, such as DETR's `pixel_mask`."""
    head: Head | str
    """The step after the model, or why it is not known."""
    outputs: Mapping[str, TensorInfo]
    source: str
    """The file that describes the steps before the model, if one does."""
    replaces_tensors: bool
    """Whether `image_format` is set, so that the model's own inputs take files or frames, and no longer tensors."""
    memory: MemoryAccount = field(default_factory=MemoryAccount)
    """Counts decoded pictures and masks, which can be thousands of times larger than their files."""

    def __post_init__(self) -> None:
        self.name = "pictures" if isinstance(self.head, str) else self.head.task
        if isinstance(self.head, Classifier):
            self.labels = {self.head.outputs[0]: self.head.labels}
        # The task takes files even where v1 and v2 take camera frames.
        self._from_files = [replace(self.images[0], source=None)]

    def describe(self) -> str:
        steps = "; ".join(map(str, self.images)) + (f" (from {self.source})" if self.source else "")
        return f"{'tensors from pictures' if isinstance(self.head, str) else self.head}: {steps}"

    def as_sent(self, tensors: Sequence[TensorInfo]) -> list[TensorInfo]:
        """The model's inputs as clients send them, where `image_format` is set."""
        replaced = {image.spec.name: image.info for image in self.images}
        made = {spec.name for spec in self.companions}
        return [
            replace(each, optional=True) if each.name in made else replaced.get(each.name, each) for each in tensors
        ]

    def prepare(self, inputs: Answers) -> dict[str, Array]:
        """From the inputs that `as_sent` lists to the model's own."""
        return prepare_images(self.images, self.companions, inputs, self.memory)[0]

    def translate(self, request: Request) -> MakeJob | None:
        if not self.unlisted_inputs or PICTURE.name not in request.inputs:
            return None
        outputs = [wanted.tensor.name for wanted in request.wanted]
        return lambda: Job([self._tensors(request.inputs[PICTURE.name])[0]], outputs, lambda answers: answers[0])

    def call(self, inputs: Any, parameters: Mapping[str, Any]) -> Job[Any]:
        """A picture is a file's bytes or their base64. A list of pictures gives a list of results."""
        if isinstance(inputs, list):
            return self.job(inputs, _options(parameters))
        return self.job([inputs], _options(parameters)).then(lambda results: results[0])

    def job(self, pictures: Sequence[Any], options: Options) -> Job[list[Any]]:
        if isinstance(head := self.head, str):
            raise BadRequest(head)
        if not 1 <= len(pictures) <= MOST_PICTURES:
            raise BadRequest(f"a request may hold from 1 to {MOST_PICTURES} pictures, and this has {len(pictures)}")
        if wrong := [each for each in pictures if not isinstance(each, bytes | str)]:
            raise BadRequest(f"this model takes a picture, as a file or as its base64, and got {shown(wrong[0])}")
        parts, placements = [], []
        with self.memory.loan() as reserve:
            for picture in pictures:
                content = picture.encode(errors="replace") if isinstance(picture, str) else picture
                part, (placement,) = self._tensors(np.array([content], object))
                parts.append(part)
                placements.append(placement)
                if (size := sum(array.nbytes for each in parts for array in each.values())) > MOST_RESULT_BYTES:
                    raise BadRequest(f"the pictures would take more than {MOST_RESULT_BYTES} bytes once resized")
                reserve(size, "the resized pictures")
        indexes = range(len(parts))
        rounds = [indexes[start : start + _PICTURES_IN_A_ROUND] for start in indexes[::_PICTURES_IN_A_ROUND]]
        finish = partial(self._result, head, options)
        return Job(parts, head.outputs, lambda answers: list(map(finish, answers, placements)), rounds=rounds)

    def _tensors(self, files: Array) -> tuple[dict[str, Array], list[Placement]]:
        return prepare_images(self._from_files, self.companions, {self.images[0].spec.name: files}, self.memory)

    def _result(self, head: Head, options: Options, answers: Answers, placement: Placement) -> list[Any]:
        outputs = [_real(answers[name], self.outputs[name]) for name in head.outputs]
        try:
            with self.memory.loan() as reserve:
                reserve(head.working_bytes(outputs, placement), f"the answer for {format_size(placement.original)}")
                return head(outputs, placement, options)
        except (ValueError, IndexError):
            # A file may leave its outputs' shapes free, so that only a run shows them.
            shapes = " and ".join(str(list(output.shape)) for output in outputs)
            raise RequestError(f"the model gave {shapes}, which does not fit its {head.task}; see image_head") from None


def _real(array: Array, tensor: TensorInfo) -> Array:
    return dequantized(array, tensor.quantization) if tensor.quantization else array.astype(np.float32, copy=False)


def _options(given: Mapping[str, Any]) -> Options:
    choice(given, "subtask", ["semantic"], "semantic")
    activation = choice(given, "function_to_apply", ACTIVATIONS, "")
    return Options(count(given, "top_k", None), activation, share(given, "threshold", None))
