"""Decides from a model's files and parameters whether it takes pictures, and which task it has."""

from collections.abc import Sequence

from opweave import TensorSpec
from opweave.errors import quoted
from opweave_server.config.own_files import OwnFiles
from opweave_server.config.pictures.description import Description, Postprocessing, UnknownStep
from opweave_server.config.pictures.files import describe
from opweave_server.config.pictures.heads import HEADS, bound_head
from opweave_server.config.pictures.inputs import Undecided, image_input
from opweave_server.config.pictures.layout import can_hold_images, layout_of, looks_like_pictures
from opweave_server.config.pictures.parameters import ImageParameters, image_parameters
from opweave_server.config.spec import ModelSpec
from opweave_server.config.tensors import has_batch_axis, tensor_info
from opweave_server.protocol.datatypes import datatype_of
from opweave_server.protocol.signature import TensorInfo
from opweave_server.tasks.pictures.heads import Head
from opweave_server.tasks.pictures.inputs import COMPANIONS, ImageInput
from opweave_server.tasks.pictures.task import PICTURE, PictureTask
from opweave_server.tasks.task import Task, UnknownTask


def picture_task(
    config: ModelSpec, files: OwnFiles, inputs: Sequence[TensorSpec], output_specs: Sequence[TensorSpec]
) -> Task | None:
    """None for a model that does not look as if it took pictures, and whose config does not say that it does."""
    given = image_parameters(config)
    if not (specs := _image_specs(config, given, inputs)):
        return None
    rest = [spec for spec in inputs if not spec.optional and spec.name not in [each.name for each in specs]]
    companions = [spec for spec in rest if spec.name in COMPANIONS and len(specs) == 1]
    layouts = [layout_of(spec, given.layout == "nhwc" if given.layout else None) for spec in specs]
    batch_axis = bool(has_batch_axis(config, [*inputs, *output_specs]))
    outputs = [tensor_info(config, "output", spec, batch_axis) for spec in output_specs if datatype_of(spec.dtype)]
    described = describe(files, specs[0], layouts[0], outputs)
    if not (given.are_set or described.before or layouts[0].depth):
        return None
    # Pictures are decoded side by side, which could change the order of a sequence.
    unlisted = [] if given.format or config.sequences or PICTURE.name in [spec.name for spec in inputs] else [PICTURE]
    try:
        images = [image_input(given, described, spec, layout) for spec, layout in zip(specs, layouts, strict=True)]
    except Undecided as error:
        if given.format:
            raise config.parameter_error(error.parameter, error.problem) from None
        return UnknownTask(f"to take pictures, the parameter {error}", unlisted)
    if len(images) == 1 and len(rest) == len(companions):
        head = _head(config, given, described, images[0], inputs, outputs)
    else:
        head = "the model needs more inputs than one picture, so use /v2/models/NAME/infer"
    source = "" if given.describe_all or isinstance(described.before, str) else described.source
    task = PictureTask(images, companions, head, {each.name: each for each in outputs}, source, bool(given.format))
    task.unlisted_inputs = unlisted
    return task


def _image_specs(config: ModelSpec, given: ImageParameters, inputs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """The inputs that arrive as pictures or frames."""
    by_name = {name: spec for spec in inputs for name in (*spec.aliases, spec.name)}
    names = given.input or [spec.name for spec in inputs if not spec.optional and spec.name not in COMPANIONS]
    if any(name not in by_name for name in names) or (len(names) != 1 and given.format and not given.input):
        raise config.parameter_error("image_input", f"must name some of {quoted([spec.name for spec in inputs])}")
    specs = [by_name[name] for name in dict.fromkeys(by_name[name].name for name in names)]
    if given.format or given.input:
        if not given.format:
            raise config.parameter_error("image_input", "needs image_format")
        if wrong := [spec.name for spec in specs if not can_hold_images(spec)]:
            raise config.parameter_error(
                "image_format", f"needs numbers of rank 2 to 4, which input '{wrong[0]}' is not"
            )
        return specs
    # Such a config gives clients a shape of its own for the tensor, which one made from a picture would not have.
    is_reshaped = config.is_ragged or any(entry.reshape is not None for entry in config.inputs)
    fits = can_hold_images if given.are_set else looks_like_pictures
    return specs if len(specs) == 1 and fits(specs[0]) and not is_reshaped else []


def _head(
    config: ModelSpec,
    given: ImageParameters,
    described: Description,
    image: ImageInput,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorInfo],
) -> Head | str:
    """The step after the model, or why it is not known."""
    own = described.after if isinstance(described.after, Postprocessing) else Postprocessing("")
    step = own if given.head in ("", own.head) else Postprocessing(given.head, own.labels)
    cause = described.after if isinstance(described.after, str) else "no file says what the model's outputs mean"
    if step.head:
        try:
            return bound_head(step, given.labels, outputs, [spec.name for spec in inputs], image.channels_last)
        except UnknownStep as error:
            if given.head:
                raise config.parameter_error("image_head", f"is {given.head}, but {error}") from None
            cause = str(error)
    return f"the model has no task, because {cause}. Set the parameter image_head to one of {', '.join(HEADS)}"
